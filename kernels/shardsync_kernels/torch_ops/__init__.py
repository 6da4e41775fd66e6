"""The kernels as torch operations. They run on any device and take any float or complex dtype."""

from collections.abc import Iterable, Sequence

import torch

from .. import codec
from ..layout import Layout, index_table
from ..protocol import Tensors
from ..wire import Wire
from . import arrange, sums
from .squares import add_to_watch, measure

__all__ = ["TorchKernels", "measure"]


class TorchKernels:
    """Implements `Kernels`, which documents the methods."""

    name = "torch"

    def supports(self, dtype: torch.dtype) -> bool:
        return True

    def can_reduce_part(self, dtypes: Iterable[torch.dtype], wire: Wire, out_wire: Wire) -> bool:
        return False

    def prepare(self, layout: Layout, tensors: Tensors, rank: int | None = None) -> Tensors:
        return tensors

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
        skip: range | None = None,
    ) -> None:
        layout.check(tensors)
        layout.check_watch(watch, out.device)
        # Rows that need more than a copy are first built in a temporary, in fp32 or wider.
        staged = scale != 1 or wire.narrow or order is not None or accumulate
        rows = out.new_empty((layout.world, layout.size), dtype=wire.sum_dtype) if staged else out
        arrange.fill_rows(layout, tensors, rows)
        if staged:
            if order is not None:
                rows = rows.index_select(0, index_table(layout, order, out.device))
            rows = rows if scale == 1 else rows.mul_(scale)
            if accumulate:
                out.add_(rows)
            else:
                codec.encode(rows, out, wire, key)
        if watch is not None:
            add_to_watch(watch, tensors, wire, scale)

    def measure(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return measure(tensors)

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
        layout.check(targets, rank)
        rows = _decoded(sources, wire)
        if len(rows) == 1 and divisor == 1:
            arrange.fill_targets(layout, rows[0], targets, accumulate, rank)
        elif rows[0].is_cpu and layout.size > sums.CPU_PIECE * max(1, len(targets) / 8):
            # Large targets are summed into directly, which saves a pass and a spare row.
            for offset, target, add in zip(layout.offsets, targets, accumulate):
                parts = [row[offset : offset + target.numel()] for row in rows]
                sums.sum_into(target.view(-1), parts, divisor, add)
        else:
            total = torch.empty_like(rows[0], dtype=wire.sum_dtype)
            sums.sum_into(total, rows, divisor)
            arrange.fill_targets(layout, total, targets, accumulate, rank)

    def unpack(
        self,
        layout: Layout,
        parts: Sequence[torch.Tensor],
        wire: Wire,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        *,
        skip: range | None = None,
    ) -> None:
        if skip:
            raise self.part_refusal("unpack with skip")
        layout.check(targets, 0)
        values = [codec.decode(part.view(-1), wire) for part in parts]
        if len(values) == 1:
            arrange.fill_targets(layout, values[0], targets, accumulate, 0)
        else:
            arrange.fill_from_parts(layout, values, targets, accumulate)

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
        rows = _decoded(sources, wire)
        if out_wire.narrow:
            total = torch.empty_like(rows[0], dtype=wire.sum_dtype)
            sums.sum_into(total, rows, divisor)
            codec.encode(total, out, out_wire, key)
        else:
            # A sum that is built up in `out` would overwrite the third and later rows unread.
            shared = out.is_cpu and any(row.data_ptr() == out.data_ptr() for row in rows[2:])
            sums.sum_into(out.view(-1), rows, divisor, accumulate, shared)

    def reduce_part(
        self,
        layout: Layout,
        tensors: Sequence[torch.Tensor | None],
        sources: Sequence[torch.Tensor],
        wire: Wire,
        out: torch.Tensor,
        out_wire: Wire,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        *,
        part: int,
        divisor: float = 1.0,
    ) -> None:
        raise self.part_refusal("reduce_part")

    def part_refusal(self, call: str) -> NotImplementedError:
        """Make the error for a `call` that was made although `can_reduce_part` says no."""
        return NotImplementedError(
            f"the {self.name} kernels have no {call} for these dtypes and wires. Ask "
            "can_reduce_part first, and otherwise use relay and unpack the whole row."
        )


def holds_nonfinite(tensor: torch.Tensor) -> torch.Tensor:
    """Find out whether `tensor` holds an inf or NaN, in one pass and without blocking the host.

    Args:
        tensor: A float or complex tensor.

    Returns:
        A bool tensor with no dimensions, on the same device.
    """
    if tensor.numel() == 0 or tensor.is_complex():
        return ~tensor.isfinite().all()
    return ~torch.stack(tensor.aminmax()).isfinite().all()


def _decoded(sources: Sequence[torch.Tensor], wire: Wire) -> list[torch.Tensor]:
    """Give the values of each row. A source is a matrix of rows, or a single flat row."""
    rows = [
        row for source in sources for row in (source.unbind() if source.dim() > 1 else [source])
    ]
    return [codec.decode(row, wire) for row in rows]
