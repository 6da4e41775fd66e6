"""`exchange` for large buckets in host memory, with the same bits and fewer copies.

On the CPU, copying a gradient into a bucket costs over half as much as sending it. So large tensors
go point to point from where they lie, only the small ones are packed, and a rank's own slice is
read in place. Which tensors are large follows from their shapes, so all ranks agree.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from shardsync_kernels import Slot, Wire, plan, twin

from ..context import Context
from ..ranges import stage
from ..topology import Choice
from .base import Collective, Request

MIN_BUCKET_BYTES = 1024 * 1024
MIN_MESSAGE_BYTES = 256 * 1024  # below this, a message of its own costs more than the copy

Parts = Sequence[torch.Tensor]  # one for each rank


def _large(request: Request) -> list[int]:
    """The slots of which each rank's part is one piece of memory, and worth a message."""
    least = MIN_MESSAGE_BYTES * request.axis.size // request.first.itemsize
    return [
        index
        for index, (shape, dim, _) in enumerate(request.slots)
        if math.prod(shape) >= least
        and (request.gathers or (dim is not None and math.prod(shape[:dim]) == 1))
    ]


def worthwhile(request: Request) -> bool:
    """Point-to-point messages cost gloo more than an all-to-all, so most bytes must gain."""
    sizes = [math.prod(slot.shape) * request.first.itemsize for slot in request.slots]
    large = sum(sizes[index] for index in _large(request))
    return sum(sizes) >= MIN_BUCKET_BYTES and 2 * large >= sum(sizes)


class _Packed(NamedTuple):
    rows: torch.Tensor
    large: list[torch.Tensor]


class _Direct(Collective):
    def __init__(self, context: Context, request: Request, choice: Choice) -> None:
        super().__init__(context, request, choice)
        world = self.axis.size
        self.wire, self.summed = Wire(request.first), request.summed
        self.whole = plan(request.slots, 1 if request.gathers else world, self.wire)
        self.large = _large(request)
        self.small = sorted(set(range(len(request.slots))).difference(self.large))
        slots = [request.slots[index] for index in self.small] or [Slot((0,))]
        parts = world if request.gathers else 1
        self.layout = plan(slots, self.whole.world, self.wire, parts=parts)
        self.peers = [(self.axis.rank + step) % world for step in range(1, world)]

    def pack(
        self, tensors: Sequence[torch.Tensor | None], watch: torch.Tensor | None = None
    ) -> _Packed:
        self.whole.check(tensors)
        rows = super().pack([tensors[index] for index in self.small] or [None])
        large = []
        for index in self.large:
            tensor = tensors[index]
            if tensor is None:
                tensor = rows.new_zeros(self.whole.shapes[index])
            large.append(tensor.to(self.wire.dtype).contiguous().view(-1))
        if watch is not None:
            seen = [*large, *rows.split(self.layout.spans, dim=1)]
            for index, tensor in zip(self.large + self.small, seen):
                watch[index] |= twin.holds_nonfinite(tensor)
        return _Packed(rows, large)

    def _scatter(
        self, sent: Sequence[Parts], vacant: Mapping[int, torch.Tensor]
    ) -> list[list[torch.Tensor]]:
        """For each tensor, every rank's part for this rank. Its own is not copied.

        The first peer's part lands in the tensor's `vacant` memory, if it has any, not in scratch.
        """
        rank, peers = self.axis.rank, len(self.peers)
        shapes = [(peers - (i in vacant), parts[rank].numel()) for i, parts in enumerate(sent)]
        sizes = [rows * columns for rows, columns in shapes]
        blocks = self._take("receive", 1, sum(sizes), self.wire)[0].split(sizes)
        received = [[*block.view(shape).unbind()] for block, shape in zip(blocks, shapes)]
        for index, (sources, parts) in enumerate(zip(received, sent)):
            if index in vacant:
                sources.insert(0, vacant[index])
            sources.insert(rank, parts[rank])
        self._transfer(sent, received)
        return received

    def _transfer(self, sent: Sequence[Parts], received: Sequence[Parts]) -> None:
        sends, receives = (
            [(parts[peer], peer) for parts in each for peer in self.peers if parts[peer].numel()]
            for each in (sent, received)
        )
        with stage("send", self.axis.name):
            self.axis.transfer(sends, receives)

    def _small(
        self, targets: Sequence[torch.Tensor], accumulate: Sequence[bool]
    ) -> tuple[list[torch.Tensor], list[bool]]:
        return [targets[i] for i in self.small], [accumulate[i] for i in self.small]


def _lengths(total: int, run: int, world: int) -> list[int]:
    return [max(0, min(run, total - rank * run)) for rank in range(world)]


class DirectReduceScatter(_Direct):
    def __init__(self, context: Context, request: Request, choice: Choice) -> None:
        super().__init__(context, request, choice)
        geometry = [self.whole.geometry[index] for index in self.large]
        self.lengths = [_lengths(g.line, g.run, self.axis.size) for g in geometry]

    def finish(
        self,
        packed: _Packed,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        divisor: float,
    ) -> None:
        rank = self.axis.rank
        self.whole.check(targets, rank)
        sent = [flat.split(lengths) for flat, lengths in zip(packed.large, self.lengths)]
        vacant = {
            place: targets[index].view(-1)
            for place, index in enumerate(self.large)
            if targets[index].dtype == self.wire.dtype and not accumulate[index]
        }
        *received, rows = self._scatter([*sent, packed.rows.unbind()], vacant)
        with stage("reduce"):
            for index, sources in zip(self.large, received):
                twin.sum_into(targets[index].view(-1), sources, divisor, accumulate[index])
            if self.small:
                small = self._small(targets, accumulate)
                twin.reduce(self.layout, rows, self.wire, *small, rank=rank, divisor=divisor)

    def bytes_sent(self) -> int:
        large = sum(lengths[peer] for lengths in self.lengths for peer in self.peers)
        return self.wire.nbytes(large + len(self.peers) * self.layout.size)


class DirectAllReduce(_Direct):
    def __init__(self, context: Context, request: Request, choice: Choice) -> None:
        super().__init__(context, request, choice)
        world = self.axis.size
        sizes = [*(self.whole.counts[index] for index in self.large), self.layout.size]
        self.lengths = [_lengths(size, -(-size // world), world) for size in sizes]

    def finish(
        self,
        packed: _Packed,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        divisor: float,
    ) -> None:
        rank, world = self.axis.rank, self.axis.size
        self.whole.check(targets, rank)
        flats = [*packed.large, packed.rows.view(-1)]
        sent = [flat.split(lengths) for flat, lengths in zip(flats, self.lengths)]
        received = self._scatter(sent, {})

        # Sums are gathered where they are wanted, unless a cast or an addition comes after.
        in_place = [targets[i].dtype == self.summed and not accumulate[i] for i in self.large]
        homes = [targets[i].view(-1) if ok else None for i, ok in zip(self.large, in_place)]
        homes.append(flats[-1] if self.wire.dtype == self.summed else None)
        totals = [
            torch.empty_like(flat, dtype=self.summed) if home is None else home
            for flat, home in zip(flats, homes)
        ]
        parts = [total.split(lengths) for total, lengths in zip(totals, self.lengths)]
        with stage("reduce"):
            for pieces, sources in zip(parts, received):
                twin.sum_into(pieces[rank], sources, divisor)
        self._transfer([[pieces[rank]] * world for pieces in parts], parts)

        with stage("unpack"):
            for index, total, done in zip(self.large, totals, in_place):
                if not done:
                    twin.sum_into(targets[index].view(-1), [total], 1, accumulate[index])
            if self.small:
                small = self._small(targets, accumulate)
                twin.unpack(self.layout, totals[-1], Wire(self.summed), *small)

    def bytes_sent(self) -> int:
        scattered = sum(lengths[peer] for lengths in self.lengths for peer in self.peers)
        gathered = len(self.peers) * sum(lengths[self.axis.rank] for lengths in self.lengths)
        return self.wire.nbytes(scattered) + gathered * self.summed.itemsize
