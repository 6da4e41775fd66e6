"""Filling the ledger of a DDP or a replicated model, under `watch=True`.

These front ends send `.grad` itself. In a gradient's first reduction that is this rank's own, and
pack has measured it. In a later microbatch it also holds the mean of the earlier ones, and with it
any other rank's NaN or spike. Such a gradient is called carried. Its new part is measured by itself,
just before autograd adds it to `.grad`, and what pack saw is ignored.
"""

import functools
import weakref
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from .._reduce.ledger import Ledger
from .._reduce.reduction import Watched
from .._torch.autograd import BackwardPass, as_trainable, hook_gradient, never_compiled


class Intake:
    """Follows the backward passes through `parameters`, until `stop` or until it is collected."""

    def __init__(self, parameters: Iterable[nn.Parameter], ledger: Ledger) -> None:
        self.ledger, self._parameters = ledger, list(parameters)
        self._backward = BackwardPass(functools.partial(_end_backward, weakref.ref(self)))
        self._carried: frozenset[int] = frozenset()  # by a parameter's `id`
        self._measured: set[int] = set()  # the carried ones that have grown since the last reduction
        self._pending: dict[int, RemovableHandle] = {}  # hooks that wait for an addition to `.grad`
        self._due = False  # whether the running backward is to seal the ledger
        handles, reference = [], weakref.ref(self)
        for index, parameter in enumerate(self._parameters):
            with as_trainable(parameter) as possible:
                if possible:
                    hook = functools.partial(_on_gradient, reference, index)
                    handles.append(hook_gradient(parameter, hook))
        self.stop = weakref.finalize(self, _remove, handles, self._pending)
        self.stop.atexit = False

    def before_forward(self) -> None:
        """Start the clock. Call it before a training forward."""
        self.ledger.clear_if_freed()
        self.ledger.clock.work()

    def open(self) -> None:
        """Find out which gradients are carried. Call it before anything writes to `.grad`."""
        self.ledger.open()
        self._carried = frozenset(self.ledger.counts)

    def note(self, parameters: Sequence[nn.Parameter], watched: Watched) -> None:
        """Add what one reduction has found for `parameters`."""
        watched.enter(self.ledger, parameters, self._carried.intersection(map(id, parameters)))

    def count(self, parameters: Sequence[nn.Parameter]) -> None:
        """Note one reduction of `parameters`."""
        self.ledger.count(parameters)
        if self._measured:
            self._measured.difference_update(map(id, parameters))

    def seal_after_backward(self) -> None:
        """Seal the ledger when the running backward has ended, and DDP has written `.grad`."""
        self.begin_backward()
        self._due = True

    def begin_backward(self) -> None:
        """Follow the running backward, unless that is being done already."""
        if not self._backward.running:
            self._backward.reset()
            self._backward.enter()
            self._due = False
            self.open()
            self.ledger.clock.work()

    def arrive(self, index: int) -> None:
        """Hear that autograd has computed a gradient, which it may go on to add to `.grad`."""
        self.begin_backward()
        if not self._carried or id(parameter := self._parameters[index]) not in self._carried:
            return
        # Only the node that adds sees the gradient after the user's hooks, and it does not run
        # under `torch.autograd.grad`.
        if index in self._pending:
            self._pending[index].remove()
        measure = functools.partial(_before_addition, weakref.ref(self), index)
        self._pending[index] = get_gradient_edge(parameter).node.register_prehook(measure)

    def measure(self, index: int, gradient: torch.Tensor | None) -> None:
        """Add the new part of a carried gradient to the ledger."""
        self._pending.pop(index).remove()
        if gradient is not None:
            parameter = self._parameters[index]
            self.ledger.add([parameter], self.ledger.measure([gradient]))
            # Several parts in one reduction have no known sum, which the noise scale would need.
            if id(parameter) in self._measured:
                self.ledger.dependent.add(id(parameter))
            self._measured.add(id(parameter))

    def end_backward(self) -> None:
        """Stop the clock, and seal the ledger if that was asked for."""
        if self._due:
            self.ledger.seal()
        self.ledger.end_lap()


@never_compiled
def _on_gradient(reference: "weakref.ref[Intake]", index: int, _: torch.Tensor) -> None:
    if (intake := reference()) is not None:
        intake.arrive(index)


@never_compiled
def _before_addition(
    reference: "weakref.ref[Intake]", index: int, incoming: tuple[torch.Tensor | None, ...]
) -> None:
    if (intake := reference()) is not None:
        intake.measure(index, incoming[0])


def _end_backward(reference: "weakref.ref[Intake]") -> None:
    if (intake := reference()) is not None:
        intake.end_backward()


def _remove(handles: Collection[RemovableHandle], pending: dict[int, RemovableHandle]) -> None:
    for handle in (*handles, *pending.values()):
        handle.remove()
