"""Moving values between a tile and a tensor or a row.

A tile is up to `TILE` values of fp32 on the stack, which stay in the first-level cache. Every
conversion goes through one, so each format needs only one loop to load it and one to store it.
Tiles, tensors and rows are all passed as addresses. `at` is a position in a row, counted in values.
On a coded wire, `at` and `count` are multiples of `QUANT_BLOCK`.
"""

import math

import numpy
from numba import float32, int8, int32, int64, uint8, uint16, uint32

from ..wire import CELL_BLOCKS, QUANT_BLOCK
from .compiling import inner
from .formats import (
    BF16,
    BF16_LARGEST,
    BF16_OVERFLOW,
    FP16,
    FP16_OVERFLOW,
    FP32,
    INFINITY,
    INT8,
    ROTATED,
    STOCHASTIC,
    from_bf16,
    from_code,
    from_fp16,
    itemsize,
    magnitude,
    noise,
    to_bf16,
    to_fp16,
)
from .intrinsics import LINE, from_bits, memcpy, new_tile, pointer, prefetch, stream_line, to_bits
from .rotating import load_rotated, store_rotated
from .squares import stream_and_sum_squares, sum_squares
from .tuning import STREAM_BYTES, TILE

# The ways to store values. STREAM writes past the cache. An ordinary store first reads the line
# that it overwrites, which is wasted on data that will not be used again soon.
WRITE, ADD, STREAM = range(3)

# One rank's shard of a tensor, as `(outer, line, run, skip)`. The tensor is `outer` lines of `line`
# elements, and the shard takes `run` elements from each line, after the first `skip`.
Shard = tuple[int, int, int, int]


# Plain floats in memory


@inner
def store_mode(add: bool, nbytes: int) -> int:
    """Choose how to store values in a call that writes `nbytes` in all."""
    return ADD if add else STREAM if nbytes >= STREAM_BYTES else WRITE


@inner
def prefetch_bytes(address: int, nbytes: int) -> None:
    """Start loading `nbytes` at `address` into the cache."""
    for line in range(address, address + nbytes, LINE):
        prefetch(line)


@inner
def move(target: int, source: int, nbytes: int, mode: int) -> None:
    """Copy bytes. Only whole lines can be streamed, so the two ends are always copied plainly."""
    head = min(-target % LINE, nbytes) if mode == STREAM else nbytes
    end = nbytes - (nbytes - head) % LINE
    memcpy(target, source, head)
    for at in range(head, end, LINE):
        stream_line(target + at, source + at)
    if end < nbytes:
        memcpy(target + end, source + end, nbytes - end)


@inner
def clear(address: int, nbytes: int) -> None:
    """Write zeros."""
    target = pointer(address, uint8)
    for i in range(nbytes):
        target[i] = 0


@inner
def load(tile: int, address: int, kind: int, count: int, add: bool) -> None:
    """Widen the `count` values at `address`, and write or add them to `tile`."""
    values, wide, short = (
        pointer(tile, float32),
        pointer(address, float32),
        pointer(address, uint16),
    )
    if kind == FP32:
        for i in range(count):
            values[i] = values[i] + wide[i] if add else wide[i]
    elif kind == FP16:
        for i in range(count):
            values[i] = values[i] + from_fp16(short[i]) if add else from_fp16(short[i])
    else:
        for i in range(count):
            values[i] = values[i] + from_bf16(short[i]) if add else from_bf16(short[i])


@inner
def store(tile: int, address: int, kind: int, count: int, factor: float, mode: int) -> None:
    """Write `tile * factor` at `address`, or add it to what is there, rounding once to `kind`."""
    place, add = new_tile() if mode == STREAM else address, mode == ADD
    values, wide, short = pointer(tile, float32), pointer(place, float32), pointer(place, uint16)
    if kind == FP32:
        for i in range(count):
            wide[i] = wide[i] + values[i] * factor if add else values[i] * factor
    elif kind == FP16:
        for i in range(count):
            x = values[i] * factor
            short[i] = to_fp16(from_fp16(short[i]) + x if add else x)
    else:
        for i in range(count):
            x = values[i] * factor
            short[i] = to_bf16(from_bf16(short[i]) + x if add else x)
    if mode == STREAM:
        move(address, place, count * itemsize(kind), mode)


@inner
def convert(target: int, kind: int, source: int, source_kind: int, count: int, mode: int) -> None:
    """Write or add at most one tile of values from `source` to `target`, in any two formats."""
    if kind == source_kind and mode != ADD:
        move(target, source, count * itemsize(kind), mode)
    elif source_kind == FP32:
        store(source, target, kind, count, float32(1), mode)
    else:
        tile = new_tile()
        load(tile, source, source_kind, count, numpy.bool_(False))
        store(tile, target, kind, count, float32(1), mode)


@inner
def _locate(tensor: tuple[int, int], shard: Shard, position: int) -> tuple[int, int]:
    """Give the address of a position in a flattened shard, and the values left in its run."""
    (address, kind), (_, line, run, skip) = tensor, shard
    lines, place = divmod(position, run)
    return address + (lines * line + skip + place) * itemsize(kind), run - place


@inner
def gather(
    target: int, form: int, tensor: tuple[int, int], shard: Shard, start: int, count: int, mode: int
) -> None:
    """Write `count` values of a flattened shard, from position `start` on, to `target`.

    `tensor` is an address and a kind. `form` is either that kind or FP32. Positions beyond the
    shard's end, and all those of a missing tensor, are zeros.
    """
    kind, width, done = tensor[1], itemsize(form), 0
    present = min(count, shard[0] * shard[2] - start) if kind else 0
    while done < present:
        source, length = _locate(tensor, shard, start + done)
        length = min(length, present - done)
        if kind == form:
            move(target + done * width, source, length * width, mode)
        else:
            load(target + done * width, source, kind, length, numpy.bool_(False))
        done += length
    clear(target + done * width, (count - done) * width)


@inner
def gather_watched(
    target: int, tensor: tuple[int, int], shard: Shard, start: int, count: int, mode: int
) -> float:
    """Do as `gather` does in the tensor's own format, and give the values' sum of squares.

    The tensor is not missing. If `target` is 0, nothing is written.
    """
    kind, width, done, total = tensor[1], itemsize(tensor[1]), 0, 0.0
    present = min(count, shard[0] * shard[2] - start)
    while done < present:
        source, length = _locate(tensor, shard, start + done)
        length, place = min(length, present - done), target + done * width
        if target and mode == STREAM:
            total += stream_and_sum_squares(place, source, kind, length)
        else:
            length = min(length, TILE)  # so that the copy finds the values in the cache
            total += sum_squares(source, kind, length)
            if target:
                move(place, source, length * width, mode)
        done += length
    if target:
        clear(target + done * width, (count - done) * width)
    return total


@inner
def watch_tile(tile: int, count: int, factor: float, form: int) -> float:
    """Give the sum of squares of `tile`. It is not finite if `tile * factor` overflows `form`."""
    total = sum_squares(tile, int64(FP32), count)
    limit = FP16_OVERFLOW if form == FP16 else BF16_OVERFLOW if form == BF16 else INFINITY
    # No value exceeds the norm, so only a tile whose norm comes near the limit needs a closer look.
    if magnitude(float32(2 * math.sqrt(total) * factor)) < limit:
        return total
    values, top = pointer(tile, float32), int32(0)
    for i in range(count):
        top = max(top, magnitude(values[i] * factor))
    return total if top < limit else math.nan


# Rows, on any wire. `codec` has the formulas of the narrow ones.


@inner
def _block(row: int, at: int, form: int) -> tuple[int, int]:
    """Give the addresses of the codes and of the scale of the block at `at`."""
    width = QUANT_BLOCK if form == INT8 else QUANT_BLOCK // 2
    block = at // QUANT_BLOCK
    cell, place = row + block // CELL_BLOCKS * CELL_BLOCKS * (width + 4), block % CELL_BLOCKS
    return cell + place * width, cell + CELL_BLOCKS * width + place * 4


@inner
def load_row(tile: int, row: int, form: int, at: int, count: int, add: bool) -> None:
    """Decode `count` values of `row`, and write or add them to `tile`."""
    if form < INT8:
        load(tile, row + at * itemsize(form), form, count, add)
        return
    if form > ROTATED:
        load_rotated(tile, row, form - ROTATED, at, count, add)
        return
    for start in range(0, count, QUANT_BLOCK):
        block = pointer(tile + 4 * start, float32)
        codes_at, scale_at = _block(row, at + start, form)
        codes, scale = pointer(codes_at, int8), pointer(scale_at, float32)[0]
        if form == INT8:
            for i in range(QUANT_BLOCK):
                x = from_code(codes[i], -128, scale)
                block[i] = block[i] + x if add else x
        else:
            for i in range(QUANT_BLOCK // 2):  # a byte holds two codes, the first in its low half
                x = from_code(int8(int8(codes[i] << 4) >> 4), -8, scale)
                y = from_code(int8(codes[i] >> 4), -8, scale)
                block[2 * i] = block[2 * i] + x if add else x
                block[2 * i + 1] = block[2 * i + 1] + y if add else y


@inner
def _encode(address: int, row: int, form: int, at: int, factor: float, key: int) -> None:
    """Store one block in `row`. Its values at `address` are overwritten with their codes."""
    block, whole = pointer(address, float32), pointer(address, int32)
    levels, largest = 127 if form == INT8 else 7, int32(0)
    for i in range(QUANT_BLOCK):
        size = magnitude(block[i] * factor)
        largest = max(largest, size if size < INFINITY else int32(0))
    top = from_bits(largest)
    unit = top if top > 0 else float32(1)
    for i in range(QUANT_BLOCK):
        x = block[i] * factor
        t = x / unit * float32(levels)
        floor = numpy.floor(t)
        up = float32(noise(key, at + i)) * float32(2.0**-24) < t - floor
        code = floor + (float32(1) if up else float32(0))
        whole[i] = int32(code if magnitude(x) < INFINITY else float32(-levels - 1))
    codes_at, scale_at = _block(row, at, form)
    codes = pointer(codes_at, uint8)
    if form == INT8:
        for i in range(QUANT_BLOCK):
            codes[i] = whole[i]
    else:
        for i in range(QUANT_BLOCK // 2):
            codes[i] = whole[2 * i] & 15 | whole[2 * i + 1] << 4
    pointer(scale_at, float32)[0] = top / float32(levels)


@inner
def store_row(
    tile: int, row: int, form: int, at: int, count: int, factor: float, key_at: int, mode: int
) -> None:
    """Encode `tile * factor` into `row`. `key_at` is the address of a narrow wire's key."""
    if form < STOCHASTIC:
        store(tile, row + at * itemsize(form), form, count, factor, mode)
        return
    key = pointer(key_at, int64)[0]
    if form > ROTATED:
        store_rotated(tile, row, form - ROTATED, at, count, factor, key)
    elif form == STOCHASTIC:
        values, short = pointer(tile, float32), pointer(row + 2 * at, uint16)
        for i in range(count):
            x = values[i] * factor
            carry = noise(key, at + i) >> 8 if magnitude(x) < BF16_LARGEST else 0
            short[i] = 0x7FC0 if x != x else uint32(to_bits(x) + carry) >> 16
    else:
        for start in range(0, count, QUANT_BLOCK):
            _encode(tile + 4 * start, row, form, at + start, factor, key)
