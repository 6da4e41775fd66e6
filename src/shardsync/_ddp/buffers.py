"""Giving every rank one rank's buffers."""

from collections.abc import Callable, Iterable, Mapping

import torch
import torch.distributed as dist

from .._plan.agreement import gather
from .._plan.axis import Axis
from .._torch import c10d, capture
from .._torch.tensors import local_of


def broadcast(tensors: Iterable[torch.Tensor], axis: Axis, source: int = 0) -> None:
    """Overwrite `tensors` with those of rank `source` of `axis`."""
    # Through `.data`, since a graph that is still to be differentiated may have saved them.
    local = [local_of(tensor).data for tensor in tensors]
    local = [t for t in local if t.numel() and t.device.type == axis.device.type]
    if local and axis.size > 1:
        c10d.broadcast(axis.group, local, source)


def describe(buffers: Mapping[str, torch.Tensor]) -> dict[str, tuple[object, ...]]:
    return {
        name: (tuple(each.shape), each.dtype, each.device.type) for name, each in buffers.items()
    }


class BufferSync:
    """Broadcasts those of `find()` that all ranks have alike. A rank may resize a cache."""

    def __init__(self, axis: Axis, find: Callable[[], Mapping[str, torch.Tensor]]) -> None:
        self._axis, self._find = axis, find
        self._own = describe(find())
        self._shared = list(self._own)

    def fits(self) -> bool:
        """Whether this rank's buffers are as they were at the last `update`."""
        return describe(self._find()) == self._own

    def update(self) -> None:
        """Find out which buffers are alike now. Collective, and blocks the host."""
        self._own = describe(self._find())
        first, *others = gather(self._axis, self._own)
        self._shared = [name for name in first if all(o.get(name) == first[name] for o in others)]

    def send(self, source: int = 0) -> None:
        """For when the ranks know that all their buffers fit, as after a round."""
        if self._shared:
            buffers = self._find()
            broadcast([buffers[name] for name in self._shared], self._axis, source)

    def check_and_send(self, source: int = 0) -> None:
        """For any other time. Synchronises the host."""
        if self._shared and self._axis.size > 1 and not capture.capturing():
            changed = torch.full((1,), int(not self.fits()), device=self._axis.device)
            dist.all_reduce(changed, group=self._axis.group)
            if changed.item():
                self.update()
        self.send(source)
