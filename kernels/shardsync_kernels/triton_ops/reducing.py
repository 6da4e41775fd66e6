"""reduce and relay: from rows to many tensors or to another row, each in one launch.

    reduce:  target[slot][j] (+)= (rows[0, i] + rows[1, i] + ...) / divisor,  i = offset[slot] + j
    relay:   out[i] = wire((rows[0, i] + rows[1, i] + ...) / divisor)

Sums are in fp32 and in row order. `rows` is a tuple of matrices of `HEIGHT` rows each.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .rows import store_row, sum_rows
from .tiles import SMALL, below, choose, locate, store_tensor


@triton.jit(do_not_specialize=["first_slot", "first_tile", "size", "rank"])
def reduce_kernel(
    words: tl.tuple,
    slots: tl.tensor,
    tiles: tl.tensor,
    first_slot: tl.int32,
    first_tile: tl.int64,
    rows: tl.tuple,
    size: tl.int64,
    rank: tl.int64,
    divisor: tl.float32,
    HEIGHT: tl.constexpr,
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
            rows, size, offset + start, span - start, divisor, HEIGHT, BLOCK, NARROW, SOFT_BF16
        )
        mask = below(numel - start, BLOCK, True)
        store_tensor(address + start * itemsize, kind, add, x, mask, True, SOFT_BF16)
    else:
        STEP: tl.constexpr = min(SMALL, BLOCK)
        end = tl.minimum(start + BLOCK, numel)
        while start < end:
            y = sum_rows(
                rows, size, offset + start, span - start, divisor, HEIGHT, STEP, NARROW, SOFT_BF16
            )
            part = below(numel - start, STEP, False)
            store_tensor(address + start * itemsize, kind, add, y, part, False, SOFT_BF16)
            start += STEP


@triton.jit(do_not_specialize=["size"])
def relay_kernel(
    rows: tl.tuple,
    out: tl.tensor,
    size: tl.int64,
    divisor: tl.float32,
    key: tl.tensor | None,
    HEIGHT: tl.constexpr,
    NARROW: tl.constexpr,
    OUT_NARROW: tl.constexpr,
    BLOCK: tl.constexpr,
    SOFT_BF16: tl.constexpr,
) -> None:
    size = size.to(tl.int64)
    at = tl.program_id(0).to(tl.int64) * BLOCK
    x = sum_rows(rows, size, at, size - at, divisor, HEIGHT, BLOCK, NARROW, SOFT_BF16)
    store_row(out, at, size - at, x, key, OUT_NARROW, SOFT_BF16)
