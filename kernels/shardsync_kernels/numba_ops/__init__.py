"""The kernels for the CPU, compiled by Numba.

This file checks a call's arguments, turns them into the arrays of `tables`, and has `threads` run a
kernel from `loops`. The kernels are built from `sums`, `tiles` and `squares`, and those from
`formats` and `intrinsics`. The rotated wires add `rotating`, which is built from `blocks`.
`compiling` owns the cache on disk, and `tuning` holds the constants to tune.
"""

from collections.abc import Iterable, Sequence
from typing import cast

import torch

from .. import addresses
from ..layout import Layout
from ..protocol import Tensors
from ..torch_ops import TorchKernels
from ..wire import Wire
from . import loops, tables, threads
from .formats import form_of


class NumbaKernels(TorchKernels):
    """Implements `Kernels`, which documents the methods. Other dtypes go to torch's operations."""

    name = "numba"

    def supports(self, dtype: torch.dtype) -> bool:
        return dtype in addresses.KINDS

    def can_reduce_part(self, dtypes: Iterable[torch.dtype], wire: Wire, out_wire: Wire) -> bool:
        exact = not (wire.narrow or out_wire.narrow)
        return exact and {*dtypes, wire.dtype, out_wire.dtype} <= addresses.KINDS.keys()

    def prepare(self, layout: Layout, tensors: Tensors, rank: int | None = None) -> Tensors:
        table = tables.tensor_table(layout, tensors, rank)
        return tensors if table is None else cast(Tensors, table)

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
        table = tables.tensor_table(layout, tensors, None) if _has_code_for(wire) else None
        if table is None:
            super().pack(
                layout, tensors, out, wire,
                scale=scale, order=order, key=key, watch=watch, accumulate=accumulate,
            )  # fmt: skip
            return
        rows = addresses.of_rows(out, wire, layout.size, layout.world)
        sources = (table.addresses, table.kinds, *tables.slots(layout, order))
        options = (form_of(wire), layout.size, scale, _address(key), _address(watch), accumulate)
        layout.check_watch(watch, out.device)
        skip = None if wire.narrow else skip  # a narrow wire cannot be cut at any column
        for columns in _outside(layout, skip):
            threads.run(loops.pack, columns, layout.world, *sources, rows, *options)
        if skip and watch is not None:
            threads.run(loops.pack, skip, layout.world, *sources, 0, *options)

    def measure(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        table = tables.measured(tensors)
        if table is None:
            return super().measure(tensors)
        sums = torch.zeros(len(tensors), dtype=torch.float64, device="cpu")
        arguments = (table.addresses, table.kinds, table.ends, _address(sums))
        threads.run(loops.measure, range(table.ends[-1]), 1, *arguments)
        if table.others:
            sums[table.others] = super().measure([tensors[index] for index in table.others])
        return sums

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
        table = tables.tensor_table(layout, targets, rank) if _has_code_for(wire) else None
        if table is None:
            super().reduce(layout, sources, wire, targets, accumulate, rank=rank, divisor=divisor)
            return
        rows = tables.rows(sources, wire, layout.size)
        threads.run(
            loops.reduce, range(layout.size), _height(len(rows)),
            table.addresses, table.kinds, tables.flags(layout, accumulate),
            tables.shards(layout, rank), rows, len(rows), form_of(wire), layout.size, divisor,
        )  # fmt: skip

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
        table = tables.tensor_table(layout, targets, 0) if _has_code_for(wire) else None
        if table is None or (skip and wire.narrow):
            super().unpack(layout, parts, wire, targets, accumulate, skip=skip)
            return
        size = addresses.part_size(layout, len(parts), wire)
        arguments = (
            table.addresses, table.kinds, tables.flags(layout, accumulate),
            tables.shards(layout, 0), tables.parts(parts, wire, size, skip), 1, form_of(wire),
            size, 1.0,
        )  # fmt: skip
        for columns in _outside(layout, skip):
            threads.run(loops.reduce, columns, 1, *arguments)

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
        size = out_wire.values(out.numel())
        if not (size and _has_code_for(wire) and _has_code_for(out_wire)):
            super().relay(
                sources, wire, out, out_wire, divisor=divisor, key=key, accumulate=accumulate
            )
            return
        aligned = bool(wire.narrow or out_wire.narrow)
        rows = tables.rows(sources, wire, size, aligned)
        threads.run(
            loops.relay, range(size), _height(len(rows)), rows, form_of(wire),
            addresses.of_rows(out, out_wire, size, 1, aligned), form_of(out_wire), size,
            divisor, _address(key), accumulate,
        )  # fmt: skip

    def reduce_part(
        self,
        layout: Layout,
        tensors: Sequence[torch.Tensor | None],
        sources: Sequence[torch.Tensor],
        wire: Wire,
        out: torch.Tensor,
        out_wire: Wire,
        targets: Sequence[torch.Tensor],
        accumulate: Sequence[bool],
        *,
        part: int,
        divisor: float = 1.0,
    ) -> None:
        own = tables.tensor_table(layout, tensors, None)
        table = tables.tensor_table(layout, own if own and targets is tensors else targets, 0)
        if own is None or table is None or not self.can_reduce_part((), wire, out_wire):
            raise self.part_refusal("reduce_part")
        size = out.numel()
        others = tables.rows(sources, wire, size) if size else ()
        count = len(others) + 1
        if layout.world != 1 or size * count != layout.size or not 0 <= part < count:
            raise ValueError(
                f"part={part} with {count - 1} other rows of {size} values does not fit the "
                f"layout, which must be one row that is cut into {count} parts of that size. It "
                f"has {layout.world} of {layout.size} values."
            )
        threads.run(
            loops.reduce_part, range(part * size, (part + 1) * size), count,
            own.addresses, own.kinds, table.addresses, table.kinds,
            tables.flags(layout, accumulate), tables.shards(layout, 0), others, form_of(wire),
            addresses.of_rows(out, out_wire, size, 1), form_of(out_wire), part, size, divisor,
        )  # fmt: skip


def _has_code_for(wire: Wire) -> bool:
    return wire.coded or wire.dtype in addresses.KINDS


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else addresses.of([tensor])[0]


def _height(rows: int) -> int:
    """Give the number of rows to sum, after checking that there are any."""
    if not rows:
        raise ValueError("sources holds no rows, and a sum needs at least one")
    return rows


def _outside(layout: Layout, skip: range | None) -> list[range]:
    """Give the ranges of a row's columns that are not in `skip`."""
    if not skip:
        return [range(layout.size)]
    if skip.step != 1 or skip.start < 0 or skip.stop > layout.size:
        raise ValueError(f"skip={skip} must be adjacent columns in a row of {layout.size} values")
    return [columns for columns in (range(skip.start), range(skip.stop, layout.size)) if columns]
