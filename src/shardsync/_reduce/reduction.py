"""One bucket in one backward, from autograd's gradients to the targets."""

import enum
import itertools
from collections.abc import Sequence

import torch
from torch.distributed.tensor import DTensor

from .._comm.algorithms import Packed
from .._plan.bucket import Inputs, Stage
from .._torch.autograd import profiled
from . import local
from .bucket import Bucket
from .row import ResultRow
from .tp_scatter import tp_scatter
from .watched import Watched

Targets = Sequence[torch.Tensor]


class Progress(enum.Enum):
    """Where a `Reduction` stands. It passes through these in order."""

    FILLING = enum.auto()  # it has the gradients, and has copied none
    IN_FLIGHT = enum.auto()  # they are packed
    PARTIAL = enum.auto()  # they are summed over the first data-parallel axis
    DONE = enum.auto()


_FILLING, _IN_FLIGHT, _PARTIAL, _DONE = Progress  # quicker to look up than an enum's attributes


class Reduction:
    """Takes `gradients` through the stages of `bucket`'s plan. A missing one counts as zeros.

    Make it on the stream that produced them. Then `pack`, `reduce_data` and `reduce_rest` may each
    run on a later stream. Hold it for as long as any of those may still be at work. `ready`
    says that the caller has found all gradients to be plain tensors that need no resolving.
    """

    def __init__(
        self, bucket: Bucket, gradients: Sequence[torch.Tensor | None], ready: bool = False
    ) -> None:
        self.bucket, self.progress = bucket, _FILLING
        self.tensors = list(gradients)  # plain and local, and from `pack` on followed by the flags
        self.watched = Watched(bucket.spec) if bucket.spec.policy.watch else None
        # By a tensor's index: the summed flags, and the sums that later stages have yet to finish.
        self.sums: dict[int, torch.Tensor] = {}
        self.row: ResultRow | None = None  # if the plan keeps the sums in one row
        self._at_once = False  # `run` is taking it through every stage
        self._preparations: dict[int, local.Preparation] = {}
        self._packed: list[Packed] = []  # one for each collective of the DP stage
        self._host_sums: Sequence[torch.Tensor] = ()
        with profiled("resolve"):
            if not ready and (unready := local.unready(bucket.spec.grads, self.tensors)):
                self._resolve(unready)

    def pack(
        self, inputs: Inputs, flags: Sequence[Sequence[bool]], divide_factor: float | None = None
    ) -> None:
        """Copy the gradients and `flags` into rows, unless a TP scatter must come first.

        The sum will be divided by `divide_factor`, or by default by the data-parallel ranks.
        """
        assert self.progress is _FILLING
        bucket, device = self.bucket, self.bucket.resources.device
        self.plan, bucket.inputs, bucket.tp_scatters = bucket.plan(inputs), inputs, []
        self._own_flags, self._divide_factor = flags, divide_factor
        self.tensors += [f.encode(own, inputs.dtype, device) for f, own in zip(bucket.flags, flags)]
        if not (self._preparations and any(each.steps for each in self._preparations.values())):
            self._pack(self.tensors)
            self.tensors = []
        self.progress = _IN_FLIGHT

    def scatter(self) -> Sequence[torch.Tensor] | None:
        """The TP scatter, if one is due. Call it, or `sum_in_host`, before `reduce_data`.

        If the sums will stay in one row, it returns their views, which can serve as the targets.
        """
        if not self._packed:
            self._pack(tp_scatter(self.bucket, self.plan, self.tensors, self._preparations))
        if not self.plan.in_row:
            return None
        self.row = ResultRow(self.bucket, self.plan, self._packed[0])
        return self.row.views[: len(self.bucket.spec.grads)]

    def sum_in_host(self, earlier: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The TP scatter and the DP stage's first hop, whose sums are added to `earlier` ones.

        Returns the sums, which `reduce_data` would go on from.
        """
        assert self.progress is _IN_FLIGHT and not self._host_sums
        self.scatter()
        self._host_sums = [
            self.bucket.collective(stage.collective).accumulate(packed, sums)
            for stage, packed, sums in itertools.zip_longest(self.plan.data, self._packed, earlier)
        ]
        return self._host_sums

    def reduce_data(
        self, targets: Targets, accumulate: Sequence[bool], earlier: "Reduction | None" = None
    ) -> None:
        """The DP stage. It fills the targets that need no later stage, unless there is a `row`.

        The other sums are added to those of `earlier`, a reduction that was left PARTIAL.
        """
        assert self.progress is _IN_FLIGHT
        plan, device = self.plan, self.bucket.resources.device
        if self.row is not None:
            self.row.sum_shards(self._packed[0], earlier.row if earlier else None)
            self.sums = {index: self.row.views[index] for index in plan.unfinished}
            self.progress = _PARTIAL
            return
        self.sums = earlier.sums if earlier else {
            index: torch.empty(size=plan.shapes[index], dtype=plan.spec.sum_dtype, device=device)
            for index in plan.unfinished
        }  # fmt: skip
        # The places that `targets` does not fill are all among the unfinished.
        outputs: list = [*targets, *[None] * (len(plan.shapes) - len(targets))]
        adding = [*accumulate, *[False] * (len(plan.shapes) - len(accumulate))]
        for index, tensor in self.sums.items():
            outputs[index], adding[index] = tensor, earlier is not None
        for number, stage in enumerate(plan.data):
            picked = outputs
            if len(plan.data) > 1:
                picked = _pick(stage, outputs, torch.empty(0, device=device))
            collective = self.bucket.collective(stage.collective)
            divisor = plan.divisor(stage, self._divide_factor)
            if self._host_sums:
                collective.finish_sums(self._host_sums[number], picked, adding, divisor)
            else:
                collective.finish(self._packed[number], picked, adding, divisor)
        self._host_sums, self.progress = (), _PARTIAL

    def reduce_rest(self, targets: Targets, accumulate: Sequence[bool]) -> None:
        """The all-reduce over replicas and the TP sums. Fills the remaining targets."""
        assert self.progress is _PARTIAL
        plan, row, stages = self.plan, self.row, self.plan.later
        if row is not None and plan.spec.replicas is not None:
            row.sum_replicas()
            stages = stages[1:]
        for stage in stages:
            # A tensor's last stage writes its target. The others write its sum back in place.
            members = [
                (index, row is None and plan.unfinished[index] is stage)
                for index in stage.members
                if index is not None
            ]
            collective = self.bucket.collective(stage.collective)
            collective.finish(
                collective.pack([self.sums[index] for index, _ in members]),
                [targets[index] if last else self.sums[index] for index, last in members],
                [last and accumulate[index] for index, last in members],
                plan.divisor(stage, self._divide_factor),
            )
        if row is not None:
            row.write(targets, accumulate)
        self.progress = _DONE

    def run(self, flags: Sequence[Sequence[bool]], targets: Targets) -> None:
        """Every stage at once, overwriting `targets`. Only the summed flags are kept."""
        adding, count, self._at_once = [False] * len(targets), len(targets), True
        with profiled("bucket", self.bucket.spec.grads[0].name if targets else "flags"):
            self.pack(self.bucket.inputs, flags)
            self.scatter()
            self.reduce_data(targets, adding)
            self.reduce_rest(targets, adding)
        self.release()
        self.sums = {index: summed for index, summed in self.sums.items() if index >= count}

    def release(self) -> tuple[object, ...]:
        """Give up the inputs and the rows, for the caller to hold while a stream reads them."""
        held, self.tensors, self._packed = (self.tensors, self._packed), [], []
        return held

    def summed_flags(self, vector: int) -> torch.Tensor:
        return self.sums[len(self.bucket.spec.grads) + vector]

    def present_anywhere(self) -> Sequence[bool]:
        """For each presence flag, whether any rank set it. May synchronise the host."""
        return self.bucket.flags[0].anywhere(self._own_flags[0], self.summed_flags(0))

    def _resolve(self, unready: list[int]) -> None:
        """Check every gradient before any is touched, since redistributing one is a collective."""
        specs, tensors = self.bucket.spec.grads, self.tensors
        for index in unready:
            if (gradient := tensors[index]) is not None:
                local.check(specs[index], gradient)
        if self.watched is not None:
            self.watched.before_resolving({i: t for i in unready if (t := tensors[i]) is not None})
        for index in unready:
            spec, gradient = specs[index], tensors[index]
            if isinstance(gradient, DTensor):
                self.bucket.placements[index] = gradient.placements
            tensors[index], preparation = local.localize(spec, gradient)
            if preparation is not local.NONE and preparation != local.NONE:
                self._preparations[index] = preparation

    def _pack(self, scattered: list[torch.Tensor | None]) -> None:
        tensors, plan = list(scattered), self.plan
        for index, (_, divisor, contributes) in self._preparations.items():
            if not contributes:
                tensors[index] = None
            elif divisor != 1 and (tensor := tensors[index]) is not None:
                tensors[index] = tensor.to(plan.spec.sum_dtype) / divisor
        # Sums that stay in their row get no kernel after the backend's, so pack divides for them.
        scale = 1 / (self._divide_factor or plan.spec.data_ranks) if plan.in_row else None
        lasting = plan.in_row and plan.spec.op == "all-reduce"
        watch = None if self.watched is None else self.watched.for_pack(len(tensors))
        for stage in plan.data:
            picked = tensors if len(plan.data) == 1 else _pick(stage, tensors, None)
            collective = self.bucket.collective(stage.collective)
            self._packed.append(collective.pack(picked, watch, scale, lasting, self._at_once))


def _pick(stage: Stage, tensors: Sequence[torch.Tensor | None], blank: torch.Tensor | None) -> list:
    return [blank if index is None else tensors[index] for index in stage.members]
