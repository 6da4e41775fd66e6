"""Checking tensors and rows, and describing them in the arrays that the compiled kernels take."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch

from .. import addresses
from ..addresses import KINDS
from ..layout import Layout, per_layout
from ..torch_ops.squares import in_memory_order
from ..wire import Wire


class TensorTable(tuple):
    """A bucket's tensors, which have been checked against its layout, and their addresses.

    It is still a tuple of those tensors, so it can go wherever they can.
    """

    layout: Layout
    are_inputs: bool  # whether they were checked as whole tensors
    target_rank: int | None  # the rank whose targets they can be, if there is one
    dense: Sequence[torch.Tensor | None]  # keeps the contiguous copies of strided inputs alive
    addresses: numpy.ndarray  # of `dense`, with 0 for a missing tensor
    kinds: numpy.ndarray  # from `KINDS`, with 0 for a missing tensor


def tensor_table(
    layout: Layout, tensors: Sequence[torch.Tensor | None], rank: int | None
) -> TensorTable | None:
    """Check tensors and find their addresses, unless `tensors` is a table that already has.

    Args:
        layout: The bucket's layout.
        tensors: One for each slot.
        rank: None if the tensors are whole inputs. Otherwise they are this rank's targets.

    Returns:
        The table, or None if the kernels have no code for the dtype of one of the tensors.

    Raises:
        ValueError: If a tensor does not fit its slot or has no memory, or a target is strided.
    """
    if (
        type(tensors) is TensorTable
        and tensors.layout is layout
        and (tensors.are_inputs if rank is None else tensors.target_rank == rank)
    ):
        return tensors
    try:
        kinds = bytearray([0 if tensor is None else KINDS[tensor.dtype] for tensor in tensors])
    except KeyError:
        return None
    table = TensorTable(tensors)
    table.layout, table.are_inputs, table.target_rank = layout, rank is None, rank
    if rank is None:
        layout.check(tensors)
        dense = table.dense = [None if t is None else t.contiguous() for t in tensors]
        # An all-reduce has one row, so its inputs have the shapes of its targets.
        if layout.world == 1 and 0 not in kinds and all(map(operator.is_, dense, tensors)):
            table.target_rank = 0
    else:
        addresses.check_targets(layout, tensors, rank)
    found = addresses.of(table.dense if rank is None else tensors)
    table.addresses, table.kinds = _int64(found), numpy.frombuffer(kinds, numpy.uint8)
    return table


class Measured(NamedTuple):
    """The tensors of one call of `measure`."""

    addresses: numpy.ndarray
    kinds: numpy.ndarray
    ends: numpy.ndarray  # the running total of their sizes, in which `others` count as empty
    others: list[int]  # the tensors that have gaps or another dtype, and so are left to torch


def measured(tensors: Sequence[torch.Tensor]) -> Measured | None:
    """Describe tensors to `loops.measure`.

    Args:
        tensors: The caller must keep them until the kernel has run.

    Returns:
        The description. It is None if there are no tensors, or if one is not a strided float or
        complex tensor on the CPU.

    Raises:
        ValueError: If a tensor has no memory.
    """
    if not tensors or not all([t.is_cpu and t.layout is torch.strided for t in tensors]):
        return None
    kinds = bytearray([
        KINDS.get(t.dtype, 0) if t.is_contiguous() or in_memory_order(t).is_contiguous() else 0
        for t in tensors
    ])  # fmt: skip
    others = [index for index, kind in enumerate(kinds) if not kind] if 0 in kinds else []
    if not all(tensors[i].is_floating_point() or tensors[i].is_complex() for i in others):
        return None
    sizes = [tensor.numel() if kind else 0 for tensor, kind in zip(tensors, kinds)]
    found = _int64(addresses.of(tensors))
    return Measured(found, numpy.frombuffer(kinds, numpy.uint8), _int64(sizes).cumsum(), others)


def flags(layout: Layout, accumulate: Sequence[bool]) -> numpy.ndarray:
    """Give `accumulate` as an array, after checking that it has an entry for each slot."""
    if len(accumulate) != len(layout.slots):
        raise ValueError(
            f"accumulate has {len(accumulate)} entries, for a bucket of {len(layout.slots)} slots"
        )
    return numpy.frombuffer(bytearray(accumulate), numpy.uint8)


def rows(
    sources: Sequence[torch.Tensor], wire: Wire, size: int, aligned: bool = True
) -> numpy.ndarray:
    """Check rows of `size` values, and give their addresses in order.

    Args:
        sources: Each is a single flat row, or a matrix of any number of rows.
        wire: The rows' format.
        size: The number of values in a row, which is not 0.
        aligned: Whether each source must start on a 16-byte boundary.

    Returns:
        The address of each row.

    Raises:
        ValueError: As `addresses.of_rows` does.
    """
    stride = wire.nbytes(size)
    found: list[int] = []
    for source in sources:
        height = source.shape[0] if source.dim() > 1 else 1
        start = addresses.of_rows(source, wire, size, height, aligned)
        if len(sources) == 1:  # the usual matrix from a process group, with no Python for each row
            return numpy.arange(start, start + height * stride, stride, dtype=numpy.int64)
        found += range(start, start + height * stride, stride)
    return _int64(found)


def parts(
    sources: Sequence[torch.Tensor], wire: Wire, size: int, skip: range | None
) -> numpy.ndarray:
    """Check the parts of a row, of `size` values each, and give their addresses.

    A part that lies wholly within `skip` is not looked at, and its address is 0.
    """
    return _int64([
        0 if skip and skip.start <= index * size <= skip.stop - size
        else addresses.of_rows(source, wire, size, 1)
        for index, source in enumerate(sources)
    ])  # fmt: skip


@per_layout
def slots(layout: Layout, order: tuple[int, ...] | None) -> tuple[numpy.ndarray, numpy.ndarray]:
    """Give each slot's offset, span and geometry, and the rank that each row is for."""
    records = zip(layout.offsets, layout.spans, layout.geometry)
    table = [(offset, span, *geometry) for offset, span, geometry in records]
    return _int64(table), _int64(order or range(layout.world))


@per_layout
def shards(layout: Layout, rank: int) -> numpy.ndarray:
    """Give each slot's offset, the number of values in `rank`'s shard, and the slot's span."""
    sizes = map(torch.Size.numel, layout.shard_shapes(rank))
    return _int64([*zip(layout.offsets, sizes, layout.spans)])


def _int64(values: Sequence[object]) -> numpy.ndarray:
    return numpy.array(values, numpy.int64)
