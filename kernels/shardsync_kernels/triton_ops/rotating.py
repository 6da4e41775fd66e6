"""Device functions that move a tile to or from a row on a rotated wire. `rotated` has the formulas.

Here a tile is reshaped to have one block in each of its rows. `BITS` is the size of a code, and the
other terms are those of `rows`.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .. import rotated, wire
from .tiles import COLUMNS, random_bits

CELL, BLOCK, BLOCKS, STAGES = map(
    tl.constexpr, (wire.CELL, rotated.BLOCK, rotated.BLOCKS, rotated.STAGES)
)
LARGE, TOP, SEED, SEED_BITS, ROUND_UP = map(
    tl.constexpr, (rotated.LARGE, rotated.TOP, rotated.SEED, rotated.SEED_BITS, rotated.ROUND_UP)
)
ONE, INFINITY, MANTISSA = map(tl.constexpr, (rotated.ONE, rotated.INFINITY, rotated.MANTISSA))
RANGE, LARGEST = tl.constexpr(rotated.RANGE), tl.constexpr(rotated.LARGEST)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _stage(x: tl.tensor, APART: tl.constexpr) -> tl.tensor:
    """Replace each pair of values that are `APART` with their sum and their difference.

    A value finds its partner by subtracting its own bits from the integer sum of the pair's. That
    leaves every value in its thread: it compiles to one shuffle, or to nothing within a thread.
    """
    own = tl.reshape(_bits(x), (x.shape[0] * BLOCK // (2 * APART), 2, APART))
    partner = tl.sum(own, 1, keep_dims=True) - own
    negate_second = (tl.arange(0, 2) << 31)[None, :, None]
    return tl.reshape(_float(partner) + _float(own ^ negate_second), x.shape)


@triton.jit
def _rotate(x: tl.tensor) -> tl.tensor:
    for stage in tl.static_range(STAGES):
        x = _stage(x, 1 << stage)
    return x


@triton.jit
def _signs_and_dither(
    seed: tl.tensor, place: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each value's sign as the top bit of a word, and its dither."""
    random = random_bits(place[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], seed[:, None], 0)
    return random >> 23 << 31, _float(random & MANTISSA | ONE) + (HALF - 1.5)


@triton.jit
def _locate(
    rows: tl.tensor, at: tl.tensor, count: tl.tensor, SIZE: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """For each block: pointers to its codes and its cell's scale words, its place, and its mask."""
    BYTES: tl.constexpr = BLOCK * BITS // 8
    CELL_BYTES: tl.constexpr = BLOCKS * (BYTES + 2)
    local = tl.arange(0, SIZE // BLOCK)
    block = (at % CELL // BLOCK).to(tl.int32) + local
    cell, place = rows + at // CELL * CELL_BYTES + block // BLOCKS * CELL_BYTES, block % BLOCKS
    codes = (cell + place * BYTES)[:, None] + tl.arange(0, BYTES)[None, :]
    return codes, cell + BLOCKS * BYTES, place, local * BLOCK < count


@triton.jit
def _join_pairs(code: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Make one code of each two neighbours, with the first in the low bits."""
    first, second = tl.split(tl.reshape(code, (code.shape[0], code.shape[1] // 2, 2)))
    return first | second << BITS


@triton.jit
def _split_pairs(code: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    pairs = tl.join(code & ((1 << BITS) - 1), code >> BITS)
    return tl.reshape(pairs, (code.shape[0], code.shape[1] * 2))


@triton.jit
def store_rotated(
    rows: tl.tensor,
    at: tl.tensor,
    count: tl.tensor,
    tile: tl.tensor,
    key: tl.tensor,
    BITS: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = tile.shape[0] * COLUMNS
    HALF: tl.constexpr = ((1 << BITS) - 1) / 2
    codes, words, place, mask = _locate(rows, at, count, SIZE, BITS)
    cell_start = at.to(tl.int32) + (tl.arange(0, SIZE // BLOCK) - place) * BLOCK
    both_halves = tl.load(key)
    seed = random_bits(cell_start, both_halves, (both_halves >> 32).to(tl.uint32))
    signs, dither = _signs_and_dither(seed, place, HALF)

    x = tl.reshape(tile, (SIZE // BLOCK, BLOCK))
    largest = tl.max(_bits(x) & 0x7FFFFFFF, 1)
    large, plain = largest >= ONE, (largest == 0) | (largest >= INFINITY)
    y = _rotate(_float(_bits(x * tl.where(large, 1 / RANGE, RANGE)[:, None]) ^ signs))
    word = tl.where(plain, 0, (tl.max(_bits(y) & 0x7FFFFFFF, 1) + ROUND_UP) >> 16 & TOP)
    factor = tl.div_rn(tl.full(word.shape, HALF, tl.float32), _float(word << 16))
    code = tl.minimum((y * factor[:, None] + dither + 0.5).to(tl.int32), (1 << BITS) - 1)
    code = tl.where(plain[:, None], (x != 0).to(tl.int32), code)
    if BITS == 2:
        code = _join_pairs(code, 2)
    if BITS <= 4:
        code = _join_pairs(code, 4)
    tl.store(codes, code.to(tl.uint8), mask[:, None])
    word |= tl.where(large, LARGE, 0) | seed >> place * SEED_BITS & SEED
    tl.store(words.to(tl.pointer_type(tl.uint16)) + place, word.to(tl.uint16), mask)


@triton.jit
def load_rotated(
    rows: tl.tensor, at: tl.tensor, count: tl.tensor, SIZE: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    HALF: tl.constexpr = ((1 << BITS) - 1) / 2
    codes, words, place, mask = _locate(rows, at, count, SIZE, BITS)
    seed, word = tl.zeros(place.shape, tl.int32), tl.zeros(place.shape, tl.int32)
    for pair in tl.static_range(BLOCKS // 2):  # the cell's scale words, two at a time
        two = tl.load(words.to(tl.pointer_type(tl.int32)) + pair, mask, 0)
        seed |= (two & SEED | (two >> 16 & SEED) << SEED_BITS) << 2 * SEED_BITS * pair
        word = tl.where(place // 2 == pair, two >> place % 2 * 16, word)
    signs, dither = _signs_and_dither(seed, place, HALF)

    code = tl.load(codes, mask[:, None], 0).to(tl.int32)
    if BITS <= 4:
        code = _split_pairs(code, 4)
    if BITS == 2:
        code = _split_pairs(code, 2)
    step = _float((word & TOP) << 16) * (1 / HALF / BLOCK)
    x = _rotate(code.to(tl.float32) - dither) * step[:, None]
    x *= tl.where((word & LARGE) != 0, RANGE, 1 / RANGE)[:, None]
    x = _bits(tl.maximum(tl.minimum(x, LARGEST), -LARGEST)) ^ signs
    x = tl.where(((word & TOP) == 0)[:, None], tl.where(code != 0, INFINITY, 0), x)
    return tl.reshape(_float(x), (SIZE // COLUMNS, COLUMNS))
