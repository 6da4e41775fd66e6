"""reduce and relay: from rows to many tensors or to another row, each in one launch.

    reduce:  target[slot][j] (+)= (rows[0, i] + rows[1, i] + ...) / divisor,  i = offset[slot] + j
    relay:   out[i] (+)= wire((rows[0, i] + rows[1, i] + ...) / divisor)

Sums are in fp32 and in row order. `rows` is a tuple of matrices of `HEIGHT` rows each. A `HEIGHT`
of 0 makes reduce an unpack of one row, whose consecutive parts of `size` values `rows` then holds.

With one matrix there is a program for each tile. If there are several matrices, they lie in peers'
memory, and the link between the GPUs limits the speed. A few programs then loop over all the tiles,
which leaves the rest of the GPU to backward.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .rows import load_row, store_row, sum_rows
from .tiles import SMALL, below, choose, locate, store_tensor


@triton.jit
def _read(
    source: tl.tuple,
    at: tl.tensor,
    count: tl.tensor,
    HEIGHT: tl.constexpr,
    SIZE: tl.constexpr,
    NARROW: tl.constexpr,
    SOFT_BF16: tl.constexpr,
) -> tl.tensor:
    """A tile of the result. In an unpack it must not span two parts."""
    rows, size, divisor = source
    if HEIGHT == 0:
        part = rows[0]
        for i in tl.static_range(1, len(rows)):
            part = tl.where(at >= i * size, rows[i], part)
        x = load_row(part, at % size, count, SIZE, NARROW, SOFT_BF16)
    else:
        x = sum_rows(rows, size, at, count, divisor, HEIGHT, SIZE, NARROW, SOFT_BF16)
    return x


@triton.jit
def _reduce_tile(
    tables: tl.tuple,
    tile: tl.tensor,
    source: tl.tuple,
    HEIGHT: tl.constexpr,
    NARROW: tl.constexpr,
    BLOCK: tl.constexpr,
    SOFT_BF16: tl.constexpr,
) -> None:
    words, slots, tiles, first_slot, rank = tables
    slot, start, offset, span, outer, _, run, _ = locate(slots, tiles, tile, rank, BLOCK)
    address, kind, itemsize, add = choose(words, slot - first_slot)
    size, numel = source[1], outer * run

    aligned = (address % 16 == 0) & ((numel % 8 == 0) | (start + BLOCK <= numel))
    if HEIGHT == 0:
        aligned &= (offset + start) % size + tl.minimum(span - start, BLOCK) <= size
    if aligned:
        x = _read(source, offset + start, span - start, HEIGHT, BLOCK, NARROW, SOFT_BF16)
        mask = below(numel - start, BLOCK, True)
        store_tensor(address + start * itemsize, kind, add, x, mask, True, SOFT_BF16)
    else:
        STEP: tl.constexpr = min(SMALL, BLOCK)
        end = tl.minimum(start + BLOCK, numel)
        while start < end:
            count = tl.minimum(span - start, STEP)
            if HEIGHT == 0:
                count = tl.minimum(count, size - (offset + start) % size)
            y = _read(source, offset + start, count, HEIGHT, STEP, NARROW, SOFT_BF16)
            part = below(tl.minimum(end - start, count), STEP, False)
            store_tensor(address + start * itemsize, kind, add, y, part, False, SOFT_BF16)
            start += count


@triton.jit(do_not_specialize=["first_slot", "first_tile", "count", "size", "rank"])
def reduce_kernel(
    words: tl.tuple,
    slots: tl.tensor,
    tiles: tl.tensor,
    first_slot: tl.int32,
    first_tile: tl.int64,
    count: tl.int64,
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
    tables, source = (words, slots, tiles, first_slot, rank), (rows, size.to(tl.int64), divisor)
    if len(rows) == 1:
        _reduce_tile(tables, tile, source, HEIGHT, NARROW, BLOCK, SOFT_BF16)
    else:
        while tile < first_tile + count:
            _reduce_tile(tables, tile, source, HEIGHT, NARROW, BLOCK, SOFT_BF16)
            tile += tl.num_programs(0)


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
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
    SOFT_BF16: tl.constexpr,
) -> None:
    size = size.to(tl.int64)
    at = tl.program_id(0).to(tl.int64) * BLOCK
    while at < size:
        x = sum_rows(rows, size, at, size - at, divisor, HEIGHT, BLOCK, NARROW, SOFT_BF16)
        store_row(out, at, size - at, x, key, OUT_NARROW, ADD, SOFT_BF16)
        at += tl.num_programs(0).to(tl.int64) * BLOCK
