"""The kernels in Triton. This file checks and launches those of `packing` and `reducing`."""

from collections.abc import Sequence

import torch

from ..layout import Layout, index_table
from ..torch_ops import TorchKernels
from ..wire import Wire
from . import launch, packing, reducing
from .launch import INTERPRETED

__all__ = ["INTERPRETED", "TritonKernels"]


class TritonKernels(TorchKernels):
    """Implements `Kernels`, which documents the methods. What Triton lacks goes to torch."""

    name = "triton"

    def supports(self, dtype: torch.dtype) -> bool:
        return dtype in launch.KINDS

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
    ) -> None:
        if not launch.supported(tensors, wire) or layout.world > launch.MAX_ROWS:
            super().pack(layout, tensors, out, wire, scale=scale, order=order, key=key, watch=watch)
            return
        layout.check(tensors)
        launch.check_rows([out], wire, layout.size, layout.world)
        dense = [None if tensor is None else tensor.contiguous() for tensor in tensors]
        table = None if order is None else index_table(layout, order, out.device)
        block = launch.block_for(wire)
        for count, leading in launch.launches(layout, launch.words(dense), block, out.device):
            arguments = (*leading, out, layout.size, table, watch, float(scale), key)
            launch.start(packing.pack_kernel, (count, layout.world), arguments, wire.narrow, block)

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
        if not launch.supported(targets, wire):
            super().reduce(layout, sources, wire, targets, accumulate, rank=rank, divisor=divisor)
            return
        layout.check(targets, rank)
        launch.check_rows(sources, wire, layout.size, height := sources[0].shape[0])
        if not all(map(torch.Tensor.is_contiguous, targets)):
            raise ValueError("the targets of a bucket must be contiguous")
        block, words = launch.block_for(wire), launch.words(targets, accumulate)
        for count, leading in launch.launches(layout, words, block, sources[0].device):
            arguments = (*leading, tuple(sources), layout.size, rank, float(divisor))
            launch.start(reducing.reduce_kernel, (count, 1), arguments, height, wire.narrow, block)

    def relay(
        self,
        sources: Sequence[torch.Tensor],
        wire: Wire,
        out: torch.Tensor,
        out_wire: Wire,
        *,
        divisor: float = 1.0,
        key: torch.Tensor | None = None,
    ) -> None:
        if not launch.supported((), wire, out_wire):
            super().relay(sources, wire, out, out_wire, divisor=divisor, key=key)
            return
        size, block = out_wire.values(out.numel()), launch.block_for(wire, out_wire)
        launch.check_rows(sources, wire, size, height := sources[0].shape[0])
        launch.check_rows([out], out_wire, size, 1)
        grid, arguments = (-(-size // block), 1), (tuple(sources), out, size, float(divisor), key)
        constants = (height, wire.narrow, out_wire.narrow, block)
        launch.start(reducing.relay_kernel, grid, arguments, *constants)
