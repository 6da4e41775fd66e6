"""One FSDP group's bucket on FSDP2's streams.

    compute stream          pack
    reduce-scatter stream   early TP steps, send, reduce, late TP sums, .grad
    all-reduce stream       with HSDP or a hook: everything after the first reduce

The compute stream waits only for earlier buckets, to reuse their memory, and at the end.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._core import capture
from .._core.bucket import Bucket, Packed
from .._core.engine import Stepper
from .._core.ranges import NOTHING, stage
from . import seam
from .delivery import Delivery
from .family import Family
from .precision import Precision


class _Undecided(NamedTuple):
    """Parameters this rank had no gradient for. The flags say whether another rank had."""

    delivery: Delivery
    indices: list[int]
    present: list[bool]
    flags: torch.Tensor


class Pipeline:
    def __init__(
        self, group: seam.Group, family: Family, bucket: Bucket, params: Sequence[seam.Param]
    ) -> None:
        self.group, self.family, self.bucket, self.params = group, family, bucket, params
        self.carry: dict[int, torch.Tensor] | None = None  # HSDP: sums awaiting their all-reduce
        self.stepper: Stepper | None = None
        self._precision = Precision(params)
        self._world = math.prod(axis.size for axis in bucket.data_axes)
        self._undecided: _Undecided | None = None
        self._done: Any = None  # the event after the last reduction
        self._offloading = False

    def reduce(self, accumulated: bool, settings: seam.Settings) -> None:
        streams, family = self.group.streams, self.family
        self.decide()
        packed, present = self._pack(accumulated, settings)
        first, second = self.group.side_streams()
        divisor = self._world if settings.divide_factor is None else settings.divide_factor

        first.wait_stream(streams.current_stream())
        with streams.stream(first):
            if self.bucket.replicas is not None and not settings.all_reduce:
                self.carry = self.bucket.reduce_first(packed, (), (), divisor, self.carry)
                family.messages.hold(first.record_event(), packed)
                return
            delivery = Delivery(
                self.params,
                self.bucket.shapes,
                self._precision,
                self.group.device,
                family.create_graph,
            )
            flat, targets, adds = None, delivery.targets, delivery.accumulate
            if settings.hook is not None:
                flat, targets = delivery.through_hook(self.bucket.reduce_dtype)
                adds = [False] * len(targets)
            carry = self.bucket.reduce_first(packed, targets, adds, divisor, self.carry)
            self.carry = None
            family.messages.hold(first.record_event(), packed)

            switches = self.bucket.replicas is not None or settings.hook is not None
            if switches:
                second.wait_stream(first)
            with streams.stream(second) if switches else NOTHING:
                flags = self.bucket.reduce_rest(carry, targets, adds, divisor)
                if settings.hook is not None and flat is not None:
                    delivery.run_hook(settings.hook, flat, targets)
                # A hook may bring in gradients from ranks that the flags know nothing about.
                everyone = settings.fill_unused or settings.hook is not None
                self._deliver(delivery, [True] * len(present) if everyone else present, flags)
                self._done = (second if switches else first).record_event()
        family.results.hold(self._done, (carry, flat, targets, delivery) if switches else None)

    def decide(self) -> None:
        """Deliver what only other ranks had. The one host synchronisation, on this rank alone."""
        if self._undecided is not None:
            (delivery, indices, present, flags), self._undecided = self._undecided, None
            self.group.streams.current_stream().wait_event(self._done)
            anywhere = self.bucket.presence.anywhere(present, flags)
            delivery.deliver([index for index in indices if anywhere[index]], self.stepper)
            if delivery.offloading:
                self._done = self.group.streams.current_stream().record_event()
                self._offloading = True

    def settle(self) -> None:
        """Make `.grad` safe to read on the compute stream, or if offloaded on the host."""
        self.decide()
        self.family.messages.release()
        self.family.results.release()
        if self._offloading and self._done is not None:
            self._done.synchronize()
        self._offloading = False

    def forget(self) -> None:
        self.carry = self._undecided = None

    def _pack(self, accumulated: bool, settings: seam.Settings) -> tuple[Packed, list[bool]]:
        bucket = self.bucket
        gradients = [param.gradient() for param in self.params]
        present = [gradient is not None for gradient in gradients]
        bucket.check(gradients)
        if self.params[0].offloaded:
            capture.refuse("CPU offload", "Remove offload_policy, or run the step eagerly.")
        if self.stepper is not None:
            self.stepper.admit([p.sharded for p, here in zip(self.params, present) if here])
        if not bucket.learned:
            bucket.learn(gradients)
        local = bucket.localize(gradients)
        axes = [*bucket.data_axes, *bucket.model_axes]
        inputs = self._precision.inputs(gradients, accumulated, axes)
        self.family.make_room(self.group, settings.buffers)
        packed = bucket.pack(local, present, inputs)
        for param in self.params:
            param.drop_gradient()
        return packed, present

    def _deliver(self, delivery: Delivery, present: list[bool], flags: torch.Tensor) -> None:
        with stage("deliver"):
            delivery.deliver(itertools.compress(range(len(present)), present), self.stepper)
        self._offloading |= delivery.offloading
        if all(present):
            return
        absent = [index for index, here in enumerate(present) if not here]
        if undecided := [index for index in absent if delivery.matters(index, self.stepper)]:
            self._undecided = _Undecided(delivery, undecided, present, flags)
