"""Noticing ranks that have fallen out of step, because one ran a backward that the others did not.

Such a backward pairs with the other ranks' next one, and every later round then mixes gradients of
different steps. The sign is a round before which some ranks have stepped an optimiser and others
have not. That alone proves nothing, since a rank may get its weights from one that steps. So the
ranks then compare their weights for a few rounds.
"""

import weakref
from collections.abc import Iterable, Set
from typing import Any

import torch

from .._plan.agreement import union
from .._torch import capture
from .._torch.heap import instances
from .._torch.tensors import local_of
from .header import Header
from .planner import Planner

# More than one, because a first step at a learning rate of 0 changes no weight.
_ROUNDS_TO_COMPARE = 3


class Lockstep:
    """Reports this rank's optimiser steps in each header, and checks them against the others'."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        # Whether an optimiser has stepped since the last round. None means "do not report it", as
        # before the first round.
        self._stepped: bool | None = None
        self._ever_stepped = False
        self._has_optimizer = True  # until a search has found none
        self._optimizer: weakref.ref[torch.optim.Optimizer] | None = None  # what a search found
        self._rounds_to_compare = 0

    def note_step(self) -> None:
        """Record that an optimiser is stepping this model."""
        if self._stepped is not None:
            self._stepped = True

    def forget(self) -> None:
        """Set neither flag in the next header, because ranks may rightly have skipped a step."""
        self._stepped = None

    def report(self, header: Header) -> Header:
        """`header`, with whether this rank has stepped since its last round."""
        stepped, self._stepped = self._stepped, False
        not_stepped = stepped is False and self._has_optimizer
        return header._replace(stepped=stepped is True, not_stepped=not_stepped)

    def check(self, header: Header, own: Header) -> None:
        """Raise on every rank if the ranks are out of step.

        It communicates only after a `header` in which some ranks had stepped and others had not.
        """
        planner = self._planner
        self._ever_stepped |= own.stepped
        # Whether this rank has missed a step at a learning rate of 0, which no weight would show.
        missed_unseen = False
        if header.stepped and header.not_stepped:
            if own.not_stepped:
                group = self._find_param_group()
                self._has_optimizer = group is not None
                missed_unseen = self._ever_stepped and bool(group and group.get("lr") == 0)
            if True in union(planner.axes, {own.not_stepped and self._has_optimizer}):
                self._rounds_to_compare = _ROUNDS_TO_COMPARE
        if not self._rounds_to_compare or capture.capturing():
            return
        self._rounds_to_compare -= 1
        weights = [local_of(p).detach().real for p in planner.registry.parameters]
        sums = [each.sum(dtype=torch.float64).item() for each in weights]
        differ = len(union([planner.axis], {repr(sums)})) > 1
        if True in union(planner.axes, {differ or missed_unseen}):
            self._rounds_to_compare = 0
            raise RuntimeError(
                "shardsync: some ranks have stepped the optimiser since their last backward and "
                "others have not, so gradients of different steps were mixed, in the last step "
                "too. Put a backward that only some ranks run, as for a saliency map, under "
                "shardsync.no_sync(model), or use torch.autograd.grad."
            )

    def _find_param_group(self) -> dict[str, Any] | None:
        """An optimiser's group that holds a parameter of the model, if there is one.

        The heap is searched only if the optimiser that was found last time no longer has one.
        """
        ids = self._planner.registry.index.keys()
        if self._optimizer is not None and (group := _group_with(self._optimizer(), ids)):
            return group
        for optimizer in instances(torch.optim.Optimizer):
            if group := _group_with(optimizer, ids):
                self._optimizer = weakref.ref(optimizer)
                return group
        return None


def _group_with(optimizer: torch.optim.Optimizer | None, ids: Set[int]) -> dict[str, Any] | None:
    """The first group of `optimizer` with a parameter whose `id` is in `ids`, if there is one."""
    groups: Iterable[dict[str, Any]] = getattr(optimizer, "param_groups", ())
    return next((group for group in groups if not ids.isdisjoint(map(id, group["params"]))), None)
