"""A slow and simple version of the kernels, which the tests compare all the others with."""

from collections.abc import Sequence

import torch
from einops import rearrange, repeat

from .layout import Layout


def pack(
    layout: Layout, tensors: Sequence[torch.Tensor | None], dtype: torch.dtype, scale: float = 1.0
) -> torch.Tensor:
    """Give a matrix with one row for each rank. A missing tensor is zeros."""
    rows = torch.zeros(layout.world, layout.size, dtype=torch.promote_types(dtype, torch.float32))
    for slot, offset, tensor in zip(layout.slots, layout.offsets, tensors):
        if tensor is None or tensor.numel() == 0:
            continue
        if slot.dim is None:
            shards = list(repeat(tensor.flatten(), "n -> rank n", rank=layout.world))
        else:
            shards = list(tensor.chunk(layout.world, slot.dim))  # the last ranks may get none
        for rank, shard in enumerate(shards):
            rows[rank, offset : offset + shard.numel()] = rearrange(shard, "... -> (...)")
    return (rows * scale).to(dtype)


def exchange(sent: Sequence[torch.Tensor]) -> torch.Tensor:
    """Give what an all-to-all delivers: each rank gets its own row from every sender."""
    return rearrange(list(sent), "sender owner n -> owner sender n")


def reduce(
    layout: Layout, rows: torch.Tensor, rank: int, divisor: float = 1.0
) -> list[torch.Tensor]:
    """Give `rank`'s shards of the sum of `rows`, divided, and not yet rounded."""
    first, *others = rows.to(torch.promote_types(rows.dtype, torch.float32))
    row = sum(others, first) / divisor
    return [
        row[offset : offset + shape.numel()].reshape(shape)
        for offset, shape in zip(layout.offsets, layout.shard_shapes(rank))
    ]
