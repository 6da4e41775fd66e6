"""Following a job's steps through its optimisers, since a script has no step function to wrap."""

import collections
import multiprocessing.util
from collections.abc import Callable, Hashable, Iterator

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._tools import switch


class OptimizerSteps:
    """Calls `after_step` after every optimiser's step, and `at_exit` if it is still open by then.

    An optimiser that steps others inside its own step, as torchtitan's does, counts once.
    """

    def __init__(
        self, after_step: Callable[[Optimizer], object], at_exit: Callable[[], object]
    ) -> None:
        self._after_step, self._open = after_step, True
        self._outermost: int | None = None  # the `id` of the optimiser whose step is running
        self._unseen = True  # until the end of a step has been seen
        self._removers: list[Callable[[], object]] = [
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before)).remove,
            register_optimizer_step_post_hook(torch.compiler.disable(self._after)).remove,
        ]
        # Unlike `atexit`, this also runs in a rank that `multiprocessing` has forked. It does not
        # run in that rank's own children, such as a data loader's workers.
        self._at_exit = multiprocessing.util.Finalize(None, at_exit, exitpriority=0)

    def close(self) -> None:
        """Call nothing more.

        The hooks go at the next forward, because torch may be iterating over them now.
        """
        if self._open:
            self._open = False
            self._at_exit.cancel()
            self._removers.append(switch.before_each_forward(self._remove_hooks))

    def _remove_hooks(self) -> None:
        while self._removers:
            self._removers.pop()()

    def _before(self, optimizer: Optimizer, *_: object) -> None:
        if self._outermost is None:
            self._outermost = id(optimizer)

    def _after(self, optimizer: Optimizer, *_: object) -> None:
        # A closure's forward may have made this object, so the first step's start can be unseen.
        if self._outermost == id(optimizer) or (self._outermost is None and self._unseen):
            self._outermost, self._unseen = None, False
            if self._open:
                self._after_step(optimizer)


class StepCounter:
    """Finds where a step of the job ends: when each of its optimisers has stepped.

    Which optimisers there are is known only once one of them steps for the second time. So no step
    ends before that.
    """

    def __init__(self) -> None:
        self._counts: collections.Counter[Hashable] = collections.Counter()
        self._stepped: set[Hashable] = set()  # since `begin_step`

    @property
    def most(self) -> int:
        """How often the busiest optimiser has stepped."""
        return max(self._counts.values(), default=0)

    def note(self, optimizer: Hashable) -> bool:
        """Count a step of `optimizer`. Returns whether all have stepped since `begin_step`."""
        self._counts[optimizer] += 1
        if self.most > 1:
            self._stepped.add(optimizer)
        return len(self._stepped) == len(self._counts)

    def begin_step(self) -> None:
        """Wait for every optimiser again."""
        self._stepped.clear()


def stepped_by(optimizer: Optimizer) -> Iterator[int]:
    """The `id` of each parameter that `optimizer` steps."""
    return (id(parameter) for group in optimizer.param_groups for parameter in group["params"])
