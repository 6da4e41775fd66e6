"""The rotated wires `hadamard8`, `hadamard4` and `hadamard2`, in torch operations.

A few values of a gradient are far larger than their neighbours, and a scale that fits those wastes
most of its levels on the rest. A rotation spreads each value over its whole block of 64. Let `H` be
the Hadamard matrix of +1 and -1, for which `H H = 64`, and let `half` be `(2**bits - 1) / 2`. Each
value has a random sign `s`, and a `dither` that is uniform in `half` ± 0.5. Then:

    y = H (s * x)       top = max |y|, rounded up       code = round(y * half / top + dither)

The receiver draws the same signs and dither, and computes `s * H (code - dither)`, times
`top / half / 64`. Subtracting the dither leaves an error that is uniform within half a level,
whatever `x` was. So there is no bias.

[Note: the scale word]
Each block has 16 bits beside its codes:

    bit 15      Set if the block holds a magnitude of 1 or more. Such a block is divided by `RANGE`
                before it is rotated, and any other is multiplied by it. So no sum overflows, and
                denormal values keep their precision.
    bits 14-3   `top`, as an fp32's exponent and the first four bits of its mantissa.
    bits 2-0    One eighth of the cell's seed. The first block has the lowest bits.

The seed is drawn from the sender's key, and a cell's signs and dither follow from the seed alone.
So a receiver needs to know neither who sent a cell, nor when, nor where in a row it lay.

[Note: blocks that are not rotated]
A `top` of 0 marks a block that is all zeros, or that holds an inf or NaN. Its codes are 0 for a
zero, and 1 for any other value, which decodes to inf. So flags, which are 0 or inf, stay apart.
"""

import torch

from . import noise
from .wire import CELL

BLOCK = 64  # values that are rotated together, and share a scale
STAGES = 6  # of additions in a rotation
BLOCKS = CELL // BLOCK  # in a cell
RANGE = 2.0**48
LARGEST = torch.finfo(torch.bfloat16).max  # noise never takes a finite value beyond this

# The fields of a scale word. Shifted left by 16, `TOP` is an fp32.
LARGE, TOP, SEED = 0x8000, 0x7FF8, 0x0007
SEED_BITS = 3
ROUND_UP = 0x7FFFF  # the bits of an fp32 that `TOP` has no room for

# The bits of an fp32. Of a value's 24 random bits, the first is its sign and the rest a mantissa.
ONE, INFINITY, MANTISSA = 0x3F800000, 0x7F800000, 0x7FFFFF


def encode(values: torch.Tensor, key: torch.Tensor, start: int, bits: int) -> torch.Tensor:
    """Give the bytes of whole cells of fp32 `values`, which lie at position `start` of the rows."""
    x, half = values.view(-1, BLOCK), (2**bits - 1) / 2
    seeds = noise.draw(key, start, len(values) // CELL, CELL)[:, None]
    signs, dither = _signs_and_dither(seeds, half)
    largest = _largest(x)
    large, plain = largest >= ONE, (largest == 0) | (largest >= INFINITY)
    y = _rotate(x.masked_fill(plain, 0).mul_(_factors(large, 1 / RANGE)) * signs)
    word = (_largest(y) + ROUND_UP) >> 16 & TOP
    top = (word << 16).view(torch.float32).masked_fill_(plain, 1)
    codes = y.mul_(torch.full_like(top, half) / top).add_(dither).add_(0.5).int()
    codes = torch.where(plain, x != 0, codes.clamp_(max=2**bits - 1)).to(torch.uint8)
    first, *others = codes.view(len(seeds), -1, 8 // bits).unbind(2)
    for place, other in enumerate(others, 1):
        first = first | other << bits * place
    word = (word - large * LARGE).view(-1, BLOCKS) | seeds >> _seed_shifts(x.device) & SEED
    return torch.cat([first, word.to(torch.int16).view(torch.uint8)], dim=1).view(-1)


def decode(cells: torch.Tensor, bits: int) -> torch.Tensor:
    """Give the fp32 values of a matrix of bytes, which has a cell in each row."""
    split, half = CELL * bits // 8, (2**bits - 1) / 2
    words = cells[:, split:].view(torch.int16).int()
    seeds = ((words & SEED) << _seed_shifts(cells.device)).sum(1, keepdim=True)
    signs, dither = _signs_and_dither(seeds, half)
    codes = [cells[:, :split] >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    code, word = torch.stack(codes, dim=2).view(-1, BLOCK), words.view(-1, 1)
    top = ((word & TOP) << 16).view(torch.float32)
    x = _rotate(code - dither).mul_(top * (1 / half / BLOCK))
    x.mul_(_factors(word < 0, RANGE)).clamp_(-LARGEST, LARGEST).mul_(signs)
    return x.masked_fill_(top == 0, 0).masked_fill_((top == 0) & (code != 0), torch.inf).view(-1)


def _signs_and_dither(seeds: torch.Tensor, half: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw both for a column of cells' seeds. Each has a row for each block."""
    random = noise.draw(seeds.long(), 0, CELL).view(-1, BLOCK)
    signs = (random >> 23 << 31 | ONE).view(torch.float32)
    return signs, (random & MANTISSA | ONE).view(torch.float32).add_(half - 1.5)


def _factors(large: torch.Tensor, factor: float) -> torch.Tensor:
    """Give `factor` for each large block, and its reciprocal for the others."""
    return torch.full_like(large, 1 / factor, dtype=torch.float32).masked_fill_(large, factor)


def _seed_shifts(device: torch.device) -> torch.Tensor:
    return torch.arange(0, BLOCKS * SEED_BITS, SEED_BITS, dtype=torch.int32, device=device)


def _largest(blocks: torch.Tensor) -> torch.Tensor:
    """Give the bits of each block's largest magnitude. inf and NaN are above every number."""
    return (blocks.view(torch.int32) & 0x7FFFFFFF).amax(1, keepdim=True)


def _rotate(blocks: torch.Tensor) -> torch.Tensor:
    """Multiply each block by `H`. This overwrites `blocks`.

    All kernels add in this order: values 1 apart, then 2 apart, and so on up to 32. Here each stage
    takes neighbours and puts the sums before the differences, so the next pairs are neighbours too.
    """
    spare = torch.empty_like(blocks)
    for _ in range(STAGES):
        left, right = blocks[:, 0::2], blocks[:, 1::2]
        torch.add(left, right, out=spare[:, : BLOCK // 2])
        torch.sub(left, right, out=spare[:, BLOCK // 2 :])
        blocks, spare = spare, blocks
    return blocks
