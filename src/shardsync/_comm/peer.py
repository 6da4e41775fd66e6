"""The transport that reads peers' memory. One protocol serves GPUs and the CPU.

Each rank has two buffers that all its peers can read, and uses them in turn. To send message k:

    1. Wait until barrier k-1 has passed, and write the message into buffer k mod 2.
    2. Enter barrier k, but only after having read message k-1.
    3. Read buffer k mod 2 of every rank.

Step 1 overwrites message k-2. That is safe, because every peer had read message k-2 before it
entered barrier k-1. On the CPU the order follows from the program's. On a GPU the steps may be
queued on different streams, so events put them in order.
"""

import math
import os
from collections.abc import Hashable, Sequence

import torch

from .._plan.axis import Axis
from .._torch import capture
from . import streams
from .buffers import BufferPool
from .fork import refuse_in_child
from .peer_memory import PeerMemory, Unavailable, vote
from .shared_memory import SharedMemory
from .symmetric_memory import SymmetricMemory

# Each barrier has a tag, by which ranks on the CPU check that they are at the same one. These are
# for the barrier that tests new buffers, and the one that ends a step.
_PROBE, _END = -1, -2
_Shape = tuple[int, int]


class DoubleBuffer:
    """One lane: two buffers on each rank of `axis`, which are used in turn."""

    def __init__(self, axis: Axis, memory: PeerMemory) -> None:
        self.axis, self._memory = axis, memory
        self._buffers: list[list[torch.Tensor]] = []  # indexed by buffer (0 or 1), then by rank
        self._views: dict[Hashable, list[torch.Tensor]] = {}
        self._capacity, self._turn = 0, 0  # the bytes of each buffer, and the one to write next
        self._expected = 0  # the largest message that `expect` has announced
        self._process = os.getpid()
        # The smallest size that could not be mapped, and why. No size from there up is tried again.
        self._refused: tuple[float, str] = (math.inf, "")
        self._device = torch.get_device_module(axis.device)
        # Whether work is queued on streams, as on a GPU, and so must be ordered by events.
        self._queued = streams.has_streams(axis.device)
        self._read: torch.Event | None = None  # recorded after this rank read the last message
        self._passed: torch.Event | None = None  # recorded after the last barrier
        # Whether this step has sent a message outside a CUDA graph. A capture cannot begin then.
        self._eager = False

    def expect(self, nbytes: int) -> None:
        """Announce the size of a message that may come later. All ranks must announce the same.

        A GPU's peer memory cannot be freed, so growing it would waste the old buffers. `reserve`
        therefore maps the largest announced size at once.
        """
        if not self._memory.frees:
            self._expected = max(self._expected, nbytes)

    def reserve(self, nbytes: int) -> None:
        """Make sure that the buffers hold `nbytes`, or raise `Unavailable` on all ranks.

        If they are too small, both are replaced, which is collective and blocks the host. A peer
        may still be reading the old ones. Its own mapping keeps them alive.
        """
        if nbytes >= self._refused[0]:
            raise Unavailable(self._refused[1])
        if nbytes > self._capacity:
            nbytes = max(nbytes, self._expected)
            try:
                with torch.inference_mode(False):
                    self._buffers = [self._map(nbytes), self._map(nbytes)]
            except Unavailable as error:
                self._refused = (nbytes, str(error))
                raise
            self._capacity, self._views = nbytes, {}

    def writable(self, shape: _Shape, dtype: torch.dtype) -> torch.Tensor:
        """This rank's buffer for the next message."""
        refuse_in_child(self._process)
        if self._eager:
            capture.refuse("the rest of a step", "End the warm-up with a last backward.")
        self._eager = not capture.capturing()
        if self._passed is not None:
            self._device.current_stream().wait_event(self._passed)
        return self._view(0, shape, dtype)[self.axis.rank]

    def holds(self, rows: torch.Tensor) -> bool:
        """Whether `rows` lie where `writable` puts the next message."""
        return rows.data_ptr() == self._buffers[self._turn][self.axis.rank].data_ptr()

    def publish(self, part: int, shape: _Shape, dtype: torch.dtype, tag: int) -> list[torch.Tensor]:
        """Wait until every rank has written its message, and return a view into each one.

        A message is a sequence of parts of `shape`, and the views show part number `part`.
        """
        views, self._turn = self._view(part, shape, dtype), 1 - self._turn
        self._barrier(tag)
        return views

    def note_read(self) -> None:
        """Record that this rank has queued its reads of the last message, for the next barrier."""
        if self._queued:
            self._read = self._device.current_stream().record_event()

    def end_step(self) -> None:
        """On a GPU, wait until both buffers are free, and start the next step with the first.

        On any rank, the next step may be a CUDA graph's replay, which uses fixed buffers and cannot
        wait for an earlier step's events. So every step ends in the same state.
        """
        if self._passed is not None:
            self._barrier(_END)
            self._read, self._passed, self._turn = None, None, 0
        self._eager = False

    def _barrier(self, tag: int) -> None:
        if self._read is not None:
            self._device.current_stream().wait_event(self._read)
        self._memory.barrier(tag)
        if self._queued:
            self._passed = self._device.current_stream().record_event()

    def _view(self, part: int, shape: _Shape, dtype: torch.dtype) -> list[torch.Tensor]:
        if (key := (self._turn, part, shape, dtype)) not in self._views:
            size = math.prod(shape) * dtype.itemsize
            self._views[key] = [
                buffer.narrow(0, part * size, size).view(dtype).view(shape)
                for buffer in self._buffers[self._turn]
            ]
        return self._views[key]

    def _map(self, nbytes: int) -> list[torch.Tensor]:
        """Map a new buffer on each rank, and test that all ranks can read each other's."""
        buffers = self._memory.map(nbytes)
        marks = [1 + rank % 255 for rank in range(self.axis.size)]
        buffers[self.axis.rank][-1:].fill_(marks[self.axis.rank])
        self._memory.barrier(_PROBE)

        def check() -> None:
            if [int(buffer[-1]) for buffer in buffers] != marks:
                raise RuntimeError("what a peer wrote to its buffer cannot be read here")

        vote(self.axis, check)
        return buffers


class PeerTransport:
    """A `Transport` that sends nothing: its results are views of the peers' own buffers.

    `tag` is a hash of the collective's layout, by which ranks notice that they are out of step.
    """

    def __init__(self, buffers: DoubleBuffer, pool: BufferPool, tag: int) -> None:
        self._buffers, self._pool, self._tag, self._axis = buffers, pool, tag, buffers.axis

    def allocate(self, shape: _Shape, dtype: torch.dtype) -> torch.Tensor:
        return self._buffers.writable(shape, dtype)

    def receive_buffer(self, rows: torch.Tensor) -> None:
        return None

    def exchange(
        self, rows: torch.Tensor, received: torch.Tensor | None = None
    ) -> Sequence[torch.Tensor]:
        assert self._buffers.holds(rows), "another message was sent since these rows were packed"
        shape = (1, rows.numel() // self._axis.size)
        return self._buffers.publish(self._axis.rank, shape, rows.dtype, self._tag)

    def gather(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        shape = (1, rows.numel())
        if not self._buffers.holds(rows):  # they have come from other hosts
            self.allocate(shape, rows.dtype).copy_(rows.view(shape))
            self._pool.release([rows])
        return self._buffers.publish(0, shape, rows.dtype, self._tag)

    def release(self, buffers: Sequence[torch.Tensor]) -> None:
        self._buffers.note_read()


class Peers:
    """The lanes of one axis, or in `problem` the reason why it has no peer memory.

    Making it is collective, and blocks the host.
    """

    def __init__(self, axis: Axis) -> None:
        self.axis, self.problem = axis, ""
        self.lanes: dict[str, DoubleBuffer] = {}
        try:
            self._memory = memory_type(axis.device)(axis)
        except Unavailable as error:
            self.problem = str(error)

    def lane(self, name: str) -> DoubleBuffer:
        """The lane called `name`, which is made on first use.

        Stages whose messages interleave, or that run on different streams, use different names.
        """
        if self.problem:
            raise Unavailable(self.problem)
        if name not in self.lanes:
            self.lanes[name] = DoubleBuffer(self.axis, self._memory)
        return self.lanes[name]

    @property
    def broken(self) -> bool:
        """Whether a barrier was left half done, so that this memory cannot be used again."""
        return not self.problem and self._memory.broken

    def shrink(self) -> None:
        """Drop all lanes if that frees their memory, as it does on the CPU."""
        if not self.problem and self._memory.frees:
            self.lanes.clear()

    def end_step(self) -> None:
        for lane in self.lanes.values():
            lane.end_step()


def memory_type(device: torch.device) -> type[SharedMemory] | type[SymmetricMemory]:
    return SharedMemory if device.type == "cpu" else SymmetricMemory


def peers_of(pool: BufferPool, axis: Axis) -> Peers:
    """The peer memory that `pool` owns for `axis`. The first call makes it, and is collective."""
    if (key := (axis.ranks, axis.purpose)) not in pool.peers:
        pool.peers[key] = Peers(axis)
    return pool.peers[key]
