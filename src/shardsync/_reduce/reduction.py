"""One bucket in one backward, from autograd's gradients to the targets."""

import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec

import torch
from torch.distributed.tensor import DTensor

from shardsync_kernels.torch_ops import holds_nonfinite

from .._plan.bucket import Inputs, Stage
from .._torch.autograd import profiled
from . import local
from .bucket import Bucket
from .tp_scatter import tp_scatter

_P = ParamSpec("_P")
Targets = Sequence[torch.Tensor]


class Progress(enum.Enum):
    """Where a `Reduction` stands. It passes through these in order, unless it fails."""

    FILLING = enum.auto()  # it has the gradients, and has copied none
    IN_FLIGHT = enum.auto()  # packed
    PARTIAL = enum.auto()  # summed over the first data-parallel axis
    DONE = enum.auto()
    FAILED = enum.auto()


def _advances(
    before: Progress,
) -> Callable[
    [Callable[Concatenate["Reduction", _P], None]], Callable[Concatenate["Reduction", _P], None]
]:
    """For the method that takes a reduction from `before` to the next state, or else to FAILED."""
    after, failed = Progress(before.value + 1), Progress.FAILED

    def decorate(
        method: Callable[Concatenate["Reduction", _P], None],
    ) -> Callable[Concatenate["Reduction", _P], None]:
        @functools.wraps(method)
        def advance(self: "Reduction", /, *args: _P.args, **kwargs: _P.kwargs) -> None:
            assert self.progress is before, (
                f"{method.__name__} on a reduction that is {self.progress}"
            )
            self.progress = failed
            method(self, *args, **kwargs)
            self.progress = after

        return advance

    return decorate


class Reduction:
    """Takes `gradients` through the stages of `bucket`'s plan. A missing one counts as zeros.

    Make it on the stream that produced them. Then `pack`, `reduce_data` and `reduce_rest` may each
    run on a later stream. Hold it for as long as any of those may still be at work.
    """

    def __init__(self, bucket: Bucket, gradients: Sequence[torch.Tensor | None]) -> None:
        self.bucket, self.progress = bucket, Progress.FILLING
        self.tensors = list(gradients)  # plain and local, and from `pack` on followed by the flags
        self.watch: torch.Tensor | None = None  # for each tensor: this rank's held an inf or NaN
        self.sums: dict[
            int, torch.Tensor
        ] = {}  # the flags, and what later stages have yet to finish
        self._preparations: dict[int, local.Preparation] = {}
        self._rows: list[torch.Tensor] = []
        self._host_sums: Sequence[torch.Tensor] = ()
        with profiled("resolve"):
            self._resolve()

    @_advances(Progress.FILLING)
    def pack(self, inputs: Inputs, flags: Sequence[Sequence[bool]]) -> None:
        """Copy the gradients and `flags` into rows, unless a TP scatter must come first."""
        bucket, device = self.bucket, self.bucket.resources.device
        self.plan, bucket.inputs, bucket.tp_scatters = bucket.plan(inputs), inputs, []
        self._own_flags = flags
        self.tensors += [f.encode(own, inputs.dtype, device) for f, own in zip(bucket.flags, flags)]
        if bucket.spec.policy.watch:
            self.watch = torch.zeros(len(self.tensors), dtype=torch.uint8, device=device)
        if not any(each.steps for each in self._preparations.values()):
            self._pack(self.tensors)
            self.tensors = []

    def sum_in_host(self, earlier: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The TP scatter and the DP stage's first hop, whose sums are added to `earlier` ones.

        Gives the sums, which `reduce_data` would go on from.
        """
        assert self.progress is Progress.IN_FLIGHT and not self._host_sums
        self._scatter()
        self._host_sums = [
            self.bucket.collective(stage.collective).accumulate(rows, sums)
            for stage, rows, sums in itertools.zip_longest(self.plan.data, self._rows, earlier)
        ]
        return self._host_sums

    @_advances(Progress.IN_FLIGHT)
    def reduce_data(
        self,
        targets: Targets,
        accumulate: Sequence[bool],
        divide_factor: float | None = None,
        earlier: "Reduction | None" = None,
    ) -> None:
        """The TP scatter and the DP stage. Fills the targets that need no later stage.

        The other sums are added to those of `earlier`, a reduction that was left PARTIAL.
        """
        plan, device = self.plan, self.bucket.resources.device
        self._scatter()
        self.sums = earlier.sums if earlier else {
            index: torch.empty(size=plan.shapes[index], dtype=plan.spec.sum_dtype, device=device)
            for index in plan.unfinished
        }  # fmt: skip
        outputs = [*targets, *[self._rows[0]] * (len(plan.shapes) - len(targets))]
        adding = [*accumulate, *[False] * (len(plan.shapes) - len(accumulate))]
        for index, tensor in self.sums.items():
            outputs[index], adding[index] = tensor, earlier is not None
        for stage, rows in zip(plan.data, self._host_sums or self._rows):
            picked = outputs if len(plan.data) == 1 else _pick(stage, outputs, rows.new_empty(0))
            collective = self.bucket.collective(stage.collective)
            finish = collective.finish_sums if self._host_sums else collective.finish
            finish(rows, picked, adding, plan.divisor(stage, divide_factor))
        self._host_sums = ()

    @_advances(Progress.PARTIAL)
    def reduce_rest(
        self, targets: Targets, accumulate: Sequence[bool], divide_factor: float | None = None
    ) -> None:
        """The all-reduce over replicas and the TP sums. Fills the remaining targets."""
        for stage in self.plan.later:
            members = [
                (i, self.plan.unfinished[i] is stage) for i in stage.members if i is not None
            ]
            collective = self.bucket.collective(stage.collective)
            collective.finish(
                collective.pack([self.sums[index] for index, _ in members]),
                [targets[index] if last else self.sums[index] for index, last in members],
                [last and accumulate[index] for index, last in members],
                self.plan.divisor(stage, divide_factor),
            )

    def run(self, flags: Sequence[Sequence[bool]], targets: Targets) -> None:
        """Every stage at once, overwriting `targets`. Only the summed flags are kept."""
        adding, count = [False] * len(targets), len(targets)
        with profiled("bucket", self.bucket.spec.grads[0].name if targets else "flags"):
            self.pack(self.bucket.inputs, flags)
            self.reduce_data(targets, adding)
            self.reduce_rest(targets, adding)
        self.release()
        self.sums = {index: summed for index, summed in self.sums.items() if index >= count}

    def release(self) -> tuple[object, ...]:
        """Give up the inputs and the rows, for the caller to hold while a stream reads them."""
        held, self.tensors, self._rows = (self.tensors, self._rows), [], []
        return held

    def summed_flags(self, vector: int) -> torch.Tensor:
        return self.sums[len(self.bucket.spec.grads) + vector]

    def present_anywhere(self) -> Sequence[bool]:
        """For each presence flag, whether any rank set it. May synchronise the host."""
        return self.bucket.flags[0].anywhere(self._own_flags[0], self.summed_flags(0))

    def _resolve(self) -> None:
        """Check every gradient before any is touched, since redistributing one is a collective."""
        specs, tensors = self.bucket.spec.grads, self.tensors
        unready = local.unready(specs, tensors)
        for index in unready:
            if (gradient := tensors[index]) is not None:
                local.check(specs[index], gradient)
        for index in unready:
            spec, gradient = specs[index], tensors[index]
            if isinstance(gradient, DTensor):
                self.bucket.placements[index] = gradient.placements
            tensors[index], preparation = local.localize(spec, gradient)
            if preparation is not local.NONE and preparation != local.NONE:
                self._preparations[index] = preparation

    def _scatter(self) -> None:
        if not self._rows:
            self._pack(tp_scatter(self.bucket, self.plan, self.tensors, self._preparations))

    def _pack(self, scattered: list[torch.Tensor | None]) -> None:
        tensors, plan = list(scattered), self.plan
        for index, (_, divisor, contributes) in self._preparations.items():
            if not contributes:
                tensors[index] = None
            elif divisor != 1 and (tensor := tensors[index]) is not None:
                tensors[index] = tensor.to(plan.spec.sum_dtype) / divisor
        for stage in plan.data:
            picked = tensors if len(plan.data) == 1 else _pick(stage, tensors, None)
            self._rows.append(self.bucket.collective(stage.collective).pack(picked, self.watch))
        for index, preparation in self._preparations.items() if self.watch is not None else ():
            if preparation.steps and (own := self.tensors[index]) is not None:
                self.watch[index] = holds_nonfinite(own)  # type: ignore[index]  # pack saw the peers' too


def _pick(stage: Stage, tensors: Sequence[torch.Tensor | None], blank: torch.Tensor | None) -> list:
    return [blank if index is None else tensors[index] for index in stage.members]
