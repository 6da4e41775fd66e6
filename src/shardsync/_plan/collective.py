"""The plan of one reduce-scatter or all-reduce of many tensors, along one axis."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardsync_kernels import Layout, Slot, Wire, plan
from shardsync_kernels.wire import CELL

from . import topology
from .axis import Axis
from .policy import ReducePolicy, logger, narrow_wire
from .topology import Choice, Op

# Up to this size, an all-reduce sends everything to everyone, which takes one message and not two.
ONE_SHOT_BYTES = 1024 * 1024


class Request(NamedTuple):
    """The sum of `slots` over `axis`, divided by `divisor`."""

    axis: Axis
    slots: Sequence[Slot]
    op: Op
    input_dtype: torch.dtype  # holds the inputs exactly
    reduce_dtype: torch.dtype  # carries sums: between hops, and in the backend's own reduction
    divisor: float = 1
    exact: bool = False  # whatever the policy's wire
    lane: str = "data"  # on one lane of an axis, each collective is sent before the next is packed
    accumulates: bool = False  # the first hop is exact and inside a host, and can run by itself


class Hop(NamedTuple):
    """Rows travel over `axis` in `wire`, and their sum is divided by `divisor`."""

    axis: Axis
    wire: Wire
    divisor: float


@dataclass(frozen=True, eq=False)
class CollectivePlan:
    """`exchange` and `native` have one hop. `two_level` has one in each host and one across."""

    request: Request
    choice: Choice
    layout: Layout
    hops: tuple[Hop, ...]
    sum_wire: Wire | None = None  # if each rank sums a part, and all then gather the parts
    order: tuple[int, ...] | None = None  # of the packed rows, if not by rank
    scale: float = 1.0  # applied in packing

    @property
    def wires(self) -> list[Wire]:
        return [hop.wire for hop in self.hops]

    @property
    def message_bytes(self) -> int:
        """The largest buffer that this rank gives to the first hop's transport."""
        first, size = self.hops[0], self.layout.size
        sums = self.sum_wire.nbytes(size // first.axis.size) if self.sum_wire else 0
        return max(self.layout.world * first.wire.nbytes(size), sums)

    @property
    def hop_bytes(self) -> list[int]:
        """What this rank sends on each hop in one call, or its peers read from it."""
        axis, op, wire = self.request.axis, self.request.op, self.hops[0].wire
        values = self.layout.world * self.layout.size
        if self.choice.name == "native":
            return [native_bytes(wire.nbytes(values), axis, op)]
        if op == "all-reduce" and self.sum_wire is None:
            return [(axis.size - 1) * wire.nbytes(values)]
        found = []
        for hop in self.hops:
            values //= hop.axis.size
            gathered = 0 if self.sum_wire is None else self.sum_wire.nbytes(values)
            found.append((hop.axis.size - 1) * (hop.wire.nbytes(values) + gathered))
        return found

    @property
    def bytes_sent(self) -> int:
        return sum(self.hop_bytes)


def native_bytes(nbytes: int, axis: Axis, op: Op) -> int:
    """What a rank sends in a ring over `nbytes`. gloo's reduce-scatter is an all-reduce."""
    passes = 2 if op == "all-reduce" or axis.backend == "gloo" else 1
    return passes * nbytes * (axis.size - 1) // axis.size


def plan_transports(policy: ReducePolicy, plan: CollectivePlan) -> list[Choice]:
    """For each hop. Only the first can lie inside a host."""
    if plan.choice.name == "native":
        return [Choice("group", "the backend's own reduction")]
    return [
        topology.choose_transport(policy.transport, axis.backend, axis.device.type, axis.hosts)
        for axis, _, _ in plan.hops
    ]


def predivide_factor(dtype: torch.dtype, terms: int) -> int:
    """What to divide a partial sum of `terms` by, so that it fits `dtype` as its terms did."""
    return terms if dtype == torch.float16 else 1


def plan_collective(policy: ReducePolicy, request: Request) -> CollectivePlan:
    """Choose the algorithm and the wires, and share the division out among the hops."""
    axis = request.axis
    if axis.size == 1:
        return _exchange(request._replace(op="reduce-scatter"), Choice("local", "one rank"), None)
    narrow = None if request.exact else narrow_wire(policy)
    if narrow and request.input_dtype.is_complex:
        raise ValueError(
            f"wire={policy.wire!r} cannot carry the complex gradient of {request.slots[0].name}. "
            "Use wire='exact'."
        )
    if not _narrowed(request.reduce_dtype, narrow).narrow:
        narrow = None
    load = topology.Load(
        elements=sum(math.prod(slot.shape) for slot in request.slots),
        input_bytes=request.input_dtype.itemsize,
        reduce_bytes=request.reduce_dtype.itemsize,
        narrow=narrow.nbytes(CELL) / CELL if narrow else None,
        op=request.op,
    )
    # A model-parallel axis seldom spans hosts, so it need not fit two levels.
    asked = "auto" if request.exact and policy.algorithm == "two_level" else policy.algorithm
    choice = topology.choose(asked, axis.backend, axis.hosts, load, policy.transport == "peer")
    if request.accumulates:
        choice = Choice("two_level" if axis.hosts.nested else "exchange", "to accumulate in a host")
    elif narrow and axis.model_spans_hosts and len(axis.hosts.rows) == 1:
        # The algorithm stays, since another group along this axis may span hosts and be narrowed.
        choice, narrow = Choice(choice.name, "exact, as it stays inside a host"), None
    logger.debug("%s and others, on axis %s: %s (%s)", request.slots[0].name, axis.name, *choice)
    if choice.name == "native":
        return _native(request, choice)
    return _exchange(request, choice, narrow)


def _early_divisor(request: Request, dtype: torch.dtype, terms: int) -> int:
    """As `predivide_factor`, but 1 for a plain sum, of which dividing would only lose bits."""
    return 1 if request.divisor == 1 else predivide_factor(dtype, terms)


def _narrowed(dtype: torch.dtype, narrow: Wire | None) -> Wire:
    return narrow if narrow and narrow.bits < Wire(dtype).bits else Wire(dtype)


def _native(request: Request, choice: Choice) -> CollectivePlan:
    axis, wire, gathers = request.axis, Wire(request.reduce_dtype), request.op == "all-reduce"
    layout = plan(request.slots, 1 if gathers else axis.size, wire)
    # Before an fp16 sum DDP divides in full. FSDP2 takes the root, to underflow less.
    bits = math.log2(_early_divisor(request, request.reduce_dtype, axis.size))
    scale = 0.5 ** math.ceil(bits if gathers else bits / 2)
    hop = Hop(axis, wire, request.divisor * scale)
    return CollectivePlan(request, choice, layout, (hop,), scale=scale)


def _exchange(request: Request, choice: Choice, narrow: Wire | None) -> CollectivePlan:
    axis, hosts, slots = request.axis, request.axis.hosts, request.slots
    if (choice.name == "two_level" or request.accumulates) and len(hosts.rows) == 1:
        narrow = None  # it narrows only the hop between hosts
    exact, sum_wire, order = (
        Wire(request.input_dtype),
        _narrowed(request.reduce_dtype, narrow),
        None,
    )
    if choice.name == "two_level" and hosts.nested:
        near = next(row for row in hosts.rows if axis.rank in row)
        far, early = (
            hosts.columns[near.index(axis.rank)],
            _early_divisor(request, sum_wire.dtype, len(near)),
        )
        hops: tuple[Hop, ...] = (
            Hop(axis.for_exchange(near), exact, early),
            Hop(axis.for_exchange(far), sum_wire, request.divisor / early),
        )
        order = tuple(itertools.chain(*hosts.columns))  # a neighbour gets its whole column's rows
    else:
        hops = (Hop(axis.for_exchange(), _narrowed(exact.dtype, narrow), request.divisor),)
    wires = [hop.wire for hop in hops]
    if request.op == "reduce-scatter":
        return CollectivePlan(request, choice, plan(slots, axis.size, *wires), hops, order=order)
    small = exact.nbytes(plan(slots, 1, exact).size) * axis.size <= ONE_SHOT_BYTES
    # Two ranks send the same bytes either way, and in one message a value is rounded only once.
    if len(hops) == 1 and (small or (axis.size == 2 and wires[0].rotated)):
        return CollectivePlan(request, choice, plan(slots, 1, *wires, sum_wire), hops)
    layout = plan(slots, 1, *wires, sum_wire, parts=axis.size)
    return CollectivePlan(request, choice, layout, hops, sum_wire)
