"""Stepping each parameter as soon as its gradient is reduced. See [Note: stepping in parts]."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from .._ddp.attached import HookReducer
from .._torch.autograd import BackwardPass, in_backward
from .._torch.optimizers import check_hook_registries, has_step_hooks
from .reducers import ddp_reducers_of, names_of, reducers_of
from .vetting import narrowed, why_not_in_parts

_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)


def step_in_backward(
    model: nn.Module, optimizer_class: Callable[..., _Optimizer], **kwargs: Any
) -> _Optimizer:
    """Step each parameter once its gradient is reduced, and then free the gradient.

    Every backward outside `no_sync` is one step, so there is no need to call `step` or `zero_grad`.

    Only torch's own optimisers are known to give the same result when they are stepped a bucket at
    a time. Any other, and one with step hooks, is stepped once, when backward ends, and a warning
    says that no memory is saved. An optimiser that treats each parameter by itself can say so, with
    the class attribute `steps_parameters_independently = True`.

    Args:
        model: A model that shardsync reduces under FSDP2 or `replicate`.
        optimizer_class: An optimiser's class, or a function that makes one from parameters.
        **kwargs: Passed on to it. `params=` replaces `model.parameters()`, as for groups.

    Returns:
        The optimiser, for schedulers and checkpoints.

    Raises:
        TypeError: If `optimizer_class` cannot be called.
        ValueError: If shardsync does not reduce a trainable parameter, under DDP, or for LBFGS.
        RuntimeError: If `model` is already stepped in backward.
    """
    reducers = reducers_of(model, "step_in_backward")
    if any(isinstance(reducer, HookReducer) for reducer in reducers):
        raise ValueError(
            "model is wrapped in DDP, which writes its gradients only when backward ends. To step "
            "during backward, use shardsync.replicate on the bare module instead."
        )
    if not callable(optimizer_class):
        raise TypeError(
            f"optimizer_class must be a class such as torch.optim.Adam, not {optimizer_class!r}"
        )
    if any(reducer.stepper is not None for reducer in reducers):
        raise RuntimeError("model is already stepped in backward")
    check_hook_registries()
    optimizer = optimizer_class(kwargs.pop("params", model.parameters()), **kwargs)
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("optimizer_class: LBFGS needs all gradients at once. Step it afterwards.")

    names = names_of(model)
    managed = {id(parameter) for reducer in reducers for parameter in reducer.parameters()}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.requires_grad and id(parameter) not in managed:
                raise ValueError(
                    f"shardsync does not reduce {names.get(id(parameter), 'a given parameter')}, "
                    "so it would never be stepped. Call shardsync.replicate(model) to take in the "
                    "rest, or leave it out of params=."
                )
    if reason := why_not_in_parts(optimizer):
        _warn_of_whole_steps(optimizer, reason)
    only_replicated = len(reducers) == len(ddp_reducers_of(model)) == 1
    stepper = _Stepper(optimizer, names, not reason, _WholeStep(optimizer, only_replicated))
    model.register_forward_pre_hook(_NewStep(stepper))
    for reducer in reducers:
        reducer.stepper = stepper
    return optimizer


def _warn_of_whole_steps(optimizer: torch.optim.Optimizer, reason: str) -> None:
    warnings.warn(
        f"step_in_backward will step {type(optimizer).__name__} once, when backward ends. The "
        f"result is that of optimizer.step(), but no memory is saved. That is because {reason}.",
        stacklevel=3,
    )


class _Stepper:
    """Receives the reduced gradients of one model, and applies and frees them.

    A step lasts from one call of the model to the next. If the model is never called directly, each
    backward is a step.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: dict[int, str],
        in_parts: bool,
        whole: "_WholeStep",
    ) -> None:
        self._optimizer, self._names = optimizer, names
        self._in_parts = in_parts  # whether the optimiser itself may be stepped in parts
        self._warned_of_hooks = False
        self.whole = whole  # takes the gradients when they may not be stepped in parts
        self._admitted: set[int] = set()  # the `id` of each parameter that this step has reached
        self._backward = BackwardPass(self._end_backward)
        self.called = False  # whether the model has been called since the last backward ended
        self._follows_forward = False  # whether any backward has come after a call of the model
        self._group_of: dict[int, int] | None = None  # by a parameter's `id`, for one backward

    def begin_step(self) -> None:
        """Forget a step that has failed.

        Gradients that it had handed over are applied, as they would have been in parts. The ranks
        on which backward did not fail have applied the same ones, so the replicas stay equal.
        """
        self._admitted.clear()
        self._backward.reset()
        self._group_of = None
        self.whole.apply()

    def admit(self, parameters: Sequence[nn.Parameter]) -> None:
        """Note that these gradients have arrived. Raises if one belongs to a step already taken."""
        if not in_backward() or self._backward.enter():
            self._group_of = None
            if self.called:
                self._admitted.clear()
                self._follows_forward = True
        for parameter in parameters:
            if id(parameter) not in self._names:
                raise RuntimeError(
                    "a parameter was added or replaced after step_in_backward, so its optimiser "
                    "would never step it. Call step_in_backward last."
                )
            if id(parameter) in self._admitted:
                raise RuntimeError(
                    f"the gradient of {self._names[id(parameter)]} comes in parts, and "
                    "step_in_backward would step it on the first. Use use_reentrant=False for a "
                    "checkpointed layer that is reused, and put all but the last backward of a "
                    "step under shardsync.no_sync."
                )
        if in_backward():
            self._admitted.update(map(id, parameters))

    def step(self, parameters: Sequence[nn.Parameter]) -> None:
        """Apply these gradients, which are final, now or when backward ends."""
        if self._group_of is None or not in_backward():
            groups = self._optimizer.param_groups
            self._group_of = {id(p): i for i, group in enumerate(groups) for p in group["params"]}
        ready = [parameter for parameter in parameters if id(parameter) in self._group_of]
        if not ready:
            return
        if not self._in_parts or self._has_hooks():
            self.whole.take(ready)
            return
        by_group: dict[int, list[nn.Parameter]] = {}
        for parameter in ready:
            by_group.setdefault(self._group_of[id(parameter)], []).append(parameter)
        with narrowed(self._optimizer, by_group):
            self._optimizer.step()
        for parameter in ready:
            parameter.grad = None

    def _has_hooks(self) -> bool:
        """Whether the optimiser has step hooks, which must run once a step and not once a bucket.

        It is asked for every bucket, because a hook can be registered at any time.
        """
        if not has_step_hooks(self._optimizer):
            return False
        if not self._warned_of_hooks:
            self._warned_of_hooks = True
            _warn_of_whole_steps(self._optimizer, "it has a step hook, which must run once a step")
        return True

    def _end_backward(self) -> None:
        self.called = False  # a checkpoint may have called the model again
        if not self._follows_forward:
            self._admitted.clear()


class _WholeStep:
    """Collects the gradients of one step, and applies them all in one call of `optimizer.step`."""

    def __init__(self, optimizer: torch.optim.Optimizer, only_replicated: bool) -> None:
        self._optimizer = optimizer
        # Outside a backward, one `replicate` hands over all of a step's gradients together.
        self._only_replicated = only_replicated
        self._held: dict[int, torch.Tensor | None] = {}  # by a parameter's `id`
        self._streams: set[torch.Stream] = set()  # on which the held gradients were written
        # The reducers hand over their last gradients in callbacks of their own at the end of
        # backward. The step comes after those, because it is queued only once they all have been.
        self._last = BackwardPass(self.apply)
        self._ending = BackwardPass(self._queue_last)
        self.incomplete = False  # whether gradients that came outside a backward await the rest

    def take(self, parameters: Sequence[nn.Parameter]) -> None:
        """Move these gradients out of `.grad`, and arrange for the step."""
        if any(id(parameter) in self._held for parameter in parameters):
            self.apply()  # a new step has begun
        for parameter in parameters:
            self._held[id(parameter)], parameter.grad = parameter.grad, None
        if (device := parameters[0].device).type != "cpu":
            self._streams.add(torch.accelerator.current_stream(device))
        if in_backward():
            self._ending.enter()
        elif self._only_replicated or all(id(p) in self._held for p in self._trainable()):
            self.apply()
        else:
            self.incomplete = True

    def apply(self) -> None:
        """Step on the held gradients, if there are any, and free them."""
        held, self._held, self.incomplete = self._held, {}, False
        self._ending.reset()
        self._last.reset()
        while self._streams:
            stream = self._streams.pop()
            torch.accelerator.current_stream(stream.device).wait_stream(stream)
        if not held:
            return
        # Any other `.grad` is this rank's own, and has not been reduced. It must not be applied.
        others = [(parameter, parameter.grad) for parameter in self._parameters()]
        try:
            for parameter, _ in others:
                parameter.grad = held.get(id(parameter))
            with torch.no_grad():
                self._optimizer.step()
        finally:
            for parameter, gradient in others:
                parameter.grad = gradient

    def _queue_last(self) -> None:
        self._last.enter()

    def _parameters(self) -> Iterable[nn.Parameter]:
        return (
            parameter for group in self._optimizer.param_groups for parameter in group["params"]
        )

    def _trainable(self) -> Iterable[nn.Parameter]:
        return (parameter for parameter in self._parameters() if parameter.requires_grad)


class _NewStep:
    """Tells the stepper of each forward. It uses only flags, so that `torch.compile` can follow."""

    def __init__(self, stepper: _Stepper | None = None) -> None:
        self._stepper = stepper

    def __call__(self, module: nn.Module, args: object) -> None:
        if self._stepper is None:
            return
        if self._stepper.whole.incomplete:
            raise RuntimeError(
                "step_in_backward has not taken the last step. Its optimiser needs all gradients "
                "at once, but they were reduced after backward had ended, and some never came. "
                "Build the model without step_in_backward, and call optimizer.step() yourself."
            )
        if torch.is_grad_enabled():
            self._stepper.called = True

    def __reduce__(self) -> Any:
        return _NewStep, ()  # a copy of the model is not stepped
