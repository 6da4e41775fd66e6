"""The narrow wires' random bits, in torch operations.

They are a hash of a 64-bit key and a position, so they need no generator, and whoever knows both
can draw them again.
"""

import torch

# The hash's multipliers, which mix bits well: the golden ratio, and two from MurmurHash3.
MULTIPLIERS = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)


def _int32(value: int) -> int:
    """Wrap `value` into the range of a signed 32-bit integer."""
    return (value + 2**31) % 2**32 - 2**31


def draw(key: torch.Tensor, start: int, count: int, step: int = 1) -> torch.Tensor:
    """Give 24 random bits for each of `count` positions, `step` apart and from `start` on.

    `key` is one int64, or a column of them. A column gives a row of bits for each of its keys.
    """
    a, b, c = map(_int32, MULTIPLIERS)
    x = torch.arange(count, dtype=torch.int32, device=key.device)
    x = x.mul_(_int32(step * a)) + (key + _int32(start * a)).int()
    x ^= (x >> 16) & 0xFFFF
    x.mul_(b).bitwise_xor_((key >> 32).int())
    x ^= (x >> 13) & 0x7FFFF
    return (x.mul_(c) >> 8) & 0xFFFFFF
