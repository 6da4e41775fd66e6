"""Sums of squares of values in memory.

They are made in fp64, in which the square of an fp32 can neither overflow nor underflow. So a sum
is finite exactly if all its values are.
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
    load_split_bf16,
    load_strip,
    memcpy,
    no_squares,
    pointer,
    prefetch,
    stream_line,
    total_of,
)
from .tuning import SQUARES_AHEAD, STRIP


@inner
def sum_squares(source: int, kind: int, count: int) -> float:
    """Give the sum of the squares of the `count` values at `source`."""
    done = 0 if kind == FP16 else count - count % STRIP
    total = _by_strips(int64(0), source, kind, done) if done else 0.0
    return total + _by_values(source + done * itemsize(kind), kind, count - done)


@inner
def stream_and_sum_squares(target: int, source: int, kind: int, count: int) -> float:
    """Copy fp32 or bf16 values past the cache, and give the sum of their squares.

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
    """Sum whole strips of fp32 or bf16. Unless `target` is 0, also stream them there."""
    squares = no_squares()
    if kind == FP32:
        for at in range(0, 4 * count, 4 * STRIP):
            squares = add_squares(squares, load_strip(source + at))
            _pass_lines(target, source, at, int64(4 * STRIP))
    else:
        for at in range(0, 2 * count, 2 * STRIP):
            squares = add_squares(squares, load_split_bf16(source + at))
            _pass_lines(target, source, at, int64(2 * STRIP))
    return total_of(squares)


@inner
def _pass_lines(target: int, source: int, at: int, nbytes: int) -> None:
    """Prefetch a later strip, and stream the strip at byte `at` unless `target` is 0."""
    for line in range(nbytes // LINE):
        prefetch(source + at + line * LINE + SQUARES_AHEAD)
        if target:
            stream_line(target + at + line * LINE, source + at + line * LINE)


@inner
def _by_values(source: int, kind: int, count: int) -> float:
    """Sum any number of values of any kind, in loops that LLVM vectorises as it sees fit."""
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
