"""What a bucket's collectives work with: kernels, scratch memory and rounding noise."""

import hashlib
import math

import torch
import torch.distributed as dist

from .policy import ReducePolicy, select_kernels


def has_streams(device: torch.device) -> bool:
    """Whether work on `device` is queued on streams, rather than done when it is called."""
    return device.type != "cpu"


class Scratch:
    """Buffers shared by all of a model's buckets; one set each would undo FSDP's saving.

    A GPU's caching allocator does this already, in stream order, and can reuse the memory once
    backward ends. On the CPU fresh memory costs a page fault every 4 KB, so buffers are kept.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.on_streams = device, has_streams(device)
        self._buffers: dict[str, torch.Tensor] = {}
        self._views: dict[tuple[str, tuple[int, ...], torch.dtype], torch.Tensor] = {}

    def take(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """An uninitialised tensor, valid until `name` is next taken."""
        if self.on_streams:
            return torch.empty(shape, dtype=dtype, device=self.device)
        key = (name, shape, dtype)
        if key not in self._views:
            size = math.prod(shape) * dtype.itemsize
            if name not in self._buffers or len(self._buffers[name]) < size:
                self._views.clear()
                self._buffers.pop(name, None)  # before its successor is allocated
                self._buffers[name] = torch.empty(size, dtype=torch.uint8, device=self.device)
            self._views[key] = self._buffers[name][:size].view(dtype).view(shape)
        return self._views[key]


class Context:
    def __init__(self, policy: ReducePolicy, scratch: Scratch, label: str) -> None:
        self.policy, self.scratch, self.device = policy, scratch, scratch.device
        self.kernels = select_kernels(policy.kernels, self.device.type)
        self._label, self._keys_drawn = label, 0

    def noise_key(self) -> int:
        """A first key: 63 bits that differ by seed, rank, owner and call, and by nothing else."""
        self._keys_drawn += 1
        text = f"{self.policy.seed}/{dist.get_rank()}/{self._label}/{self._keys_drawn}"
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big") >> 1
