"""One FSDP group's reductions on FSDP2's streams.

    compute stream          resolve, pack
    reduce-scatter stream   TP scatter, DP stage, TP sum, .grad
    all-reduce stream       with HSDP or a hook: everything after the DP stage

The compute stream waits for earlier modules' reductions, to reuse their memory, and at the end.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._comm.streams import CommStream
from .._plan.spec import model_axes_of
from .._reduce.bucket import Bucket
from .._reduce.reduction import Reduction
from .._reduce.writer import GradWriter
from .._torch import capture
from .._torch.autograd import profiled
from .._torch.fsdp_group import ParamGroup, Settings
from .._torch.fsdp_param import ShardedParam
from .host_sums import HostSums
from .precision import Precision
from .root import RootState
from .targets import Targets


class _Unused(NamedTuple):
    """Parameters that this rank had no gradient for. The flags say whether another rank had."""

    indices: list[int]
    reduction: Reduction
    targets: Targets


class Schedule:
    """Issues the reductions of `params`, which fill `bucket`, and knows when they are done."""

    def __init__(
        self, group: ParamGroup, bucket: Bucket, params: Sequence[ShardedParam], writer: GradWriter
    ) -> None:
        self.bucket, self.params = bucket, params
        self.partial: Reduction | None = None  # HSDP: its sums await their all-reduce
        self.host_sums = HostSums(bucket.spec) if bucket.spec.accumulates else None
        self._group, self._root, self._writer = group, RootState.of(group), writer
        self._precision = Precision(params)
        self._axes = [*bucket.spec.data_axes, *model_axes_of(bucket.spec.grads)]
        self._unused: _Unused | None = None
        self._done: torch.Event | None = None  # after the last reduction
        self._offloading = False

    def reduce(self, accumulated: bool, settings: Settings) -> Reduction:
        """Take the group's gradients, and issue all the work that `settings` ask for now."""
        root, factor = self._root, settings.divide_factor
        self.resolve_unused()
        reduction, present = self._pack(accumulated, settings)
        with root.stream.following():
            if self.host_sums is not None:
                self.host_sums.add(reduction)
                if not settings.reduce:
                    root.inputs.hold(reduction.release())
                    return reduction
                self.host_sums.forget()
            if self.bucket.spec.replicas is not None and not settings.all_reduce:
                reduction.reduce_data((), (), factor, self.partial)
                root.inputs.hold(reduction.release())
                self.partial = reduction
                return reduction
            shapes, device = reduction.plan.shapes, self._group.device
            targets = Targets(self.params, shapes, self._precision, device, root.create_graph)
            flat, tensors, adds = None, targets.tensors, targets.accumulate
            if settings.hook is not None:
                flat, tensors = targets.for_hook(self.bucket.spec.reduce_dtype)
                adds = [False] * len(tensors)
            reduction.reduce_data(tensors, adds, factor, self.partial)
            root.inputs.hold(reduction.release())
            self.partial = None

            switches = self.bucket.spec.replicas is not None or settings.hook is not None
            second = CommStream(device, self._group.side_streams()[1]) if switches else None
            with second.following() if second else contextlib.nullcontext():
                reduction.reduce_rest(tensors, adds, factor)
                if settings.hook is not None and flat is not None:
                    targets.run_hook(settings.hook, flat, tensors)
                # A hook may bring in gradients from ranks that the flags know nothing about.
                everyone = settings.fill_unused or settings.hook is not None
                self._write(reduction, targets, [True] * len(present) if everyone else present)
                self._done = root.results.hold(
                    (reduction, flat, tensors, targets) if second else None
                )
        return reduction

    def resolve_unused(self) -> None:
        """Write what only other ranks had. The one host synchronisation, on this rank alone."""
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
        self.partial = self._unused = None
        if self.host_sums is not None:
            self.host_sums.forget()

    def _pack(self, accumulated: bool, settings: Settings) -> tuple[Reduction, list[bool]]:
        bucket, stepper = self.bucket, self._writer.stepper
        gradients = [param.gradient() for param in self.params]
        present = [gradient is not None for gradient in gradients]
        if self.params[0].offloaded:
            capture.refuse("CPU offload", "Remove offload_policy, or run the step eagerly.")
        if stepper is not None and settings.reduce:
            stepper.admit([param.parameter for param in itertools.compress(self.params, present)])
        if not bucket.agreed:
            bucket.agree(gradients, bucket.spec.data_axes)
        reduction = Reduction(bucket, gradients)
        inputs = self._precision.inputs(gradients, accumulated, self._axes)
        self._precision.warn_of_rounding(gradients, bucket.plan(inputs))
        self._root.make_room(self._group, settings.buffers)
        if self.host_sums is None:
            reduction.pack(inputs, [present])
        else:
            present = self.host_sums.pack(reduction, inputs, present, settings.reduce)
        for param in self.params:
            param.drop_gradient()
        return reduction, present

    def _write(self, reduction: Reduction, targets: Targets, present: list[bool]) -> None:
        with profiled("deliver"):
            targets.write(itertools.compress(range(len(present)), present), self._writer)
        self._offloading |= targets.offloading
        absent = [index for index, here in enumerate(present) if not here]
        if unused := [i for i in absent if targets.depends_on_presence(i, self._writer)]:
            self._unused = _Unused(unused, reduction, targets)
