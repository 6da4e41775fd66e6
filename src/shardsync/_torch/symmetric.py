"""torch's symmetric memory, which is the same from 2.11 on."""

import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory

# Every buffer that was mapped. None is ever freed, because freeing is collective on some backends,
# and a CUDA graph may hold the address.
_kept: list[object] = []


def empty(nbytes: int, device: torch.device) -> torch.Tensor:
    return _symmetric_memory.empty(nbytes, dtype=torch.uint8, device=device)


def rendezvous(own: torch.Tensor, group: dist.ProcessGroup) -> list[torch.Tensor]:
    """Every rank's `own`, mapped until the process ends. Collective, and blocks the host."""
    handle = _symmetric_memory.rendezvous(own, group)
    _kept.append((own, handle))
    return [handle.get_buffer(rank, own.shape, own.dtype) for rank in range(group.size())]
