"""Collectives that move unsummed rows and sum them on arrival: `exchange` and `two_level`.

The first is one hop over the whole axis. The second is a hop inside each host and then one across
hosts, between the ranks that hold the same position on theirs.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from shardsync_kernels import Wire, plan

from ..axis import Axis
from ..context import Context
from ..ranges import stage
from ..topology import Choice
from .base import Collective, Request, headroom

# Up to this size, an all-reduce sends everything to everyone, which takes one message and not two.
ONE_SHOT_BYTES = 1024 * 1024


class Hop(NamedTuple):
    axis: Axis
    wire: Wire

    @property
    def size(self) -> int:
        return self.axis.size


def narrowed(dtype: torch.dtype, narrow: Wire | None) -> Wire:
    return narrow if narrow and narrow.bits < Wire(dtype).bits else Wire(dtype)


class _Exchange(Collective):
    def __init__(
        self, context: Context, request: Request, choice: Choice, narrow: Wire | None
    ) -> None:
        super().__init__(context, request, choice)
        axis, hosts = self.axis, self.axis.hosts
        if choice.algorithm == "two_level" and len(hosts.rows) == 1:
            narrow = None  # it narrows only the hop between hosts
        self.summed_wire = narrowed(request.summed, narrow)
        if choice.algorithm == "two_level" and hosts.nested:
            near = next(row for row in hosts.rows if axis.rank in row)
            far = hosts.columns[near.index(axis.rank)]
            self.hops = [
                Hop(axis.for_exchange(near), Wire(request.first)),
                Hop(axis.for_exchange(far), self.summed_wire),
            ]
        else:
            self.hops = [Hop(axis.for_exchange(), narrowed(request.first, narrow))]
        self.wire = self.hops[0].wire

    def connect(self) -> None:
        for hop in self.hops:
            hop.axis.connect()

    def wires(self) -> list[Wire]:
        return [hop.wire for hop in self.hops]

    def _scatter(self, rows: torch.Tensor, divisor: float) -> tuple[torch.Tensor, float]:
        """The last hop's rows, not yet summed, and what remains to divide their sum by."""
        for hop, onward in itertools.pairwise(self.hops):
            early = headroom(onward.wire.dtype, hop.size)
            rows = self._relay(self._send(rows, hop), hop.wire, onward.wire, early)
            divisor /= early
        return self._send(rows, self.hops[-1]), divisor

    def _send(self, rows: torch.Tensor, hop: Hop) -> torch.Tensor:
        if hop.size == 1:
            return rows
        shape = (hop.size, rows.numel() // hop.size)
        rows = rows if rows.shape == shape else rows.view(shape)
        received = self.context.scratch.take("receive", shape, rows.dtype)
        with stage("send", self.axis.name):
            hop.axis.exchange(rows, received)
        return received

    def _relay(self, rows: torch.Tensor, wire: Wire, onward: Wire, divisor: float) -> torch.Tensor:
        out = self._take("send", 1, wire.values(rows.shape[1]), onward)
        with stage("relay"):
            self.context.kernels.relay(
                rows, wire, out, onward, divisor=divisor, key=self._key("relay", onward)
            )
        return out

    def _scattered_bytes(self, values: int) -> int:
        total = 0
        for hop in self.hops:
            values //= hop.size
            total += (hop.size - 1) * hop.wire.nbytes(values)
        return total


class ReduceScatter(_Exchange):
    def __init__(
        self, context: Context, request: Request, choice: Choice, narrow: Wire | None
    ) -> None:
        super().__init__(context, request, choice, narrow)
        self.layout = plan(request.slots, self.axis.size, *self.wires())
        if len(self.hops) > 1:  # each neighbour gets the rows of its whole column
            self.order = tuple(itertools.chain(*self.axis.hosts.columns))

    def finish(
        self,
        packed: torch.Tensor,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        divisor: float,
    ) -> None:
        rows, divisor = self._scatter(packed, divisor)
        with stage("reduce"):
            self.context.kernels.reduce(
                self.layout, rows, self.hops[-1].wire, targets, accumulate,
                rank=self.axis.rank, divisor=divisor,
            )  # fmt: skip

    def bytes_sent(self) -> int:
        return self._scattered_bytes(self.layout.size * self.axis.size)


class AllReduce(_Exchange):
    """A reduce-scatter of one flat row, and an all-gather.

    Every rank, the owner too, unpacks the same stored sums, so replicas get the same bits.
    """

    def __init__(
        self, context: Context, request: Request, choice: Choice, narrow: Wire | None
    ) -> None:
        super().__init__(context, request, choice, narrow)
        world = self.axis.size
        exact = plan(request.slots, 1, Wire(request.first)).size * request.first.itemsize
        self.one_shot = len(self.hops) == 1 and exact * world <= ONE_SHOT_BYTES
        parts = 1 if self.one_shot else world
        self.layout = plan(request.slots, 1, *self.wires(), self.summed_wire, parts=parts)

    def finish(
        self,
        packed: torch.Tensor,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        divisor: float,
    ) -> None:
        kernels, layout = self.context.kernels, self.layout
        if self.one_shot:
            rows = self._gather(packed, self.hops[0], "receive")
            with stage("reduce"):
                kernels.reduce(layout, rows, self.wire, targets, accumulate, divisor=divisor)
            return
        rows, divisor = self._scatter(packed, divisor)
        row = self._relay(rows, self.hops[-1].wire, self.summed_wire, divisor)
        for hop, name in zip(reversed(self.hops), ("receive", "send")):
            row = self._gather(row, hop, name)
        with stage("unpack"):
            kernels.unpack(layout, row, self.summed_wire, targets, accumulate)

    def _gather(self, row: torch.Tensor, hop: Hop, name: str) -> torch.Tensor:
        take, shape = self.context.scratch.take, (hop.size, row.numel())
        with stage("send", self.axis.name):
            if len(self.hops) == 1 and self.axis.backend == "gloo":
                # `gather` would allocate these copies, while a buffer lies idle.
                copies = take("receive", shape, row.dtype).copy_(row)
                self.axis.exchange(copies, received := take("send", shape, row.dtype))
            else:
                hop.axis.gather(row, received := take(name, shape, row.dtype))
        return received

    def bytes_sent(self) -> int:
        world, size = self.axis.size, self.layout.size
        if self.one_shot:
            return (world - 1) * self.wire.nbytes(size)
        return self._scattered_bytes(size) + (world - 1) * self.summed_wire.nbytes(size // world)
