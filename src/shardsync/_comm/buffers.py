"""The memory that collectives send from and receive into."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from . import streams


class BufferPool:
    """Buffers that many buckets share. A set for each bucket would undo FSDP's saving of memory.

    A GPU's caching allocator shares memory already, so there the pool keeps nothing. On the CPU
    fresh memory costs a page fault every 4 KB, so released buffers are kept for the next bucket.
    The pool also owns the peer memory of its users, and all of it is freed with the pool.
    """

    def __init__(self, device: torch.device, transient: bool = False) -> None:
        self.transient = transient  # it keeps no buffer, and its users ask for no peer memory
        self.device, self._keeps = device, not (transient or streams.has_streams(device))
        self.free: list[torch.UntypedStorage] = []  # from small to large
        self.peers: dict[Hashable, Any] = {}  # a `peer.Peers` for each axis that has asked for one

    def allocate(self, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
        """An uninitialised matrix."""
        if self.free:
            size = math.prod(shape) * dtype.itemsize
            for index, storage in enumerate(self.free):
                if storage.nbytes() >= size:
                    empty = torch.empty(0, dtype=dtype, device=self.device)
                    return empty.set_(self.free.pop(index), 0, shape, (shape[1], 1))  # type: ignore[arg-type]
            self.free.pop()  # even the largest is too small, so the new one replaces it
        return torch.empty(size=shape, dtype=dtype, device=self.device)

    def release(self, buffers: Sequence[torch.Tensor]) -> None:
        """Take back buffers that `allocate` gave, once nothing will use them again."""
        if self._keeps:
            self.free += [buffer.untyped_storage() for buffer in buffers]
            self.free.sort(key=torch.UntypedStorage.nbytes)

    def trim(self) -> None:
        """Give the kept buffers back to the system, for a time in which nothing will be sent."""
        self.free.clear()

    def shrink(self) -> None:
        """Free peer memory too, if that can be done. No collective that used it may run again."""
        self.trim()
        for peers in self.peers.values():
            peers.shrink()

    def end_step(self) -> None:
        """Call it once every reduction so far has been waited for."""
        for peers in self.peers.values():
            peers.end_step()
