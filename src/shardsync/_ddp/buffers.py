"""Broadcasting a replicated model's module buffers, such as BatchNorm's running statistics."""

from collections.abc import Callable, Iterable, Mapping

import torch
import torch.distributed as dist

from .._plan.agreement import gather
from .._plan.axis import Axis
from .._torch import c10d, capture
from .._torch.tensors import local_of


def broadcast(tensors: Iterable[torch.Tensor], axis: Axis, source: int = 0) -> None:
    """Overwrite `tensors` with those of rank `source` of `axis`."""
    # Writing through `.data` leaves the version counter alone. Autograd may have saved these
    # tensors for a backward that is still to come, and would otherwise raise.
    local = [local_of(tensor).data for tensor in tensors]
    local = [t for t in local if t.numel() and t.device.type == axis.device.type]
    if local and axis.size > 1:
        c10d.broadcast(axis.group, local, source)


def describe(buffers: Mapping[str, torch.Tensor]) -> dict[str, tuple[object, ...]]:
    """Each buffer's shape, dtype and device type, which must match for a broadcast."""
    return {
        name: (tuple(each.shape), each.dtype, each.device.type) for name, each in buffers.items()
    }


class BufferSync:
    """Broadcasts the buffers that `find` returns.

    A buffer whose shape or dtype differs between ranks is left out, since a rank may resize a cache
    by itself.
    """

    def __init__(self, axis: Axis, find: Callable[[], Mapping[str, torch.Tensor]]) -> None:
        self._axis, self._find = axis, find
        self._own = describe(find())
        self._shared = list(self._own)

    def fits(self) -> bool:
        """Whether this rank's buffers are as they were at the last `update`."""
        return describe(self._find()) == self._own

    def update(self) -> None:
        """Find out which buffers have the same shape on all ranks. Collective; blocks the host."""
        self._own = describe(self._find())
        first, *others = gather(self._axis, self._own)
        self._shared = [name for name in first if all(o.get(name) == first[name] for o in others)]

    def send(self, source: int = 0) -> None:
        """Broadcast from `source`. All ranks must know that `fits` holds, as after a round."""
        if self._shared:
            buffers = self._find()
            broadcast([buffers[name] for name in self._shared], self._axis, source)

    def check_and_send(self, source: int = 0) -> None:
        """Ask whether any rank's buffers have changed, then broadcast. Synchronises the host."""
        if self._shared and self._axis.size > 1 and not capture.capturing():
            changed = torch.full((1,), int(not self.fits()), device=self._axis.device)
            dist.all_reduce(changed, group=self._axis.group)
            if changed.item():
                self.update()
        self.send(source)
