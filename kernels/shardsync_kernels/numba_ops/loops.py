"""The CPU's compiled kernels. `protocol.Kernels` says what each of them computes.

A kernel works on the columns from `first` up to `last`, so that threads can share one call. It gets
tensors as two arrays with an entry for each slot, their `addresses` and their `kinds`, and gets
rows as addresses. It checks nothing. It ends with a fence, so that other threads and processes see
what it has streamed past the cache.
"""

import numpy
from numba import int64

from .compiling import kernel
from .formats import FP32, itemsize
from .intrinsics import fence, new_tile
from .squares import add_to_entry, sum_squares
from .sums import divide, sum_rows, whole_strips
from .tiles import (
    WRITE,
    clear,
    convert,
    gather,
    gather_watched,
    move,
    prefetch_bytes,
    store,
    store_mode,
    store_row,
    watch_tile,
)
from .tuning import PREFETCH_TARGETS, TILE

Array = numpy.ndarray
_TENSORS = "int64[::1], uint8[::1]"  # addresses and kinds
_TARGETS = f"{_TENSORS}, uint8[::1]"  # and for each, whether to add to it


@kernel(
    f"{_TENSORS}, int64[:, ::1], int64[::1], int64, int64, int64, float32, int64, int64, boolean"
)
def pack(
    first: int,
    last: int,
    addresses: Array,
    kinds: Array,
    slots: Array,
    order: Array,
    out: int,
    form: int,
    size: int,
    scale: float,
    key: int,
    watch: int,
    add: bool,
) -> None:
    """Write rank `order[i]`'s shards to row `i` of `out`. Each row has `size` values.

    `slots[s]` is a slot's offset, span and `Geometry`. `key` and `watch` are addresses, or 0.
    If `out` is 0, the columns are only read, for the sake of `watch`.
    """
    tile, mode = new_tile(), store_mode(add, len(order) * size * itemsize(form))
    for slot in range(len(slots)):
        offset, span, outer = slots[slot, 0], slots[slot, 1], slots[slot, 2]
        line, run, step = slots[slot, 3], slots[slot, 4], slots[slot, 5]
        begin, end = max(first - offset, 0), min(last - offset, span)
        tensor = (addresses[slot], int64(kinds[slot]))
        copies, total = kinds[slot] == form and scale == 1 and not add, 0.0
        for row in range(len(order) if begin < end else 0):
            skip, at = order[row] * step, row * size + offset
            shard = (outer, line, max(min(run, line - skip), 0), skip)
            # A tensor that is not sharded goes whole to every row, and counts only in the first.
            watched = watch != 0 and kinds[slot] != 0 and (row == 0 or step > 0)
            if not (out or watched):
                continue
            if copies:
                target = out + (at + begin) * itemsize(form) if out else 0
                if watched:
                    total += gather_watched(target, tensor, shard, begin, end - begin, mode)
                else:
                    gather(target, form, tensor, shard, begin, end - begin, mode)
                continue
            for start in range(begin, end, TILE):
                count = min(TILE, end - start)
                # Numba would compile `gather` again for constants that are not cast.
                gather(tile, int64(FP32), tensor, shard, start, count, int64(WRITE))
                if watched:
                    total += watch_tile(tile, count, scale, form)
                if out:
                    store_row(tile, out, form, at + start, count, scale, key, mode)
        if watch:
            add_to_entry(watch, slot, total)
    fence()


@kernel(f"{_TENSORS}, int64[::1], int64")
def measure(first: int, last: int, addresses: Array, kinds: Array, ends: Array, sums: int) -> None:
    """Add each tensor's sum of squares to its entry of the fp64 vector at the address `sums`.

    The columns are those of all the tensors laid end to end, and tensor `i` ends at `ends[i]`.
    """
    for index in range(len(ends)):
        offset, kind = ends[index - 1] if index else 0, int64(kinds[index])
        begin, end = max(first, offset), min(last, ends[index])
        if begin < end:
            source = addresses[index] + (begin - offset) * itemsize(kind)
            add_to_entry(sums, index, sum_squares(source, kind, end - begin))


@kernel(f"{_TARGETS}, int64[:, ::1], int64[::1], int64, int64, int64, float32")
def reduce(
    first: int,
    last: int,
    addresses: Array,
    kinds: Array,
    adds: Array,
    shards: Array,
    rows: Array,
    height: int,
    form: int,
    part_size: int,
    divisor: float,
) -> None:
    """Sum rows into the targets. This serves `unpack` too.

    The columns are cut into parts of `part_size` values, and `rows` has `height` rows to sum for
    each part in turn. So a reduce has one part, and an unpack has a `height` of 1. `shards[s]` is a
    slot's offset, the number of values in its target, and its span.
    """
    tile, size = new_tile(), len(rows) // height * part_size
    for slot in range(len(shards)):
        kind, add, offset = int64(kinds[slot]), adds[slot] != 0, shards[slot, 0]
        start, end = max(first, offset), min(last, offset + shards[slot, 1])
        width = itemsize(kind)
        mode = store_mode(add, size * width)
        copies = kind == form and height == 1 and divisor == 1 and not add
        while start < end:
            part, at = divmod(start, part_size)
            count = min(end - start, part_size - at)
            target = addresses[slot] + (start - offset) * width
            if copies:
                move(target, rows[part] + at * width, count * width, mode)
            else:
                count = min(count, TILE)
                if PREFETCH_TARGETS and add and height > 1:
                    prefetch_bytes(target, count * width)
                summed = whole_strips(count, part_size - at, form, height)
                sum_rows(tile, rows[part * height : (part + 1) * height], form, at, summed)
                store(tile, target, kind, count, divide(tile, count, divisor), mode)
            start += count
    fence()


@kernel("int64[::1], int64, int64, int64, int64, float32, int64, boolean")
def relay(
    first: int,
    last: int,
    rows: Array,
    form: int,
    out: int,
    out_form: int,
    size: int,
    divisor: float,
    key: int,
    add: bool,
) -> None:
    """Sum `rows`, of `size` values each, into the row `out`.

    `out` may be one of `rows`, since a tile is read from every row before it is stored.
    """
    in_place = False
    for row in rows:
        in_place |= row == out
    # Streaming would only evict the lines that an in-place sum has just read.
    tile, mode = new_tile(), store_mode(add, 0 if in_place else size * itemsize(out_form))
    for at in range(first, last, TILE):
        count = min(TILE, last - at)
        sum_rows(tile, rows, form, at, count)
        store_row(tile, out, out_form, at, count, divide(tile, count, divisor), key, mode)
    fence()


@kernel(
    f"{_TENSORS}, {_TARGETS}, int64[:, ::1], int64[::1], int64, int64, int64, int64, int64, float32"
)
def reduce_part(
    first: int,
    last: int,
    addresses: Array,
    kinds: Array,
    target_addresses: Array,
    target_kinds: Array,
    adds: Array,
    shards: Array,
    others: Array,
    form: int,
    out: int,
    out_form: int,
    part: int,
    size: int,
    divisor: float,
) -> None:
    """Sum part number `part`, of `size` values, into both the row `out` and the targets.

    `first` and `last` are columns of the whole row. `others` are the other ranks' rows, and this
    rank's term comes from the tensors. `shards` is as in `reduce`.
    """
    tile, staged = new_tile(), new_tile()
    width, out_width, height = itemsize(form), itemsize(out_form), len(others) + 1
    out_mode = store_mode(numpy.bool_(False), size * out_width)
    rows = numpy.empty(height, numpy.int64)  # each thread has its own, as `rows[part]` changes
    for row in range(len(others)):
        rows[row + (row >= part)] = others[row]
    for slot in range(len(shards)):
        offset, numel, span = shards[slot, 0], shards[slot, 1], shards[slot, 2]
        kind, target_kind = int64(kinds[slot]), int64(target_kinds[slot])
        in_place = addresses[slot] == target_addresses[slot]  # then the lines are in the cache
        mode = store_mode(adds[slot] != 0, 0 if in_place else height * size * itemsize(target_kind))
        end = min(last - offset, span)
        for start in range(max(first - offset, 0), end, TILE):
            at, count = offset + start - part * size, min(TILE, end - start)
            present = max(min(count, numel - start), 0)  # the rest of `count` is padding
            summed = whole_strips(count, size - at, form, height)

            # This rank's term is read where it lies, unless it needs rounding or padding.
            own = addresses[slot] + start * itemsize(kind)
            if kind != form or present < summed:
                given = present if kind else 0
                convert(staged, form, own, kind, given, int64(WRITE))
                clear(staged + given * width, (summed - given) * width)
                own = staged
            rows[part] = own - at * width
            sum_rows(tile, rows, form, at, summed)

            # The target gets the sum as it is stored, which is what the other ranks will unpack.
            stored = out + at * out_width if out_mode == WRITE else staged
            store(tile, stored, out_form, count, divide(tile, count, divisor), int64(WRITE))
            if out_mode != WRITE:
                move(out + at * out_width, stored, count * out_width, out_mode)
            target = target_addresses[slot] + start * itemsize(target_kind)
            convert(target, target_kind, stored, out_form, present, mode)
    fence()
