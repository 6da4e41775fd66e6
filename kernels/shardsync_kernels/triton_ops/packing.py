"""pack: many tensors to one row for each rank, in one launch.

    out[row, offset[slot] + j] (+)= wire(scale * shard(tensor[slot], order[row])[j]), then zeros
    watch[slot] += sum(tensor[slot] ** 2)

A program moves `STRETCH` values of one slot of one row. Without `watch`, that is one tile.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .rows import finite, store_row
from .tiles import SMALL, below, choose, load_tensor, locate, positions, to_nearest, widen


@triton.jit
def _gather(
    source: tl.tuple, start: tl.tensor, SIZE: tl.constexpr, WIDE: tl.constexpr, SOFT: tl.constexpr
) -> tl.tensor:
    """A tile of a shard, from position `start` of the flattened shard."""
    address, kind, itemsize, outer, line, run = source
    mask = below(outer * run - start, SIZE, WIDE)
    if outer == 1:
        x = load_tensor(address + start * itemsize, kind, positions(SIZE), mask, WIDE, SOFT)
    else:
        run = tl.maximum(run, 1)
        if WIDE:
            run, line, start = tl.maximum(run // 8, 1) * 8, line // 8 * 8, start // 8 * 8
        flat = start + positions(SIZE)
        x = load_tensor(address, kind, flat // run * (line - run) + flat, mask, WIDE, SOFT)
    return x


@triton.jit
def _sum_squares(
    x: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr, NARROW: tl.constexpr, SOFT: tl.constexpr
) -> tl.tensor:
    """A tile's sum of squares as an fp64, or NaN if `x * scale` is not finite on the wire.

    Squares can overflow or underflow fp32, and fp64 is slow on many GPUs. So the tile is first
    multiplied by the power of two that brings its largest value near 1, and only the sum is widened
    and multiplied back. Both factors are built from the bits of their exponents.
    """
    top = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)  # as bits, NaN is the largest of all
    exponent = tl.minimum((top >> 23) - 127, 126)  # 2 ** -127 would not be a normal fp32
    near_one = x * ((127 - exponent) << 23).to(tl.float32, bitcast=True)
    back = ((1023 + 2 * exponent).to(tl.int64) << 52).to(tl.float64, bitcast=True)
    total = tl.sum(near_one * near_one)

    # Rounding keeps the order of values, so the largest is the first to overflow.
    peak = top.to(tl.float32, bitcast=True) * scale
    if NARROW == 0:
        peak = widen(to_nearest(peak, DTYPE, SOFT), SOFT)
    return tl.where(finite(peak), total, float("nan")).to(tl.float64) * back


@triton.jit
def _move_tile(
    source: tl.tuple,
    target: tl.tuple,
    start: tl.tensor,
    scale: tl.tensor,
    key: tl.tensor | None,
    WATCH: tl.constexpr,
    NARROW: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
    SOFT_BF16: tl.constexpr,
) -> tl.tensor:
    """Move the tile at position `start` of a slot. With `WATCH`, give its `_sum_squares`."""
    address, _, _, outer, line, run = source
    out, at, span = target
    total = tl.full((), 0, tl.float64)
    whole_vectors = tl.where(
        outer == 1, (run % 8 == 0) | (start + BLOCK <= run), (run % 8 == 0) & (line % 8 == 0)
    )
    if (address % 16 == 0) & whole_vectors:
        x = _gather(source, start, BLOCK, True, SOFT_BF16)
        store_row(out, at + start, span - start, x * scale, key, NARROW, ADD, SOFT_BF16)
        if WATCH:
            total = _sum_squares(x, scale, out.dtype.element_ty, NARROW, SOFT_BF16)
    else:
        STEP: tl.constexpr = min(SMALL, BLOCK)
        end = tl.minimum(start + BLOCK, span)
        while start < end:
            y = _gather(source, start, STEP, False, SOFT_BF16)
            store_row(out, at + start, span - start, y * scale, key, NARROW, ADD, SOFT_BF16)
            if WATCH:
                total += _sum_squares(y, scale, out.dtype.element_ty, NARROW, SOFT_BF16)
            start += STEP
    return total


@triton.jit(do_not_specialize=["first_slot", "first_tile", "size"])
def pack_kernel(
    words: tl.tuple,
    slots: tl.tensor,
    tiles: tl.tensor,
    first_slot: tl.int32,
    first_tile: tl.int64,
    out: tl.tensor,
    size: tl.int64,
    order: tl.tensor | None,
    watch: tl.tensor | None,
    scale: tl.float32,
    key: tl.tensor | None,
    NARROW: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
    STRETCH: tl.constexpr,
    SOFT_BF16: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    rank = row
    if order is not None:
        rank = tl.load(order + row)
    tile = first_tile + tl.program_id(0).to(tl.int64)
    slot, start, offset, span, outer, line, run, skip = locate(slots, tiles, tile, rank, STRETCH)
    address, kind, itemsize, _ = choose(words, slot - first_slot)
    address += skip * itemsize
    source = (address, kind, itemsize, outer, line, run)
    target = (out, row * size + offset, span)
    if watch is None:
        _move_tile(source, target, start, scale, key, False, NARROW, ADD, BLOCK, SOFT_BF16)
    else:
        total, end = tl.full((), 0, tl.float64), tl.minimum(start + STRETCH, span)
        while start < end:
            total += _move_tile(
                source, target, start, scale, key, True, NARROW, ADD, BLOCK, SOFT_BF16
            )
            start += BLOCK
        # A tensor that is not sharded goes whole to every row, and counts only in rank 0's.
        tl.atomic_add(watch + slot, total, (rank == 0) | (skip > 0), sem="relaxed")
