"""What every collective is asked for, and the half that they share."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardsync_kernels import Layout, Slot, Wire

from ..axis import Axis
from ..context import Context
from ..ranges import stage
from ..topology import Choice


class Request(NamedTuple):
    """A sum of `slots` over `axis`, scattered as the slots say or gathered on every rank."""

    axis: Axis
    slots: Sequence[Slot]
    gathers: bool
    first: torch.dtype  # holds the inputs exactly
    summed: torch.dtype  # carries sums: between hops, and in the backend's own reduction
    exact: bool = False  # whatever the policy's wire


class Collective(abc.ABC):
    layout: Layout
    wire: Wire  # of the first hop
    scale = 1.0
    order: tuple[int, ...] | None = None

    def __init__(self, context: Context, request: Request, choice: Choice) -> None:
        self.context, self.axis, self.choice = context, request.axis, choice

    def pack(
        self, tensors: Sequence[torch.Tensor | None], watch: torch.Tensor | None = None
    ) -> Any:
        """What `finish` takes. A missing tensor counts as zeros."""
        rows = self._take("send", self.layout.world, self.layout.size, self.wire)
        with stage("pack"):
            self.context.kernels.pack(
                self.layout, tensors, rows, self.wire,
                scale=self.scale, order=self.order, key=self._key(self.wire), watch=watch,
            )  # fmt: skip
        return rows

    @abc.abstractmethod
    def finish(
        self,
        packed: Any,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        divisor: float,
    ) -> None:
        """Write or add the sum over ranks, divided, to `targets`."""

    def average(self, tensors: Sequence[torch.Tensor], watch: torch.Tensor | None = None) -> None:
        """Both halves of an all-reduce: replace contiguous `tensors` by their means."""
        self.finish(self.pack(tensors, watch), tensors, [False] * len(tensors), self.axis.size)

    @abc.abstractmethod
    def bytes_sent(self) -> int:
        """By this rank, in one call."""

    def wires(self) -> list[Wire]:
        return [self.wire]

    def _take(self, name: str, rows: int, values: int, wire: Wire) -> torch.Tensor:
        return self.context.scratch.take(name, (rows, wire.units(values)), wire.dtype)

    def _key(self, wire: Wire) -> int:
        return self.context.noise_key() if wire.narrow else 0


def headroom(dtype: torch.dtype, terms: int) -> int:
    """What to divide a partial sum of `terms` by, so that it fits `dtype` as its terms did."""
    return terms if dtype == torch.float16 else 1
