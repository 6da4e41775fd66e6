"""The interface through which tools such as `explain` query any front end."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from .._plan.policy import ReducePolicy
from .bucket import Bucket
from .writer import GradWriter, Stepper


class Watched(NamedTuple):
    """What `watch=True` noted in one reduction: whether each gradient held an inf or NaN."""

    parameters: Sequence[nn.Parameter]
    nonfinite: torch.Tensor  # one flag for each parameter, and maybe more after those


def failure() -> RuntimeError:
    """The error for any use of a model between a failed backward and `reset`."""
    return RuntimeError(
        "shardsync: an earlier backward pass did not finish, so its gradients are incomplete. "
        "Call shardsync.reset(model) on every rank before training goes on."
    )


class Reducer(abc.ABC):
    """Reduces the gradients of one FSDP parameter group, one DDP, or one `replicate` call.

    This is only an interface. Each front end keeps track of a step with states of its own.
    """

    policy: ReducePolicy
    writer: GradWriter
    hook_name: str | None = None  # the name of the user's communication hook, if there is one

    @property
    def stepper(self) -> Stepper | None:
        """What applies each gradient as soon as it is reduced, under `step_in_backward`."""
        return self.writer.stepper

    @stepper.setter
    def stepper(self, stepper: Stepper | None) -> None:
        self.writer.stepper = stepper

    @abc.abstractmethod
    def parameters(self) -> list[nn.Parameter]:
        """The parameters as an optimiser sees them, frozen ones too."""

    @abc.abstractmethod
    def buckets(self) -> list[tuple[Bucket, list[nn.Parameter]]]:
        """The last backward's buckets with their parameters. Communicates nothing.

        Before the first backward, it is a preview of them.
        """

    def sparse_parameters(self) -> list[nn.Parameter]:
        """The parameters whose gradients stay sparse, and so travel outside the buckets."""
        return []

    @abc.abstractmethod
    def watched(self) -> list[Watched]:
        """What `watch=True` noted in each reduction of the last backward."""

    def nonfinite(self) -> list[nn.Parameter]:
        """The parameters for which this rank sent an inf or NaN in the last backward."""
        return [
            parameter
            for parameters, flags in self.watched()
            for parameter, flag in zip(parameters, flags.tolist())
            if flag
        ]
