"""`explain`: the plan, as data and as a table."""

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn
from torch.distributed.tensor import Placement

from shardsync_kernels import twin

from .._core.axis import Axis
from .._core.bucket import Bucket
from .._core.collectives import Collective
from .._core.collectives.native import native_bytes
from .._core.engine import Engine
from .._core.entry import Entry
from .._core.placement import resolve
from .._ddp.replica import Replica
from .engines import engines_of, names_of


@dataclass(frozen=True)
class ParameterPlan:
    name: str
    gradient: str  # its placement on the model-parallel mesh, as last seen
    parameter: str
    step: str
    slow: str | None  # why this parameter is off the fast path


@dataclass(frozen=True)
class Transfer:
    """One collective. `bytes` is what this rank sends, and `stock_bytes` what torch would."""

    axis: str
    collective: str
    algorithm: str
    reason: str
    wire: str
    bytes: int
    stock_bytes: int


@dataclass(frozen=True)
class BucketPlan:
    parameters: tuple[ParameterPlan, ...]
    transfers: tuple[Transfer, ...]
    kernels: str


@dataclass(frozen=True, repr=False)
class Plan:
    """What one backward does on this rank. Prints as a table."""

    buckets: tuple[BucketPlan, ...]

    @property
    def bytes(self) -> int:
        return sum(t.bytes for bucket in self.buckets for t in bucket.transfers)

    @property
    def stock_bytes(self) -> int:
        return sum(t.stock_bytes for bucket in self.buckets for t in bucket.transfers)

    def __repr__(self) -> str:
        return _render(self)


def explain(model: nn.Module) -> Plan:
    """The plan for `model`'s gradients on this rank. It communicates nothing.

    Call it after a backward: until then gradients' placements and the ranks' hosts are unknown.
    """
    engines, names = engines_of(model, "explain"), names_of(model)
    plans = []
    for engine in engines:
        for bucket, parameters in engine.buckets():
            found = [names.get(id(p), entry.name) for p, entry in zip(parameters, bucket.entries)]
            plans.append(_bucket_plan(engine, bucket, found))
        for member in engine.plan.sparse if isinstance(engine, Replica) else ():
            slow = "sparse: sent after backward, and its size varies"
            row = ParameterPlan(names[id(member.parameter)], "", "", "none", slow)
            plans.append(BucketPlan((row,), (), "torch"))
    return Plan(tuple(plans))


def _bucket_plan(engine: Engine, bucket: Bucket, names: Sequence[str]) -> BucketPlan:
    fused = bucket.context.kernels is not twin
    rows = [_parameter_plan(e, name, bucket, fused) for e, name in zip(bucket.entries, names)]
    stock = _stock_bytes(bucket)

    def transfer(collective: Collective, kind: str) -> Transfer:
        axis, wires = collective.axis, dict.fromkeys(map(str, collective.wires()))
        return Transfer(
            axis.name, kind, *collective.choice, ", then ".join(wires),
            collective.bytes_sent(), stock.pop((axis, kind), 0),
        )  # fmt: skip

    parts = bucket.first(bucket.last_inputs).parts()
    first, *others = (transfer(part, _kind(bucket.gathers)) for part in parts)
    transfers = [transfer(collective, _kind(False)) for collective in bucket.early.last_used]
    transfers += [first, *others]
    transfers += [transfer(stage.collective, _kind(True)) for stage in bucket.later]
    if isinstance(engine, Replica) and engine.hook is not None:
        reason = "bytes are up to the hook, and not counted"
        transfers = [Transfer(first.axis, first.collective, engine.hook.name, reason, "", 0, 0)]
    return BucketPlan(tuple(rows), tuple(transfers), "triton" if fused else "torch")


def _kind(gathers: bool) -> str:
    return "all-reduce" if gathers else "reduce-scatter"


def _parameter_plan(entry: Entry, name: str, bucket: Bucket, fused: bool) -> ParameterPlan:
    gradient, parameter, step = entry.describe_route()
    slow = None
    shard = entry.slot.shard_shape(bucket.axis.size, 0)
    if "redistribute" in step:
        slow = "DTensor redistributes it alone, on the compute stream; its bytes are not counted"
    elif fused and (entry.dtype.itemsize > 4 or entry.dtype.is_complex):
        slow = f"{entry.dtype} takes torch operations"
    elif fused and entry.slot.dim is not None and math.prod(shard[entry.slot.dim :]) % 8:
        slow = "its shards are not 16-byte aligned" if math.prod(shard) > 2048 else None
    return ParameterPlan(name, gradient, parameter, step, slow)


def _stock_bytes(bucket: Bucket) -> dict[tuple[Axis, str], int]:
    """Calculated for rings: one for each data axis, and one for each Partial gradient."""
    totals: dict[tuple[Axis, str], int] = {}

    def add(axis: Axis, nbytes: int, gathers: bool) -> None:
        key = axis, _kind(gathers)
        totals[key] = totals.get(key, 0) + native_bytes(nbytes, axis.size, gathers, axis.backend)

    world = 1 if bucket.gathers else bucket.axis.size
    shards = sum(math.prod(entry.slot.shard_shape(world, 0)) for entry in bucket.entries)
    add(bucket.axis, shards * world * bucket.reduce_dtype.itemsize, bucket.gathers)
    if bucket.replicas is not None:
        add(bucket.replicas, shards * bucket.reduce_dtype.itemsize, True)
    wire, wider = bucket.last_inputs
    for index, entry in enumerate(bucket.entries):
        if entry.placed is None or entry.last_seen is None:
            continue
        seen: Sequence[Placement] = entry.last_seen
        mesh, wanted, _, data_axes = entry.placed
        for kind, dim, _ in resolve(seen, wanted, mesh.shape, data_axes).steps:
            nbytes = (
                math.prod(entry.slot.shape)
                * (bucket.reduce_dtype if index in wider else wire).itemsize
            )
            if kind != "slice":
                gathers, axis = kind == "all_reduce", entry.axes[dim]
                add(axis, nbytes if gathers else nbytes * axis.size, gathers)
    return totals


def _render(plan: Plan) -> str:
    alike: dict[BucketPlan, list[BucketPlan]] = {}
    for bucket in plan.buckets:
        rows = [dataclasses.replace(p, name=_starred(p.name)) for p in bucket.parameters]
        alike.setdefault(dataclasses.replace(bucket, parameters=tuple(rows)), []).append(bucket)
    lines = []
    for pattern, same in alike.items():
        bucket = pattern if len(same) > 1 else same[0]
        count = f"{len(same)} buckets" if len(same) > 1 else "1 bucket"
        lines += [f"{count} of {len(bucket.parameters)} parameters, {bucket.kernels} kernels"]
        lines += _table(("parameter", "gradient", "placement", "step", ""), _rows(bucket))
        lines += _table(
            ("axis", "collective", "wire", "bytes", "stock", "algorithm"),
            [
                (t.axis, t.collective, t.wire, f"{t.bytes:,}", f"{t.stock_bytes:,}",
                 f"{t.algorithm} ({t.reason})")
                for t in bucket.transfers
            ],
        )  # fmt: skip
    lines.append(f"this rank sends {plan.bytes:,} bytes a backward; stock {plan.stock_bytes:,}")
    return "\n".join(lines)


def _starred(name: str) -> str:
    """`layers.12.mlp.0` as `layers.*.mlp.0`."""
    return re.sub(r"(^|\.)\d+\.", r"\1*.", name, count=1)


def _rows(bucket: BucketPlan) -> list[tuple[str, ...]]:
    """One row for all the parameters that are treated alike."""
    alike: dict[tuple[str, ...], dict[str, None]] = {}
    for p in bucket.parameters:
        cells = (
            p.gradient or "plain",
            p.parameter or "plain",
            p.step,
            p.slow and f"SLOW: {p.slow}",
        )
        alike.setdefault(tuple(cell or "" for cell in cells), {})[p.name] = None
    rows = []
    for cells, names in alike.items():  # type: ignore[assignment]
        first, *rest = names
        listed = rest if cells[-1] or len(rest) < 2 else [f"and {len(rest)} more"]
        rows += [(first, *cells), *((f"  {name}", "", "", "", "") for name in listed)]
    return rows  # type: ignore[return-value]


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    padded = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
    return [f"  {line}" for line in padded] if rows else []
