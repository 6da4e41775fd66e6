"""The CPU's loops. `packing`, `reducing` and `codec` have the formulas.

Values pass through a tile of fp32 that stays in the first-level cache, so each format needs one
loop to load and one to store, and LLVM vectorises each. 16-bit floats are converted on their bits,
since not every CPU has instructions for them.

All of it is in one file because Numba's disk cache notices changes only to a function's own file.
Each kernel has one signature, so ranks that fill the cache at once write the same thing.
"""

import math
from typing import Any

import numba
import numpy
from llvmlite import ir
from numba import float32, int8, int32, int64, uint8, uint16, uint32
from numba.core import cgutils
from numba.extending import intrinsic

from ..codec import MULTIPLIERS
from ..wire import CELL_BLOCKS, QUANT_BLOCK

FP32, BF16, FP16, STOCHASTIC, INT8, INT4 = range(1, 7)  # the first three are `addresses.KINDS`
NARROW_FORMATS = {16: STOCHASTIC, 8: INT8, 4: INT4}
TILE = 1024
LINE = 64  # bytes in a cache line
WRITE, ADD, STREAM = range(3)  # how values are stored; see `_move`
# A call that writes this many bytes streams them. They would leave the cache before their next use.
STREAM_BYTES = 6 * 2**20
MIX_A, MIX_B, MIX_C = MULTIPLIERS

Array = numpy.ndarray
Shard = tuple[int, int, int, int]  # as `Geometry`, but for one rank's run and where it starts
Tile = Any  # a pointer to TILE values of fp32
# A check for division by zero would keep a loop from being vectorised.
_inner = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def _kernel(arguments: str) -> Any:
    """Compiles at import, so never while a peer waits. Its first arguments are a column range."""
    signature = f"void(int64, int64, {arguments})"
    return numba.njit(signature, nogil=True, cache=True, error_model="numpy")


@intrinsic
def _at(typing: Any, address: Any, kind: Any) -> Any:
    """`address` as a pointer to `kind`."""
    pointer = numba.types.CPointer(kind.instance_type)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(int64, kind), generate


@intrinsic
def _copy(typing: Any, target: Any, source: Any, count: Any) -> Any:
    """C's `memcpy`, between addresses."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [builder.inttoptr(each, cgutils.voidptr_t) for each in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return numba.types.void(int64, int64, int64), generate


@intrinsic
def _stream_line(typing: Any, target: Any, source: Any) -> Any:
    """A non-temporal store of one whole cache line."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        to, of = (
            builder.inttoptr(a, ir.VectorType(word, LINE // 4).as_pointer()) for a in arguments
        )
        store = builder.store(builder.load(of, align=1), to, align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([word(1)]))

    return numba.types.void(int64, int64), generate


@intrinsic
def _prefetch(typing: Any, address: Any) -> Any:
    """Ask for a cache line. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word, pointer = ir.IntType(32), cgutils.voidptr_t
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])

    return numba.types.void(int64), generate


@intrinsic
def _fence(typing: Any) -> Any:
    """Ends each kernel, since non-temporal stores are not ordered with later ones."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return numba.types.void(), generate


@intrinsic
def _new_tile(typing: Any) -> Any:
    """The address of a tile on the caller's stack."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        tile = cgutils.alloca_once(builder, context.get_value_type(float32), TILE)
        tile.align = 64
        return builder.ptrtoint(tile, context.get_value_type(int64))

    return int64(), generate


# One value


def _bit_cast(source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return intrinsic(lambda typing, value: (target(source), generate))


_bits, _float = _bit_cast(float32, uint32), _bit_cast(uint32, float32)


@_inner
def _magnitude(x: float) -> int:
    """Bits that order as `abs(x)` does, with inf and then NaN above every number."""
    return int32(_bits(x) & 0x7FFFFFFF)


@_inner
def _to_bf16(x: float) -> int:
    bits = _bits(x)
    return uint16(0x7FC0 if x != x else uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


@_inner
def _from_fp16(half: int) -> float:
    size = int32(half & 0x7FFF)
    normal = uint32((size << 13) + ((224 if size >= 0x7C00 else 112) << 23))
    bits = _bits(float32(size) * float32(2.0**-24)) if size < 0x400 else normal
    return _float(bits | uint32((half & 0x8000) << 16))


@_inner
def _to_fp16(x: float) -> int:
    size = _magnitude(x)
    normal = uint32(size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    subnormal = _bits(abs(x) + float32(0.5))  # fp32's last place at 0.5 is fp16's smallest value
    half = uint16(subnormal) if size < 0x38800000 else uint16(normal)
    half = uint16(0x7C00) if size >= 0x477FF000 else half
    return uint16((uint16(0x7E00) if x != x else half) | uint16(_bits(x) >> 16 & 0x8000))


@_inner
def _noise(key: int, position: int) -> int:
    x = uint32(uint32(position) * uint32(MIX_A) + uint32(key))
    x = uint32(uint32(x ^ x >> 16) * uint32(MIX_B)) ^ uint32(key >> 32)
    return int32(uint32(uint32(x ^ x >> 13) * uint32(MIX_C)) >> 8)


# One tile, and floats in memory


@_inner
def _itemsize(kind: int) -> int:
    return 4 if kind == FP32 else 2


@_inner
def _mode(add: bool, nbytes: int) -> int:
    return ADD if add else STREAM if nbytes >= STREAM_BYTES else WRITE


@_inner
def _move(target: int, source: int, nbytes: int, mode: int) -> None:
    """Copy. STREAM goes past the cache, where a store would first read the line it overwrites."""
    head = min(-target % LINE, nbytes) if mode == STREAM else nbytes
    end = nbytes - (nbytes - head) % LINE
    _copy(target, source, head)
    for at in range(head, end, LINE):
        _stream_line(target + at, source + at)
    _copy(target + end, source + end, nbytes - end)


@_inner
def _load(tile: Tile, address: int, kind: int, count: int, add: bool) -> None:
    wide, short = _at(address, float32), _at(address, uint16)
    if kind == FP32:
        for i in range(count):
            tile[i] = tile[i] + wide[i] if add else wide[i]
    elif kind == FP16:
        for i in range(count):
            tile[i] = tile[i] + _from_fp16(short[i]) if add else _from_fp16(short[i])
    else:
        for i in range(count):
            tile[i] = tile[i] + _float(short[i] << 16) if add else _float(short[i] << 16)


@_inner
def _store(tile: Tile, address: int, kind: int, count: int, factor: float, mode: int) -> None:
    """Write `tile * factor`, or add that to what is there, with one rounding to `kind`."""
    place, add = _new_tile() if mode == STREAM else address, mode == ADD
    wide, short = _at(place, float32), _at(place, uint16)
    if kind == FP32:
        for i in range(count):
            wide[i] = wide[i] + tile[i] * factor if add else tile[i] * factor
    elif kind == FP16:
        for i in range(count):
            x = tile[i] * factor
            short[i] = _to_fp16(_from_fp16(short[i]) + x if add else x)
    else:
        for i in range(count):
            x = tile[i] * factor
            short[i] = _to_bf16(_float(short[i] << 16) + x if add else x)
    if mode == STREAM:
        _move(address, place, count * _itemsize(kind), mode)


@_inner
def _divide(tile: Tile, count: int, divisor: float) -> float:
    """Gives the factor that is still to be applied: a power of two's reciprocal is exact."""
    if _bits(divisor) & 0x7FFFFF == 0:
        return float32(1) / divisor
    for i in range(count):
        tile[i] /= divisor
    return float32(1)


@_inner
def _overflows(tile: Tile, count: int, factor: float, form: int) -> bool:
    """Whether any of `tile * factor` is inf or NaN, or becomes inf on an exact wire."""
    top = int32(0)
    for i in range(count):
        top = max(top, _magnitude(tile[i] * factor))
    return top >= (0x477FF000 if form == FP16 else 0x7F7F8000 if form == BF16 else 0x7F800000)


# One tile, and a row. `at` is a position in values, and a multiple of the wire's alignment.


@_inner
def _block(row: int, at: int, form: int) -> tuple[int, int]:
    """The addresses of the codes and of the scale of the block at `at`."""
    width = QUANT_BLOCK if form == INT8 else QUANT_BLOCK // 2
    block = at // QUANT_BLOCK
    cell, place = row + block // CELL_BLOCKS * CELL_BLOCKS * (width + 4), block % CELL_BLOCKS
    return cell + place * width, cell + CELL_BLOCKS * width + place * 4


@_inner
def _decoded(code: int, lowest: int, scale: float) -> float:
    return float32(math.inf) if code == lowest else float32(code) * scale


@_inner
def _load_row(tile: int, row: int, form: int, at: int, count: int, add: bool) -> None:
    if form < INT8:
        _load(_at(tile, float32), row + at * _itemsize(form), form, count, add)
        return
    for start in range(0, count, QUANT_BLOCK):
        block, (first, last) = _at(tile + 4 * start, float32), _block(row, at + start, form)
        codes, scale = _at(first, int8), _at(last, float32)[0]
        if form == INT8:
            for i in range(QUANT_BLOCK):
                x = _decoded(codes[i], -128, scale)
                block[i] = block[i] + x if add else x
        else:
            for i in range(QUANT_BLOCK // 2):
                x = _decoded(int8(int8(codes[i] << 4) >> 4), -8, scale)
                y = _decoded(int8(codes[i] >> 4), -8, scale)
                block[2 * i] = block[2 * i] + x if add else x
                block[2 * i + 1] = block[2 * i + 1] + y if add else y


@_inner
def _encode(address: int, row: int, form: int, at: int, factor: float, key: int) -> None:
    """One block, whose values at `address` are overwritten with their codes on the way."""
    block, whole, levels = _at(address, float32), _at(address, int32), 127 if form == INT8 else 7
    largest = int32(0)
    for i in range(QUANT_BLOCK):
        size = _magnitude(block[i] * factor)
        largest = max(largest, size if size < 0x7F800000 else int32(0))
    top = _float(largest)
    unit = top if top > 0 else float32(1)
    for i in range(QUANT_BLOCK):
        x = block[i] * factor
        t = x / unit * float32(levels)
        floor = numpy.floor(t)
        up = float32(_noise(key, at + i)) * float32(2.0**-24) < t - floor
        code = floor + (float32(1) if up else float32(0))
        whole[i] = int32(code if _magnitude(x) < 0x7F800000 else float32(-levels - 1))
    first, last = _block(row, at, form)
    codes = _at(first, uint8)
    if form == INT8:
        for i in range(QUANT_BLOCK):
            codes[i] = whole[i]
    else:
        for i in range(QUANT_BLOCK // 2):
            codes[i] = whole[2 * i] & 15 | whole[2 * i + 1] << 4
    _at(last, float32)[0] = top / float32(levels)


@_inner
def _store_row(
    tile: int, row: int, form: int, at: int, count: int, factor: float, key_at: int, mode: int
) -> None:
    values = _at(tile, float32)
    if form < STOCHASTIC:
        _store(values, row + at * _itemsize(form), form, count, factor, mode)
        return
    key = _at(key_at, int64)[0]
    if form == STOCHASTIC:
        short = _at(row + 2 * at, uint16)
        for i in range(count):
            x = values[i] * factor
            carry = _noise(key, at + i) >> 8 if _magnitude(x) < 0x7F7F0000 else 0
            short[i] = 0x7FC0 if x != x else uint32(_bits(x) + carry) >> 16
    else:
        for start in range(0, count, QUANT_BLOCK):
            _encode(tile + 4 * start, row, form, at + start, factor, key)


@_inner
def _sum(tile: int, rows: Array, form: int, at: int, count: int, divisor: float) -> float:
    """The sum of `rows`, in order. Gives what `_divide` does."""
    width = _itemsize(form) if form < INT8 else 0
    for index in range(len(rows)):
        # The hardware cannot tell that another row comes next.
        following = rows[index + 1] if index + 1 < len(rows) else rows[0] + count * width
        for line in range(following + at * width, following + (at + count) * width, LINE):
            _prefetch(line)
        _load_row(tile, rows[index], form, at, count, index > 0)
    return _divide(_at(tile, float32), count, divisor)


# The kernels


@_inner
def _untag(word: int) -> tuple[int, int, bool]:
    """The address, kind and accumulate bit in one of `addresses.words`."""
    return word >> 4 & 0x3FFFFFFFFFFFFFF, word >> 2 & 3, word & 2 != 0


@_inner
def _gather(
    target: int, form: int, word: int, shard: Shard, start: int, count: int, mode: int
) -> None:
    """`count` values of a flattened shard and its padding. `form` is the tensor's own, or FP32."""
    (address, kind, _), (outer, line, run, skip) = _untag(word), shard
    width, done = _itemsize(form), 0
    present = min(count, outer * run - start) if kind else 0
    while done < present:
        lines, place = divmod(start + done, run)
        source = address + (lines * line + skip + place) * _itemsize(kind)
        length = min(run - place, present - done)
        if kind == form:
            _move(target + done * width, source, length * width, mode)
        else:
            _load(_at(target + done * width, float32), source, kind, length, False)
        done += length
    padding = _at(target + done * width, uint8)
    for i in range((count - done) * width):
        padding[i] = 0


@_kernel(
    "int64[::1], int64[:, ::1], int64[::1], int64, int64, int64, float32, int64, int64, boolean"
)
def pack(
    first: int,
    last: int,
    words: Array,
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
    tile, mode = _new_tile(), _mode(add, len(order) * size * _itemsize(form))
    for slot in range(len(words)):
        offset, span, outer = slots[slot, 0], slots[slot, 1], slots[slot, 2]
        line, run, step = slots[slot, 3], slots[slot, 4], slots[slot, 5]
        begin, end = max(first - offset, 0), min(last - offset, span)
        copies = _untag(words[slot])[1] == form and scale == 1 and not (watch or add)
        for row in range(len(order) if begin < end else 0):
            skip, at = order[row] * step, row * size + offset
            shard = (outer, line, max(min(run, line - skip), 0), skip)
            if copies:
                target = out + (at + begin) * _itemsize(form)
                _gather(target, form, words[slot], shard, begin, end - begin, mode)
                continue
            for start in range(begin, end, TILE):
                count = min(TILE, end - start)
                _gather(tile, int64(FP32), words[slot], shard, start, count, int64(WRITE))
                if watch and _overflows(_at(tile, float32), count, scale, form):
                    _at(watch, uint8)[slot] = 1
                _store_row(tile, out, form, at + start, count, scale, key, mode)
    _fence()


@_kernel("int64[::1], int64[:, ::1], int64[:, ::1], int64, int64, float32")
def reduce(
    first: int,
    last: int,
    words: Array,
    shards: Array,
    sources: Array,
    form: int,
    part_size: int,
    divisor: float,
) -> None:
    """`sources[p]` are the rows to sum for the `p`-th `part_size` columns."""
    tile, size = _new_tile(), len(sources) * part_size
    for slot in range(len(words)):
        (address, kind, add), offset = _untag(words[slot]), shards[slot, 0]
        start, end = max(first, offset), min(last, offset + shards[slot, 1])
        width = _itemsize(kind)
        mode = _mode(add, size * width)
        copies = kind == form and sources.shape[1] == 1 and divisor == 1 and not add
        while start < end:
            part, at = divmod(start, part_size)
            count, target = min(end - start, part_size - at), address + (start - offset) * width
            if copies:
                _move(target, sources[part, 0] + at * width, count * width, mode)
            else:
                count = min(count, TILE)
                factor = _sum(tile, sources[part], form, at, count, divisor)
                _store(_at(tile, float32), target, kind, count, factor, mode)
            start += count
    _fence()


@_kernel("int64[::1], int64, int64, int64, int64, float32, int64, boolean")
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
    tile, mode = _new_tile(), _mode(add, size * _itemsize(out_form))
    for at in range(first, last, TILE):
        count = min(TILE, last - at)
        factor = _sum(tile, rows, form, at, count, divisor)
        _store_row(tile, out, out_form, at, count, factor, key, mode)
    _fence()
