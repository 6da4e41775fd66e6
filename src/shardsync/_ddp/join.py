"""torch's `Join`, for ranks with uneven amounts of data."""

import itertools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join, JoinHook

from .._plan.axis import Axis
from .._torch import c10d
from .._torch.modules import take_joinable

_numbers = itertools.count(1)


class JoinContext(JoinHook):
    """The hook for one `with Join([model])` block.

    Args:
        model: The replicated model.
        axis: The ranks that it is averaged over.
        divides_by_all: Whether the mean is over all ranks, or over those that still have data.
        shadow: Runs a round of zeros. A rank without data calls it for each round of the others.
        finish: Called on all ranks at the end, with a rank that trained the longest.
    """

    def __init__(
        self,
        model: nn.Module,
        axis: Axis,
        divides_by_all: bool,
        shadow: Callable[[], None],
        finish: Callable[[int], None],
    ) -> None:
        self.divides_by_all, self.joined = divides_by_all, False
        self.number = next(_numbers)  # orders the models as the list given to `Join` does
        self._model, self._axis, self._shadow, self._finish = model, axis, shadow, finish
        group = axis.parent
        if tuple(dist.get_process_group_ranks(group)) != axis.ranks:
            group = c10d.own_group(axis.ranks, f"{axis.purpose}-join", group, axis.device)
        vars(model).update(join_device=axis.device, join_process_group=group)
        self._joinable = None

    @property
    def enabled(self) -> bool:
        """Whether `Join` is switched on for this model.

        The first call also moves `Join`'s attributes off the model, because they hold a process
        group, which would keep the model from being copied.
        """
        self._joinable = self._joinable or take_joinable(self._model)
        return self._joinable is not None and self._joinable.enabled

    def notify(self, at_forward: bool) -> None:
        """Tell the ranks without data that a round follows.

        With `throw_on_early_termination`, they are also told of each forward, so that all raise
        there.
        """
        if self.enabled and not self.joined and (self._joinable.throws or not at_forward):  # type: ignore[attr-defined]
            Join.notify_join_context(self._joinable)  # type: ignore[arg-type]

    def active_ranks(self) -> list[int]:
        """The ranks of the axis that still have data. Collective, and synchronises the host."""
        return self._ranks_where(not self.joined)

    def main_hook(self) -> None:
        """Match one round of the other ranks. `Join` calls this on a rank without data."""
        self.joined = True
        self._shadow()

    def post_hook(self, is_last_joiner: bool) -> None:
        """Make the replicas equal again. `Join` calls this once all ranks are out of data."""
        if self.enabled:
            self._finish(self._ranks_where(is_last_joiner)[-1])

    def _ranks_where(self, own: bool) -> list[int]:
        flags = torch.zeros(self._axis.size, dtype=torch.int32, device=self._axis.device)
        flags[self._axis.rank] = own
        dist.all_reduce(flags, group=self._axis.group)
        return [rank for rank, flag in enumerate(flags.tolist()) if flag]
