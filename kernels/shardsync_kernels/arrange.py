"""How the twins move tensors into and out of rows.

A torch operation costs microseconds however small its tensor, so for small tensors on the CPU the
views and indices are made once, and a step takes a few operations for the whole bucket.
"""

import collections
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .layout import Layout

_SMALL = 4096  # mean elements in a tensor, up to which a gather beats a copy for each tensor


class _Spares(threading.local):
    def __init__(self) -> None:
        self.by_dtype: dict[torch.dtype, dict[int, torch.Tensor]] = collections.defaultdict(dict)


_spares = _Spares()


def fill_rows(layout: Layout, tensors: Sequence[torch.Tensor | None], rows: torch.Tensor) -> None:
    """Write each rank's shards and their padding to its row."""
    quick = rows.is_cpu and type(None) not in map(type, tensors)
    if quick and layout.world == 1:
        row = rows.view(-1)
        row.index_fill_(0, _padding(layout), 0)
        torch._foreach_copy_(slots_of(layout, row, None), tensors)  # type: ignore[arg-type]
    elif quick and rows.numel() <= _SMALL * len(tensors):
        flat = torch._C._nn.flatten_dense_tensors([_zeros(1, 1, rows.dtype, rows.device), *tensors])  # type: ignore[list-item]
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
    views = slots_of(layout, row, rank)
    if not any(accumulate):
        torch._foreach_copy_(targets, views)  # type: ignore[arg-type]
    elif all(accumulate):
        torch._foreach_add_(targets, views)  # type: ignore[call-overload]
    else:
        for target, source, add in zip(targets, views, accumulate):
            (target.add_ if add else target.copy_)(source)


def spare_row(layout: Layout, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Room for a row until this thread's next call; on the CPU always the same, so views last."""
    if device.type != "cpu":
        return torch.empty(layout.size, dtype=dtype, device=device)
    by_size: dict[int, torch.Tensor] = _spares.by_dtype[dtype]
    if layout.size not in by_size:
        if layout.size > max(by_size, default=0):
            by_size.clear()
            by_size[layout.size] = torch.empty(layout.size, dtype=dtype, device=device)
        else:
            by_size[layout.size] = by_size[max(by_size)][: layout.size]
    return by_size[layout.size]


def each_row(layout: Layout, rows: torch.Tensor) -> Sequence[torch.Tensor]:
    return _kept(layout, rows.shape, rows, rows.unbind)


def slots_of(layout: Layout, row: torch.Tensor, rank: int | None) -> Sequence[torch.Tensor]:
    """`rank`'s slots of a row to read from, or with `None` those of the one row to write to."""

    def cut() -> list[torch.Tensor]:
        flat, places = row.view(-1), zip(layout.offsets, layout.shard_shapes(rank or 0))
        return [flat[offset : offset + shape.numel()].view(shape) for offset, shape in places]

    return _kept(layout, rank, row, cut)


def _kept(
    layout: Layout, name: Any, buffer: torch.Tensor, cut: Callable[[], Sequence[torch.Tensor]]
) -> Sequence[torch.Tensor]:
    """The views of `buffer` that `cut` makes."""
    key, address = ("views", name, buffer.dtype), buffer.data_ptr()
    known, views = layout.cache.get(key, (None, None))
    if known != address or views is None:
        views = cut()
        # Keeping views keeps their memory, so wait until it proves to be a reused buffer.
        layout.cache[key] = address, views if buffer.is_cpu and known == address else None
    return views


def _padding(layout: Layout) -> torch.Tensor:
    if "padding" not in layout.cache:
        places = zip(layout.offsets, layout.counts, layout.spans)
        gaps = [torch.arange(at + count, at + span, device="cpu") for at, count, span in places]
        layout.cache["padding"] = torch.cat(gaps)
    return layout.cache["padding"]


def _sources(layout: Layout) -> torch.Tensor:
    """For each place in the rows, its index in a zero followed by all the tensors."""
    if "sources" not in layout.cache:
        sizes = [shape.numel() for shape in layout.shapes]
        indices = torch.arange(1, 1 + sum(sizes), dtype=torch.int32, device="cpu")
        columns = _columns(layout, indices.split(sizes), indices)
        layout.cache["sources"] = torch.cat(columns, dim=1).view(-1)
    return layout.cache["sources"]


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
    """Each tensor and each gap as a matrix with one row for each rank."""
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
    outer, line = lines.shape
    full, left = divmod(line, run)
    shards = lines.new_empty(world, outer * run)
    whole_runs = lines[:, : full * run].unflatten(1, (full, run))
    shards[:full].view(full, outer, run).copy_(whole_runs.transpose(0, 1))
    shards[full:].zero_()
    if left:
        shards[full, : outer * left].view(outer, left).copy_(lines[:, full * run :])
    return shards
