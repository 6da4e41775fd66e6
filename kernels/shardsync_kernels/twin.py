"""The kernels as torch operations. They run on any device and take any float or complex dtype.

Rows are contiguous tensors of `wire.dtype`. Targets are contiguous, and have the shapes of their
slots' shards. `key`, one int64 on the rows' device, seeds the rounding of a narrow wire.
"""

import functools
import math
from collections.abc import Sequence

import torch

from . import arrange, codec
from .layout import Layout
from .wire import Wire

# A sum of several rows goes through the CPU in pieces of this many elements for each thread, which
# stay in the cache from the first addition to the division.
_CPU_PIECE = 128 * 1024


def pack(
    layout: Layout,
    tensors: Sequence[torch.Tensor | None],
    out: torch.Tensor,
    wire: Wire,
    *,
    scale: float = 1.0,
    order: tuple[int, ...] | None = None,
    key: torch.Tensor | None = None,
    watch: torch.Tensor | None = None,
) -> None:
    """Write rank `order[i]`'s shards, scaled, to `out[i]`. A missing tensor is zeros.

    `watch[s]` is set to 1 if slot `s` holds an inf or NaN, and is otherwise left alone.
    """
    layout.check(tensors)
    staged = scale != 1 or wire.narrow or order is not None
    rows = out.new_empty((layout.world, layout.size), dtype=wire.sum_dtype) if staged else out
    arrange.fill_rows(layout, tensors, rows)
    if staged:
        if order is not None:
            rows = rows.index_select(0, layout.index_table(order, out.device))
        codec.encode(rows if scale == 1 else rows.mul_(scale), out, wire, key)
    if watch is not None:
        slots = (rows if wire.narrow else out).split(layout.spans, dim=1)
        watch |= torch.stack([holds_nonfinite(slot) for slot in slots])


def reduce(
    layout: Layout,
    rows: torch.Tensor | Sequence[torch.Tensor],
    wire: Wire,
    targets: Sequence[torch.Tensor],
    accumulate: Sequence[bool],
    *,
    rank: int = 0,
    divisor: float = 1.0,
) -> None:
    """Sum `rows` in order, divide, and write or add `rank`'s shards to `targets`."""
    layout.check(targets, rank)
    each = arrange.each_row(layout, rows) if isinstance(rows, torch.Tensor) else rows
    sources = _decoded(each, wire)
    if sources[0].is_cpu and _target_by_target(layout):
        for offset, target, add in zip(layout.offsets, targets, accumulate):
            end = offset + target.numel()
            sum_into(target.view(-1), [source[offset:end] for source in sources], divisor, add)
        return
    total = arrange.spare_row(layout, wire.sum_dtype, sources[0].device)
    if layout.size > _CPU_PIECE:
        sum_into(total, sources, divisor)
    else:
        _sum(total, sources, divisor, False, total, None)
    arrange.fill_targets(layout, total, targets, accumulate, rank)


def _target_by_target(layout: Layout) -> bool:
    """That saves a pass and a spare row, but takes some operations for every target and row."""
    return layout.size > max(_CPU_PIECE, len(layout.slots) * _CPU_PIECE // 8)


def relay(
    rows: torch.Tensor,
    wire: Wire,
    out: torch.Tensor,
    out_wire: Wire,
    *,
    divisor: float = 1.0,
    key: torch.Tensor | None = None,
) -> None:
    """Sum `rows` in order, divide, and store the result as one row for the next hop."""
    sources = _decoded(rows.unbind(), wire)
    if out_wire.narrow:
        total = torch.empty_like(sources[0], dtype=wire.sum_dtype)
        sum_into(total, sources, divisor)
        codec.encode(total, out, out_wire, key)
    else:
        sum_into(out.view(-1), sources, divisor)


def unpack(
    layout: Layout,
    row: torch.Tensor,
    wire: Wire,
    targets: Sequence[torch.Tensor],
    accumulate: Sequence[bool],
    *,
    rank: int = 0,
    scale: float = 1.0,
) -> None:
    """Scale one row, and write or add its slots to `targets`."""
    layout.check(targets, rank)
    values = codec.decode(row.view(-1), wire)
    if scale != 1:
        values = arrange.spare_row(layout, wire.sum_dtype, row.device).copy_(values).mul_(scale)
    arrange.fill_targets(layout, values, targets, accumulate, rank)


def average_with(layout: Layout, row: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    """`tensor = (tensor + its slot of row) / 2`: a sum of two in fp32 or wider, with no copy."""
    torch._foreach_add_(tensors, arrange.slots_of(layout, row, 0))  # type: ignore[call-overload]
    torch._foreach_mul_(tensors, _scalar(0.5, row.dtype))  # type: ignore[call-overload]


def sum_into(
    target: torch.Tensor, sources: Sequence[torch.Tensor], divisor: float, add: bool = False
) -> None:
    """`target = [target +] sum(sources) / divisor` for 1-D tensors, rounded once.

    `target` may be one of the sources.
    """
    dtype = torch.promote_types(sources[0].dtype, torch.float32)
    read_late = target.data_ptr() in [source.data_ptr() for source in sources[2:]]
    direct = target.dtype == dtype and not add and not read_late
    size = _CPU_PIECE * torch.get_num_threads()
    if not target.is_cpu or target.numel() <= size:
        total = target if direct else torch.empty_like(target, dtype=dtype)
        _sum(target, sources, divisor, add, total, None)
        return
    spare = None if direct else target.new_empty(size, dtype=dtype)
    widened = None if sources[0].dtype == dtype else target.new_empty(size, dtype=dtype)
    for piece, *parts in zip(target.split(size), *(source.split(size) for source in sources)):
        if (left := piece.numel()) < size:
            spare, widened = (None if each is None else each[:left] for each in (spare, widened))
        _sum(piece, parts, divisor, add, piece if spare is None else spare, widened)


def holds_nonfinite(tensor: torch.Tensor) -> torch.Tensor:
    """A 0-dim bool, from one pass and with no host synchronisation."""
    if tensor.numel() == 0 or tensor.is_complex():
        return ~tensor.isfinite().all()
    return ~torch.stack(tensor.aminmax()).isfinite().all()


@functools.lru_cache(maxsize=64)
def _scalar(value: float, dtype: torch.dtype) -> torch.Tensor:
    """torch would otherwise wrap and cast a Python number on every call."""
    return torch.full((), value, dtype=dtype, device="cpu")


def _decoded(rows: Sequence[torch.Tensor], wire: Wire) -> Sequence[torch.Tensor]:
    return [codec.decode(row, wire) for row in rows] if wire.coded else rows


def _sum(
    target: torch.Tensor,
    sources: Sequence[torch.Tensor],
    divisor: float,
    add: bool,
    total: torch.Tensor,
    widened: torch.Tensor | None,
) -> None:
    if len(sources) > 1 and sources[0].dtype == total.dtype:
        torch.add(sources[0], sources[1], out=total)
        rest = sources[2:]
    else:
        total.copy_(sources[0])
        rest = sources[1:]
    for source in rest:
        # The CPU would allocate a widened copy for each mixed-dtype addition.
        total.add_(source if widened is None else widened.copy_(source))
    if divisor != 1:
        if math.frexp(divisor)[0] == 0.5:
            total.mul_(_scalar(1 / divisor, total.dtype))  # exact, and quicker
        else:  # a GPU would multiply by the reciprocal of a Python number
            total.div_(divisor if total.is_cpu else total.new_full((), divisor))
    if add:
        target.add_(total)
    elif total is not target:
        target.copy_(total)
