"""Moving tensors into and out of rows with torch operations.

A torch operation costs microseconds, however small its tensor is. So on the CPU, small tensors are
not copied one by one. They are joined, and one gather with cached indices fills all the rows.
"""

import functools
import math
from collections.abc import Sequence

import torch

from ..layout import Layout, per_layout

_SMALL = 4096  # the gather is used if a bucket's tensors have at most this many elements on average


def fill_rows(layout: Layout, tensors: Sequence[torch.Tensor | None], rows: torch.Tensor) -> None:
    """Write each rank's shards and their padding to its row."""
    present = [tensor for tensor in tensors if tensor is not None]
    if rows.is_cpu and len(present) == len(tensors) and rows.numel() <= _SMALL * len(tensors):
        flat = torch.cat([_host_zeros(1, 1, rows.dtype)[0], *map(torch.flatten, present)])
        flat = flat if flat.dtype == rows.dtype else flat.to(rows.dtype)
        torch.index_select(flat, 0, _sources(layout), out=rows.view(-1))
    else:
        torch.cat(_columns(layout, tensors, rows), dim=1, out=rows)


def fill_targets(
    layout: Layout,
    row: torch.Tensor,
    targets: Sequence[torch.Tensor],
    accumulate: Sequence[bool],
    rank: int,
) -> None:
    """Write or add each slot of `row` to its target."""
    cut, start = row.as_strided, row.storage_offset()
    views = [cut(shape, strides, start + at) for shape, strides, at in _places(layout, rank)]
    if not any(accumulate):
        torch._foreach_copy_(targets, views)  # type: ignore[arg-type]
    else:
        for target, source, add in zip(targets, views, accumulate):
            (target.add_ if add else target.copy_)(source)


def fill_from_parts(
    layout: Layout,
    parts: Sequence[torch.Tensor],
    targets: Sequence[torch.Tensor],
    accumulate: Sequence[bool],
) -> None:
    """Do as `fill_targets` does, for a row that comes in equal `parts`. A slot may span several."""
    size = len(parts[0])
    for offset, target, add in zip(layout.offsets, targets, accumulate):
        start, end = offset, offset + target.numel()
        while start < end:
            part, at = divmod(start, size)
            source = parts[part][at : at + end - start]
            piece = target.view(-1)[start - offset : start - offset + len(source)]
            (piece.add_ if add else piece.copy_)(source)
            start += len(source)


@per_layout
def _places(layout: Layout, rank: int) -> list[tuple[torch.Size, list[int], int]]:
    """Give the shape, strides and offset of each of `rank`'s shards in a row."""
    return [
        (shape, [math.prod(shape[dim + 1 :]) for dim in range(len(shape))], offset)
        for shape, offset in zip(layout.shard_shapes(rank), layout.offsets)
    ]


@per_layout
def _sources(layout: Layout) -> torch.Tensor:
    """Give the gather's index for each position in the rows.

    The gather reads a buffer that holds one zero and then all the tensors, flattened. Padding has
    the index 0.
    """
    sizes = [shape.numel() for shape in layout.shapes]
    indices = torch.arange(1, 1 + sum(sizes), dtype=torch.int32, device="cpu")
    return torch.cat(_columns(layout, indices.split(sizes), indices), dim=1).view(-1)


def _zeros(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return _host_zeros(rows, columns, dtype)
    return torch.zeros(rows, columns, dtype=dtype, device=device)


@functools.lru_cache(maxsize=1024)
def _host_zeros(rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(rows, columns, dtype=dtype, device="cpu")


def _columns(
    layout: Layout, tensors: Sequence[torch.Tensor | None], like: torch.Tensor
) -> list[torch.Tensor]:
    """Give each tensor and each run of padding as a matrix with one row for each rank."""
    world, dtype, device = layout.world, like.dtype, like.device
    columns = []
    for tensor, geometry, count, span in zip(tensors, layout.geometry, layout.counts, layout.spans):
        outer, line, run, step = geometry
        if tensor is None or count == 0:
            columns.append(_zeros(1, 1, dtype, device).expand(world, span))
            continue
        if outer == 1 and run * world == line:
            columns.append(tensor.reshape(world, run))
        elif step == 0:
            columns.append(tensor.reshape(1, run).expand(world, run).contiguous())
        else:
            columns.append(_shards(tensor.reshape(outer, line), world, run))
        if span > count:
            columns.append(_zeros(world, span - count, dtype, device))
    return columns


def _shards(lines: torch.Tensor, world: int, run: int) -> torch.Tensor:
    """Cut each of `lines` into runs, and give a matrix with rank `r`'s runs in row `r`."""
    outer, line = lines.shape
    full, left = divmod(line, run)
    shards = lines.new_empty(world, outer * run)
    whole_runs = lines[:, : full * run].unflatten(1, (full, run))
    shards[:full].view(full, outer, run).copy_(whole_runs.transpose(0, 1))
    shards[full:].zero_()
    if left:
        shards[full, : outer * left].view(outer, left).copy_(lines[:, full * run :])
    return shards
