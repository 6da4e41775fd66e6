"""The kernels in Triton. This file checks a call, and launches `packing` or `reducing`."""

from collections.abc import Sequence

import torch

from .. import addresses
from ..layout import Layout, index_table
from ..torch_ops import TorchKernels
from ..wire import Wire
from . import launch, packing, reducing
from .launch import INTERPRETED

__all__ = ["INTERPRETED", "TritonKernels"]


class TritonKernels(TorchKernels):
    """Implements `Kernels`, which documents the methods. Other dtypes go to torch's operations.

    So does `measure`, since torch's foreach norm already reads many tensors in one launch.
    """

    name = "triton"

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
        skip: range | None = None,
    ) -> None:
        if not addresses.supported(tensors, wire) or layout.world > launch.MAX_ROWS:
            super().pack(
                layout, tensors, out, wire,
                scale=scale, order=order, key=key, watch=watch, accumulate=accumulate,
            )  # fmt: skip
            return
        layout.check(tensors)
        addresses.check_rows([out], wire, layout.size, layout.world)
        addresses.check_memory(key, watch)
        layout.check_watch(watch, out.device)
        dense = [None if tensor is None else tensor.contiguous() for tensor in tensors]
        table = None if order is None else index_table(layout, order, out.device)
        block, words = launch.block_for(wire), addresses.words(dense)
        stretch = block if watch is None else block * launch.tuning.watched_tiles
        for count, leading in launch.launches(layout, words, stretch, out.device):
            arguments = (*leading, out, layout.size, table, watch, float(scale), key)
            constants = (launch.narrow(wire), accumulate, block, stretch)
            launch.start(packing.pack_kernel, (count, layout.world), arguments, *constants)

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
        addresses.check_rows(sources, wire, layout.size, sources[0].shape[0])
        words = addresses.target_words(layout, targets, accumulate, rank)
        _reduce(layout, words, sources, wire, layout.size, rank, divisor, sources[0].shape[0])

    def unpack(
        self,
        layout: Layout,
        parts: Sequence[torch.Tensor],
        wire: Wire,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        *,
        skip: range | None = None,
    ) -> None:
        if skip or not addresses.supported(targets, wire):
            super().unpack(layout, parts, wire, targets, accumulate, skip=skip)
            return
        words = addresses.target_words(layout, targets, accumulate, 0)
        size = addresses.part_size(layout, len(parts), wire)
        addresses.check_rows(parts, wire, size, 1)
        _reduce(layout, words, parts, wire, size, 0, 1.0, height=0 if len(parts) > 1 else 1)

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
        size, block = out_wire.values(out.numel()), launch.block_for(wire, out_wire)
        addresses.check_rows(sources, wire, size, height := sources[0].shape[0])
        addresses.check_rows([out], out_wire, size, 1)
        addresses.check_memory(key)
        arguments = (tuple(sources), out, size, float(divisor), key)
        constants = (height, launch.narrow(wire), launch.narrow(out_wire), accumulate, block)
        grid = launch.programs(-(-size // block), sources)
        launch.start(reducing.relay_kernel, grid, arguments, *constants)


def _reduce(
    layout: Layout,
    words: list[int],
    sources: Sequence[torch.Tensor],
    wire: Wire,
    size: int,
    rank: int,
    divisor: float,
    height: int,
) -> None:
    """Launch `reduce_kernel`. A `height` of 0 means that `sources` are the parts of one row."""
    block = launch.block_for(wire)
    for count, leading in launch.launches(layout, words, block, sources[0].device):
        arguments = (*leading, count, tuple(sources), size, rank, float(divisor))
        grid = launch.programs(count, sources)
        launch.start(reducing.reduce_kernel, grid, arguments, height, launch.narrow(wire), block)
