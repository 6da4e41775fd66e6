"""Two models in one backward may fill their buckets in any order, so each has its own groups.

A channel is the purpose that names such groups. When its owner is collected, gloo's groups are
destroyed. NCCL's are kept for the next owner, because tearing one down is collective and garbage
collection is not.
"""

import itertools
import weakref
from collections.abc import Sequence

from .._plan.agreement import union
from .._plan.axis import Axis
from .._torch import c10d

_taken: set[int] = set()  # a destroyed group's name is never used again: the store remembers it
_unused: set[int] = set()


def claim_channel(owner: object, axes: Sequence[Axis]) -> str:
    """A channel that is free on every rank of `axes`, for as long as `owner` lives. Collective."""
    taken = union(axes, set(_taken))
    number = next(number for number in itertools.count() if number not in taken)
    _taken.add(number)
    weakref.finalize(owner, _release, number, axes[0].backend).atexit = False
    return _purpose(number)


def _purpose(number: int) -> str:
    return f"replicate{number}"


def _release(number: int, backend: str) -> None:
    if backend != "gloo":
        _taken.discard(number)
        return
    # The newest stays open, since a slower peer may still be reading its last message.
    _unused.add(number)
    if c10d.in_use_here():
        return  # torch may be iterating over its groups; the next release catches up
    for older in sorted(_unused)[:-1]:
        _unused.discard(older)
        c10d.destroy_own_groups(_purpose(older))
