"""The hook on a replicated model's parameters."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn


def _nothing() -> None:
    return None


class Listener:
    """Calls `on_gradient(owner, parameter)` as each `.grad` is set, while `owner` is alive."""

    def __init__(self, owner: Any, on_gradient: Callable[[Any, nn.Parameter], None]) -> None:
        self._owner, self._on_gradient = weakref.ref(owner, self._forget), on_gradient
        self._muted: Callable[[], Any] = _nothing
        self._handles: list[Any] = []
        self._hooks: list[dict[int, Any]] = []

    def listen_to(self, parameters: Iterable[nn.Parameter]) -> None:
        """Hook these, and no longer the earlier ones."""
        for handle in self._handles:
            handle.remove()
        self._handles, self._hooks, hook = [], [], self._hear
        for parameter in parameters:
            if not (parameter.is_floating_point() or parameter.is_complex()):
                continue
            trainable = parameter.requires_grad
            parameter.requires_grad_(True)  # a frozen parameter may thaw
            handle = parameter.register_post_accumulate_grad_hook(hook)
            parameter.requires_grad_(trainable)
            hooks = parameter._post_accumulate_grad_hooks
            for key in [key for key in hooks if key != handle.id]:
                hooks[key] = hooks.pop(key)  # this hook runs first
            parameter._post_accumulate_grad_hooks = hooks  # `swap_tensors` disconnects them
            self._handles.append(handle)
            self._hooks.append(hooks)

    def alone(self) -> bool:
        """Whether the user has no such hook on any of the parameters."""
        return max(map(len, self._hooks), default=0) <= 1

    def mute(self, while_alive: Callable[[], Any]) -> None:
        """Ignore gradients until `unmute`, or until the weak reference `while_alive` is dead."""
        self._muted = while_alive

    def unmute(self) -> None:
        self._muted = _nothing

    def _forget(self, _: Any) -> None:
        self._hooks = []  # a parameter that lives on would hold the others' hooks through this

    def _hear(self, parameter: nn.Parameter) -> None:
        # Backward's arithmetic empties the caches between two calls, so each object touched counts.
        if self._muted() is None and (owner := self._owner()) is not None:
            self._on_gradient(owner, parameter)
