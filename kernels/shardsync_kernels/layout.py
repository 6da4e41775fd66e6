"""Where each tensor of a bucket lies in the bucket's rows.

A bucket has one row for each rank. Row `r` holds rank `r`'s shard of every tensor, flattened, in
a slot that is padded with zeros. Every slot starts at an aligned position, so that the kernels can
use 128-bit loads and stores even for the tensors that follow an odd-sized one.

An all-reduce uses a layout with a `world` of 1: a single row that holds every tensor whole.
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
    """One tensor of a bucket.

    Args:
        shape: The shape of the whole tensor.
        dim: The dimension along which it is cut into shards, as DTensor's `Shard(dim)` cuts it.
            With None, every rank gets the whole tensor.
        name: What error messages call it.
    """

    shape: tuple[int, ...]
    dim: int | None = None
    name: str = "a tensor"

    def shard_shape(self, world: int, rank: int) -> tuple[int, ...]:
        """Give the shape of `rank`'s shard among `world`. The last shards may be short or empty."""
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
    """The positions of a bucket's slots in a row. Make one with `plan`, and never change it."""

    def __init__(self, slots: Sequence[Slot], world: int, align: int, granule: int) -> None:
        self.slots = tuple(slots)
        self.world = world  # the number of rows
        self.shapes = [torch.Size(slot.shape) for slot in slots]
        self.geometry = [_geometry(slot, world) for slot in slots]
        # For each slot, `counts` has the values in its largest shard, and `spans` has those plus
        # the padding. The last span also takes the padding that brings the row up to `size`.
        self.counts = [g.outer * g.run for g in self.geometry]
        self.spans = [_round_up(count, align) for count in self.counts]
        self.size = _round_up(max(sum(self.spans), 1), granule)
        self.spans[-1] += self.size - sum(self.spans)
        self.offsets = [0, *itertools.accumulate(self.spans[:-1])]
        self._shard_shapes: dict[int, list[torch.Size]] = {}
        self._shard_sizes: dict[int, list[int]] = {}

    def shard_shapes(self, rank: int) -> list[torch.Size]:
        """Give the shape of `rank`'s shard of each slot."""
        if rank not in self._shard_shapes:
            shapes = [torch.Size(slot.shard_shape(self.world, rank)) for slot in self.slots]
            self._shard_shapes[rank] = shapes
            self._shard_sizes[rank] = [shape.numel() for shape in shapes]
        return self._shard_shapes[rank]

    def check(self, tensors: Sequence[torch.Tensor | None], rank: int | None = None) -> None:
        """Check that tensors fit their slots.

        Args:
            tensors: One for each slot. A whole tensor may be None.
            rank: None if the tensors are whole. Otherwise they are this rank's shards.

        Raises:
            ValueError: If there are too many or too few, or one has the wrong shape.
        """
        shapes = self.shapes if rank is None else self.shard_shapes(rank)
        if rank is not None and self._shard_sizes[rank] == [*map(torch.Tensor.numel, tensors)]:  # type: ignore[arg-type]
            return  # a shard may have any shape, such as a flat one, if its size is right
        if len(tensors) != len(shapes):
            raise ValueError(f"got {len(tensors)} tensors for a bucket of {len(shapes)} slots")
        for slot, shape, tensor in zip(self.slots, shapes, tensors):
            if tensor is not None and tensor.shape != shape:
                raise ValueError(
                    f"{slot.name} has shape {tuple(tensor.shape)}, "
                    f"but its slot in the bucket has shape {tuple(shape)}"
                )

    def check_watch(self, watch: torch.Tensor | None, device: torch.device) -> None:
        """Raise `ValueError` unless `watch` is None or can take a sum for each slot on `device`."""
        if watch is None:
            return
        fits = watch.dim() == 1 and watch.numel() >= len(self.slots) and watch.is_contiguous()
        if not fits or watch.dtype != torch.float64 or watch.device != device:
            raise ValueError(
                f"watch must be a contiguous float64 vector of at least {len(self.slots)} entries "
                f"on {device}. It has dtype {watch.dtype}, shape {tuple(watch.shape)} and strides "
                f"{watch.stride()}, and is on {watch.device}."
            )


def plan(slots: Sequence[Slot], world: int, *wires: Wire, parts: int = 1) -> Layout:
    """Lay out a bucket's rows.

    Args:
        slots: The bucket's tensors, at least one.
        world: The number of rows, and so of shards of each tensor.
        wires: Every format in which the rows will be stored.
        parts: The number of equal parts into which a row will be cut.

    Returns:
        The layout.
    """
    align = max(wire.align for wire in wires)
    granule = max(wire.granule for wire in wires) * parts
    return Layout(slots, world, align, granule)


def per_layout(
    derive: Callable[Concatenate[Layout, _P], _T],
) -> Callable[Concatenate[Layout, _P], _T]:
    """Cache a function's results for each layout, until that layout is garbage collected.

    Args:
        derive: Takes a layout, and then hashable arguments by position. Its result must not refer
            to the layout, which would then never be collected.

    Returns:
        The caching function.
    """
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
    """Give `values` as a tensor on `device`. It is uploaded only once for each layout."""
    return torch.tensor(values, dtype=torch.int64, device=device)
