"""One FSDP group's reductions on FSDP2's streams.

    compute stream          resolve, pack
    reduce-scatter stream   TP scatter, DP stage, TP sum, .grad
    all-reduce stream       with HSDP or a hook: everything after the DP stage

The compute stream waits for earlier modules' reductions, to reuse their memory, and at the end.
"""

import enum
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .._comm.streams import CommStream
from .._plan.bucket import Inputs
from .._plan.policy import ReducePolicy
from .._plan.spec import model_axes_of
from .._reduce.bucket import Bucket
from .._reduce.reduction import Reduction
from .._reduce.writer import GradWriter
from .._torch import capture
from .._torch.autograd import profiled
from .._torch.fsdp_group import ParamGroup, Settings
from .._torch.fsdp_param import ShardedParam
from .host_sums import HostSums
from .microbatches import MicrobatchPoll
from .precision import Precision
from .root import RootState
from .targets import Targets


class Held(enum.Enum):
    """Why a gradient has been summed over some of the ranks, and is waiting for the rest."""

    IN_HOST = enum.auto()
    FOR_REPLICAS = enum.auto()

    @property
    def setting(self) -> str:
        """The user's setting that causes this, for an error message."""
        return "accumulate='host'" if self is Held.IN_HOST else "set_requires_all_reduce(False)"


class _Unused(NamedTuple):
    """The parameters that this rank had no gradient for.

    The presence flags of `reduction` will say whether another rank had one.
    """

    indices: list[int]
    reduction: Reduction
    targets: Targets


class Schedule:
    """Issues the reductions of `params`, which fill `bucket`, and knows when they are done."""

    def __init__(
        self,
        group: ParamGroup,
        bucket: Bucket,
        params: Sequence[ShardedParam],
        writer: GradWriter,
        is_accumulating: Callable[[ParamGroup], bool],
    ) -> None:
        self.bucket, self.params, spec = bucket, params, bucket.spec
        self.held: Held | None = None
        self.absent: set[str] = set()  # the parameters for which this rank has ever had no gradient
        # Under HSDP, the reduction whose all-reduce over the replicas has been held back.
        self._partial: Reduction | None = None
        self._host_sums = HostSums(spec) if spec.accumulates else None
        self._group, self._root, self._writer = group, RootState.of(group), writer
        self._precision = precision = Precision(params)
        self._model_axes = model_axes_of(spec.grads)
        self._unused: _Unused | None = None
        self._done: torch.Event | None = None  # after the last reduction
        self._offloading = False  # a copy to the host may still be under way
        # The backend's own reduction takes the reduce dtype, whatever the gradients have.
        native = any(bucket.plan(inputs).native for inputs in precision.expected())
        self._narrows, self._poll = precision.can_narrow and not native, None
        if self._narrows and spec.axis.size > 1 and not spec.accumulates:
            polls, key = self._root.polls, (spec.axis.parent, spec.policy)
            if key not in polls:
                polls[key] = MicrobatchPoll(
                    group.relatives(), is_accumulating, spec.axis, bucket.resources,
                    self._root.stream,
                )  # fmt: skip
            self._poll = polls[key]

    def reduce(self, accumulated: bool, settings: Settings) -> Reduction:
        """Take the group's gradients, and issue all the work that `settings` ask for now."""
        root, compute = self._root, self._group.streams.current_stream()
        if self._unused is not None:
            self.resolve_unused()
        reduction, present = self._pack(accumulated, settings)
        with root.stream.following(compute):
            self._send(reduction, present, settings, compute)
        return reduction

    def _send(
        self, reduction: Reduction, present: list[bool], settings: Settings, compute: torch.Stream
    ) -> None:
        """Issue everything that follows packing. The reduce-scatter stream must be current."""
        root, side, replicas = self._root, self._root.stream.stream, self.bucket.spec.replicas
        assert side is not None
        if self._host_sums is not None:
            self._host_sums.add(reduction)
            if not settings.reduce:
                root.inputs.hold(reduction.release(), side, [compute])
                self.held = Held.IN_HOST
                return
            self._host_sums.forget()
        views, earlier = reduction.scatter(), self._partial
        if replicas is not None and not settings.all_reduce:
            reduction.reduce_data((), (), earlier)
            root.inputs.hold(reduction.release(), side, [compute])
            self._partial, self.held = reduction, Held.FOR_REPLICAS
            return
        targets = Targets(
            self.params, reduction.plan.shapes, self._precision, self._group.device,
            root.create_graph, None if settings.hook else views,
        )  # fmt: skip
        if settings.hook is not None:
            targets.stage_for_hook(self.bucket.spec.reduce_dtype)
            _warn_if_narrow(self.bucket.spec.policy)
        reduction.reduce_data(*targets.outputs, earlier)
        root.inputs.hold(reduction.release(), side, [compute])
        self._partial = self.held = None
        if replicas is None and settings.hook is None:
            self._finish(reduction, targets, present, settings)
            self._done = root.results.hold(reduction.row, side, [compute])
            return
        second = CommStream(self._group.device, self._group.side_streams()[1])
        assert second.stream is not None
        with second.following(side):
            self._finish(reduction, targets, present, settings)
            self._done = root.results.hold((reduction, targets), second.stream, [compute, side])

    def resolve_unused(self) -> None:
        """Set `.grad` for the parameters that only other ranks used.

        It reads the presence flags, which synchronises the host. A rank that had every gradient
        does not need to.
        """
        if self._unused is not None:
            (indices, reduction, targets), self._unused = self._unused, None
            compute = self._group.streams.current_stream()
            compute.wait_event(self._done)
            anywhere = reduction.present_anywhere()
            targets.write([index for index in indices if anywhere[index]], self._writer)
            if targets.offloading:
                self._done, self._offloading = compute.record_event(), True

    def wait(self) -> None:
        """Make `.grad` safe to read on the compute stream, or if offloaded on the host."""
        self.resolve_unused()
        self._root.wait()
        if self._offloading and self._done is not None:
            self._done.synchronize()
        self._offloading = False

    def forget(self) -> None:
        """Drop the sums that are held, and the gradients that only other ranks had."""
        self._partial = self._unused = self.held = None
        if self._host_sums is not None:
            self._host_sums.forget()

    def _pack(self, accumulated: bool, settings: Settings) -> tuple[Reduction, list[bool]]:
        """Pack the gradients and free them. Returns the reduction, and which ones this rank had."""
        bucket, stepper, precision = self.bucket, self._writer.stepper, self._precision
        gradients = [param.gradient() for param in self.params]
        present = [gradient is not None for gradient in gradients]
        if self.params[0].offloaded:
            capture.refuse("CPU offload", "Remove offload_policy, or run the step eagerly.")
        if stepper is not None and settings.reduce:
            stepper.admit([param.parameter for param in itertools.compress(self.params, present)])
        if not bucket.agreed:
            bucket.agree(gradients, bucket.spec.data_axes)
        reduction = Reduction(bucket, gradients)
        if precision.has_untyped:
            precision.settle_stored_dtype(gradients, [*bucket.spec.data_axes, *self._model_axes])
        inputs = self._inputs(gradients, accumulated) if self._narrows else precision.wide
        self._root.make_room(self._group, settings.buffers)
        if self._host_sums is None:
            reduction.pack(inputs, [present], settings.divide_factor)
        else:
            present = self._host_sums.pack(reduction, inputs, present, settings)
        for param in self.params:
            param.drop_gradient()
        return reduction, present

    def _inputs(self, gradients: Sequence[torch.Tensor | None], accumulated: bool) -> Inputs:
        """The narrowest dtypes that lose nothing of any rank's gradients."""
        precision = self._precision
        if self._poll is not None:
            accumulated = self._poll.anywhere(self._group, self._root.passes)
        if accumulated:
            return precision.wide
        # Other replicas are left out. They share no message with this one before the all-reduce.
        inputs = precision.narrowest(gradients, [self.bucket.spec.axis, *self._model_axes])
        precision.warn_of_rounding(gradients, self.bucket.plan(inputs))
        return inputs

    def _finish(
        self, reduction: Reduction, targets: Targets, present: list[bool], settings: Settings
    ) -> None:
        """Run the stages after the DP stage and the user's all-reduce hook, and set `.grad`."""
        reduction.reduce_rest(*targets.outputs)
        if settings.hook is not None:
            targets.run_hook(settings.hook)
        # A hook may bring in gradients from ranks that the flags know nothing about.
        everyone = settings.fill_unused or settings.hook is not None or all(present)
        indices = range(len(present))
        with profiled("deliver"):
            targets.write(
                indices if everyone else itertools.compress(indices, present), self._writer
            )
        self._offloading |= targets.offloading
        absent = () if everyone else (index for index in indices if not present[index])
        if not everyone:
            self.absent.update(p.name for p, had in zip(self.params, present) if not had)
        if unused := [i for i in absent if targets.depends_on_presence(i, self._writer)]:
            self._unused = _Unused(unused, reduction, targets)


def _warn_if_narrow(policy: ReducePolicy) -> None:
    if policy.wire != "exact":
        warnings.warn(
            f"wire={policy.wire!r} narrows only shardsync's own messages. Whatever the hook from "
            "set_all_reduce_hook sends is not narrowed. To narrow the all-reduce between replicas, "
            "call shardsync.all_reduce in the hook, or shard over a two-dimensional mesh (HSDP) in "
            "place of the hook.",
            stacklevel=1,
        )
