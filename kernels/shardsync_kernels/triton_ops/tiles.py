"""Device functions that find a program's tile and move it to or from a tensor.

A tile is a matrix with 128 columns. Triton emits 128-bit accesses only if it can prove that the
pointer is aligned and that the mask is constant over each vector. That is why the code computes
`x // 8 * 8` for values that are multiples of 8 anyway. It is also why the aligned branch makes a
pointer of its own to put the alignment hint on. A hint on a pointer that both branches share would
vectorise the unaligned branch too, which would then fault.

`WIDE` says that a function is called from the aligned branch. `SOFT_BF16` makes it convert bf16
with integer operations, because the casts in Triton's interpreter are wrong.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .. import noise, wire
from . import launch

COLUMNS = tl.constexpr(wire.QUANT_BLOCK)
MIX_A, MIX_B, MIX_C = (tl.constexpr(multiplier) for multiplier in noise.MULTIPLIERS)
GROUP = tl.constexpr(launch.GROUP)
# The unaligned path loops over tiles of this size. With whole tiles it would need more registers
# than the aligned path, and a kernel is given as many as its greediest branch needs.
SMALL = tl.constexpr(4096 if launch.INTERPRETED else 512)


@triton.jit
def locate(
    slots: tl.tensor, tiles: tl.tensor, tile: tl.tensor, rank: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Find where `tile` lies in its slot, and `rank`'s shard in the tensor. All are 64-bit."""
    slot = tl.load(tiles + tile)
    record = slots + slot * 8
    start = (tile - tl.load(record)) * BLOCK
    offset, span = tl.load(record + 1), tl.load(record + 2)
    outer, line = tl.load(record + 3), tl.load(record + 4)
    skip = rank * tl.load(record + 6)
    run = tl.maximum(tl.minimum(tl.load(record + 5), line - skip), 0)
    return slot, start, offset, span, outer, line, run, skip


@triton.jit
def choose(words: tl.tuple, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """The address, kind, element size and accumulate bit in `words[index]`.

    Triton cannot index a tuple at run time, so the word is picked by a chain of `tl.where`. A
    branch first picks a group of words, which keeps the chain that is executed short.
    """
    word = tl.full((), 0, tl.int64)
    for first in tl.static_range(0, len(words), GROUP):
        if index // GROUP == first // GROUP:
            for i in tl.static_range(GROUP):
                word = tl.where(index % GROUP == i, words[first + i], word)
    kind = (word >> 2) & 3
    return (word >> 4) & 0x3FFFFFFFFFFFFFF, kind, tl.where(kind == 1, 4, 2), (word & 2) != 0


@triton.jit
def positions(SIZE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, SIZE // COLUMNS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def below(count: tl.tensor, SIZE: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    """The mask of a tile's first `count` positions."""
    count = tl.maximum(tl.minimum(count, SIZE), 0).to(tl.int32)
    if WIDE:
        count = count // 8 * 8
    return positions(SIZE) < count


@triton.jit
def random_bits(position: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The 24 bits that `noise.draw` gives for a key whose halves are `low` and `high`."""
    x = position.to(tl.uint32) * MIX_A + low.to(tl.uint32)
    x = ((x ^ (x >> 16)) * MIX_B) ^ high
    return (((x ^ (x >> 13)) * MIX_C) >> 8).to(tl.int32)


@triton.jit
def widen(x: tl.tensor, SOFT_BF16: tl.constexpr) -> tl.tensor:
    if SOFT_BF16 and x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def to_nearest(x: tl.tensor, DTYPE: tl.constexpr, SOFT_BF16: tl.constexpr) -> tl.tensor:
    if SOFT_BF16 and tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        high = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        rounded = high.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(DTYPE)
    return rounded


@triton.jit
def _pointer(address: tl.tensor, DTYPE: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    pointer = address.to(tl.pointer_type(DTYPE))
    if WIDE:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _load(
    address: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    DTYPE: tl.constexpr,
    WIDE: tl.constexpr,
    SOFT_BF16: tl.constexpr,
) -> tl.tensor:
    return widen(tl.load(_pointer(address, DTYPE, WIDE) + index, mask, 0.0), SOFT_BF16)


@triton.jit
def load_tensor(
    address: tl.tensor,
    kind: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    WIDE: tl.constexpr,
    SOFT_BF16: tl.constexpr,
) -> tl.tensor:
    """A tile of a tensor as fp32, with zeros outside `mask` and for a missing tensor."""
    if kind == 1:
        x = _load(address, index, mask, tl.float32, WIDE, SOFT_BF16)
    elif kind == 2:
        x = _load(address, index, mask, tl.bfloat16, WIDE, SOFT_BF16)
    elif kind == 3:
        x = _load(address, index, mask, tl.float16, WIDE, SOFT_BF16)
    else:
        x = tl.zeros(mask.shape, tl.float32)
    return x


@triton.jit
def _store(
    address: tl.tensor,
    add: tl.tensor,
    x: tl.tensor,
    mask: tl.tensor,
    DTYPE: tl.constexpr,
    WIDE: tl.constexpr,
    SOFT_BF16: tl.constexpr,
) -> None:
    pointers = _pointer(address, DTYPE, WIDE) + positions(x.shape[0] * COLUMNS)
    if add:
        x = widen(tl.load(pointers, mask), SOFT_BF16) + x
    tl.store(pointers, to_nearest(x, DTYPE, SOFT_BF16), mask)


@triton.jit
def store_tensor(
    address: tl.tensor,
    kind: tl.tensor,
    add: tl.tensor,
    x: tl.tensor,
    mask: tl.tensor,
    WIDE: tl.constexpr,
    SOFT_BF16: tl.constexpr,
) -> None:
    """Write `x` at `address`, or add it to what is there, with one rounding."""
    if kind == 1:
        _store(address, add, x, mask, tl.float32, WIDE, SOFT_BF16)
    elif kind == 2:
        _store(address, add, x, mask, tl.bfloat16, WIDE, SOFT_BF16)
    else:
        _store(address, add, x, mask, tl.float16, WIDE, SOFT_BF16)
