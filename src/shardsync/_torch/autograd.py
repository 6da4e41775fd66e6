"""Autograd's engine: where a backward pass is, when it ends, and the hooks that it runs."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.autograd import Variable
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.hooks import RemovableHandle

current_node: Callable[[], Node | None] = torch._C._current_autograd_node
will_run: Callable[[Node], bool] = torch._C._will_engine_execute_node
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
outside_functorch = torch._C._DisableFuncTorch
Future = torch._C.Future  # the base of `torch.futures.Future`, and what collectives return

_NOTHING = contextlib.nullcontext()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_compiled_autograd() -> bool:
    return torch._dynamo.compiled_autograd.in_compiled_autograd_region


def compiled_autograd_is_on() -> bool:
    compiled = torch._dynamo.compiled_autograd
    return bool(torch._dynamo.config.compiled_autograd or compiled.compiled_autograd_enabled)


def node_number(node: Node) -> int:
    """Nodes are numbered in the order in which a thread makes them."""
    return node._sequence_nr()


def profiled(name: str, label: str = "") -> contextlib.AbstractContextManager[Any]:
    """A profiler range that costs almost nothing while no profiler runs."""
    if not torch.autograd.profiler._is_profiler_enabled:
        return _NOTHING
    return torch.profiler.record_function(f"shardsync::{name}" + (f" ({label})" if label else ""))


def accumulation_hooks(parameter: nn.Parameter) -> Mapping[int, Callable[[nn.Parameter], None]]:
    """What `register_post_accumulate_grad_hook` has registered."""
    return parameter._post_accumulate_grad_hooks or {}


def hook_first(parameter: nn.Parameter, hook: Callable[[nn.Parameter], None]) -> RemovableHandle:
    """Register a post-accumulate-grad hook that runs before all others."""
    handle = parameter.register_post_accumulate_grad_hook(hook)
    hooks = parameter._post_accumulate_grad_hooks
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    parameter._post_accumulate_grad_hooks = hooks  # `swap_tensors` disconnects them
    return handle


def hook_gradient(parameter: nn.Parameter, hook: Callable[[Any], None]) -> RemovableHandle:
    """`parameter.register_hook`, which also works after `swap_tensors`."""
    handle = parameter.register_hook(hook)
    parameter._backward_hooks = parameter._backward_hooks
    return handle


class BackwardPass:
    """Calls `on_end` once, when the outermost backward ends and its other callbacks have run."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        # Only autograd holds the callback, so it dies uncalled if backward raises.
        self._callback: weakref.ref[_Callback] | None = None

    @property
    def failed(self) -> bool:
        """Whether a pass was entered, and raised before `on_end` had returned."""
        return self._callback is not None and (self._callback() is None or not in_backward())

    @property
    def running(self) -> bool:
        """Whether a pass was entered, and `on_end` is still to return."""
        return self._callback is not None and not self.failed

    @property
    def ending(self) -> bool:
        """Whether this thread's backward has ended, and `on_end` is about to be called."""
        callback = None if self._callback is None else self._callback()
        return callback is not None and callback.last_in_line_on == threading.get_ident()

    def enter(self) -> bool:
        """Call from inside backward. True the first time in each pass."""
        if self._callback is not None:
            return False
        callback = _Callback(self)
        self._callback = weakref.ref(callback)
        callback.queue()
        return True

    def reset(self) -> None:
        self._callback = None


class _Callback:
    """Queues itself again until it is the last callback of the outermost pass."""

    def __init__(self, owner: BackwardPass) -> None:
        self.owner = owner
        self.last_in_line_on: int | None = None  # a thread
        self.handles: list[RemovableHandle] = []

    def queue(self, *_: object) -> None:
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
        elif self.last_in_line_on is None:
            self.last_in_line_on = threading.get_ident()
            self.queue()
        else:
            self.owner._on_end()
            self.owner.reset()
