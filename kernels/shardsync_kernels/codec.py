"""Encoding and decoding of the narrow wires, in torch operations.

An int8 or int4 wire stores a value `x` as an integer code, with one scale for each block. Let `top`
be the block's largest finite magnitude, `levels` be 127 or 7, and `u` be uniform in [0, 1). Then:

    t = x / top * levels        code = floor(t) + (u < t - floor(t))        scale = top / levels

The expected value of `code * scale` is `x`, and zero stays zero. The most negative code is kept
for inf and NaN, and decodes to inf. `u` is a hash of a 64-bit key and the value's position, so it
needs no generator. The key is read from the device, so that a CUDA graph's replays can differ.

The stochastic bf16 wire adds 16 random bits to the lower half of an fp32, and then drops that half.
The rotated wires have their formulas in `rotated`.
"""

import torch

from . import rotated
from .noise import draw
from .wire import CELL, CELL_BLOCKS, QUANT_BLOCK, Wire

# Coding takes many passes, so the CPU works on this many values at a time, which stay in cache.
_CPU_CHUNK = 64 * 1024


def _chunk(tensor: torch.Tensor) -> int:
    return _CPU_CHUNK if tensor.is_cpu else 256 * _CPU_CHUNK


def _to_bf16(values: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    bits = values.view(torch.int32)
    # At and above the largest bf16, a carry would turn a number into inf or a NaN into zero.
    carry = torch.where((bits & 0x7FFFFFFF) < 0x7F7F0000, noise >> 8, 0)
    high = torch.where(values.isnan(), 0x7FC0, (bits + carry) >> 16)
    return high.to(torch.int16).view(torch.bfloat16)


def _to_cells(values: torch.Tensor, noise: torch.Tensor, bits: int) -> torch.Tensor:
    levels = 2 ** (bits - 1) - 1
    blocks = values.view(-1, QUANT_BLOCK)
    finite = blocks.nan_to_num(0.0, 0.0, 0.0)
    top = finite.abs().amax(1, keepdim=True)
    t = (finite / torch.where(top > 0, top, 1.0)).mul_(levels)
    floor = t.floor()
    codes = floor + (noise.view_as(t) * 2.0**-24 < t - floor)
    codes = codes.masked_fill_(finite != blocks, -levels - 1).to(torch.int8).view(torch.uint8)
    if bits == 4:
        codes = (codes[:, 0::2] & 15) | (codes[:, 1::2] << 4)
    scales = (top / torch.full_like(top, levels)).view(-1, CELL_BLOCKS).view(torch.uint8)
    return torch.cat([codes.reshape(len(scales), -1), scales], dim=1).view(-1)


def encode(values: torch.Tensor, out: torch.Tensor, wire: Wire, key: torch.Tensor | None) -> None:
    """Store values on a wire.

    Args:
        values: A contiguous tensor. On a coded wire it holds a whole number of cells.
        out: Gets the stored form.
        wire: The format of `out`.
        key: One int64 that seeds the rounding. It is needed only if `wire` is narrow.
    """
    if not wire.narrow:
        out.copy_(values.view_as(out))
        return
    assert key is not None
    values, out = values.view(-1), out.view(-1)
    chunk = _chunk(values)
    for start in range(0, len(values), chunk):
        part = values[start : start + chunk].float()
        if wire.rotated:
            coded = rotated.encode(part, key, start, wire.narrow)
        else:
            noise = draw(key, start, len(part))
            coded = _to_cells(part, noise, wire.narrow) if wire.coded else _to_bf16(part, noise)
        out[wire.units(start) : wire.units(start + len(part))] = coded


def decode(row: torch.Tensor, wire: Wire) -> torch.Tensor:
    """Read the values of one row.

    Args:
        row: A flat row.
        wire: Its format.

    Returns:
        A new fp32 tensor for a coded wire, and otherwise `row` itself.
    """
    if not wire.coded:
        return row
    cells = row.view(-1, wire.cell_bytes)
    if wire.rotated:
        chunks = cells.split(_chunk(row) // CELL)
        return torch.cat([rotated.decode(chunk, wire.narrow) for chunk in chunks])
    split = CELL * wire.narrow // 8
    codes = cells[:, :split].view(torch.int8)
    if wire.narrow == 4:
        codes = torch.stack([(codes << 4) >> 4, codes >> 4], dim=-1)
    codes = codes.reshape(-1, CELL_BLOCKS, QUANT_BLOCK)
    values = codes * cells[:, split:].view(torch.float32).unsqueeze(-1)
    return values.masked_fill_(codes == -(2 ** (wire.narrow - 1)), torch.inf).view(-1)
