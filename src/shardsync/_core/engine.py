"""What the front ends have in common, as the tools see them."""

import abc
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .backward import in_backward
from .bucket import Bucket
from .policy import ReducePolicy


class Stepper(Protocol):
    def begin_step(self) -> None: ...

    def admit(self, parameters: Sequence[nn.Parameter]) -> None:
        """Called as gradients arrive. Raises if one belongs to a step already taken."""

    def step(self, parameters: Sequence[nn.Parameter]) -> None:
        """Called once their `.grad` is final."""


class Engine(abc.ABC):
    """Reduces the gradients of some parameters: one FSDP group, or one `replicate` call."""

    policy: ReducePolicy
    stepper: Stepper | None = None

    def __init__(self) -> None:
        _live.add(self)
        _guard_optimizers()

    @abc.abstractmethod
    def parameters(self) -> list[nn.Parameter]:
        """Those that an optimiser sees, frozen ones too."""

    @abc.abstractmethod
    def buckets(self) -> list[tuple[Bucket, list[nn.Parameter]]]:
        """The last backward's plan, or before one a preview. Communicates nothing."""

    @abc.abstractmethod
    def check_idle(self) -> None:
        """Raise if the last backward left gradients that it should have reduced."""

    def check_step(self, optimizer: torch.optim.Optimizer) -> None:
        """`check_idle`, or as much of it as bears on `optimizer`'s parameters."""
        self.check_idle()

    @abc.abstractmethod
    def reset(self) -> None:
        """Forget the backward pass that is under way, if one is."""

    def watched(self) -> list[tuple[nn.Parameter, bool]]:
        """Whether this rank sent an inf or NaN for each parameter, in the last backward."""
        noted = [(params, b.watch) for b, params in self.buckets() if b.watch is not None]
        return [pair for params, watch in noted for pair in zip(params, watch.tolist())]

    def retire(self) -> None:
        _live.discard(self)


_live: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def concerned(optimizer: torch.optim.Optimizer, parameters: Iterable[nn.Parameter]) -> bool:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return any(id(parameter) in held for parameter in parameters)


@functools.cache
def _guard_optimizers() -> None:
    """An optimiser must not step on gradients that a backward left incomplete."""

    def guard(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if in_backward():
            return
        for engine in list(_live):
            try:
                engine.check_step(optimizer)
            except RuntimeError:
                if concerned(optimizer, engine.parameters()):
                    raise

    hook: Callable[..., None] = torch.compiler.disable(guard)
    register_optimizer_step_pre_hook(hook)
