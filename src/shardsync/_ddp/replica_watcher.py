"""What can be wrong with a replicated model's gradients when an optimiser is about to step."""

from collections.abc import Callable, Sequence

from torch import nn

from .._reduce.causes import Cause
from .._reduce.guard import Faults, Watcher
from .rounds import Rounds


def replaced() -> RuntimeError:
    """The error for parameters that were replaced without a later forward to notice it."""
    return RuntimeError(
        "modules or parameters were replaced after shardsync.replicate, and the model has not "
        "been called since (or only through torch.compile), so they are not kept in step. "
        "Call shardsync.replicate on it again."
    )


class ReplicaWatcher(Watcher):
    """Checks a replicated model before a step. `check_not_failed` raises if a backward failed."""

    def __init__(
        self, model: nn.Module, rounds: Rounds, check_not_failed: Callable[[], None]
    ) -> None:
        super().__init__()
        self._model, self._rounds, self._check_not_failed = model, rounds, check_not_failed
        self._planner = rounds.planner

    def models(self) -> Sequence[nn.Module]:
        return [self._model]

    def parameters(self) -> Sequence[nn.Parameter]:
        registry = self._planner.registry
        swapped = set(map(id, registry.unregistered(registry.parameters)))
        return [parameter for parameter in registry.parameters if id(parameter) not in swapped]

    def check_finished(self, stepped: Sequence[nn.Parameter]) -> None:
        self._check_not_failed()
        self._rounds.lockstep.note_step()

    def faults(self, stepped: Sequence[nn.Parameter]) -> Faults:
        unreduced, index = self._rounds.hooks.unreduced, self._planner.registry.index
        if unreduced and any(axis.size > 1 for axis in self._planner.axes):
            local = [p for p in stepped if index[id(p)] in unreduced and p.grad is not None]
            yield Cause.NOT_SYNCED, local

    def stray_faults(self, strays: Sequence[nn.Parameter]) -> Faults:
        raise replaced()
