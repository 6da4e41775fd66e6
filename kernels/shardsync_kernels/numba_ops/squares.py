"""Sums of squares of values in memory.

Short runs are summed in fp32, which is quick, and their sums are added in fp64. A run whose sum
overflows fp32, or is so small that underflow may have changed it, is summed again in fp64, where
the square of an fp32 can do neither. So a sum is finite exactly if all its values are.
"""

import math

from numba import float32, float64, int64, uint16

from .compiling import inner
from .formats import FP16, FP32, from_bf16, from_fp16, itemsize
from .intrinsics import (
    LINE,
    add_square,
    add_squares,
    atomic_add,
    empty_sum,
    load_fp16_magnitudes,
    load_split_bf16,
    load_strip,
    memcpy,
    pointer,
    prefetch,
    stream_line,
    total_of,
)
from .tuning import SQUARES_AHEAD, STRIP

# The values in a run. With 16 squares in each lane, its sum is right to one part in a million.
RUN = 16 * STRIP
# Underflow loses less than 2 ** -126 of each square, which is nothing beside a sum of this size.
SMALLEST_SUM = 2.0**-90


@inner
def sum_squares(source: int, kind: int, count: int) -> float:
    """Give the sum of the squares of the `count` values at `source`."""
    done = count - count % STRIP
    total = _by_strips(int64(0), source, kind, done) if done else 0.0
    return total + _by_values(source + done * itemsize(kind), kind, count - done)


@inner
def stream_and_sum_squares(target: int, source: int, kind: int, count: int) -> float:
    """Copy values past the cache, and give the sum of their squares.

    One loop does both, so the arithmetic runs while the copy waits for memory. Only whole lines
    can be streamed, so the two ends are copied plainly.
    """
    width = itemsize(kind)
    head = min(-target % LINE // width, count)
    tail = (count - head) % STRIP
    start, end = head * width, (count - tail) * width
    memcpy(target, source, start)
    total = _by_values(source, kind, head)
    total += _by_strips(target + start, source + start, kind, count - head - tail)
    memcpy(target + end, source + end, tail * width)
    return total + _by_values(source + end, kind, tail)


@inner
def add_to_entry(sums: int, index: int, total: float) -> None:
    """Add `total`, or NaN if it is not finite, to the fp64 vector at the address `sums`.

    The addition is atomic, since another thread may have the rest of the same tensor.
    """
    if total != 0:
        atomic_add(sums + 8 * index, total if total < math.inf else math.nan)


@inner
def _by_strips(target: int, source: int, kind: int, count: int) -> float:
    """Sum whole strips, a run at a time. Unless `target` is 0, also stream them there."""
    width, total = itemsize(kind), 0.0
    for start in range(0, count, RUN):
        at, length = start * width, min(RUN, count - start)
        quick = _in_fp32(target + at if target else 0, source + at, kind, length)
        if SMALLEST_SUM <= quick < math.inf:
            total += quick
        elif not _all_zero(source + at, length * width):  # as is much of an embedding's gradient
            total += _by_values(source + at, kind, length)
    return total


@inner
def _in_fp32(target: int, source: int, kind: int, count: int) -> float:
    """Sum one run of whole strips in fp32. Unless `target` is 0, also stream them there."""
    sums = empty_sum()
    if kind == FP32:
        for at in range(0, 4 * count, 4 * STRIP):
            sums = add_squares(sums, load_strip(source + at))
            _pass_lines(target, source, at, int64(4 * STRIP))
    elif kind == FP16:
        for at in range(0, 2 * count, 2 * STRIP):
            sums = add_squares(sums, load_fp16_magnitudes(source + at))
            _pass_lines(target, source, at, int64(2 * STRIP))
    else:
        for at in range(0, 2 * count, 2 * STRIP):
            sums = add_squares(sums, load_split_bf16(source + at))
            _pass_lines(target, source, at, int64(2 * STRIP))
    return total_of(sums)


@inner
def _all_zero(source: int, nbytes: int) -> bool:
    halves, seen = pointer(source, uint16), uint16(0)
    for i in range(nbytes // 2):
        seen = uint16(seen | halves[i])
    return seen == 0


@inner
def _pass_lines(target: int, source: int, at: int, nbytes: int) -> None:
    """Prefetch a later strip, and stream the strip at byte `at` unless `target` is 0."""
    for line in range(nbytes // LINE):
        prefetch(source + at + line * LINE + SQUARES_AHEAD)
        if target:
            stream_line(target + at + line * LINE, source + at + line * LINE)


@inner
def _by_values(source: int, kind: int, count: int) -> float:
    """Sum any number of values in fp64, in loops that LLVM vectorises as it sees fit."""
    wide, short, total = pointer(source, float32), pointer(source, uint16), float64(0)
    if kind == FP32:
        for i in range(count):
            total = add_square(total, wide[i])
    elif kind == FP16:
        for i in range(count):
            total = add_square(total, from_fp16(short[i]))
    else:
        for i in range(count):
            total = add_square(total, from_bf16(short[i]))
    return total
