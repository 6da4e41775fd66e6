"""A slow and simple version of the kernels, which the tests compare all the others with."""

from collections.abc import Sequence

import torch
from einops import rearrange, repeat

from .layout import Layout
from .wire import Wire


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


def measure(tensors: Sequence[torch.Tensor | None]) -> torch.Tensor:
    """Give each tensor's sum of squares, or NaN if it holds an inf or NaN. A missing one has 0."""
    sums = torch.zeros(len(tensors), dtype=torch.float64)
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            wide = tensor.to("cpu", torch.complex128 if tensor.is_complex() else torch.float64)
            sums[index] = wide.abs().square().sum() if wide.isfinite().all() else torch.nan
    return sums


def watch(tensors: Sequence[torch.Tensor | None], wire: Wire, scale: float = 1.0) -> torch.Tensor:
    """Give what `pack` adds to `watch`: `measure`, with NaN for a tensor that overflows `wire`."""
    sums = measure(tensors)
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            scaled = tensor.to(wire.sum_dtype) * scale
            if not (scaled if wire.narrow else scaled.to(wire.dtype)).isfinite().all():
                sums[index] = torch.nan
    return sums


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
