"""What can be wrong with a stock DDP's gradients when an optimiser is about to step.

A hook on each parameter notes that autograd has added to its `.grad`, and the note is dropped when
DDP hands over its last bucket. A note that is still there at the step belongs to a backward that
DDP did not reduce, whatever the reason was.
"""

import contextlib
import functools
import weakref
from collections.abc import Sequence
from typing import cast

from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.hooks import RemovableHandle

from .._plan.marks import MarkedPlaces
from .._reduce.causes import Cause
from .._reduce.guard import Faults, Watcher
from .._torch import autograd
from .._torch.ddp import reduced_by

# The parameters whose `.grad` holds an unreduced gradient, by `id`. It is shared, because
# several wrappers may hold one parameter, and a reduction by any of them will do.
_local: dict[int, nn.Parameter] = {}
_watchers: "weakref.WeakKeyDictionary[DDP, DDPWatcher]" = weakref.WeakKeyDictionary()


class DDPWatcher(Watcher):
    """Watches the parameters that `ddp` reduces. It ends with `ddp`, or at `unwatch`."""

    def __init__(self, ddp: DDP) -> None:
        super().__init__()
        self._model, self._alone = ddp.module, ddp.process_group.size() == 1
        self._parameters = cast(list[nn.Parameter], reduced_by(ddp))
        self.keys = set(map(id, self._parameters))
        self._attributes = [vars(parameter) for parameter in self._parameters]
        places: dict[int, list[tuple[nn.Module, str]]] = {id(p): [] for p in self._parameters}
        for module in self._model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                places.get(id(parameter), []).append((module, name))
        self._marks = MarkedPlaces([*places.values()])
        handles = []
        for parameter in self._parameters:
            with autograd.as_trainable(parameter):
                # It runs no Python code, which keeps a backward of many small tensors quick.
                note = functools.partial(_local.__setitem__, id(parameter))
                handles.append(autograd.hook_first(parameter, note))
        self.unhook = weakref.finalize(self, _unhook, handles, self.keys)
        self.unhook.atexit = False

    def models(self) -> Sequence[nn.Module]:
        return [self._model]

    def parameters(self) -> Sequence[nn.Parameter]:
        # One that `swap_tensors` has replaced is no longer DDP's, and so counts as a stray.
        return [p for p, known in zip(self._parameters, self._attributes) if vars(p) is known]

    def check_finished(self, stepped: Sequence[nn.Parameter]) -> None:
        """DDP notices an unfinished backward by itself, at its next forward."""

    def faults(self, stepped: Sequence[nn.Parameter]) -> Faults:
        if _local and not self._alone:
            local = [p for p in stepped if id(p) in _local and p.grad is not None]
            yield Cause.DDP_NOT_SYNCED, local
        if marks := self._marks.current():
            marked = {id(self._parameters[i]) for i, mesh in marks.items() if mesh.size() > 1}
            yield Cause.DDP_MARK, [p for p in stepped if id(p) in marked and p.grad is not None]

    def stray_faults(self, strays: Sequence[nn.Parameter]) -> Faults:
        return [] if self._alone else [(Cause.DDP_LATE_PARAMETER, strays)]


def watch(ddp: DDP) -> None:
    """Start checking `ddp`'s gradients before each optimiser step."""
    if ddp not in _watchers:
        _watchers[ddp] = DDPWatcher(ddp)
        _watchers[ddp].start()


def watch_after_backward(ddp: DDP) -> None:
    """Call `watch` when the running backward ends.

    This is for a communication hook. DDP's reducer cannot be queried while it is calling one.
    """
    if autograd.in_backward():
        autograd.at_end_of_pass(functools.partial(_try_to_watch, ddp))


def _try_to_watch(ddp: DDP) -> None:
    with contextlib.suppress(RuntimeError):  # DDP cannot always say which parameters it reduces
        watch(ddp)


def unwatch(ddp: DDP) -> None:
    """Undo `watch`."""
    if (watcher := _watchers.pop(ddp, None)) is not None:
        watcher.stop()
        watcher.unhook()


def note_reduced(ddp: DDP | None) -> None:
    """Record that `ddp` has sent its last bucket, so that its gradients count as reduced."""
    if _local and ddp is not None and (watcher := _watchers.get(ddp)) is not None:
        for key in watcher.keys.intersection(_local):
            _local.pop(key, None)


def _unhook(handles: Sequence[RemovableHandle], keys: set[int]) -> None:
    for handle in handles:
        handle.remove()
    for key in keys:
        _local.pop(key, None)
