"""Setting `.grad` to a reduction's results, and stepping them in backward if that is asked for.

Stock DDP sets `.grad` by itself. So does `_ddp/rounds.py`, under `create_graph` and on a failure.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch
from torch import nn

from .._torch.tensors import local_of
from .ledger import Ledger


class Param(Protocol):
    """A parameter as a front end holds it."""

    @property
    def parameter(self) -> nn.Parameter:
        """The one that an optimiser sees."""

    def wrap(self, local: torch.Tensor) -> torch.Tensor:
        """This rank's part of a gradient, as `.grad` must have it."""


class Stepper(Protocol):
    """An optimiser that steps during backward."""

    def begin_step(self) -> None:
        """Forget which parameters have been stepped, as after a failure."""

    def admit(self, parameters: Sequence[nn.Parameter]) -> None:
        """Note that these gradients have arrived. Raises if this step has applied one already."""

    def step(self, parameters: Sequence[nn.Parameter]) -> None:
        """Apply and free these parameters' gradients, which are final."""


class GradWriter:
    """Writes a reducer's results to `.grad`. A `stepper`, if set, then applies and frees them."""

    stepper: Stepper | None = None
    ledger: Ledger | None = None  # under `watch=True`

    def write(
        self,
        results: Iterable[tuple[Param, torch.Tensor]],
        then: Callable[[nn.Parameter], None] | None = None,
    ) -> None:
        """Set each `.grad`, or add to it, unless the result is in its memory already.

        `then` is called on each parameter, before any is stepped.
        """
        written = []
        for param, local in results:
            parameter = param.parameter
            if (old := parameter.grad) is None:
                parameter.grad = param.wrap(local)
            elif (existing := local_of(old)) is not local and local.numel():
                existing.add_(local)
            if then is not None:
                then(parameter)
            written.append(parameter)
        if self.stepper is not None and written:
            if self.ledger is not None:
                self.ledger.before_stepping(written)
            self.stepper.step(written)
