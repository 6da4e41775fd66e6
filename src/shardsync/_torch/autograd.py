"""Autograd's engine: where a backward pass is, when it ends, and the hooks that it runs."""

import contextlib
import inspect
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import Variable
from torch.autograd.graph import Node, _engine_run_backward
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.hooks import RemovableHandle, unserializable_hook

current_node: Callable[[], Node | None] = torch._C._current_autograd_node
will_run: Callable[[Node], bool] = torch._C._will_engine_execute_node
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
outside_functorch = torch._C._DisableFuncTorch
Future = torch._C.Future  # the base of `torch.futures.Future`, and what collectives return

_F = TypeVar("_F", bound=Callable[..., Any])
_RUN_BACKWARD = inspect.unwrap(_engine_run_backward).__code__
_graph_task = torch._C._current_graph_task_id  # -1 outside a backward
_NOTHING = contextlib.nullcontext()


def in_backward() -> bool:
    """Whether this thread is inside a backward pass."""
    return _graph_task() != -1


def in_compiled_autograd() -> bool:
    return torch._dynamo.compiled_autograd.in_compiled_autograd_region


def compiled_autograd_is_on() -> bool:
    compiled = torch._dynamo.compiled_autograd
    return bool(torch._dynamo.config.compiled_autograd or compiled.compiled_autograd_enabled)


def never_compiled(function: _F) -> _F:
    """Keep `torch.compile` out of a hook that autograd calls, and out of all that the hook calls.

    Unlike `torch.compiler.disable` it adds no wrapper, so it costs nothing for each call.
    """
    skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    torch._C._dynamo.eval_frame.set_code_exec_strategy(function.__code__, skip)
    return function


def node_number(node: Node) -> int:
    """The sequence number of `node`. A thread numbers its nodes in the order it makes them."""
    return node._sequence_nr()


def profiler_is_on() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def profiled(name: str, label: str = "") -> contextlib.AbstractContextManager[Any]:
    """A profiler range that costs almost nothing while no profiler runs."""
    if not torch.autograd.profiler._is_profiler_enabled:
        return _NOTHING
    return torch.profiler.record_function(f"shardsync::{name}" + (f" ({label})" if label else ""))


def accumulation_hooks(parameter: nn.Parameter) -> Mapping[int, Callable[[nn.Parameter], None]]:
    """What `register_post_accumulate_grad_hook` has registered."""
    return parameter._post_accumulate_grad_hooks or {}


def gradient_hooks(parameter: nn.Parameter) -> Mapping[int, Callable[[torch.Tensor], object]]:
    """What `register_hook` has registered."""
    return parameter._backward_hooks or {}


@contextlib.contextmanager
def as_trainable(parameter: nn.Parameter) -> Iterator[bool]:
    """Make a frozen parameter trainable in this block, so that hooks can be registered on it.

    Yields False for a parameter that can never require a gradient, such as an integer one.
    """
    inexact = parameter.is_floating_point() or parameter.is_complex()
    if parameter.requires_grad or not inexact or parameter.is_inference():
        yield parameter.requires_grad
        return
    with temporarily_clear_interpreter_stack():  # `torch.func` forbids this change
        parameter.requires_grad_(True)
        try:
            yield True
        finally:
            parameter.requires_grad_(False)


def at_end_of_pass(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward ends, before those that are queued later."""
    Variable._execution_engine.queue_callback(callback)


def hook_first(parameter: nn.Parameter, hook: Callable[[nn.Parameter], None]) -> RemovableHandle:
    """Register a post-accumulate-grad hook that runs before all others."""
    handle = parameter.register_post_accumulate_grad_hook(hook)
    hooks = parameter._post_accumulate_grad_hooks
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)
    # Assigning the dict connects it to the tensor again, in case `swap_tensors` has replaced that.
    parameter._post_accumulate_grad_hooks = hooks
    return handle


def hook_gradient(parameter: nn.Parameter, hook: Callable[[Any], None]) -> RemovableHandle:
    """`parameter.register_hook`, which also works after `swap_tensors`."""
    handle = parameter.register_hook(unserializable_hook(hook))
    parameter._backward_hooks = parameter._backward_hooks
    return handle


def _backward_on_another_thread() -> bool:
    """Whether another thread is inside `backward()`.

    It searches their stacks, which is slow. It is needed only after a failure, or when a thread
    uses the model during another's backward.
    """
    tops = [frame for key, frame in sys._current_frames().items() if key != threading.get_ident()]
    return any(
        frame.f_code is _RUN_BACKWARD for top in tops for frame, _ in traceback.walk_stack(top)
    )


def waits_for_backward(thread: int) -> bool:
    """Whether `thread` has called backward, and autograd is running that on a device's thread."""
    top = sys._current_frames().get(thread)
    return top is not None and top.f_code is _RUN_BACKWARD


class BackwardPass:
    """Calls `on_end` once, when the outermost backward ends and its other callbacks have run."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        # Only autograd holds the callback, so it dies uncalled if backward raises.
        self._callback: weakref.ref[_Callback] | None = None

    @property
    def failed(self) -> bool:
        """Whether the last backward that called `enter` raised before `on_end` had returned."""
        if self._callback is None:
            return False
        return self._callback() is None or not (
            _graph_task() != -1 or _backward_on_another_thread()
        )

    @property
    def running(self) -> bool:
        """Whether a backward has called `enter`, and has neither ended nor failed."""
        return self._callback is not None and not self.failed

    @property
    def ending(self) -> bool:
        """Whether this thread's backward has ended, and `on_end` is about to be called."""
        callback = None if self._callback is None else self._callback()
        return callback is not None and callback.last_in_line_on == threading.get_ident()

    def enter(self) -> bool:
        """Arrange for `on_end` to be called when the running backward ends.

        Call it from inside backward. Returns True the first time in each pass.
        """
        if self._callback is not None:
            return False
        callback = _Callback(self)
        self._callback = weakref.ref(callback)
        callback.queue()
        return True

    def reset(self) -> None:
        """Forget the pass that was entered. Its `on_end` will not be called."""
        self._callback = None


class _Callback:
    """Queues itself again until it is the last callback of the outermost pass."""

    def __init__(self, owner: BackwardPass) -> None:
        self.owner = owner
        # The thread on which it has queued itself for the last time, behind all other callbacks.
        self.last_in_line_on: int | None = None
        self.handles: list[RemovableHandle] = []

    @never_compiled
    def queue(self, *_: object) -> None:
        while self.handles:
            self.handles.pop().remove()
        at_end_of_pass(self)

    @never_compiled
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
