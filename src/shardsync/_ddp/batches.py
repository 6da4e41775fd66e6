"""Dividing parameters into buckets, and sending one through the pipeline."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from .._core.axis import Axis
from .._core.bucket import Bucket, Inputs
from .._core.context import Context
from .._core.entry import Local
from .._core.presence import Presence
from .._core.ranges import stage
from .lane import Lane
from .member import Member, unwritable

Gradients = Sequence[torch.Tensor | None]


class Flight(NamedTuple):
    """A reduction under way. Its result is each member's local mean, or `None` if no rank had one.

    `early` gives, without blocking, the results that need no flags, or nothing if they are not in.
    """

    result: Callable[[], Gradients]
    early: Callable[[], Gradients | None] = lambda: None
    shared: dict[int, torch.Tensor] | None = None  # gradients to copy into once backward has ended


class Batch:
    def __init__(self, members: list[Member], context: Context, axis: Axis) -> None:
        self.members, self.axis = members, axis
        self.dtype = members[0].dtype
        entries = [member.entry for member in members]
        self.bucket = Bucket(context, entries, self.dtype, axis, gathers=True)
        self._parameters = [member.parameter for member in members]
        self._special = {index for index, member in enumerate(members) if not member.plain}
        self._idle = axis.size == 1 and not self.bucket.model_axes and not context.policy.watch

    def connect(self) -> None:
        self.bucket.connect([Inputs(self.dtype)])

    def rehearse(self, lane: Lane, present: list[bool]) -> None:
        """Reduce zeros, so that the first real reduction has nothing to upload, load or connect."""
        local = self.bucket.localize([None] * len(self.members))
        targets = [member.destination(None)[1] for member in self.members]
        flags = lane.submit(functools.partial(self._reduce, local, present, targets), True)
        lane.join()
        self.bucket.presence.anywhere(present, flags.result())  # a CUDA graph may need the answer

    def reduce_in_place(self) -> bool:
        """Turn every `.grad` into the mean where it lies, and wait for it, if all allow that.

        The messages are those of `launch`, so ranks need not agree on which of the two they use.
        """
        gradients: list[Any] = [parameter.grad for parameter in self._parameters]
        if self._special or self._idle or unwritable(gradients):
            return False
        with stage("bucket", self.members[0].name):
            self.bucket.average(gradients)
        return True

    def launch(
        self, gradients: Gradients, lane: Lane, frees_early: bool, may_block: bool
    ) -> Flight:
        if self._idle:
            kept = self.bucket.localize(gradients).tensors
            return Flight(lambda: kept, lambda: kept)

        means: list[Any] = list(gradients)
        targets, local, shared = means.copy(), Local(means.copy(), {}), {}
        with stage("resolve"):
            for index in sorted(self._special.union(unwritable(gradients))):
                member, gradient = self.members[index], gradients[index]
                means[index], targets[index] = member.destination(gradient)
                if means[index] is gradient:
                    local.tensors[index] = targets[index]
                    continue
                member.localize(local, index)
                lane.lend([local.tensors[index]])
                # One that has been added to in place is the user's own, and not autograd's view.
                dense = type(gradient) is torch.Tensor and gradient.layout is torch.strided
                if dense and gradient is not None and gradient._version:
                    shared[index] = gradient
        if frees_early:
            lane.lend(targets)
        present = [gradient is not None for gradient in gradients]
        flags = lane.submit(functools.partial(self._reduce, local, present, targets), may_block)
        return _flight(self.bucket.presence, flags, means, present, shared)

    def _reduce(
        self, local: Local, present: list[bool], targets: list[torch.Tensor]
    ) -> torch.Tensor:
        bucket, adds = self.bucket, [False] * len(targets)
        with stage("bucket", self.members[0].name):
            packed = bucket.pack(local, present, Inputs(self.dtype))
            carry = bucket.reduce_first(packed, targets, adds, self.axis.size)
            return bucket.reduce_rest(carry, targets, adds, self.axis.size)


def _flight(
    presence: Presence,
    flags: "Future[torch.Tensor]",
    means: Sequence[torch.Tensor],
    present: list[bool],
    shared: dict[int, torch.Tensor],
) -> Flight:
    def result() -> Gradients:
        anywhere = presence.anywhere(present, flags.result())
        return [mean if seen else None for mean, seen in zip(means, anywhere)]

    return Flight(result, lambda: result() if flags.done() and all(present) else None, shared)


def divide(members: Sequence[Member], limit: float) -> list[list[Member]]:
    """Buckets of one dtype and up to `limit` bytes, in the order in which they fill.

    A model that would fit one bucket still gets about three. Then the scratch, at twice a
    bucket, stays below the copy of all gradients that DDP keeps.
    """
    limit = min(limit, max(sum(member.nbytes for member in members) / 2.9, 2**20))
    filling: dict[torch.dtype, tuple[list[Member], int]] = {}
    buckets = []
    for member in members:
        bucket, size = filling.pop(member.dtype, ([], 0))
        if bucket and size + member.nbytes > limit:
            buckets.append(bucket)
            bucket, size = [], 0
        bucket.append(member)
        filling[member.dtype] = bucket, size + member.nbytes
    position = {member: index for index, member in enumerate(members)}
    buckets += [bucket for bucket, _ in filling.values()]
    return sorted(buckets, key=lambda bucket: position[bucket[-1]])


class Plan:
    """The trainable parameters, in buckets that are sent in order."""

    def __init__(self, members: list[Member], batches: list[Batch]) -> None:
        self.members, self.batches = members, batches
        self.nbytes = sum(member.nbytes for batch in batches for member in batch.members)
        self.sparse = [member for member in members if member.sparse]
        self.sparse_watch: dict[Member, torch.Tensor] = {}
        self.by_id = {id(member.parameter): member for member in members}
        self.batch_of = {m: index for index, batch in enumerate(batches) for m in batch.members}
