"""The transport that reads peers' memory. One protocol serves GPUs and the CPU.

Each rank has two buffers. For message k:

    1. wait for barrier k-1, then write buffer k mod 2
    2. barrier k, once this rank has read message k-1
    3. read every rank's buffer k mod 2

A peer enters barrier k-1 only after reading message k-2, so the buffer is free in step 1. Waiting
for this rank's own read of k-2 would not be enough.
"""

import math
import weakref
from collections.abc import Hashable, Sequence

import torch

from .._plan.axis import Axis
from .._torch import capture
from . import streams
from .peer_memory import PeerMemory, Unavailable, vote
from .shared_memory import SharedMemory
from .symmetric_memory import SymmetricMemory
from .transport import BufferPool

_PROBE, _END = -1, -2  # the tags of barriers that publish no message
_Shape = tuple[int, int]


class DoubleBuffer:
    """The two buffers of each rank of `axis`, and the order in which they are used."""

    def __init__(self, axis: Axis, memory: PeerMemory) -> None:
        self.axis, self._memory = axis, memory
        self._buffers: list[list[torch.Tensor]] = []  # by turn, then by rank
        self._views: dict[Hashable, list[torch.Tensor]] = {}
        self._capacity, self._turn = 0, 0
        self._refused: tuple[float, str] = (math.inf, "")  # the least size that could not be had
        self._device = torch.get_device_module(axis.device)
        self._queued = streams.has_streams(axis.device)
        self._read: torch.Event | None = None  # after the last message was read
        self._passed: torch.Event | None = None  # after the last barrier
        self._eager = False  # this step has had a message outside a CUDA graph

    def reserve(self, nbytes: int) -> None:
        """Make room for messages of `nbytes`. If there is none, it is collective and blocks.

        A peer may still be reading the old buffers. Its own mapping keeps them alive.
        """
        if nbytes >= self._refused[0]:
            raise Unavailable(self._refused[1])
        if nbytes > self._capacity:
            try:
                with torch.inference_mode(False):
                    self._buffers = [self._map(nbytes), self._map(nbytes)]
            except Unavailable as error:
                self._refused = (nbytes, str(error))
                raise
            self._capacity, self._views = nbytes, {}

    def writable(self, shape: _Shape, dtype: torch.dtype) -> torch.Tensor:
        """This rank's buffer for the next message."""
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
        """Part number `part` of every rank's message, once all have written theirs."""
        views, self._turn = self._view(part, shape, dtype), 1 - self._turn
        self._barrier(tag)
        return views

    def note_read(self) -> None:
        if self._queued:
            self._read = self._device.current_stream().record_event()

    def end_step(self) -> None:
        """On a GPU, leave both buffers free, and begin the next step with the first.

        Any step may be a graph's replay, on some ranks or on all. So steps with and without one
        make the same barriers, and carry no turn and no event over to the next.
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
        """New buffers, in which each rank has read a known value of every other's."""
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
    """A `Transport` whose sources are the peers' own buffers. `tag` stands for the collective."""

    def __init__(self, buffers: DoubleBuffer, pool: BufferPool, tag: int) -> None:
        self._buffers, self._pool, self._tag, self._axis = buffers, pool, tag, buffers.axis

    def allocate(self, shape: _Shape, dtype: torch.dtype) -> torch.Tensor:
        return self._buffers.writable(shape, dtype)

    def exchange(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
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
    """One axis's peer memory, or why it has none. Making it is collective, and blocks the host."""

    def __init__(self, axis: Axis) -> None:
        self.axis, self.problem = axis, ""
        self.lanes: dict[str, DoubleBuffer] = {}
        try:
            self._memory = memory_type(axis.device)(axis)
        except Unavailable as error:
            self.problem = str(error)

    def lane(self, name: str) -> DoubleBuffer:
        """Stages whose messages interleave, or that run on different streams, each have one."""
        if self.problem:
            raise Unavailable(self.problem)
        if name not in self.lanes:
            self.lanes[name] = DoubleBuffer(self.axis, self._memory)
        return self.lanes[name]


def memory_type(device: torch.device) -> type[SharedMemory] | type[SymmetricMemory]:
    return SharedMemory if device.type == "cpu" else SymmetricMemory


_by_pool: "weakref.WeakKeyDictionary[BufferPool, dict[Hashable, Peers]]"
_by_pool = weakref.WeakKeyDictionary()
# Symmetric memory is never freed, so on a GPU all models with the same group share theirs.
_by_group: dict[Hashable, Peers] = {}


def peers_of(pool: BufferPool, axis: Axis) -> Peers:
    """Made once for each of a model's axes. On the CPU it is released with the model's `pool`."""
    known, key = _by_pool.setdefault(pool, {}), (axis.ranks, axis.purpose)
    if key not in known:
        if axis.device.type == "cpu":
            known[key] = Peers(axis)
        else:
            known[key] = _by_group.get(axis.group) or _by_group.setdefault(axis.group, Peers(axis))
    return known[key]


def end_step(pool: BufferPool) -> None:
    """Call it when a model's reductions have been waited for."""
    for peers in _by_pool.get(pool, {}).values():
        for lane in peers.lanes.values():
            lane.end_step()
