"""The backward passes of `torch.distributed.pipelining`, which no hook of autograd's sees whole.

Schedules such as zero-bubble split backward into an "input" and a "weight" pass. Both run through
`torch.autograd.grad`, and the second adds to `.grad` by hand. A stage does not tell its modules
which pass it is running, so its method for backward is wrapped.
"""

import functools
import sys
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

from torch import nn

from .version import require


class Listener(Protocol):
    """What reduces some modules, and must know when a stage splits their backward."""

    def modules(self) -> Sequence[nn.Module]:
        """It hears of every stage that holds one of these."""

    def around_split_backward(self, kind: str) -> AbstractContextManager[object]:
        """A context for the "input" or the "weight" pass."""


_listeners: "weakref.WeakKeyDictionary[Listener, None]" = weakref.WeakKeyDictionary()


def listen(listener: Listener) -> None:
    """Call it at each forward, since pipelining may be imported at any time before that."""
    if (module := sys.modules.get("torch.distributed.pipelining.stage")) is not None:
        _wrap_stages(module)
        _listeners[listener] = None


def stop_listening(listener: Listener) -> None:
    _listeners.pop(listener, None)


@functools.cache
def _wrap_stages(module: Any) -> None:
    require(module, "_PipelineStageBase")
    require(module._PipelineStageBase, "backward_maybe_with_nosync")
    stock = module._PipelineStageBase.backward_maybe_with_nosync

    @functools.wraps(stock)
    def backward(stage: Any, backward_type: str, *args: object, **kwargs: object) -> object:
        with ExitStack() as stack:
            if backward_type != "full" and _listeners:
                inside = set(stage.submod.modules())
                for listener in list(_listeners):
                    if not inside.isdisjoint(listener.modules()):
                        stack.enter_context(listener.around_split_backward(backward_type))
            return stock(stage, backward_type, *args, **kwargs)

    module._PipelineStageBase.backward_maybe_with_nosync = backward
