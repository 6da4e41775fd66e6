"""Hearing when a stock DDP sends its buffers, begins its forward, and is finalized by hand.

DDP pickles its hooks and its attributes, so none can be put on one instance. Three of the class's
methods are wrapped instead, once the first DDP is watched. They do nothing more for any other DDP.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch._dynamo import eval_frame
from torch.nn.parallel import DistributedDataParallel as DDP

from .version import require


class Listener(Protocol):
    """What follows one DDP."""

    def waiting(self) -> AbstractContextManager[object]:
        """A context for the broadcast of the buffers before a training forward."""

    def before_forward(self) -> None:
        """DDP is about to call its module, for a training forward."""

    def end_reduction(self) -> None:
        """The user's call of `finalize_backward` has returned."""


_listeners: "weakref.WeakKeyDictionary[DDP, Listener]" = weakref.WeakKeyDictionary()


def listen(ddp: DDP, listener: Listener | None) -> None:
    """Have `listener` follow `ddp` in place of any other, for as long as `ddp` lives."""
    _listeners.pop(ddp, None)
    if listener is not None:
        _wrap_methods()
        _listeners[ddp] = listener


def listener_of(ddp: DDP) -> Any:
    """What was passed to `listen`, or None."""
    return _listeners.get(ddp)


@functools.cache
def _wrap_methods() -> None:
    require(DDP, "_run_ddp_forward _sync_buffers")
    stock_forward = DDP._run_ddp_forward

    @torch.compiler.disable
    def announce(ddp: DDP) -> None:
        if torch.is_grad_enabled() and (listener := _listeners.get(ddp)) is not None:
            listener.before_forward()

    @functools.wraps(stock_forward)
    def run_forward(ddp: DDP, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            announce(ddp)
        return stock_forward(ddp, *args, **kwargs)

    def sync_buffers(stock: Callable[[DDP], None], ddp: DDP) -> None:
        if not torch.is_grad_enabled() or (listener := _listeners.get(ddp)) is None:
            return stock(ddp)
        with listener.waiting():
            return stock(ddp)

    def finalize_backward(stock: Callable[[DDP], None], ddp: DDP) -> None:
        if (listener := _listeners.get(ddp)) is None:
            return stock(ddp)
        with listener.waiting():
            stock(ddp)
        listener.end_reduction()

    # The compiler must go on to the module's forward, and not compile the wrapper around it.
    eval_frame.skip_code(run_forward.__code__)  # type: ignore[attr-defined]
    DDP._run_ddp_forward = run_forward  # type: ignore[method-assign,assignment]
    for name, wrapper in (
        ("_sync_buffers", sync_buffers),
        ("finalize_backward", finalize_backward),
    ):
        if hasattr(DDP, name):  # torch 2.11 has no `finalize_backward`
            setattr(DDP, name, _method(getattr(DDP, name), wrapper))


def _method(stock: Callable[[DDP], None], wrapper: Callable[..., None]) -> Callable[[DDP], None]:
    @functools.wraps(stock)
    def method(ddp: DDP) -> None:
        wrapper(stock, ddp)

    return torch.compiler.disable(method)
