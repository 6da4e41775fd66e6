"""The process's one registry of what outlives a single bucket: buffer pools and channels.

Garbage collection runs at different times on different ranks. So whether a pool or a channel can be
used again is never taken from this rank alone, but agreed on whenever a model asks for one.

- A pool belongs to a process group, and all the models that talk on that group share it. On the CPU
  it ends with the last of them. On a GPU it lasts as long as the group, because symmetric memory
  cannot be freed.
- A channel has one owner. On gloo its process groups are destroyed when the owner is collected. On
  other backends they pass to the next owner.
- What `all_reduce` keeps has no model to belong to. It is attached to the user's process group, and
  ends when that has been destroyed and collected.
"""

import itertools
import os
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from .._plan.agreement import union
from .._plan.axis import Axis
from .._torch import c10d
from . import streams
from .buffers import BufferPool

_T = TypeVar("_T")


class _Entry(NamedTuple):
    """A process group's pool, and the token by which ranks tell that they made theirs together."""

    pool: "weakref.ref[BufferPool]"
    token: int
    kept: BufferPool | None  # the same pool, if it must outlive its models


_pools: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, _Entry]]"
_pools = weakref.WeakKeyDictionary()
_attached: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, Any]]"
_attached = weakref.WeakKeyDictionary()
# The numbers of the channels in use. One whose groups were destroyed stays here, because the store
# still has their keys, so their names cannot be used again.
_taken: set[int] = set()
_unused: set[int] = set()  # gloo's channels whose owner has gone, and whose groups are still open


def shared_pool(axes: Sequence[Axis]) -> BufferPool:
    """The pool of the group on which the first of `axes` talks. Collective over all of `axes`.

    Models on one process group reduce one after another, in the same order on every rank, so one
    set of buffers serves them all.
    """
    by_device, device = _pools.setdefault(axes[0].group, {}), axes[0].device
    entry = by_device.get(device)
    pool = entry.pool() if entry else None
    usable = pool is not None and not any(peers.broken for peers in pool.peers.values())
    own = (entry.token if entry and usable else None, secrets.randbits(63))
    tokens, proposals = zip(*union(axes, {own}))
    if pool is not None and usable and len(set(tokens)) == 1:
        return pool
    for group in [group for group in _pools if c10d.is_destroyed(group)]:
        del _pools[group]  # a kept pool refers to its group, so the entry would never go by itself
    pool = BufferPool(device)
    kept = pool if streams.has_streams(device) else None
    by_device[device] = _Entry(weakref.ref(pool), min(proposals), kept)
    return pool


def attached_to(
    group: dist.ProcessGroup,
    device: torch.device,
    make: Callable[[dist.ProcessGroup, torch.device], _T],
) -> _T:
    """The result of `make(group, device)`, which is called once. It must not refer to `group`.

    A group is never collected while it can be used, so all its ranks call `make` at the same point.
    """
    made = _attached.get(group) or _attached.setdefault(group, {})
    if (key := (make, device)) not in made:
        made[key] = make(group, device)
    return made[key]


def claim_channel(owner: object, axes: Sequence[Axis]) -> str:
    """A channel that is free on every rank of `axes`, for as long as `owner` lives. Collective.

    A channel is an `Axis.purpose` that no other model has. Two replicated models in one backward
    may fill their buckets in any order, so each needs process groups of its own.
    """
    taken = union(axes, set(_taken))
    number = next(number for number in itertools.count() if number not in taken)
    _taken.add(number)
    weakref.finalize(owner, _release, number, axes[0].backend, os.getpid()).atexit = False
    return _purpose(number)


def _purpose(number: int) -> str:
    return f"replicate{number}"


def _release(number: int, backend: str, process: int) -> None:
    if os.getpid() != process:
        return  # a forked child has collected its copy of the owner, and the groups are not its own
    if backend != "gloo":
        _taken.discard(number)  # tearing down an NCCL communicator is collective, so it is reused
        return
    _unused.add(number)
    if c10d.in_use_here():
        return  # torch may be iterating over its groups; the next release catches up
    # The newest stays open, since a slower peer may still be reading its last message.
    for older in sorted(_unused)[:-1]:
        _unused.discard(older)
        c10d.destroy_own_groups(_purpose(older))
