"""Knowing when a backward pass has ended, or has failed."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import Variable


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def current_node() -> Any:
    return torch._C._current_autograd_node()


def failure() -> RuntimeError:
    return RuntimeError(
        "shardsync: an earlier backward pass did not finish, so its gradients are incomplete. "
        "Call shardsync.reset(model) on every rank before training goes on."
    )


class BackwardPass:
    """Calls `on_end` once, when the outermost backward ends and its other callbacks have run."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        # Only autograd holds the callback, so it dies uncalled if backward raises.
        self._callback: weakref.ref[_Callback] | None = None

    @property
    def open(self) -> bool:
        return self._callback is not None

    @property
    def ending(self) -> bool:
        """Whether backward has ended, and `on_end` is about to be called."""
        callback = None if self._callback is None else self._callback()
        return callback is not None and callback.last_in_line

    def enter(self) -> bool:
        """Call from inside backward. True the first time in each pass."""
        if self._callback is None:
            callback = _Callback(self)
            self._callback = weakref.ref(callback)
            callback.queue()
            return True
        if self._callback() is None:
            raise failure()
        return False

    def alive(self) -> Callable[[], Any]:
        """A weak reference that dies with the open pass, even if that fails."""
        assert self._callback is not None
        return self._callback

    def check(self) -> None:
        if self.open and not in_backward():
            raise failure()

    def reset(self) -> None:
        self._callback = None


class _Callback:
    def __init__(self, owner: BackwardPass) -> None:
        self.owner, self.last_in_line = owner, False
        self.handles: list[Any] = []

    def queue(self, *_: Any) -> None:
        while self.handles:
            self.handles.pop().remove()
        Variable._execution_engine.queue_callback(self)

    def __call__(self) -> None:
        if self.owner._callback is None or self.owner._callback() is not self:
            return
        # A node is running, so this was a nested backward, as in reentrant checkpointing. Whichever
        # node follows it queues this callback again, in the enclosing pass.
        node = current_node()
        followers = [] if node is None else [f for f, _ in node.next_functions if f is not None]
        if followers:
            self.handles = [follower.register_prehook(self.queue) for follower in followers]
        elif not self.last_in_line:
            self.last_in_line = True
            self.queue()
        else:
            self.owner._on_end()
            self.owner.reset()
