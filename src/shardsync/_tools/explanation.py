"""`explain`: the plan, as data and as a table."""

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn
from torch.distributed.tensor import Replicate, Shard

from .._fsdp.reducer import FSDPReducer
from .._plan.axis import Axis
from .._plan.collective import CollectivePlan, native_bytes
from .._plan.placement import resolve
from .._plan.spec import GradSpec, Placements
from .._plan.topology import Op
from .._reduce.bucket import Bucket
from .accumulation import Accumulation, accumulations
from .reducers import names_of, reducers_of


@dataclass(frozen=True)
class ParameterReport:
    """How one gradient reaches its parameter's placement."""

    name: str
    gradient: str  # its placement on the model-parallel mesh, as last seen
    parameter: str
    step: str
    slow: str | None  # why this parameter is off the fast path


@dataclass(frozen=True)
class Transfer:
    """One collective. `bytes` is what this rank sends, and `stock_bytes` what torch would.

    Over peer memory, what the peers read of this rank's counts as sent.
    """

    axis: str
    collective: str
    algorithm: str
    reason: str
    wire: str
    bytes: int
    stock_bytes: int
    transport: str = "group"  # of each hop
    transport_reason: str = ""  # for the first


@dataclass(frozen=True)
class BucketReport:
    """One bucket: its parameters, its collectives in order, and the name of its kernels."""

    parameters: tuple[ParameterReport, ...]
    transfers: tuple[Transfer, ...]
    kernels: str


@dataclass(frozen=True, repr=False)
class Report:
    """What one backward does on this rank. Prints as a table."""

    buckets: tuple[BucketReport, ...]
    accumulation: tuple[Accumulation, ...] = ()  # for the sharded parameters

    @property
    def bytes(self) -> int:
        return sum(t.bytes for bucket in self.buckets for t in bucket.transfers)

    @property
    def stock_bytes(self) -> int:
        return sum(t.stock_bytes for bucket in self.buckets for t in bucket.transfers)

    def __repr__(self) -> str:
        return _render(self)


def explain(model: nn.Module) -> Report:
    """The plan for `model`'s gradients on this rank. It communicates nothing.

    Call it after a backward: until then gradients' placements and the ranks' hosts are unknown.

    Args:
        model: A module in which shardsync reduces something.

    Returns:
        A `Report`, which prints as a table.

    Raises:
        ValueError: If shardsync reduces nothing in `model`.
    """
    names, found, sharded = names_of(model), [], []
    for reducer in reducers_of(model, "explain"):
        buckets, sparse = reducer.buckets(), reducer.sparse_parameters()
        if isinstance(reducer, FSDPReducer):
            sharded += [bucket for bucket, _ in buckets]
        for bucket, parameters in buckets:
            labels = [names.get(id(parameter), "a parameter") for parameter in parameters]
            found.append(_bucket_report(bucket, labels, reducer.hook_name))
        slow = "sparse: sent whole to every rank, and its size varies"
        rows = [ParameterReport(names.get(id(p), "a table"), "", "", "none", slow) for p in sparse]
        found += [BucketReport((row,), (), "torch") for row in rows]
    return Report(tuple(found), accumulations(sharded))


def _bucket_report(bucket: Bucket, names: Sequence[str], hook: str | None) -> BucketReport:
    plan, stock = bucket.plan(bucket.inputs), _stock_bytes(bucket)

    def transfer(collective: CollectivePlan, op: Op) -> Transfer:
        axis, wires = collective.request.axis, dict.fromkeys(map(str, collective.wires))
        choices = bucket.collective(collective).choices
        return Transfer(
            axis.name, op, *collective.choice, ", then ".join(wires),
            collective.bytes_sent, stock.pop((axis, op), 0),
            ", then ".join(choice.name for choice in choices), choices[0].reason,
        )  # fmt: skip

    transfers = [transfer(collective, "reduce-scatter") for collective in bucket.tp_scatters]
    transfers += [transfer(stage.collective, plan.spec.op) for stage in plan.data]
    transfers += [transfer(stage.collective, "all-reduce") for stage in plan.later]
    if hook is not None:
        reason = "bytes are up to the hook, and not counted"
        transfers = [Transfer(plan.spec.axis.name, "all-reduce", hook, reason, "", 0, 0)]
    last = len(bucket.spec.grads) - 1  # one of DDP's buckets may travel as a single tensor
    rows = [_parameter_report(bucket, min(index, last), name) for index, name in enumerate(names)]
    return BucketReport(tuple(rows), tuple(transfers), bucket.resources.kernels.name)


def _parameter_report(bucket: Bucket, index: int, name: str) -> ParameterReport:
    grad, kernels, slow = bucket.spec.grads[index], bucket.resources.kernels, None
    gradient, parameter, step = _route(grad, bucket.placements.get(index))
    shard = grad.slot.shard_shape(bucket.spec.axis.size, 0)
    if "redistribute" in step:
        slow = "DTensor redistributes it alone, on the compute stream; its bytes are not counted"
    elif not kernels.supports(grad.dtype):
        slow = f"{grad.dtype} takes torch operations"
    elif (
        kernels.name == "triton"
        and grad.slot.dim is not None
        and math.prod(shard[grad.slot.dim :]) % 8
    ):
        slow = "its shards are not 16-byte aligned" if math.prod(shard) > 2048 else None
    return ParameterReport(name, gradient, parameter, step, slow)


def _route(grad: GradSpec, seen: Placements | None) -> tuple[str, str, str]:
    """The gradient's placement, the parameter's, and the step between them."""
    if grad.placed is None:
        return ("Partial (marked)", "plain", "all-reduce") if grad.marked else ("", "", "none")
    steps = [] if seen is None else [str(grad.route(seen).route)]
    taken = [step for step in steps if step != "none"] + ["all-reduce"] * bool(grad.summed_over)
    have = "not seen yet" if seen is None else _spell(seen)
    return have, _spell(grad.placed.placements), " + ".join(taken) or "none"


def _spell(placements: Placements) -> str:
    return ", ".join(
        f"Shard({p.dim})" if type(p) is Shard else "Replicate" if p == Replicate() else repr(p)
        for p in placements
    )


def _stock_bytes(bucket: Bucket) -> dict[tuple[Axis, Op], int]:
    """Calculated for rings: one for each data axis, and one for each Partial gradient."""
    # `native` always plans for the reduce dtype, whatever dtype the gradients came in.
    native = bucket.plan(bucket.inputs).native
    spec, (wire, wider) = bucket.spec, bucket.fresh if native else bucket.inputs
    totals: dict[tuple[Axis, Op], int] = {}

    def add(axis: Axis, op: Op, nbytes: int) -> None:
        totals[axis, op] = totals.get((axis, op), 0) + native_bytes(nbytes, axis, op)

    world = 1 if spec.op == "all-reduce" else spec.axis.size
    shards = sum(math.prod(grad.slot.shard_shape(world, 0)) for grad in spec.grads)
    add(spec.axis, spec.op, shards * world * spec.reduce_dtype.itemsize)
    if spec.replicas is not None:
        add(spec.replicas, "all-reduce", shards * spec.reduce_dtype.itemsize)
    for index, seen in bucket.placements.items():
        grad, dtype = spec.grads[index], spec.reduce_dtype if index in wider else wire
        assert grad.placed is not None
        nbytes, (mesh, wanted, _, data_axes) = (
            math.prod(grad.slot.shape) * dtype.itemsize,
            grad.placed,
        )
        for kind, dim, _ in resolve(seen, wanted, mesh.shape, data_axes).steps:
            if kind == "all_reduce":
                add(grad.axes[dim], "all-reduce", nbytes)
            elif kind == "reduce_scatter":
                add(grad.axes[dim], "reduce-scatter", nbytes * grad.axes[dim].size)
    return totals


def _render(plan: Report) -> str:
    alike: dict[BucketReport, list[BucketReport]] = {}
    for bucket in plan.buckets:
        rows = [dataclasses.replace(p, name=_starred(p.name)) for p in bucket.parameters]
        alike.setdefault(dataclasses.replace(bucket, parameters=tuple(rows)), []).append(bucket)
    lines = []
    for pattern, same in alike.items():
        bucket = pattern if len(same) > 1 else same[0]
        count = f"{len(same)} buckets" if len(same) > 1 else "1 bucket"
        lines += [f"{count} of {len(bucket.parameters)} parameters, {bucket.kernels} kernels"]
        lines += table(("parameter", "gradient", "placement", "step", ""), _rows(bucket))
        lines += table(
            ("axis", "collective", "wire", "bytes", "stock", "algorithm", "transport"),
            [
                (t.axis, t.collective, t.wire, f"{t.bytes:,}", f"{t.stock_bytes:,}",
                 f"{t.algorithm} ({t.reason})",
                 t.transport + (f" ({t.transport_reason})" if t.transport_reason else ""))
                for t in bucket.transfers
            ],
        )  # fmt: skip
    if plan.accumulation:
        lines.append("accumulating over microbatches, in bytes")
        lines += table(
            ("accumulate", "held", "each no_sync backward", "the last, in host", "across hosts"),
            [
                (each.mode, *(f"{count:,}" for count in dataclasses.astuple(each)[1:]))
                for each in plan.accumulation
            ],
        )
    lines.append(f"this rank sends {plan.bytes:,} bytes a backward; stock {plan.stock_bytes:,}")
    return "\n".join(lines)


def _starred(name: str) -> str:
    """`layers.12.mlp.0` as `layers.*.mlp.0`."""
    return re.sub(r"(^|\.)\d+\.", r"\1*.", name, count=1)


def _rows(bucket: BucketReport) -> list[tuple[str, ...]]:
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


def table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    padded = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
    return [f"  {line}" for line in padded] if rows else []
