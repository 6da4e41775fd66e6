"""A reducer: the state of some parameters' reduction from step to step, as the tools see it too."""

import abc
import enum
import functools
import weakref
from collections.abc import Mapping, Sequence

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._plan.policy import ReducePolicy
from .._torch.autograd import in_backward
from .bucket import Bucket
from .writer import GradWriter


class State(enum.Enum):
    """Where a reducer stands in a step. `_NEXT` has the transitions; `reset` leads to IDLE."""

    IDLE = enum.auto()  # no reduction is due, though `no_sync` may have left gradients
    FORWARD = enum.auto()  # a forward has run whose backward the other ranks will wait for
    BACKWARD = enum.auto()  # backward has reached these parameters
    POSTPONED = enum.auto()  # it has ended, and left the reduction to `finalize_backward`
    FAILED = enum.auto()  # the reduction itself raised


_NEXT = {
    State.IDLE: {State.FORWARD, State.BACKWARD},
    State.FORWARD: {State.BACKWARD},
    State.BACKWARD: {State.POSTPONED, State.FAILED},
    State.POSTPONED: {State.BACKWARD},
    State.FAILED: set(),
}


def failure() -> RuntimeError:
    return RuntimeError(
        "shardsync: an earlier backward pass did not finish, so its gradients are incomplete. "
        "Call shardsync.reset(model) on every rank before training goes on."
    )


class Reducer(abc.ABC):
    """Reduces the gradients of one FSDP parameter group, or of one `replicate` call."""

    def __init__(self, policy: ReducePolicy) -> None:
        self.policy, self.writer, self.state = policy, GradWriter(), State.IDLE
        # For each of the last backward's reductions, its parameters and its `watch`.
        self.watched: list[tuple[Sequence[nn.Parameter], torch.Tensor]] = []
        _live.add(self)
        _guard_optimizers()

    def move_to(self, state: State) -> None:
        if state is not self.state and state is not State.IDLE:
            assert state in _NEXT[self.state], f"{self.state} cannot lead to {state}"
        self.state = state

    @abc.abstractmethod
    def parameters(self) -> list[nn.Parameter]:
        """Those that an optimiser sees, frozen ones too."""

    @abc.abstractmethod
    def buckets(self) -> list[tuple[Bucket, list[nn.Parameter]]]:
        """The last backward's buckets, or before one a preview. Communicates nothing."""

    @abc.abstractmethod
    def before_step(self, stepped: Mapping[int, nn.Parameter]) -> None:
        """An optimiser will step these, given by `id`. Raise if one's gradient is not ready."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Forget the backward pass that is under way, if one is."""

    def nonfinite(self) -> list[nn.Parameter]:
        """The parameters for which this rank sent an inf or NaN in the last backward."""
        return [
            p for params, watch in self.watched for p, bad in zip(params, watch.tolist()) if bad
        ]

    def take_up(self) -> None:
        """Guard optimisers again."""
        _live.add(self)

    def retire(self) -> None:
        """Stop guarding optimisers, since something else now reduces these parameters."""
        _live.discard(self)


_live: "weakref.WeakSet[Reducer]" = weakref.WeakSet()


@functools.cache
def _guard_optimizers() -> None:
    """Keep every optimiser from stepping on gradients that a backward left incomplete."""

    def guard(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if _live and not in_backward():
            stepped = {id(p): p for group in optimizer.param_groups for p in group["params"]}
            for reducer in list(_live):
                reducer.before_step(stepped)

    register_optimizer_step_pre_hook(torch.compiler.disable(guard))
