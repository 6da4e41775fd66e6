"""reduce, unpack and relay: from rows to many tensors or to another row, each in one launch.

    reduce:  target[slot][j] (+)= (rows[0, i] + rows[1, i] + ...) / divisor,  i = offset[slot] + j
    unpack:  target[slot][j] (+)= row[i] * scale
    relay:   out[i] = wire((rows[0, i] + rows[1, i] + ...) / divisor)

Sums are in fp32 and in row order. unpack is reduce's kernel, compiled for one row.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from .. import twin
from ..layout import Layout
from ..wire import Wire
from . import launch
from .rows import store_row, sum_rows
from .tiles import SMALL, below, choose, locate, store_tensor


@triton.jit(do_not_specialize=["first_slot", "first_tile", "size", "rank"])
def reduce_kernel(
    words: tl.tuple,
    slots: tl.tensor,
    tiles: tl.tensor,
    first_slot: tl.int32,
    first_tile: tl.int64,
    rows: tl.tensor,
    size: tl.int64,
    rank: tl.int64,
    divisor: tl.float32,
    scale: tl.float32,
    SOURCES: tl.constexpr,
    NARROW: tl.constexpr,
    BLOCK: tl.constexpr,
    SOFT_BF16: tl.constexpr,
) -> None:
    tile = first_tile + tl.program_id(0).to(tl.int64)
    slot, start, offset, span, outer, _, run, _ = locate(slots, tiles, tile, rank, BLOCK)
    address, kind, itemsize, add = choose(words, slot - first_slot)
    size = size.to(tl.int64)
    numel = outer * run

    if (address % 16 == 0) & ((numel % 8 == 0) | (start + BLOCK <= numel)):
        x = sum_rows(
            rows, size, offset + start, span - start, divisor, SOURCES, BLOCK, NARROW, SOFT_BF16
        )
        mask = below(numel - start, BLOCK, True)
        store_tensor(address + start * itemsize, kind, add, x * scale, mask, True, SOFT_BF16)
    else:
        STEP: tl.constexpr = min(SMALL, BLOCK)
        end = tl.minimum(start + BLOCK, numel)
        while start < end:
            y = sum_rows(
                rows, size, offset + start, span - start, divisor, SOURCES, STEP, NARROW, SOFT_BF16
            )
            part = below(numel - start, STEP, False)
            store_tensor(address + start * itemsize, kind, add, y * scale, part, False, SOFT_BF16)
            start += STEP


@triton.jit(do_not_specialize=["size"])
def relay_kernel(
    rows: tl.tensor,
    out: tl.tensor,
    size: tl.int64,
    divisor: tl.float32,
    key: tl.tensor | None,
    SOURCES: tl.constexpr,
    NARROW: tl.constexpr,
    OUT_NARROW: tl.constexpr,
    BLOCK: tl.constexpr,
    SOFT_BF16: tl.constexpr,
) -> None:
    size = size.to(tl.int64)
    at = tl.program_id(0).to(tl.int64) * BLOCK
    x = sum_rows(rows, size, at, size - at, divisor, SOURCES, BLOCK, NARROW, SOFT_BF16)
    store_row(out, at, size - at, x, key, OUT_NARROW, SOFT_BF16)


def reduce(
    layout: Layout,
    rows: torch.Tensor,
    wire: Wire,
    targets: Sequence[torch.Tensor],
    accumulate: Sequence[bool],
    *,
    rank: int = 0,
    divisor: float = 1.0,
) -> None:
    if launch.supported(targets, wire):
        _to_tensors(layout, rows, wire, targets, accumulate, rank, divisor, 1.0)
    else:
        twin.reduce(layout, rows, wire, targets, accumulate, rank=rank, divisor=divisor)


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
    if launch.supported(targets, wire):
        _to_tensors(layout, row.view(1, -1), wire, targets, accumulate, rank, 1.0, scale)
    else:
        twin.unpack(layout, row, wire, targets, accumulate, rank=rank, scale=scale)


def relay(
    rows: torch.Tensor,
    wire: Wire,
    out: torch.Tensor,
    out_wire: Wire,
    *,
    divisor: float = 1.0,
    key: torch.Tensor | None = None,
) -> None:
    if not launch.supported((), wire, out_wire):
        twin.relay(rows, wire, out, out_wire, divisor=divisor, key=key)
        return
    size, sources = out_wire.values(out.numel()), rows.shape[0]
    launch.check_rows(rows, wire, sources * size)
    launch.check_rows(out, out_wire, size)
    block = launch.block_for(wire, out_wire)
    grid, arguments = (-(-size // block), 1), (rows, out, size, float(divisor), key)
    launch.start(relay_kernel, grid, arguments, sources, wire.narrow, out_wire.narrow, block)


def _to_tensors(
    layout: Layout,
    rows: torch.Tensor,
    wire: Wire,
    targets: Sequence[torch.Tensor],
    accumulate: Sequence[bool],
    rank: int,
    divisor: float,
    scale: float,
) -> None:
    layout.check(targets, rank)
    sources = rows.shape[0]
    launch.check_rows(rows, wire, sources * layout.size)
    if not all(map(torch.Tensor.is_contiguous, targets)):
        raise ValueError("the targets of a bucket must be contiguous")
    block, words = launch.block_for(wire), launch.words(targets, accumulate)
    for count, leading in launch.launches(layout, words, block, rows.device):
        arguments = (*leading, rows, layout.size, rank, float(divisor), float(scale))
        launch.start(reduce_kernel, (count, 1), arguments, sources, wire.narrow, block)
