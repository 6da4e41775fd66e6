"""`shardsync run --explain`: rank 0 prints each model's plan after its first step."""

import weakref

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._tools.console import rank, say
from .._tools.explanation import explain
from .._tools.reducers import names_of
from .._torch import autograd
from .optimizer_steps import OptimizerSteps, stepped_by


class Explain:
    """A `Follower` that prints a model's plan once an optimiser has stepped its parameters.

    It communicates nothing, and does nothing on the other ranks.
    """

    def __init__(self) -> None:
        self._waiting: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._unexplained: list[str] = []  # their names, which outlive them for the message at exit
        self._steps: OptimizerSteps | None = None  # while any model is waiting

    def __call__(self, model: nn.Module) -> None:
        if rank() == 0 and any(parameter.requires_grad for parameter in model.parameters()):
            self._waiting[model] = None
            self._unexplained.append(name_of(model))
            self._steps = self._steps or OptimizerSteps(self._after_step, self._at_exit)

    def _after_step(self, optimizer: Optimizer) -> None:
        stepped = set(stepped_by(optimizer))
        for model in [each for each in self._waiting if not stepped.isdisjoint(names_of(each))]:
            if autograd.in_backward():  # the other buckets are still to come
                autograd.at_end_of_pass(lambda model=model: self._print(model))  # type: ignore[misc]
            else:
                self._print(model)

    def _print(self, model: nn.Module) -> None:
        if model not in self._waiting:
            return
        try:
            plan = explain(model)
        except ValueError:  # stock reduces it just now, as in its turn under `--compare`
            return
        lines = [f"shardsync run --explain: the plan for {name_of(model)}, on rank 0", str(plan)]
        if isinstance(model, DistributedDataParallel):
            lines += ["These are the buckets of DDP's first step. It may divide them anew, once."]
        say("\n".join(lines))
        del self._waiting[model]
        self._unexplained.remove(name_of(model))
        if not self._unexplained and self._steps is not None:
            self._steps.close()
            self._steps = None

    def _at_exit(self) -> None:
        say(
            f"shardsync run --explain has no plan for {', '.join(self._unexplained)}: no optimiser "
            "stepped it while shardsync reduced it. Call shardsync.explain(model) after a backward."
        )


def name_of(model: nn.Module) -> str:
    """The name of the user's class, also if DDP wraps it."""
    return type(model.module if isinstance(model, DistributedDataParallel) else model).__name__
