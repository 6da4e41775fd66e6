"""Transports: what carries a bucket's rows along one axis, and owns their buffers."""

import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.distributed as dist

from .._plan import topology
from .._plan.axis import Axis
from .._torch import c10d
from .._torch.autograd import profiled
from .buffers import BufferPool
from .native import as_real

_TAG, _SUM_TAG = 0x5353, 0x5354  # apart from the user's own sends on the same group
_LONG_ROW = 64 * 1024  # bytes that take longer on a link than a call for each peer takes
_connected: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


class Transport(Protocol):
    """Moves rows along one axis.

    A buffer lives from `allocate` until it is given to `exchange`, `gather` or `release`. What the
    first two return lives until it is given to `release`, which must come before the next of them.
    """

    def allocate(self, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
        """An uninitialised buffer to pack into."""

    def receive_buffer(self, rows: torch.Tensor) -> torch.Tensor | None:
        """The buffer that `exchange` needs for `rows`, or None if it needs none."""

    def exchange(
        self, rows: torch.Tensor, received: torch.Tensor | None = None
    ) -> Sequence[torch.Tensor]:
        """Give part `i` of `rows` to rank `i`, and return each rank's part for this one.

        `received` is the result of `receive_buffer`, if the caller has got that beforehand.
        """

    def gather(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        """Give `rows` to every rank. Gives each rank's as one row, as sources."""

    def release(self, buffers: Sequence[torch.Tensor]) -> None:
        """Take back buffers whose last use has been issued."""


class GroupTransport:
    """A `Transport` over a process group."""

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

    def receive_buffer(self, rows: torch.Tensor) -> torch.Tensor | None:
        size = self._axis.size
        return None if size == 1 else self.allocate((size, rows.numel() // size), rows.dtype)

    def exchange(
        self, rows: torch.Tensor, received: torch.Tensor | None = None
    ) -> Sequence[torch.Tensor]:
        size = self._axis.size
        received = self.receive_buffer(rows) if received is None else received
        if received is None:
            return [rows]
        send = rows if rows.shape == received.shape else rows.view_as(received)
        if size <= topology.MAX_PEERS and not self._would_take_turns(send):
            c10d.all_to_all(self._axis.group, as_real(send), as_real(received))
        else:
            self._exchange_in_batches(send, received)
        self.release([rows])
        return [received]

    def gather(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        gathered = self.allocate((self._axis.size, rows.numel()), rows.dtype)
        if self._axis.backend == "gloo":  # its all-gather is a ring with two more copies
            gathered.copy_(rows.view(1, -1))
            self.release([rows])
            return self.exchange(gathered)
        c10d.all_gather(as_real(gathered).view(-1), as_real(rows).view(-1), group=self._axis.group)
        self.release([rows])
        return [gathered]

    def reduce_parts(
        self, parts: Sequence[torch.Tensor], add: Callable[[Sequence[torch.Tensor]], None]
    ) -> None:
        """An all-reduce on gloo that overwrites `parts`, of which there is one for each rank.

        `add` gets every rank's copy of this rank's part, and must write their sum to that part. The
        parts may differ in size, as long as all ranks cut them alike.
        """
        axis, group, own = self._axis, self._axis.group, parts[self._axis.rank]
        peers = [(axis.rank + step) % axis.size for step in range(1, axis.size)]
        received = self.allocate((axis.size - 1, own.numel()), own.dtype)
        sources = list(received.split(1))
        sources.insert(axis.rank, own)
        with profiled("send", axis.name):
            # gloo sends nothing before the receiver has announced that it is ready, so all receives
            # come first. A sum arrives where its term was sent from, which its owner has by then.
            terms = [group.recv([as_real(sources[peer])], peer, _TAG) for peer in peers]
            sums = [group.recv([as_real(parts[peer])], peer, _SUM_TAG) for peer in peers]
            sent = [group.send([as_real(parts[peer])], peer, _TAG) for peer in peers]
            for work in terms:
                work.wait()
        add(sources)
        with profiled("send", axis.name):
            sent += [group.send([as_real(own)], peer, _SUM_TAG) for peer in peers]
            for work in (*sums, *sent):
                work.wait()
        self.release([received])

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
        self._send_and_receive(send.unbind(), receive.unbind())

    def _send_and_receive(
        self, send: Sequence[torch.Tensor], receive: Sequence[torch.Tensor]
    ) -> None:
        """Send `send[i]` to each other rank `i`, and receive `receive[i]` from it."""
        axis = self._axis
        for first in range(1, axis.size, topology.MAX_PEERS):
            steps = range(first, min(first + topology.MAX_PEERS, axis.size))
            sources = [(axis.rank - step) % axis.size for step in steps]
            targets = [(axis.rank + step) % axis.size for step in steps]
            c10d.send_and_receive(
                axis.group, axis.backend == "gloo", _TAG,
                [(peer, as_real(send[peer])) for peer in targets],
                [(peer, as_real(receive[peer])) for peer in sources],
            )  # fmt: skip
