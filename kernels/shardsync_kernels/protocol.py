"""The interface that every set of kernels implements."""

from collections.abc import Sequence
from typing import Protocol

import torch

from .layout import Layout
from .wire import Wire


class Kernels(Protocol):
    """Moves values between tensors and a bucket's rows. All implementations give the same bits.

    A row is contiguous and of `wire.dtype`. `sources` are the rows to sum, in order, wherever they
    lie: matrices of equal height, so either one that holds them all or one for each. Targets are
    contiguous, and shaped like their slots' shards. `key`, one int64 on the rows' device, seeds the
    rounding of a narrow wire. Rows can be added to, with `accumulate`, only on an exact wire.
    """

    name: str

    def supports(self, dtype: torch.dtype) -> bool:
        """Whether it has code of its own for `dtype`. If not, torch operations serve."""

    def pack(
        self,
        layout: Layout,
        tensors: Sequence[torch.Tensor | None],
        out: torch.Tensor,
        wire: Wire,
        *,
        scale: float = 1.0,
        order: tuple[int, ...] | None = None,
        key: torch.Tensor | None = None,
        watch: torch.Tensor | None = None,
        accumulate: bool = False,
    ) -> None:
        """Write rank `order[i]`'s shards, scaled, to `out[i]`. A missing tensor is zeros.

        `watch[s]` is set to 1 if slot `s` holds an inf or NaN, and is otherwise left alone.
        """

    def reduce(
        self,
        layout: Layout,
        sources: Sequence[torch.Tensor],
        wire: Wire,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        *,
        rank: int = 0,
        divisor: float = 1.0,
    ) -> None:
        """Sum the rows in fp32 or wider, divide, and write or add `rank`'s shards to `targets`."""

    def unpack(
        self,
        layout: Layout,
        parts: Sequence[torch.Tensor],
        wire: Wire,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
    ) -> None:
        """Write or add one row to `targets`. It is `parts`, of equal size, laid end to end."""

    def relay(
        self,
        sources: Sequence[torch.Tensor],
        wire: Wire,
        out: torch.Tensor,
        out_wire: Wire,
        *,
        divisor: float = 1.0,
        key: torch.Tensor | None = None,
        accumulate: bool = False,
    ) -> None:
        """Sum the rows, divide, and store the result as one row for the next hop."""
