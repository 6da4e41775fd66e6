"""The plan of a bucket: gradients that travel together, and the stages that they pass through.

    TP scatter    Partial → Shard on the model-parallel mesh, for the gradients that need it
    DP            reduce-scatter or all-reduce over the first data-parallel axis
    replicas      HSDP's all-reduce
    TP sum        Partial → Replicate, on what is by then a shard

Nothing that shapes the last three depends on the gradients at hand. A missing gradient is sent as
zeros, and vectors of flags ride along as further tensors.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardsync_kernels import Slot

from .axis import Axis
from .collective import CollectivePlan, Request, plan_collective, predivide_factor
from .policy import ReducePolicy
from .spec import GradSpec, model_axes_of
from .topology import Op


class Inputs(NamedTuple):
    """The dtypes that hold a bucket's gradients exactly. The same on every rank."""

    dtype: torch.dtype
    wider: frozenset[int] = frozenset()  # the gradients that need the reduce dtype instead


class BucketSpec(NamedTuple):
    """What stays the same about a bucket from step to step."""

    policy: ReducePolicy
    grads: Sequence[GradSpec]
    reduce_dtype: torch.dtype
    op: Op
    axis: Axis
    replicas: Axis | None = None
    flags: Sequence[int] = ()  # the length of each vector of flags
    flag_axes: Sequence[Axis] = ()  # which the flags must cross, even if no gradient does
    views_allowed: bool = False  # the results may be views of one buffer, as FSDP2's are

    @property
    def data_axes(self) -> list[Axis]:
        return [self.axis] if self.replicas is None else [self.axis, self.replicas]

    @property
    def data_ranks(self) -> int:
        return math.prod(axis.size for axis in self.data_axes)

    @property
    def accumulates(self) -> bool:
        """Whether a backward that does not sync still scatters inside each host."""
        asked = self.policy.accumulate == "host" and self.op == "reduce-scatter"
        return asked and self.axis.hosts.widest > 1

    @property
    def sum_dtype(self) -> torch.dtype:
        """Of sums that wait between two stages."""
        return torch.promote_types(self.reduce_dtype, torch.float32)


class Stage(NamedTuple):
    """A collective, and for each slot the index of the bucket's tensor, or None if empty."""

    collective: CollectivePlan
    members: Sequence[int | None]
    divides: bool = False  # it takes the part of the divisor that is not there for fp16's sake


@dataclass(frozen=True, eq=False)
class BucketPlan:
    """The stages for one `BucketSpec` and one choice of `Inputs`.

    A bucket's tensors are its gradients followed by its flags.
    """

    spec: BucketSpec
    inputs: Inputs
    shapes: Sequence[tuple[int, ...]]  # of each tensor after the DP stage
    data: Sequence[Stage]  # the DP stage: one collective, or one for each dtype of the inputs
    later: Sequence[Stage]
    # The tensors that the DP stage does not finish, each with the stage that does. Flags have none.
    unfinished: Mapping[int, Stage | None]

    @functools.cached_property
    def native(self) -> bool:
        """Whether the DP stage is the backend's own reduction."""
        return self.data[0].collective.choice.name == "native"

    @functools.cached_property
    def in_row(self) -> bool:
        """Whether the sums can stay in the row that the backend gives. See `_reduce/row.py`.

        fp16 cannot, since it must be divided partly after the sum to keep it from underflowing.
        Neither can bf16 sums that a TP sum follows, since those must wait for it in fp32.
        """
        spec, dtype = self.spec, self.spec.reduce_dtype
        if not (spec.views_allowed and self.native) or dtype == torch.float16:
            return False
        if spec.replicas is not None and self.later[0].collective.choice.name != "native":
            return False
        return dtype == spec.sum_dtype or len(self.later) == (spec.replicas is not None)

    def divisor(self, stage: Stage, divide_factor: float | None) -> float:
        """For `stage`'s last sum. In all, the sum is divided by the factor or else the DP ranks."""
        planned = stage.collective.hops[-1].divisor
        if divide_factor is None or not stage.divides:
            return planned
        return planned * divide_factor / self.spec.data_ranks

    def tp_scatter(self, axis: Axis, slots: Sequence[Slot], wide: bool) -> CollectivePlan:
        """For the gradients at hand. Only TP peers take part, and they share their placements."""
        dtype = self.spec.sum_dtype if wide else self.inputs.dtype
        summed = torch.promote_types(dtype, torch.float32)
        request = Request(axis, slots, "reduce-scatter", dtype, summed, exact=True, lane="scatter")
        return plan_collective(self.spec.policy, request)


def plan_bucket(spec: BucketSpec, inputs: Inputs) -> BucketPlan:
    """Plan each stage, and share the division out among them."""
    axis, replicas, grads = spec.axis, spec.replicas, spec.grads
    for grad in grads:
        if any(marked.overlaps(each) for marked in grad.marked for each in spec.data_axes):
            raise ValueError(
                f"mark_partial: the mesh given for {grad.name} overlaps the data-parallel "
                "mesh. Pass the tensor-parallel mesh alone, such as mesh['tp']."
            )
    gathers, divisor = spec.op == "all-reduce", spec.data_ranks
    slots = [grad.slot._replace(dim=None) if gathers else grad.slot for grad in grads]
    slots += [Slot((length,), None, "the flags") for length in spec.flags]
    shapes = [slot.shard_shape(axis.size, axis.rank) for slot in slots]
    flags = range(len(grads), len(slots))
    first = divisor if replicas is None else predivide_factor(spec.reduce_dtype, axis.size)

    def all_reduce(over: Axis, members: list[int], dtype: torch.dtype, divisor: float) -> Stage:
        parts = [Slot(shapes[index], None, slots[index].name) for index in members]
        exact = over is not replicas
        request = Request(over, parts, "all-reduce", dtype, dtype, divisor, exact, lane="sum")
        return Stage(plan_collective(spec.policy, request), members, divides=over is replicas)

    later = []
    if replicas is not None:
        later.append(all_reduce(replicas, [*range(len(slots))], spec.reduce_dtype, divisor / first))
    model_axes = model_axes_of(grads)
    for each in dict.fromkeys([*model_axes, *spec.flag_axes]):
        members = [index for index, grad in enumerate(grads) if each in grad.summed_over]
        if members or each in spec.flag_axes:
            later.append(all_reduce(each, [*members, *flags], spec.sum_dtype, 1))
    unfinished: dict[int, Stage | None] = {
        index: stage for stage in later for index in stage.members if index is not None
    }

    # Sums that are not final stay wide, so that how they were sent leaves no trace.
    summed = (
        spec.sum_dtype if gathers and any(i not in flags for i in unfinished) else spec.reduce_dtype
    )
    given = spec.sum_dtype if axis.size == 1 and model_axes else inputs.dtype
    request = Request(axis, slots, spec.op, given, summed, first, accumulates=spec.accumulates)
    data = _data_stage(spec.policy, request, inputs.wider)
    data = [stage._replace(divides=replicas is None) for stage in data]
    return BucketPlan(spec, inputs, shapes, data, later, unfinished | dict.fromkeys(flags))


def _data_stage(policy: ReducePolicy, request: Request, wider: Collection[int]) -> list[Stage]:
    """One collective, or two if the `wider` inputs would make all the others travel wide."""
    everything = range(len(request.slots))

    def stage(kept: Collection[int], dtype: torch.dtype, lane: str = request.lane) -> Stage:
        members = [index if index in kept else None for index in everything]
        slots = [Slot((0,)) if index is None else request.slots[index] for index in members]
        part = request._replace(slots=slots, input_dtype=dtype, lane=lane)
        return Stage(plan_collective(policy, part), members)

    narrow = stage(set(everything).difference(wider), request.input_dtype)
    if not wider:
        return [narrow]
    whole = stage(everything, request.reduce_dtype)
    saves = narrow.collective.hops[0].wire.bits < whole.collective.hops[0].wire.bits
    # Sums that are held in a host keep their layout, whatever the wire of a later microbatch.
    if (saves and request.axis.size > 1) or request.accumulates:
        return [narrow, stage(wider, request.reduce_dtype, "wider")]
    return [whole]
