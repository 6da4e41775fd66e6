"""The backward passes of `torch.distributed.pipelining`, which no hook of autograd's sees whole.

Schedules such as zero-bubble split backward into an "input" and a "weight" pass. Both run through
`torch.autograd.grad`, and the second adds to `.grad` by hand. A stage does not tell its modules
which pass it is running, so its method for backward is wrapped.

Under `watch=True`, three more are wrapped: the schedules' wait for another stage, the division of a
stage's gradients by the number of microbatches, and the end of the trial pass that infers shapes.
"""

import functools
import sys
import weakref
from collections.abc import Collection, Sequence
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


class Waiter(Protocol):
    """What times a rank's waiting."""

    def waiting(self) -> AbstractContextManager[object]:
        """A context for one wait."""


class GradientListener(Protocol):
    """What must know when a stage divides or drops its gradients."""

    def after_scaling(self, parameters: Collection[int], microbatches: int) -> None:
        """It is given the `id` of each of the stage's parameters, and the divisor."""

    def after_trial(self, parameters: Collection[int]) -> None:
        """The stage with these parameters has ended a pass on made-up data."""


_waiters: "weakref.WeakSet[Waiter]" = weakref.WeakSet()
_gradient_listeners: "weakref.WeakSet[GradientListener]" = weakref.WeakSet()


def listen_to_waits(waiter: Waiter) -> None:
    """Have `waiter` time each wait for another stage, for as long as it lives."""
    if (module := sys.modules.get("torch.distributed.pipelining.schedules")) is not None:
        _wrap_waits(module)
        _waiters.add(waiter)


def listen_to_gradients(listener: GradientListener) -> None:
    """Tell `listener` what any stage does to its gradients, for as long as it lives."""
    if (module := sys.modules.get("torch.distributed.pipelining.stage")) is not None:
        _wrap_gradient_changes(module)
        _gradient_listeners.add(listener)


@functools.cache
def _wrap_waits(module: Any) -> None:
    require(module, "_wait_batch_p2p")
    stock = module._wait_batch_p2p

    @functools.wraps(stock)
    def wait(*args: object, **kwargs: object) -> object:
        with ExitStack() as stack:
            for waiter in list(_waiters):
                stack.enter_context(waiter.waiting())
            return stock(*args, **kwargs)

    module._wait_batch_p2p = wait


@functools.cache
def _wrap_gradient_changes(module: Any) -> None:
    require(module._PipelineStageBase, "scale_grads")
    stock = module._PipelineStageBase.scale_grads

    @functools.wraps(stock)
    def scale_grads(stage: Any, grad_scale_factor: int) -> None:
        stock(stage, grad_scale_factor)
        parameters = set(map(id, stage.submod.parameters()))
        for listener in list(_gradient_listeners):
            listener.after_scaling(parameters, grad_scale_factor)

    module._PipelineStageBase.scale_grads = scale_grads

    # torch 2.11 infers shapes without a backward, and so has no such method.
    if clean_up := getattr(module.PipelineStage, "_post_metadata_inference_cleanup", None):

        @functools.wraps(clean_up)
        def after_trial(stage: Any) -> None:
            clean_up(stage)
            parameters = set(map(id, stage.submod.parameters()))
            for listener in list(_gradient_listeners):
                listener.after_trial(parameters)

        module.PipelineStage._post_metadata_inference_cleanup = after_trial
