"""Where each tensor of a bucket lies in the bucket's rows.

A bucket has one row for each rank. Row `r` holds rank `r`'s shard of every tensor, flattened, in
a slot that is padded with zeros. Slots start aligned, so one odd-sized tensor does not push the
others off the 128-bit path.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import torch

from .wire import Wire

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Slot(NamedTuple):
    """A tensor that is cut along `dim` as `Shard(dim)` cuts it, or sent whole to every rank."""

    shape: tuple[int, ...]
    dim: int | None = None
    name: str = "a tensor"

    def shard_shape(self, world: int, rank: int) -> tuple[int, ...]:
        if self.dim is None:
            return self.shape
        length = self.shape[self.dim]
        chunk = -(-length // world)
        kept = max(0, min(chunk, length - rank * chunk))
        return (*self.shape[: self.dim], kept, *self.shape[self.dim + 1 :])


class Geometry(NamedTuple):
    """A tensor seen as `outer` lines of `line` elements.

    From each line, rank `r` takes up to `run` elements, starting at `r * step`.
    """

    outer: int
    line: int
    run: int
    step: int


def _geometry(slot: Slot, world: int) -> Geometry:
    numel = math.prod(slot.shape)
    if slot.dim is None or world == 1 or numel == 0:
        return Geometry(1, numel, numel, 0)
    outer = math.prod(slot.shape[: slot.dim])
    run = math.prod(slot.shard_shape(world, 0)[slot.dim :])
    return Geometry(outer, numel // outer, run, run)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Layout:
    """The slots of a row. Make one with `plan`, and treat it as immutable."""

    def __init__(self, slots: Sequence[Slot], world: int, align: int, granule: int) -> None:
        self.slots = tuple(slots)
        self.world = world
        self.shapes = [torch.Size(slot.shape) for slot in slots]
        self.geometry = [_geometry(slot, world) for slot in slots]
        self.counts = [g.outer * g.run for g in self.geometry]  # of the largest shard
        self.spans = [_round_up(count, align) for count in self.counts]
        self.size = _round_up(max(sum(self.spans), 1), granule)
        self.spans[-1] += self.size - sum(self.spans)
        self.offsets = [0, *itertools.accumulate(self.spans[:-1])]
        self._shard_shapes: dict[int, list[torch.Size]] = {}
        self._shard_sizes: dict[int, list[int]] = {}

    def shard_shapes(self, rank: int) -> list[torch.Size]:
        if rank not in self._shard_shapes:
            shapes = [torch.Size(slot.shard_shape(self.world, rank)) for slot in self.slots]
            self._shard_shapes[rank] = shapes
            self._shard_sizes[rank] = [shape.numel() for shape in shapes]
        return self._shard_shapes[rank]

    def check(self, tensors: Sequence[torch.Tensor | None], rank: int | None = None) -> None:
        """Refuse tensors that do not fit their slots: whole ones, or `rank`'s shards."""
        shapes = self.shapes if rank is None else self.shard_shapes(rank)
        if rank is not None and self._shard_sizes[rank] == [*map(torch.Tensor.numel, tensors)]:  # type: ignore[arg-type]
            return  # targets are the caller's own, and only their sizes matter
        if len(tensors) != len(shapes):
            raise ValueError(f"got {len(tensors)} tensors for a bucket of {len(shapes)} slots")
        for slot, shape, tensor in zip(self.slots, shapes, tensors):
            if tensor is not None and tensor.shape != shape:
                raise ValueError(
                    f"{slot.name} has shape {tuple(tensor.shape)}, "
                    f"but its slot in the bucket has shape {tuple(shape)}"
                )


def plan(slots: Sequence[Slot], world: int, *wires: Wire, parts: int = 1) -> Layout:
    """Lay out rows that can be stored on any of `wires` and cut into `parts` equal parts."""
    align = max(wire.align for wire in wires)
    granule = max(wire.granule for wire in wires) * parts
    return Layout(slots, world, align, granule)


def per_layout(
    derive: Callable[Concatenate[Layout, _P], _T],
) -> Callable[Concatenate[Layout, _P], _T]:
    """Cache what `derive` makes of a layout, device tables too, for as long as the layout lives."""
    cache: weakref.WeakKeyDictionary[Layout, dict[Hashable, _T]] = weakref.WeakKeyDictionary()

    @functools.wraps(derive)
    def cached(layout: Layout, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        known = cache.get(layout) or cache.setdefault(layout, {})
        if args not in known:
            known[args] = derive(layout, *args, **kwargs)
        return known[args]

    return cached


@per_layout
def index_table(layout: Layout, values: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """`values` on `device`, uploaded once."""
    return torch.tensor(values, dtype=torch.int64, device=device)
