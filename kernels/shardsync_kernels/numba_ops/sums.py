"""Summing the same columns of several rows into a tile, in fp32 and in the rows' order."""

import numpy
from numba import float32, int64

from .compiling import inner
from .formats import FP16, FP32, INT8, itemsize
from .intrinsics import (
    LINE,
    add_strips,
    empty_sum,
    interleave,
    load_split_bf16,
    load_strip,
    pointer,
    prefetch,
    store_strip,
    to_bits,
)
from .tiles import load_row, prefetch_bytes
from .tuning import PREFETCH_ROWS, ROWS_PER_PASS, STRIP


@inner
def sum_rows(tile: int, rows: numpy.ndarray, form: int, at: int, count: int) -> None:
    """Write to `tile` the sum of `count` values of each row, from position `at` on.

    `rows` holds the rows' addresses.
    """
    table, height = int64(rows.ctypes.data), len(rows)
    done = count - count % STRIP if _has_strips(form, height) else 0
    if done:
        _sum_strips(tile, table, height, form, at, done)
    if done < count:
        _sum_row_by_row(tile + 4 * done, table, height, form, at + done, count - done)


@inner
def whole_strips(count: int, room: int, form: int, height: int) -> int:
    """Round `count` up to whole strips, if the rows have `room` values left and it helps.

    Summing a few values too many is quicker than summing the remainder row by row.
    """
    return min(count + -count % STRIP, room) if _has_strips(form, height) else count


@inner
def divide(tile: int, count: int, divisor: float) -> float:
    """Divide `tile` by `divisor`, or give a factor that does so when the tile is stored.

    Multiplying by a reciprocal is quicker, but gives the same bits only for a power of two.
    """
    if to_bits(divisor) & 0x7FFFFF == 0:
        return float32(1) / divisor
    values = pointer(tile, float32)
    for i in range(count):
        values[i] /= divisor
    return float32(1)


@inner
def _has_strips(form: int, height: int) -> bool:
    return height > 1 and form < INT8 and form != FP16


@inner
def _sum_strips(tile: int, table: int, height: int, form: int, at: int, count: int) -> None:
    """Sum fp32 or bf16 rows in passes over the tile, each of which adds `ROWS_PER_PASS` rows.

    The hardware cannot guess which rows come next. So while a pass reads a strip of a row, it
    prefetches that strip of the row that takes its place in the next pass. The last pass
    prefetches the next tile of the first rows.
    """
    rows, width = pointer(table, int64), itemsize(form)
    for first in range(0, height, ROWS_PER_PASS):
        last = min(first + ROWS_PER_PASS, height)
        for start in range(0, count, STRIP):
            total = load_strip(tile + 4 * start) if first else empty_sum()
            offset = (at + start) * width
            for row in range(first, last):
                if row + ROWS_PER_PASS < height:
                    ahead = rows[row + ROWS_PER_PASS] + offset
                else:
                    ahead = rows[row % ROWS_PER_PASS] + offset + count * width
                if form == FP32:
                    for line in range(4 * STRIP // LINE if PREFETCH_ROWS else 0):
                        prefetch(ahead + line * LINE)
                    total = add_strips(total, load_strip(rows[row] + offset))
                else:
                    for line in range(2 * STRIP // LINE if PREFETCH_ROWS else 0):
                        prefetch(ahead + line * LINE)
                    total = add_strips(total, load_split_bf16(rows[row] + offset))
            # A sum of bf16 stays in its split order from one pass to the next.
            if form != FP32 and last == height:
                total = interleave(total)
            store_strip(tile + 4 * start, total)


@inner
def _sum_row_by_row(tile: int, table: int, height: int, form: int, at: int, count: int) -> None:
    """Sum rows of any format and length, with one pass over the tile for each row."""
    rows = pointer(table, int64)
    width = itemsize(form) if form < INT8 else 0  # cells are not prefetched
    for row in range(height):
        ahead = rows[row + 1] if row + 1 < height else rows[0] + count * width
        prefetch_bytes(ahead + at * width, count * width)
        load_row(tile, rows[row], form, at, count, row > 0)
