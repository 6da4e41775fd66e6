"""The backend's own reductions, and the memory that they work on."""

import torch
import torch.distributed as dist

from .._plan.axis import Axis
from .._torch import c10d
from .buffers import BufferPool


class Native:
    """Sums over `axis` with the backend, or with the object that the user has given FSDP2 for it.

    Such an object also allocates the buffers, for example in symmetric memory. Only `SUM` is asked
    of it or of the backend, because the kernel before or after the sum divides at no cost.
    """

    def __init__(self, axis: Axis, pool: BufferPool) -> None:
        self._axis, self._pool = axis, pool

    def allocate(
        self, shape: tuple[int, int], dtype: torch.dtype, lasting: bool = False
    ) -> torch.Tensor:
        """A buffer for one of the sums. A `lasting` one is the caller's, and is not released."""
        axis = self._axis
        if axis.custom_comm is not None:
            size = (shape[0] * shape[1],)
            return axis.custom_comm.allocate(size, dtype=dtype, device=axis.device).view(shape)
        if lasting:
            return torch.empty(size=shape, dtype=dtype, device=axis.device)
        return self._pool.allocate(shape, dtype)

    def release(self, buffer: torch.Tensor) -> None:
        """Take back a buffer whose last use has been issued."""
        if self._axis.custom_comm is None:
            self._pool.release([buffer])

    def all_reduce(self, row: torch.Tensor) -> None:
        """Replace `row` with its sum over the ranks."""
        if (comm := self._axis.custom_comm) is None:
            c10d.all_reduce(self._axis.group, as_real(row))
        else:
            comm(tensor=as_real(row).view(-1), group=self._axis.group, op=dist.ReduceOp.SUM)

    def reduce_scatter(self, rows: torch.Tensor, total: torch.Tensor) -> None:
        """Write the sum of all ranks' rows for this rank to `total`, and release `rows`."""
        if (comm := self._axis.custom_comm) is None:
            c10d.reduce_scatter(self._axis.group, as_real(rows), as_real(total))
        else:
            comm(
                output_tensor=as_real(total).view(-1), input_tensor=as_real(rows).view(-1),
                group=self._axis.group, op=dist.ReduceOp.SUM,
            )  # fmt: skip
        self.release(rows)


def mean_in_place(tensor: torch.Tensor, axis: Axis) -> None:
    """Replace the contiguous `tensor` with its mean over `axis`, using no other memory.

    NCCL divides each term as it sums. Elsewhere the division is a pass of its own, and comes first
    so that an fp16 sum cannot overflow.
    """
    if axis.backend == "nccl":
        dist.all_reduce(as_real(tensor), dist.ReduceOp.AVG, axis.group)
    else:
        c10d.all_reduce(axis.group, as_real(tensor.div_(axis.size)))


def as_real(rows: torch.Tensor) -> torch.Tensor:
    """Complex values as pairs of reals, which every backend takes."""
    return rows.view(rows.dtype.to_real()) if rows.is_complex() else rows
