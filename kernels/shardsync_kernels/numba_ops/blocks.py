"""Operations on one block of a rotated wire, written as LLVM instructions.

A block is one LLVM vector of 64 values, which LLVM cuts into the vectors that the CPU has. The
vectors are explicit because LLVM does not find the shuffles of a rotation in a loop. As in
`intrinsics`, callers leave out each operation's first argument, and an address is a plain int64.
"""

from typing import Any

from llvmlite import ir
from numba import boolean, float32, int32, int64, void
from numba.core import cgutils
from numba.extending import intrinsic

from ..noise import MULTIPLIERS
from ..rotated import BLOCK, LARGEST, MANTISSA, ONE, STAGES

_FLOATS = ir.VectorType(ir.FloatType(), BLOCK)
_WORDS = ir.VectorType(ir.IntType(32), BLOCK)
_BYTES = ir.VectorType(ir.IntType(8), BLOCK)
_SIGN = 1 << 31


@intrinsic
def draw(typing: Any, random: Any, seed: Any, first: Any) -> Any:
    """Store at `random` the bits that `noise.draw` gives for `seed`, from position `first` on.

    Each value's 24 bits are left at the top of its word, so that its sign is in place.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, seed, first = arguments
        a, b, c = MULTIPLIERS
        start = _splat(builder, builder.add(builder.mul(first, first.type(a)), seed))
        x = builder.add(start, _WORDS([index * a % 2**32 for index in range(BLOCK)]))
        for shift, multiplier in ((16, b), (13, c)):
            x = builder.xor(x, builder.lshr(x, _WORDS(shift)))
            x = builder.mul(x, _WORDS(multiplier))
        _store(builder, address, x)

    return void(int64, int32, int32), generate


@intrinsic
def largest(typing: Any, values: Any) -> Any:
    """Give the bits of the largest magnitude at `values`. inf and NaN are above every number."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sizes = builder.and_(_load(builder, arguments[0], _WORDS), _WORDS(_SIGN - 1))
        kind = ir.FunctionType(_WORDS.element, [_WORDS])
        name = f"llvm.vector.reduce.smax.v{BLOCK}i32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [sizes])

    return int32(int64), generate


@intrinsic
def rotate(typing: Any, values: Any, random: Any, factor: Any) -> Any:
    """Multiply `values` by `factor` and by their signs, and rotate them, in place."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values, random, factor = arguments
        x = builder.fmul(_load(builder, values, _FLOATS), _splat(builder, factor))
        _store(builder, values, _rotated(builder, _signed(builder, x, random)))

    return void(int64, int64, float32), generate


@intrinsic
def quantise(typing: Any, codes: Any, values: Any, random: Any, factor: Any, half: Any) -> Any:
    """Store at `codes` one byte for each value: `values * factor`, dithered and rounded."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        codes, values, random, factor, half = arguments
        x = builder.fmul(_load(builder, values, _FLOATS), _splat(builder, factor))
        x = builder.fadd(builder.fadd(x, _dither(builder, random, half)), _FLOATS(0.5))
        x = _limited(builder, x, "<", _splat(builder, builder.fadd(half, half)))
        _store(builder, codes, builder.trunc(builder.fptosi(x, _WORDS), _BYTES))

    return void(int64, int64, int64, float32, float32), generate


@intrinsic
def restore(
    typing: Any, values: Any, codes: Any, random: Any, half: Any, step: Any, factor: Any, add: Any
) -> Any:
    """Undo `quantise` and `rotate`, and write or add the result to `values`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values, codes, random, half, step, factor, add = arguments
        x = builder.sitofp(builder.zext(_load(builder, codes, _BYTES), _WORDS), _FLOATS)
        x = _rotated(builder, builder.fsub(x, _dither(builder, random, half)))
        x = builder.fmul(builder.fmul(x, _splat(builder, step)), _splat(builder, factor))
        x = _limited(builder, _limited(builder, x, "<", _FLOATS(LARGEST)), ">", _FLOATS(-LARGEST))
        x = _signed(builder, x, random)
        with builder.if_else(add) as (adding, writing):
            with adding:
                _store(builder, values, builder.fadd(_load(builder, values, _FLOATS), x))
            with writing:
                _store(builder, values, x)

    return void(int64, int64, int64, float32, float32, float32, boolean), generate


@intrinsic
def pack_codes(typing: Any, packed: Any, codes: Any, bits: Any) -> Any:
    """Store `codes`, which have a byte each, in `bits` each. A byte's first code is its lowest."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        packed, codes, chosen = arguments
        for bits in (8, 4, 2):
            with builder.if_then(builder.icmp_signed("==", chosen, chosen.type(bits))):
                groups, narrow = _groups(bits)
                x = joined = _load(builder, codes, groups)
                for place in range(1, 8 // bits):
                    joined = builder.or_(joined, builder.lshr(x, groups(place * (8 - bits))))
                _store(builder, packed, builder.trunc(joined, narrow))

    return void(int64, int64, int64), generate


@intrinsic
def unpack_codes(typing: Any, codes: Any, packed: Any, bits: Any) -> Any:
    """Undo `pack_codes`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        codes, packed, chosen = arguments
        for bits in (8, 4, 2):
            with builder.if_then(builder.icmp_signed("==", chosen, chosen.type(bits))):
                groups, narrow = _groups(bits)
                x = spread = builder.zext(_load(builder, packed, narrow), groups)
                for place in range(1, 8 // bits):
                    spread = builder.or_(spread, builder.shl(x, groups(place * (8 - bits))))
                spread = builder.bitcast(spread, _BYTES)
                _store(builder, codes, builder.and_(spread, _BYTES(2**bits - 1)))

    return void(int64, int64, int64), generate


# The functions below run while a kernel is compiled. They emit instructions with `builder`.


def _groups(bits: int) -> tuple[Any, Any]:
    """Give two types with an element for each packed byte: its codes' bytes, and the byte."""
    count = BLOCK * bits // 8
    return ir.VectorType(ir.IntType(64 // bits), count), ir.VectorType(ir.IntType(8), count)


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=1)


def _splat(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, BLOCK)(ir.Undefined)
    first = builder.insert_element(empty, value, _WORDS.element(0))
    return builder.shuffle_vector(first, empty, _WORDS(0))


def _limited(builder: Any, x: Any, comparison: str, limit: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, x, limit), x, limit)


def _flipped(builder: Any, x: Any, signs: Any) -> Any:
    return builder.bitcast(builder.xor(builder.bitcast(x, _WORDS), signs), _FLOATS)


def _signed(builder: Any, x: Any, random: Any) -> Any:
    return _flipped(builder, x, builder.and_(_load(builder, random, _WORDS), _WORDS(_SIGN)))


def _dither(builder: Any, random: Any, half: Any) -> Any:
    bits = builder.and_(builder.lshr(_load(builder, random, _WORDS), _WORDS(8)), _WORDS(MANTISSA))
    from_one_to_two = builder.bitcast(builder.or_(bits, _WORDS(ONE)), _FLOATS)
    return builder.fadd(from_one_to_two, _splat(builder, builder.fsub(half, half.type(1.5))))


def _rotated(builder: Any, x: Any) -> Any:
    """In each stage, a pair of values is replaced with their sum and their difference."""
    for apart in (1 << stage for stage in range(STAGES)):
        partners = builder.shuffle_vector(x, x, _WORDS([index ^ apart for index in range(BLOCK)]))
        signs = _WORDS([_SIGN if index & apart else 0 for index in range(BLOCK)])
        x = builder.fadd(partners, _flipped(builder, x, signs))
    return x
