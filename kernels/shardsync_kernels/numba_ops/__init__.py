"""The kernels compiled for the CPU by Numba. This file checks, and calls those of `loops`."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import numpy
import torch

from .. import addresses
from ..layout import Layout, per_layout
from ..torch_ops import TorchKernels
from ..wire import CELL, Wire
from . import loops

# A thread is woken only for at least this many values, which take longer than waking it.
GRAIN = 256 * 1024


class NumbaKernels(TorchKernels):
    """Implements `Kernels`, which documents the methods. What the loops lack goes to torch."""

    name = "numba"

    def supports(self, dtype: torch.dtype) -> bool:
        return dtype in addresses.KINDS

    def pack(
        self,
        layout: Layout,
        tensors: Sequence[torch.Tensor | None],
        out: torch.Tensor,
        wire: Wire,
        *,
        scale: float = 1.0,
        order: tuple[int, ...] | None = None,
        key: torch.Tensor | None = None,
        watch: torch.Tensor | None = None,
        accumulate: bool = False,
    ) -> None:
        if not addresses.supported(tensors, wire):
            super().pack(
                layout, tensors, out, wire,
                scale=scale, order=order, key=key, watch=watch, accumulate=accumulate,
            )  # fmt: skip
            return
        layout.check(tensors)
        addresses.check_rows([out], wire, layout.size, layout.world)
        dense = [None if tensor is None else tensor.contiguous() for tensor in tensors]
        _in_threads(
            loops.pack, layout.size, layout.world, _array(addresses.words(dense)),
            *_pack_tables(layout, order), out.data_ptr(), _format(wire), layout.size,
            scale, _address(key), _address(watch), accumulate,
        )  # fmt: skip

    def reduce(
        self,
        layout: Layout,
        sources: Sequence[torch.Tensor],
        wire: Wire,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        *,
        rank: int = 0,
        divisor: float = 1.0,
    ) -> None:
        if not addresses.supported(targets, wire):
            super().reduce(layout, sources, wire, targets, accumulate, rank=rank, divisor=divisor)
            return
        words = addresses.target_words(layout, targets, accumulate, rank)
        rows = _rows(sources, wire, layout.size)
        _in_threads(
            loops.reduce, layout.size, len(rows), _array(words), _shards(layout, rank),
            _array([rows]), _format(wire), layout.size, divisor,
        )  # fmt: skip

    def unpack(
        self,
        layout: Layout,
        parts: Sequence[torch.Tensor],
        wire: Wire,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
    ) -> None:
        if not addresses.supported(targets, wire):
            super().unpack(layout, parts, wire, targets, accumulate)
            return
        words = addresses.target_words(layout, targets, accumulate, 0)
        _in_threads(
            loops.reduce, layout.size, 1, _array(words), _shards(layout, 0),
            _array([[part.data_ptr()] for part in parts]), _format(wire),
            addresses.part_size(layout, parts, wire), 1.0,
        )  # fmt: skip

    def relay(
        self,
        sources: Sequence[torch.Tensor],
        wire: Wire,
        out: torch.Tensor,
        out_wire: Wire,
        *,
        divisor: float = 1.0,
        key: torch.Tensor | None = None,
        accumulate: bool = False,
    ) -> None:
        if not addresses.supported((), wire, out_wire):
            super().relay(
                sources, wire, out, out_wire, divisor=divisor, key=key, accumulate=accumulate
            )
            return
        size = out_wire.values(out.numel())
        addresses.check_rows([out], out_wire, size, 1)
        rows = _rows(sources, wire, size)
        _in_threads(
            loops.relay, size, len(rows), _array(rows), _format(wire), out.data_ptr(),
            _format(out_wire), size, divisor, _address(key), accumulate,
        )  # fmt: skip


_array = functools.partial(numpy.array, dtype=numpy.int64)


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _format(wire: Wire) -> int:
    return loops.NARROW_FORMATS[wire.narrow] if wire.narrow else addresses.KINDS[wire.dtype]


def _rows(sources: Sequence[torch.Tensor], wire: Wire, size: int) -> list[int]:
    """The address of each row of each source."""
    addresses.check_rows(sources, wire, size, height := sources[0].shape[0])
    stride = wire.nbytes(size)
    return [source.data_ptr() + row * stride for source in sources for row in range(height)]


@per_layout
def _pack_tables(
    layout: Layout, order: tuple[int, ...] | None
) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Each slot's offset, span and geometry, and each row's rank."""
    records = zip(layout.offsets, layout.spans, layout.geometry)
    slots = [(offset, span, *geometry) for offset, span, geometry in records]
    return _array(slots), _array(order or range(layout.world))


@per_layout
def _shards(layout: Layout, rank: int) -> numpy.ndarray:
    """The offset and the number of elements of each of `rank`'s shards."""
    return _array([*zip(layout.offsets, map(torch.Size.numel, layout.shard_shapes(rank)))])


@functools.cache
def _workers() -> ThreadPoolExecutor:
    """Not Numba's own threads, whose layers are unsafe under `fork` or under concurrent calls."""
    return ThreadPoolExecutor(os.cpu_count(), "shardsync-kernels")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.cache_clear)


def _in_threads(loop: Callable[..., None], size: int, rows: int, *arguments: object) -> None:
    """Call `loop(first, last, *arguments)` for ranges of columns that cover `size`."""
    threads = min(torch.get_num_threads(), size * rows // GRAIN)
    if threads <= 1:
        loop(0, size, *arguments)
        return
    cuts = [size * index // threads // CELL * CELL for index in range(threads)]
    own, *others = itertools.pairwise([*cuts, size])
    futures = [_workers().submit(loop, *each, *arguments) for each in others]
    try:
        loop(*own, *arguments)
    finally:
        wait(futures)  # they hold addresses, and not the tensors
    for future in futures:
        future.result()
