"""The interface through which tools such as `explain` query any front end."""

import abc

from torch import nn

from .._plan.policy import ReducePolicy
from .bucket import Bucket
from .ledger import Ledger
from .writer import GradWriter, Stepper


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

    @property
    @abc.abstractmethod
    def ledger(self) -> Ledger | None:
        """What `watch=True` has measured. It may be None before the first forward."""
