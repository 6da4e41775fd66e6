"""What every collective is asked for, and the half that they share."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardsync_kernels import Layout, Slot, Wire

from .. import capture
from ..axis import Axis
from ..context import Context
from ..ranges import stage
from ..topology import Choice

_KEY_STEP = 0x1E3779B97F4A7C15  # odd, so a key returns only after 2**64 steps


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
    send_buffer = "send"

    def __init__(self, context: Context, request: Request, choice: Choice) -> None:
        self.context, self.axis, self.choice = context, request.axis, choice
        self._keys: dict[str, torch.Tensor] = {}
        self._warm = False  # it has run, so its tables, kernels and connections exist

    def parts(self) -> list["Collective"]:
        """The collectives that this one is made of."""
        return [self]

    def connect(self) -> None:  # noqa: B027 (most use the axis's group as it is)
        """Make the communicators that it needs. Collective, and blocks the host."""

    def pack(
        self, tensors: Sequence[torch.Tensor | None], watch: torch.Tensor | None = None
    ) -> Any:
        """What `finish` takes. A missing tensor counts as zeros."""
        if capture.capturing():
            if not self._warm:
                capture.refuse("a bucket's first reduction", capture.WARM_UP)
            capture.keep(self)
        self._warm = True
        rows = self._take(self.send_buffer, self.layout.world, self.layout.size, self.wire)
        with stage("pack"):
            self.context.kernels.pack(
                self.layout, tensors, rows, self.wire,
                scale=self.scale, order=self.order, key=self._key("pack", self.wire), watch=watch,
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

    def _key(self, kernel: str, wire: Wire) -> torch.Tensor | None:
        """Fresh rounding noise, advanced on the device. Kernels on two streams share no key."""
        if not wire.narrow:
            return None
        if kernel not in self._keys:
            first, device = self.context.noise_key(), self.context.device
            self._keys[kernel] = torch.full((), first, dtype=torch.int64, device=device)
        return self._keys[kernel].add_(_KEY_STEP)


def headroom(dtype: torch.dtype, terms: int) -> int:
    """What to divide a partial sum of `terms` by, so that it fits `dtype` as its terms did."""
    return terms if dtype == torch.float16 else 1
