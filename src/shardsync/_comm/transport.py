"""Transports: what carries a bucket's rows along one axis, and owns their buffers."""

import math
import weakref
from collections.abc import Sequence
from typing import Protocol

import torch
import torch.distributed as dist

from .._plan import topology
from .._plan.axis import Axis
from .._torch import c10d
from . import streams

_TAG = 0x5353  # apart from the user's own sends on the same group
_LONG_ROW = 64 * 1024  # bytes that take longer on a link than a call for each peer takes
_connected: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


class Transport(Protocol):
    """Moves rows along one axis.

    A buffer lives from `allocate` until it is given to `exchange`, `gather` or `release`. What the
    first two return lives until it is given to `release`, which must come before the next of them.
    """

    def allocate(self, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
        """An uninitialised buffer to pack into."""

    def exchange(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        """Give part `i` of `rows` to rank `i`. Gives each rank's part for this one, as sources."""

    def gather(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        """Give `rows` to every rank. Gives each rank's as one row, as sources."""

    def release(self, buffers: Sequence[torch.Tensor]) -> None:
        """Take back buffers whose last use has been issued."""


class BufferPool:
    """Buffers shared by all of a model's buckets; one set each would undo FSDP's saving.

    A GPU's caching allocator does this already, in stream order, and can reuse the memory once
    backward ends. On the CPU fresh memory costs a page fault every 4 KB, so buffers are kept.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._keeps = device, not streams.has_streams(device)
        self.free: list[torch.UntypedStorage] = []  # from small to large

    def allocate(self, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        for index, storage in enumerate(self.free):
            if storage.nbytes() >= size:
                empty = torch.empty(0, dtype=dtype, device=self.device)
                return empty.set_(self.free.pop(index), 0, shape, (shape[1], 1))  # type: ignore[arg-type]
        del self.free[-1:]  # too small, so replace it
        return torch.empty(size=shape, dtype=dtype, device=self.device)

    def release(self, buffers: Sequence[torch.Tensor]) -> None:
        if self._keeps:
            self.free += [buffer.untyped_storage() for buffer in buffers]
            self.free.sort(key=torch.UntypedStorage.nbytes)


class GroupTransport:
    """A `Transport` over a process group. It also offers the backend's own reductions."""

    def __init__(self, axis: Axis, pool: BufferPool) -> None:
        self._axis, self._pool = axis, pool

    def allocate(self, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
        return self._pool.allocate(shape, dtype)

    def release(self, buffers: Sequence[torch.Tensor]) -> None:
        self._pool.release(buffers)

    def connect(self) -> None:
        """Do whatever a first message would wait for. Collective, and may block the host."""
        axis = self._axis
        if axis.size > 1 and axis.group not in _connected and axis.backend == "nccl":
            self.gather(self.exchange(torch.zeros(axis.size, 1, device=axis.device))[0])
            _connected.add(axis.group)

    def exchange(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        size = self._axis.size
        if size == 1:
            return [rows]
        received = self.allocate((size, rows.numel() // size), rows.dtype)
        send = rows if rows.shape == received.shape else rows.view_as(received)
        if size <= topology.MAX_PEERS and not self._would_take_turns(send):
            c10d.all_to_all(self._axis.group, _real(send), _real(received))
        else:
            self._exchange_in_batches(_real(send), _real(received))
        self.release([rows])
        return [received]

    def gather(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        gathered = self.allocate((self._axis.size, rows.numel()), rows.dtype)
        if self._axis.backend == "gloo":  # its all-gather is a ring with two more copies
            gathered.copy_(rows.view(1, -1))
            self.release([rows])
            return self.exchange(gathered)
        c10d.all_gather(_real(gathered).view(-1), _real(rows).view(-1), group=self._axis.group)
        self.release([rows])
        return [gathered]

    def reduce(self, rows: torch.Tensor, op: topology.Op) -> torch.Tensor:
        """The backend's sum of `rows`, which it takes over as `exchange` does.

        Only `SUM` is used. gloo lacks `PREMUL_SUM`, some NCCL builds are reported to zero bf16 with
        it, and the kernel that follows divides at no cost.
        """
        if op == "all-reduce":
            dist.all_reduce(_real(rows), group=self._axis.group)
            return rows
        total = self.allocate((1, rows.shape[1]), rows.dtype)
        c10d.reduce_scatter(_real(total), _real(rows), group=self._axis.group)
        self.release([rows])
        return total

    def _would_take_turns(self, send: torch.Tensor) -> bool:
        """Whether gloo's all-to-all would use a link between hosts in one direction at a time.

        It sends before it announces its receives, and the announcement waits behind the data.
        """
        axis = self._axis
        across = axis.backend == "gloo" and send.is_cpu and len(axis.hosts.rows) > 1
        return across and send.nbytes >= axis.size * _LONG_ROW

    def _exchange_in_batches(self, send: torch.Tensor, receive: torch.Tensor) -> None:
        axis = self._axis
        if axis.backend == "gloo" and axis.device.type != "cpu":
            raise NotImplementedError(
                "gloo cannot send GPU tensors point to point, as an exchange among over "
                f"{topology.MAX_PEERS} ranks does. Use NCCL, or algorithm='native'."
            )
        receive[axis.rank].copy_(send[axis.rank])
        for first in range(1, axis.size, topology.MAX_PEERS):
            operations = [
                dist.P2POp(operation, rows[peer], group=axis.group, tag=_TAG, group_peer=peer)
                for operation, rows, way in ((dist.irecv, receive, -1), (dist.isend, send, 1))
                for step in range(first, min(first + topology.MAX_PEERS, axis.size))
                for peer in [(axis.rank + way * step) % axis.size]
            ]
            for work in dist.batch_isend_irecv(operations):
                work.wait()


def _real(rows: torch.Tensor) -> torch.Tensor:
    """Complex values as pairs of reals, which every backend takes."""
    return rows.view(rows.dtype.to_real()) if rows.is_complex() else rows
