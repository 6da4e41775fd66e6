"""The number formats, and the conversion of single values between them.

16-bit floats are converted with integer operations on their bits, since not every CPU has
instructions for them. The conversions have no branches once compiled, so LLVM can vectorise the
loops that call them.
"""

import math

import torch
from numba import float32, int32, uint16, uint32

from ..addresses import KINDS
from ..noise import MULTIPLIERS
from ..wire import Wire
from .compiling import inner
from .intrinsics import from_bits, to_bits

# A tensor's `kind` is one of the first three, or 0 if it is missing. A row's `form` is any of the
# six, or ROTATED plus the bits of a rotated wire. STOCHASTIC is bf16 that is rounded at random when
# stored, and is loaded as any other bf16.
FP32, BF16, FP16 = KINDS[torch.float32], KINDS[torch.bfloat16], KINDS[torch.float16]
STOCHASTIC, INT8, INT4, ROTATED = 4, 5, 6, 16
_NARROW_FORMS = {16: STOCHASTIC, 8: INT8, 4: INT4}

# Magnitudes, as the bits of an fp32.
INFINITY = 0x7F800000
BF16_LARGEST = 0x7F7F0000
BF16_OVERFLOW = 0x7F7F8000  # the smallest that rounds to inf in bf16
FP16_OVERFLOW = 0x477FF000  # the smallest that rounds to inf in fp16
FP16_SMALLEST_NORMAL = 0x38800000

MIX_A, MIX_B, MIX_C = MULTIPLIERS


def form_of(wire: Wire) -> int:
    """Give the number by which the kernels know `wire`."""
    if wire.rotated:
        return ROTATED + wire.narrow
    return _NARROW_FORMS[wire.narrow] if wire.narrow else KINDS[wire.dtype]


@inner
def itemsize(kind: int) -> int:
    """Give the bytes in one value of a float format."""
    return 4 if kind == FP32 else 2


@inner
def magnitude(x: float) -> int:
    """Give an integer that orders as `abs(x)` does, with inf and then NaN above every number."""
    return int32(to_bits(x) & 0x7FFFFFFF)


@inner
def from_bf16(half: int) -> float:
    """Widen the bits of a bf16."""
    return from_bits(half << 16)


@inner
def to_bf16(x: float) -> int:
    """Give the bits of the nearest bf16. A tie goes to the even one."""
    bits = to_bits(x)
    return uint16(0x7FC0 if x != x else uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


@inner
def from_fp16(half: int) -> float:
    """Widen the bits of an fp16."""
    size = int32(half & 0x7FFF)
    # The exponents' biases differ by 112. Adding twice that takes inf and NaN to fp32's top.
    normal = uint32((size << 13) + ((224 if size >= 0x7C00 else 112) << 23))
    bits = to_bits(float32(size) * float32(2.0**-24)) if size < 0x400 else normal
    return from_bits(bits | uint32((half & 0x8000) << 16))


@inner
def to_fp16(x: float) -> int:
    """Give the bits of the nearest fp16. A tie goes to the even one."""
    size = magnitude(x)
    normal = uint32(size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    # Just above 0.5, fp32 values are as far apart as fp16's subnormals. So adding 0.5 does the
    # rounding, and leaves the subnormal's bits at the bottom of the sum.
    subnormal = to_bits(abs(x) + float32(0.5))
    half = uint16(subnormal) if size < FP16_SMALLEST_NORMAL else uint16(normal)
    half = uint16(0x7C00) if size >= FP16_OVERFLOW else half
    return uint16((uint16(0x7E00) if x != x else half) | uint16(to_bits(x) >> 16 & 0x8000))


@inner
def from_code(code: int, lowest: int, scale: float) -> float:
    """Decode one value of an int8 or int4 wire. The lowest code stands for inf and NaN."""
    return float32(math.inf) if code == lowest else float32(code) * scale


@inner
def noise(key: int, position: int) -> int:
    """Give the 24 random bits that `noise.draw` gives for the value at `position`."""
    x = uint32(uint32(position) * uint32(MIX_A) + uint32(key))
    x = uint32(uint32(x ^ x >> 16) * uint32(MIX_B)) ^ uint32(key >> 32)
    return int32(uint32(uint32(x ^ x >> 13) * uint32(MIX_C)) >> 8)
