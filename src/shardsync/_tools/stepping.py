"""Stepping each parameter as soon as its gradient is reduced."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from .._ddp.attached import HookReducer
from .._torch.autograd import BackwardPass, in_backward
from .reducers import names_of, reducers_of

_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)


def step_in_backward(
    model: nn.Module, optimizer_class: Callable[..., _Optimizer], **kwargs: Any
) -> _Optimizer:
    """Step each parameter once its gradient is reduced, and then free the gradient.

    Returns `optimizer_class(model.parameters(), **kwargs)`, for schedulers and checkpoints. Pass
    `params=` for parameter groups. Every backward outside `no_sync` is one step, so there is no
    need to call `step` or `zero_grad`.

    Raises:
        ValueError: If shardsync does not reduce a trainable parameter, or for LBFGS.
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
    if any(reducer.writer.stepper is not None for reducer in reducers):
        raise RuntimeError("model is already stepped in backward")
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
    stepper = _Stepper(optimizer, names)
    model.register_forward_pre_hook(_NewStep(stepper))
    for reducer in reducers:
        reducer.writer.stepper = stepper
    return optimizer


class _Stepper:
    """Steps `optimizer` in parts.

    A step lasts from one call of the model to the next, or if it is never called, for a backward.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, names: dict[int, str]) -> None:
        self._optimizer, self._names = optimizer, names
        self._admitted: set[int] = set()
        self._backward = BackwardPass(self._end_backward)
        self.called = False  # the model, since the last backward ended
        self._follows_forward = False
        self._group_of: dict[int, int] | None = None  # by a parameter's `id`, for one backward

    def begin_step(self) -> None:
        self._admitted.clear()
        self._backward.reset()
        self._group_of = None

    def admit(self, parameters: Sequence[nn.Parameter]) -> None:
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
        """The optimiser's own `step`, with its groups narrowed to these parameters meanwhile."""
        groups = self._optimizer.param_groups
        if self._group_of is None or not in_backward():
            self._group_of = {id(p): i for i, group in enumerate(groups) for p in group["params"]}
        ready = [parameter for parameter in parameters if id(parameter) in self._group_of]
        narrowed: dict[int, list[nn.Parameter]] = {}
        for parameter in ready:
            narrowed.setdefault(self._group_of[id(parameter)], []).append(parameter)
        everything = {number: groups[number]["params"] for number in narrowed}
        try:
            self._optimizer.param_groups = [groups[number] for number in sorted(narrowed)]
            for number, params in narrowed.items():
                groups[number]["params"] = params
            if ready:
                self._optimizer.step()
        finally:
            self._optimizer.param_groups = groups
            for number, params in everything.items():
                groups[number]["params"] = params
        for parameter in ready:
            parameter.grad = None

    def _end_backward(self) -> None:
        self.called = False  # a checkpoint may have called it again
        if not self._follows_forward:
            self._admitted.clear()


class _NewStep:
    """Tells the stepper of each forward. Only a flag is set, so that `torch.compile` can follow."""

    def __init__(self, stepper: _Stepper | None = None) -> None:
        self._stepper = stepper

    def __call__(self, module: nn.Module, args: object) -> None:
        if self._stepper is not None and torch.is_grad_enabled():
            self._stepper.called = True

    def __reduce__(self) -> Any:
        return _NewStep, ()  # a copy of the model is not stepped
