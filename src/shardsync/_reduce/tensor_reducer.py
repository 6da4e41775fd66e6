"""The sum or mean over the ranks of a list of tensors, in place, for callers without parameters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardsync_kernels import Slot

from .._comm.algorithms import Collective, Resources
from .._comm.native import as_real, mean_in_place
from .._plan.axis import Axis
from .._plan.bucket import BucketSpec
from .._plan.collective import plan_collective
from .._plan.spec import GradSpec
from .._torch import c10d
from .._torch.autograd import profiled
from .bucket import Bucket
from .spans import Span, divide

# A long list, or a large tensor, is sent in buckets of about this size, which bounds the buffers.
BUCKET_BYTES = 32 * 2**20
_KNOWN_LISTS = 1024  # the plans that are kept. All ranks drop the same one, which is the oldest


class Piece(NamedTuple):
    """One bucket of a list, and the way in which it is reduced."""

    bucket: Bucket
    spans: Sequence[Span]
    average: bool = True
    collective: Collective | None = None  # None if the backend reduces one span where it lies
    in_place: bool = False  # the collective takes one span where it lies, with no packing
    watch: torch.Tensor | None = None  # in a result of `mean`, each span's sum of squares

    @property
    def native(self) -> bool:
        return self.collective is None


class TensorReducer:
    """Sums or averages lists of contiguous tensors over `axis`. Each list has one dtype.

    Every rank must pass lists of the same sizes, in the same order. `mean` keeps the plans of its
    lists. A caller that keeps its own uses `plan`, and then `reduce` for each piece.
    """

    def __init__(self, axis: Axis, resources: Resources) -> None:
        self.axis, self._resources = axis, resources
        self._plans: dict[tuple[object, ...], list[Piece]] = {}

    def could_block(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether `mean` might make the host wait, to connect peers or to load kernels."""
        return _key(tensors) not in self._plans and self._undivided(tensors) is None

    def mean(self, tensors: Sequence[torch.Tensor]) -> Sequence[Piece]:
        """Overwrite the flat `tensors` with their means, on the current stream. Collective."""
        done = []
        for piece in self._plans.get(key := _key(tensors)) or self._remember(key, tensors):
            views = [_view(tensors[number], start, stop) for number, start, stop in piece.spans]
            watch = self.reduce(piece, views)
            done.append(piece if watch is None else piece._replace(watch=watch))
        return done

    def plan(self, dtype: torch.dtype, shapes: Sequence[torch.Size], average: bool) -> list[Piece]:
        """Divide a list into buckets, and connect them. Collective, and may block the host."""
        buckets = divide([shape.numel() for shape in shapes], BUCKET_BYTES // dtype.itemsize)
        pieces = [Piece(self._bucket(dtype, shapes, spans), spans, average) for spans in buckets]
        return [piece if self._is_native(piece) else self._connect(piece) for piece in pieces]

    def reduce(self, piece: Piece, views: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """Overwrite `views`, one for each span, on the current stream. Collective.

        The view of a whole tensor has its shape, and that of a part is flat. Under
        `watch=True` it returns each view's sum of squares from before the reduction.
        """
        axis, collective, watch = self.axis, piece.collective, None
        with profiled("bucket", "tensors"):
            if collective is None:
                if axis.size > 1:
                    with profiled("send", axis.name):
                        self._reduce_natively(views[0].view(-1), piece.average)
            elif piece.in_place:
                collective.finish_in_place(views[0])
            else:
                if self._resources.policy.watch:
                    watch = torch.zeros(len(views), dtype=torch.float64, device=axis.device)
                packed = collective.pack(views, watch, skippable=True)
                targets: Any = packed.unpacked or views  # the same, with their addresses looked up
                collective.finish(packed, targets, [False] * len(views))
        return watch

    def start_over(self) -> None:
        """Forget every list so far, and free the buffers that they needed. All ranks must do so."""
        self._plans.clear()
        self._resources.pool.shrink()

    def end_step(self) -> None:
        """Call it after a step's last `mean`, on the same stream."""
        self._resources.pool.end_step()

    def _reduce_natively(self, flat: torch.Tensor, average: bool) -> None:
        if average:
            mean_in_place(flat, self.axis)
        else:
            c10d.all_reduce(self.axis.group, as_real(flat))

    def _remember(self, key: tuple[object, ...], tensors: Sequence[torch.Tensor]) -> list[Piece]:
        whole, shapes = self._undivided(tensors), [tensor.shape for tensor in tensors]
        pieces = [whole] if whole else self.plan(tensors[0].dtype, shapes, average=True)
        if len(self._plans) >= _KNOWN_LISTS:
            del self._plans[next(iter(self._plans))]
        self._plans[key] = pieces
        return pieces

    def _undivided(self, tensors: Sequence[torch.Tensor]) -> Piece | None:
        """All of `tensors` as one piece, if the backend can reduce that without a buffer."""
        spans = [Span(number, 0, tensor.numel()) for number, tensor in enumerate(tensors)]
        shapes = [tensor.shape for tensor in tensors]
        piece = Piece(self._bucket(tensors[0].dtype, shapes, spans), spans)
        return piece if self._is_native(piece) else None

    def _needs_packing(self, piece: Piece) -> bool:
        return len(piece.spans) > 1 or self._resources.policy.watch

    def _is_native(self, piece: Piece) -> bool:
        if self._needs_packing(piece):
            return False
        return self.axis.size == 1 or piece.bucket.plan(piece.bucket.inputs).native

    def _connect(self, piece: Piece) -> Piece:
        bucket = piece.bucket
        plan = bucket.plan(bucket.inputs).data[0].collective
        if not piece.average:  # a bucket's own plan divides by the number of ranks
            plan = plan_collective(self._resources.policy, plan.request._replace(divisor=1))
        collective = bucket.collective(plan)
        collective.expect(BUCKET_BYTES + 2**20)
        collective.reserve([self.axis])
        collective.connect()
        in_place = collective.works_in_place and not self._needs_packing(piece)
        return piece._replace(collective=collective, in_place=in_place)

    def _bucket(
        self, dtype: torch.dtype, shapes: Sequence[torch.Size], spans: Sequence[Span]
    ) -> Bucket:
        grads = []
        for number, start, stop in spans:
            whole = stop - start == shapes[number].numel()
            shape = tuple(shapes[number]) if whole else (stop - start,)
            grads.append(GradSpec(Slot(shape, None, "a bucket"), dtype))
        spec = BucketSpec(self._resources.policy, grads, dtype, "all-reduce", self.axis)
        return Bucket(spec, self._resources)


def _key(tensors: Sequence[torch.Tensor]) -> tuple[object, ...]:
    return tensors[0].dtype, *map(torch.Tensor.numel, tensors)


def _view(tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return tensor if stop - start == tensor.numel() else tensor[start:stop]
