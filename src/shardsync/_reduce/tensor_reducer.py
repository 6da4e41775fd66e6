"""The mean over the ranks of a list of tensors, in place, for callers that have no parameters."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from shardsync_kernels import Slot
from shardsync_kernels.wire import CELL

from .._comm.algorithms import Collective, Resources
from .._comm.native import mean_in_place
from .._plan.axis import Axis
from .._plan.bucket import BucketSpec
from .._plan.spec import GradSpec
from .._torch.autograd import profiled
from .bucket import Bucket
from .reduction import Reduction

# A long list, or a large tensor, is sent in buckets of about this size, which bounds the buffers.
BUCKET_BYTES = 32 * 2**20
_KNOWN_LISTS = 1024  # the plans that are kept. All ranks drop the same one, which is the oldest


class Span(NamedTuple):
    """The elements from `start` to `stop` of the list's tensor number `number`."""

    number: int
    start: int
    stop: int


class Piece(NamedTuple):
    """One bucket of a list, and in a result of `mean` what `watch=True` noted for each span."""

    bucket: Bucket
    spans: Sequence[Span]
    # A single span needs no packing, if the backend or a collective can reduce it where it lies.
    native: bool = False
    collective: Collective | None = None
    watch: torch.Tensor | None = None


class TensorReducer:
    """Averages lists of flat, contiguous tensors over `axis`. Each list has one dtype.

    Every rank must pass lists of the same sizes, in the same order. A list is planned once.
    """

    def __init__(self, axis: Axis, resources: Resources) -> None:
        self.axis, self._resources = axis, resources
        self._plans: dict[tuple[object, ...], list[Piece]] = {}

    def could_block(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether `mean` might make the host wait, to connect peers or to load kernels."""
        if _key(tensors) in self._plans:
            return False
        return not self._whole(tensors).native

    def mean(self, tensors: Sequence[torch.Tensor]) -> Sequence[Piece]:
        """Overwrite each of `tensors` with its mean, on the current stream. Collective."""
        pieces = self._plans.get(key := _key(tensors)) or self._plan(key, tensors)
        done = []
        for piece in pieces:
            views = [_view(tensors[number], start, stop) for number, start, stop in piece.spans]
            if piece.collective is not None:
                piece.collective.finish_in_place(views[0])
            elif not piece.native:
                reduction = Reduction(piece.bucket, views)
                reduction.run([], views)
                piece = piece._replace(watch=reduction.watch)
            elif self.axis.size > 1:
                with profiled("send", self.axis.name):
                    mean_in_place(views[0], self.axis)
            done.append(piece)
        return done

    def start_over(self) -> None:
        """Forget every list so far, and free the buffers that they needed. All ranks must do so."""
        self._plans.clear()
        self._resources.pool.shrink()

    def end_step(self) -> None:
        """Call it after a step's last `mean`, on the same stream."""
        self._resources.pool.end_step()

    def _plan(self, key: tuple[object, ...], tensors: Sequence[torch.Tensor]) -> list[Piece]:
        pieces = [self._whole(tensors)]
        if not pieces[0].native:
            dtype = tensors[0].dtype
            pieces = [self._connect(self._piece(dtype, spans)) for spans in _divide(tensors)]
        if len(self._plans) >= _KNOWN_LISTS:
            del self._plans[next(iter(self._plans))]
        self._plans[key] = pieces
        return pieces

    def _connect(self, piece: Piece) -> Piece:
        bucket = piece.bucket
        bucket.expect([bucket.inputs], BUCKET_BYTES + 2**20)
        bucket.connect([bucket.inputs])
        collective = bucket.collective(bucket.plan(bucket.inputs).data[0].collective)
        single = len(piece.spans) == 1 and not self._resources.policy.watch
        return piece._replace(
            collective=collective if single and collective.works_in_place else None
        )

    def _whole(self, tensors: Sequence[torch.Tensor]) -> Piece:
        spans = [Span(number, 0, tensor.numel()) for number, tensor in enumerate(tensors)]
        piece = self._piece(tensors[0].dtype, spans)
        native = self.axis.size == 1 or piece.bucket.plan(piece.bucket.inputs).native
        single = len(tensors) == 1 and not self._resources.policy.watch
        return piece._replace(native=native and single)

    def _piece(self, dtype: torch.dtype, spans: Sequence[Span]) -> Piece:
        grads = [
            GradSpec(Slot((stop - start,), None, "a bucket"), dtype) for _, start, stop in spans
        ]
        spec = BucketSpec(self._resources.policy, grads, dtype, "all-reduce", self.axis)
        return Piece(Bucket(spec, self._resources), spans)


def _key(tensors: Sequence[torch.Tensor]) -> tuple[object, ...]:
    return tensors[0].dtype, *map(torch.Tensor.numel, tensors)


def _view(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return tensor if stop - start == tensor.numel() else tensor[start:stop]


def _divide(tensors: Sequence[torch.Tensor]) -> list[list[Span]]:
    """Buckets of about equal size. A tensor is cut only between the cells of an integer wire."""
    total = sum(tensor.numel() for tensor in tensors)
    count = max(1, -(-total * tensors[0].itemsize // BUCKET_BYTES))
    share = -(-total // count)
    buckets: list[list[Span]] = [[]]
    room = share
    for number, tensor in enumerate(tensors):
        start = 0
        while True:
            if room <= 0 and start < tensor.numel():
                buckets.append([])
                room = share
            stop = min(tensor.numel(), start + -(-max(room, 0) // CELL) * CELL)
            buckets[-1].append(Span(number, start, stop))
            room, start = room - (stop - start), stop
            if stop == tensor.numel():
                break
    return buckets
