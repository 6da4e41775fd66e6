"""Sums of integers and bools. The kernels sum in floating point, so the backend makes these."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from .._comm.buffers import BufferPool
from .._plan.axis import Axis
from .._torch.autograd import profiled

# The dtype in which each one travels, since backends lack some. A sum that overflows wraps around
# to the same value in both.
CARRIERS = {
    torch.bool: torch.uint8,
    torch.uint8: torch.uint8,
    torch.int8: torch.int8,
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.int32: torch.int32,
    torch.uint32: torch.int32,
    torch.int64: torch.int64,
    torch.uint64: torch.int64,
}


def sum_integers(axis: Axis, pool: BufferPool, views: Sequence[torch.Tensor]) -> None:
    """Overwrite one bucket of contiguous tensors, all of one dtype, with their sums. Collective."""
    dtype, flats = views[0].dtype, [view.view(-1) for view in views]
    op = dist.ReduceOp.MAX if dtype is torch.bool else dist.ReduceOp.SUM
    if CARRIERS[dtype].itemsize == dtype.itemsize:
        flats = [flat.view(CARRIERS[dtype]) for flat in flats]
        if len(flats) == 1:
            with profiled("send", axis.name):
                dist.all_reduce(flats[0], op, axis.group)
            return
    sizes = [flat.numel() for flat in flats]
    row = pool.allocate((1, sum(sizes)), CARRIERS[dtype])
    parts = row[0].split(sizes)
    for part, flat in zip(parts, flats):
        part.copy_(flat)
    with profiled("send", axis.name):
        dist.all_reduce(row, op, axis.group)
    for part, flat in zip(parts, flats):
        flat.copy_(part)
    pool.release([row])
