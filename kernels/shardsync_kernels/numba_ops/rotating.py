"""Moving values between a tile and a row on a rotated wire. `rotated` has the formulas.

`at` and `count` are multiples of a block, and the other terms are those of `tiles`.
"""

import math

from numba import float32, int32, uint8, uint16

from ..rotated import (
    BLOCK,
    BLOCKS,
    INFINITY,
    LARGE,
    ONE,
    RANGE,
    ROUND_UP,
    SEED,
    SEED_BITS,
    TOP,
)
from ..wire import CELL
from .blocks import draw, largest, pack_codes, quantise, restore, rotate, unpack_codes
from .compiling import inner
from .formats import noise
from .intrinsics import from_bits, new_tile, pointer


@inner
def _locate(row: int, at: int, bits: int) -> tuple[int, int, int]:
    """Give the addresses of a block's codes and of its cell's scale words, and its place there."""
    width, place = BLOCK * bits // 8, at % CELL // BLOCK
    cell = row + at // CELL * BLOCKS * (width + 2)
    return cell + place * width, cell + BLOCKS * width, place


@inner
def store_rotated(
    tile: int, row: int, bits: int, at: int, count: int, factor: float, key: int
) -> None:
    """Encode `tile * factor` into `row`. The tile is overwritten.

    Each step goes over all the blocks before the next begins. A block's steps wait for each other,
    and this lets the CPU work on the next block meanwhile.
    """
    values, half = pointer(tile, float32), float32(((1 << bits) - 1) / 2)
    random, codes, words = new_tile(), new_tile(), pointer(new_tile(), int32)
    for i in range(count if factor != 1 else 0):
        values[i] *= factor
    for block in range(count // BLOCK):
        words[block] = largest(tile + 4 * BLOCK * block)
    for block in range(count // BLOCK):
        start, size = BLOCK * block, words[block]
        place = (at + start) % CELL
        seed = noise(key, at + start - place)
        word = (LARGE if size >= ONE else 0) | seed >> place // BLOCK * SEED_BITS & SEED
        if 0 < size < INFINITY:
            draw(random + 4 * start, seed, int32(place))
            scale = float32(1 / RANGE if size >= ONE else RANGE)
            rotate(tile + 4 * start, random + 4 * start, scale)
            word |= largest(tile + 4 * start) + ROUND_UP >> 16 & TOP
        words[block] = word
    for block in range(count // BLOCK):
        start, top = BLOCK * block, from_bits((words[block] & TOP) << 16)
        if top > 0:
            quantise(codes + start, tile + 4 * start, random + 4 * start, half / top, half)
        else:  # see [Note: blocks that are not rotated]
            for i in range(start, start + BLOCK):
                pointer(codes, uint8)[i] = values[i] != 0
        packed, scales, place = _locate(row, at + start, bits)
        pack_codes(packed, codes + start, bits)
        pointer(scales, uint16)[place] = words[block]


@inner
def load_rotated(tile: int, row: int, bits: int, at: int, count: int, add: bool) -> None:
    """Decode `count` values of `row`, and write or add them to `tile`.

    The last block is decoded whole, so `count` may end inside it.
    """
    values, half = pointer(tile, float32), ((1 << bits) - 1) / 2
    random, codes, unit, seed = new_tile(), new_tile(), float32(1 / half / BLOCK), 0
    for start in range(0, count, BLOCK):
        packed, scales, place = _locate(row, at + start, bits)
        if start == 0 or place == 0:
            seed = 0
            for block in range(BLOCKS):
                seed |= int32(pointer(scales, uint16)[block] & SEED) << block * SEED_BITS
        unpack_codes(codes + start, packed, bits)
        draw(random + 4 * start, int32(seed), int32(place * BLOCK))
    for start in range(0, count, BLOCK):
        _, scales, place = _locate(row, at + start, bits)
        word = pointer(scales, uint16)[place]
        if word & TOP:
            step = from_bits((word & TOP) << 16) * unit
            scale = float32(RANGE if word & LARGE else 1 / RANGE)
            restore(
                tile + 4 * start, codes + start, random + 4 * start, float32(half), step, scale, add
            )
        else:
            for i in range(start, start + BLOCK):
                x = float32(math.inf if pointer(codes, uint8)[i] else 0)
                values[i] = values[i] + x if add else x
