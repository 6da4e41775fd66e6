"""pack: many tensors to one row for each rank, in one launch.

    out[row, offset[slot] + j] (+)= wire(scale * shard(tensor[slot], order[row])[j]), then zeros

A program moves one tile of one slot of one row.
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
def _note_nonfinite(
    flag: tl.tensor, x: tl.tensor, DTYPE: tl.constexpr, NARROW: tl.constexpr, SOFT: tl.constexpr
) -> None:
    if NARROW == 0:  # the cast to the wire can overflow too
        x = widen(to_nearest(x, DTYPE, SOFT), SOFT)
    tl.store(flag, 1, tl.min(finite(x).to(tl.int32)) == 0)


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
    SOFT_BF16: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    rank = row
    if order is not None:
        rank = tl.load(order + row)
    tile = first_tile + tl.program_id(0).to(tl.int64)
    slot, start, offset, span, outer, line, run, skip = locate(slots, tiles, tile, rank, BLOCK)
    address, kind, itemsize, _ = choose(words, slot - first_slot)
    address += skip * itemsize
    source = (address, kind, itemsize, outer, line, run)
    at = row * size + offset

    whole_vectors = tl.where(
        outer == 1, (run % 8 == 0) | (start + BLOCK <= run), (run % 8 == 0) & (line % 8 == 0)
    )
    if (address % 16 == 0) & whole_vectors:
        x = _gather(source, start, BLOCK, True, SOFT_BF16) * scale
        store_row(out, at + start, span - start, x, key, NARROW, ADD, SOFT_BF16)
        if watch is not None:
            _note_nonfinite(watch + slot, x, out.dtype.element_ty, NARROW, SOFT_BF16)
    else:
        STEP: tl.constexpr = min(SMALL, BLOCK)
        end = tl.minimum(start + BLOCK, span)
        while start < end:
            y = _gather(source, start, STEP, False, SOFT_BF16) * scale
            store_row(out, at + start, span - start, y, key, NARROW, ADD, SOFT_BF16)
            if watch is not None:
                _note_nonfinite(watch + slot, y, out.dtype.element_ty, NARROW, SOFT_BF16)
            start += STEP
