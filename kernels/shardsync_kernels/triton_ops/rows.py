"""Device functions that move a tile to or from a row. `codec` has the narrow wires' formulas.

`NARROW` is `Wire.narrow`, negated for a rotated wire. `at` is a position in values from the start
of the first row, and `count` the number of values to move; both are multiples of the wire's
alignment.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .. import wire
from .rotating import load_rotated, store_rotated
from .tiles import COLUMNS, below, positions, random_bits, to_nearest, widen

CELL_BLOCKS = tl.constexpr(wire.CELL_BLOCKS)
INF = tl.constexpr(float("inf"))


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & 0x7FFFFFFF) < 0x7F800000


@triton.jit
def _noise(key: tl.tensor, at: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    bits = tl.load(key)
    position = at.to(tl.uint32) + positions(SIZE).to(tl.uint32)
    return random_bits(position, bits, (bits >> 32).to(tl.uint32))


@triton.jit
def _cells(
    rows: tl.tensor, at: tl.tensor, count: tl.tensor, SIZE: tl.constexpr, NARROW: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Pointers to a tile's codes and scales, and the mask of its blocks."""
    BYTES: tl.constexpr = COLUMNS * NARROW // 8
    CELL_BYTES: tl.constexpr = CELL_BLOCKS * (BYTES + 4)
    first = at // COLUMNS
    local = tl.arange(0, SIZE // COLUMNS)
    block = (first % CELL_BLOCKS).to(tl.int32) + local
    cell = rows + first // CELL_BLOCKS * CELL_BYTES + block // CELL_BLOCKS * CELL_BYTES
    codes = (cell + block % CELL_BLOCKS * BYTES)[:, None] + tl.arange(0, BYTES)[None, :]
    scales = (cell + CELL_BLOCKS * BYTES + block % CELL_BLOCKS * 4).to(tl.pointer_type(tl.float32))
    return codes, scales, local * COLUMNS < count


@triton.jit
def store_row(
    rows: tl.tensor,
    at: tl.tensor,
    count: tl.tensor,
    x: tl.tensor,
    key: tl.tensor | None,
    NARROW: tl.constexpr,
    ADD: tl.constexpr,
    SOFT_BF16: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = x.shape[0] * COLUMNS
    if NARROW == 0 or NARROW == 16:
        pointers, inside = rows + at // 8 * 8 + positions(SIZE), below(count, SIZE, True)
        if NARROW == 0:
            if ADD:
                x = widen(tl.load(pointers, inside), SOFT_BF16) + x
            stored = to_nearest(x, rows.dtype.element_ty, SOFT_BF16)
        else:
            bits = x.to(tl.int32, bitcast=True)
            carry = tl.where((bits & 0x7FFFFFFF) < 0x7F7F0000, _noise(key, at, SIZE) >> 8, 0)
            high = tl.where(x != x, 0x7FC0, (bits + carry) >> 16)
            stored = high.to(tl.int16).to(tl.bfloat16, bitcast=True)
        tl.store(pointers, stored, inside)
    elif NARROW < 0:
        store_rotated(rows, at, count, x, key, -NARROW)
    else:
        LEVELS: tl.constexpr = (1 << (NARROW - 1)) - 1
        kept = tl.where(finite(x), x, 0.0)
        top = tl.max(tl.abs(kept), 1)
        t = tl.div_rn(kept, tl.where(top > 0, top, 1.0)[:, None]) * LEVELS
        floor = tl.floor(t)
        up = _noise(key, at, SIZE).to(tl.float32) * (1.0 / (1 << 24)) < t - floor
        code = tl.where(finite(x), floor.to(tl.int32) + up.to(tl.int32), -LEVELS - 1)
        if NARROW == 4:
            even, odd = tl.split(tl.reshape(code, (SIZE // COLUMNS, COLUMNS // 2, 2)))
            code = (even & 15) | (odd << 4)
        codes, scales, mask = _cells(rows, at, count, SIZE, NARROW)
        tl.store(codes, code.to(tl.uint8), mask[:, None])
        tl.store(scales, tl.div_rn(top, tl.full(top.shape, LEVELS, tl.float32)), mask)


@triton.jit
def load_row(
    rows: tl.tensor,
    at: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    NARROW: tl.constexpr,
    SOFT_BF16: tl.constexpr,
) -> tl.tensor:
    if NARROW == 0 or NARROW == 16:
        stored = tl.load(rows + at // 8 * 8 + positions(SIZE), below(count, SIZE, True))
        x = widen(stored, SOFT_BF16)
    elif NARROW < 0:
        x = load_rotated(rows, at, count, SIZE, -NARROW)
    else:
        codes, scales, mask = _cells(rows, at, count, SIZE, NARROW)
        code = tl.load(codes, mask[:, None]).to(tl.int8, bitcast=True).to(tl.int32)
        if NARROW == 4:
            code = tl.reshape(tl.join((code << 28) >> 28, code >> 4), (SIZE // COLUMNS, COLUMNS))
        x = code.to(tl.float32) * tl.load(scales, mask)[:, None]
        x = tl.where(code == -(1 << (NARROW - 1)), INF, x)
    return x


@triton.jit
def sum_rows(
    rows: tl.tuple,
    size: tl.tensor,
    at: tl.tensor,
    count: tl.tensor,
    divisor: tl.tensor,
    HEIGHT: tl.constexpr,
    SIZE: tl.constexpr,
    NARROW: tl.constexpr,
    SOFT_BF16: tl.constexpr,
) -> tl.tensor:
    """The sum, in order, of a tile of `HEIGHT` by `size` matrices, divided exactly."""
    total = load_row(rows[0], at, count, SIZE, NARROW, SOFT_BF16)
    if NARROW < 0:  # one loop over all the rows, since unrolled rotations would spill registers
        for row in tl.range(1, len(rows) * HEIGHT, loop_unroll_factor=1):
            matrix = rows[0]
            for i in tl.static_range(1, len(rows)):
                matrix = tl.where(row >= i * HEIGHT, rows[i], matrix)
            total += load_row(matrix, at + row % HEIGHT * size, count, SIZE, NARROW, SOFT_BF16)
    else:
        for i in tl.static_range(len(rows)):
            if i > 0:
                total += load_row(rows[i], at, count, SIZE, NARROW, SOFT_BF16)
            # Unrolled, so that several rows' loads are in flight at once.
            for row in tl.range(1, HEIGHT, loop_unroll_factor=min(max(HEIGHT - 1, 1), 7)):
                total += load_row(rows[i], at + row * size, count, SIZE, NARROW, SOFT_BF16)
    if divisor != 1.0:
        total = tl.div_rn(total, tl.full(total.shape, divisor, tl.float32))
    return total
