"""A gloo group of all the ranks that only a background thread uses, and that it can walk away from.

It is not one of torch's registered groups. So making it is no part of the job's order of
collectives, and `destroy_process_group` never waits for it.
"""

import contextlib
import ctypes
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from .._stats.channel import Channel
from .._torch import c10d
from .restarts import store_prefix

_GLANCE = 0.1  # the seconds after which a wait looks whether it should end
# Other ranks may be evaluating or saving for any length of time. Nobody is held up meanwhile.
_NEVER = timedelta(days=20)


class AbandonedError(Exception):
    """This rank has stopped waiting for the others."""


class SideGroup:
    """Make it on the thread that owns the default group, and use it on one other thread.

    Args:
        give_up: Asked now and then during a wait. If it says so, the wait raises `AbandonedError`.
    """

    def __init__(self, give_up: Callable[[], bool]) -> None:
        self._give_up, self._rank, self._size = give_up, dist.get_rank(), dist.get_world_size()
        # A connection of its own never holds up the job's.
        self._store = dist.PrefixStore(store_prefix("watch"), c10d.default_store().clone())
        self._group: dist.ProcessGroupGloo | None = None

    def connect(self) -> Channel:
        """Wait until every rank has called this, and return their channel."""
        if self._size > 1:
            # A store may also outlive a process group, so each rank counts its own calls.
            turn = self._store.add(f"calls/{self._rank}", 1)
            store = dist.PrefixStore(str(turn), self._store)
            # Once gloo has begun to connect it cannot be called off, so all must be here first.
            present = store.add("present", 1)
            while present < self._size:
                if self._give_up():
                    raise AbandonedError(f"only {present} of {self._size} ranks have a model")
                time.sleep(_GLANCE)
                present = store.add("present", 0)
            self._group = dist.ProcessGroupGloo(store, self._rank, self._size)
        return Channel(range(self._size), self._rank, self._all_reduce)

    def close(self) -> None:
        """Close the connections. Ranks that still wait for this one then get an error."""
        self._group = None

    def _all_reduce(self, values: torch.Tensor) -> None:
        options = c10d.c10d.AllreduceOptions()
        options.timeout = _NEVER
        work = self._group.allreduce([values], options)  # type: ignore[union-attr]
        while not work.is_completed():
            if self._give_up():
                # gloo's destructor would wait for the collective, so these are never freed.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._group, work, values)))
                raise AbandonedError("the other ranks have not reported as many steps")
            with contextlib.suppress(RuntimeError):  # the time is up, or the next wait raises it
                work.wait(timedelta(seconds=_GLANCE))
        work.wait()
