"""Peer memory on GPUs: torch's symmetric memory."""

import torch
import torch.distributed as dist

from .._plan.agreement import gather
from .._plan.axis import Axis
from .._torch import symmetric
from .peer_memory import Unavailable, vote


class SymmetricMemory:
    """Implements `PeerMemory`, which documents the methods."""

    frees = broken = False
    rendezvous_count = 0  # in this process, on any axis

    def __init__(self, axis: Axis) -> None:
        self._axis, self._token = axis, torch.zeros(1, device=axis.device)

    def map(self, nbytes: int) -> list[torch.Tensor]:
        axis = self._axis
        # torch may name a rendezvous by how many the process has made. Ranks would then hang.
        if len(set(gather(axis, SymmetricMemory.rendezvous_count))) > 1:
            raise Unavailable("some ranks have mapped symmetric memory more often than others")
        own = vote(axis, lambda: symmetric.empty(nbytes, axis.device))
        SymmetricMemory.rendezvous_count += 1
        return vote(axis, lambda: symmetric.rendezvous(own, axis.group))

    def barrier(self, tag: int) -> None:
        # Symmetric memory's own barrier spins for ever, or kills the context when it times out.
        # A collective is ordered on the stream, and has torch's timeout and watchdog.
        dist.all_reduce(self._token, group=self._axis.group)
