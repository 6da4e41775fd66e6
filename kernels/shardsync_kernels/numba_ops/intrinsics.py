"""Operations that Numba's Python cannot express, written as LLVM instructions.

In each `@intrinsic`, the outer function gives the operation's types, and `generate` emits its code.
Callers leave out the first argument. An address is a plain int64.
"""

import functools
from typing import Any

import numba
from llvmlite import ir
from numba import float32, float64, int64, uint32
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from .tuning import PREFETCH_LOCALITY, STRIP, TILE

LINE = 64  # bytes in a cache line
_WORD = ir.IntType(32)


# Memory


@intrinsic
def pointer(typing: Any, address: Any, kind: Any) -> Any:
    """Turn `address` into a pointer to `kind`, which can be indexed without bounds checks."""
    result = numba.types.CPointer(kind.instance_type)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(int64, kind), generate


@intrinsic
def new_tile(typing: Any) -> Any:
    """Give the address of `TILE` uninitialised fp32 values on the calling function's stack."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        tile = cgutils.alloca_once(builder, context.get_value_type(float32), TILE)
        tile.align = LINE
        return builder.ptrtoint(tile, context.get_value_type(int64))

    return int64(), generate


@intrinsic
def memcpy(typing: Any, target: Any, source: Any, nbytes: Any) -> Any:
    """Copy `nbytes` from the address `source` to the address `target`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [builder.inttoptr(each, cgutils.voidptr_t) for each in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return numba.types.void(int64, int64, int64), generate


@intrinsic
def stream_line(typing: Any, target: Any, source: Any) -> Any:
    """Copy one cache line to the aligned address `target`, with a store that skips the cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = ir.VectorType(_WORD, LINE // 4).as_pointer()
        to, of = (builder.inttoptr(each, line) for each in arguments)
        store = builder.store(builder.load(of, align=1), to, align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([_WORD(1)]))

    return numba.types.void(int64, int64), generate


@intrinsic
def fence(typing: Any) -> Any:
    """Make earlier stores visible before later ones. `stream_line` alone does not promise that."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return numba.types.void(), generate


@intrinsic
def atomic_add(typing: Any, address: Any, value: Any) -> Any:
    """Add `value` to the fp64 at `address`, without losing what other threads add at that time."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        place = builder.inttoptr(arguments[0], ir.DoubleType().as_pointer())
        builder.atomic_rmw("fadd", place, arguments[1], "monotonic")

    return numba.types.void(int64, float64), generate


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start loading the cache line at `address`. This never faults, whatever the address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        void = cgutils.voidptr_t
        kind = ir.FunctionType(ir.VoidType(), [void, _WORD, _WORD, _WORD])
        function = builder.module.declare_intrinsic("llvm.prefetch", [void], kind)
        for_reading, locality, of_data = _WORD(0), _WORD(PREFETCH_LOCALITY), _WORD(1)
        line = builder.inttoptr(arguments[0], void)
        builder.call(function, [line, for_reading, locality, of_data])

    return numba.types.void(int64), generate


# The bits of one fp32 value


def _bit_cast(source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return intrinsic(lambda typing, value: (target(source), generate))


to_bits, from_bits = _bit_cast(float32, uint32), _bit_cast(uint32, float32)


# Strips. A strip is `STRIP` values of fp32 that live in vector registers. LLVM cuts it into the
# vectors that the CPU has. Strips are explicit because LLVM does not vectorise a loop that
# prefetches.

_FLOATS = ir.VectorType(ir.FloatType(), STRIP)
_PAIRS = ir.VectorType(_WORD, STRIP // 2)


class _StripType(numba.types.Type):
    """Numba's type for a strip."""


@register_model(_StripType)
class _StripModel(models.PrimitiveModel):
    """Tells Numba that a strip is one LLVM vector."""

    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_strip = _StripType("shardsync_strip")


def _indices(order: list[int]) -> Any:
    return ir.VectorType(_WORD, len(order))(order)


@intrinsic
def empty_sum(typing: Any) -> Any:
    """Give a strip of -0.0. Unlike +0.0, adding it to any value leaves that value's bits alone."""
    return _strip(), lambda *_: _FLOATS([-0.0] * STRIP)


@intrinsic
def add_strips(typing: Any, left: Any, right: Any) -> Any:
    """Add two strips, value by value."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments)

    return _strip(_strip, _strip), generate


@intrinsic
def load_strip(typing: Any, address: Any) -> Any:
    """Load a strip from fp32 values at `address`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], _FLOATS.as_pointer()), align=1)

    return _strip(int64), generate


@intrinsic
def store_strip(typing: Any, address: Any, strip: Any) -> Any:
    """Store `strip` as fp32 values at `address`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[1], builder.inttoptr(arguments[0], _FLOATS.as_pointer()), align=1)

    return numba.types.void(int64, _strip), generate


@intrinsic
def load_split_bf16(typing: Any, address: Any) -> Any:
    """Load a strip from bf16 values at `address`: first the even-numbered ones, then the odd.

    A bf16 is the upper half of an fp32. So from a little-endian 32-bit word that holds two, a shift
    gives the first and a mask gives the second. That is half the work of widening them in order.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = builder.load(builder.inttoptr(arguments[0], _PAIRS.as_pointer()), align=1)
        even = builder.shl(pairs, _PAIRS([16] * _PAIRS.count))
        odd = builder.and_(pairs, _PAIRS([-0x10000] * _PAIRS.count))
        return builder.bitcast(
            builder.shuffle_vector(even, odd, _indices([*range(STRIP)])), _FLOATS
        )

    return _strip(int64), generate


@intrinsic
def interleave(typing: Any, strip: Any) -> Any:
    """Put a strip that is in the order of `load_split_bf16` back into the order of memory."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        order = [index // 2 + index % 2 * STRIP // 2 for index in range(STRIP)]
        return builder.shuffle_vector(arguments[0], arguments[0], _indices(order))

    return _strip(_strip), generate


# Sums of squares. Their last bits are not promised, so LLVM may fuse the operations.


@intrinsic
def load_fp16_magnitudes(typing: Any, address: Any) -> Any:
    """Load the magnitudes of a strip of fp16 values, in the order of `load_split_bf16`.

    An fp16's bits, under three more exponent bits that are set, are an fp32 that is 2 ** 112 times
    as large, or is the same inf or NaN. That gives a subnormal a leading one which it does not
    have. `2 * x - 2 ** -14` takes it away again, and is less than `x` only for a subnormal.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = builder.load(builder.inttoptr(arguments[0], _PAIRS.as_pointer()), align=1)
        even = builder.shl(pairs, _PAIRS([13] * _PAIRS.count))
        odd = builder.lshr(pairs, _PAIRS([3] * _PAIRS.count))
        bits = builder.shuffle_vector(even, odd, _indices([*range(STRIP)]))
        bits = builder.and_(bits, bits.type([0x0FFFE000] * STRIP))
        bits = builder.or_(bits, bits.type([0x70000000] * STRIP))
        x = builder.fmul(builder.bitcast(bits, _FLOATS), _FLOATS([2.0**-112] * STRIP))
        subnormal = builder.fsub(builder.fadd(x, x), _FLOATS([2.0**-14] * STRIP))
        return builder.select(builder.fcmp_ordered("<", subnormal, x), subnormal, x)

    return _strip(int64), generate


@intrinsic
def add_squares(typing: Any, sums: Any, strip: Any) -> Any:
    """Add the square of each value of `strip` to the strip `sums`, in fp32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        squares = builder.fmul(arguments[1], arguments[1], flags=["contract"])
        return builder.fadd(arguments[0], squares, flags=["contract"])

    return _strip(_strip, _strip), generate


@intrinsic
def total_of(typing: Any, strip: Any) -> Any:
    """Add up the values of a strip, pairwise."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = arguments[0]
        while lanes.type.count % 2 == 0:
            half = lanes.type.count // 2
            orders = (_indices([*range(half)]), _indices([*range(half, 2 * half)]))
            lanes = builder.fadd(*(builder.shuffle_vector(lanes, lanes, each) for each in orders))
        left = [builder.extract_element(lanes, _WORD(i)) for i in range(lanes.type.count)]
        return functools.reduce(builder.fadd, left)

    return float32(_strip), generate


@intrinsic
def add_square(typing: Any, total: Any, value: Any) -> Any:
    """Add the square of one fp32 to the fp64 `total`. LLVM may reorder a loop of these."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide, flags = builder.fpext(arguments[1], ir.DoubleType()), ["reassoc", "contract"]
        return builder.fadd(arguments[0], builder.fmul(wide, wide, flags=flags), flags=flags)

    return float64(float64, float32), generate
