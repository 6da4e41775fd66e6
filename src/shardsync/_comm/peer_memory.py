"""The interface of memory that the ranks of one host can all read, and how they vote on it."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist

from .._plan.agreement import gather
from .._plan.axis import Axis

_T = TypeVar("_T")


class Unavailable(RuntimeError):
    """Peer memory cannot be had. It is raised on all ranks of an axis, with the same reason."""


class PeerMemory(Protocol):
    """Memory that all ranks of one axis can read. Making it and both methods are collective."""

    frees: bool  # whether a buffer's memory is freed with the last tensor that refers to it
    broken: bool  # whether a barrier has failed, after which none can succeed

    def map(self, nbytes: int) -> list[torch.Tensor]:
        """Allocate `nbytes` on every rank, and return all ranks' buffers as byte tensors.

        It blocks the host, and may raise `Unavailable`.
        """

    def barrier(self, tag: int) -> None:
        """Hold back later work until every rank has finished its work so far.

        All ranks must pass the same `tag`. The CPU's barrier raises if they do not.
        """


def vote(axis: Axis, attempt: Callable[[], _T]) -> _T:
    """Run `attempt` on every rank, and return its result. Blocks the host.

    If it fails on any rank, all raise `Unavailable` with that rank's reason.
    """
    result, problem = None, None
    try:
        result = attempt()
    except (OSError, RuntimeError) as error:
        problem = f"rank {dist.get_rank()}: {error}"
    if problem := next(filter(None, gather(axis, problem)), None):
        raise Unavailable(problem)
    return result  # type: ignore[return-value]
