"""Filling the ledger of a DDP or a replicated model, under `watch=True`.

These front ends send `.grad` itself. In a gradient's first reduction that is this rank's own, and
pack has measured it. In a later microbatch it also holds the mean of the earlier ones, and with it
any other rank's NaN or spike. Such a gradient is called carried. Its new part is measured by
itself, just before autograd adds it to `.grad`, and what pack saw is ignored.
"""

import contextlib
import functools
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from typing import cast

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.hooks import RemovableHandle

from .._plan.policy import ReducePolicy
from .._reduce.ledger import Ledger
from .._torch import ddp_phases
from .._torch.autograd import BackwardPass, as_trainable, hook_gradient, never_compiled
from .._torch.ddp import reduced_by


class Intake:
    """Follows the backward passes through `parameters`, until `stop` or until it is collected."""

    def __init__(self, parameters: Iterable[nn.Parameter], ledger: Ledger) -> None:
        self.ledger, self._parameters = ledger, list(parameters)
        self._backward = BackwardPass(functools.partial(_end_backward, weakref.ref(self)))
        self._carried: frozenset[int] = frozenset()  # by a parameter's `id`
        self._measured: set[int] = set()  # those of them that have grown since the last reduction
        self._pending: dict[int, RemovableHandle] = {}  # hooks that wait for an addition to `.grad`
        self._reducing = False  # whether `end_reduction`, and not the end of backward, is to seal
        self._by_hand = False  # whether the caller adds to `.grad`, and autograd does not
        handles, reference = [], weakref.ref(self)
        for index, parameter in enumerate(self._parameters):
            with as_trainable(parameter) as possible:
                if possible:
                    hook = functools.partial(_on_gradient, reference, index)
                    handles.append(hook_gradient(parameter, hook))
        self.stop = weakref.finalize(self, _remove, handles, self._pending)
        self.stop.atexit = False

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        return self.ledger.clock.waiting()

    def before_forward(self) -> None:
        self.ledger.clock.work()

    def open(self) -> None:
        """Find out which gradients are carried. Call it before anything writes to `.grad`."""
        self.ledger.open()
        self._carried = frozenset(self.ledger.counts)

    def carried(self, parameters: Sequence[nn.Parameter]) -> Set[int]:
        """The `id`s of those of `parameters` for which pack's figures must be ignored."""
        return self._carried.intersection(map(id, parameters)) if self._carried else self._carried

    def count(self, parameters: Sequence[nn.Parameter]) -> None:
        """Note one reduction of `parameters`."""
        self.ledger.count(parameters)
        if self._measured:
            self._measured.difference_update(map(id, parameters))

    def begin_reduction(self) -> None:
        """Note that `.grad` will not be complete before `end_reduction`."""
        self._reducing = True
        self.open()

    def end_reduction(self) -> None:
        """Seal the ledger, and stop the clock."""
        self._reducing = False
        self.ledger.seal()
        self.ledger.end_lap()

    def reset(self) -> None:
        """Drop all figures, after a backward that has failed."""
        self._reducing = False
        self._backward.reset()
        self._measured.clear()
        self.ledger.clear()

    @contextlib.contextmanager
    def adding_by_hand(self) -> Iterator[None]:
        """Follow a pipeline's weight pass. `end_reduction` must follow."""
        self.begin_reduction()
        self._by_hand = True
        try:
            yield
        finally:
            self._by_hand = False

    def begin_backward(self) -> None:
        """Follow the running backward, unless that is being done already."""
        if not self._backward.running:
            self._backward.reset()
            self._backward.enter()
            self.open()
            self.ledger.clock.work()

    def arrive(self, index: int, gradient: torch.Tensor) -> None:
        """Hear that autograd has computed a gradient, which it may go on to add to `.grad`."""
        self.begin_backward()
        if not self._carried or id(parameter := self._parameters[index]) not in self._carried:
            return
        if self._by_hand:
            self.measure(index, gradient)
            return
        # Only the node that adds sees the gradient after the user's hooks, and it does not run
        # under `torch.autograd.grad`.
        if index in self._pending:
            self._pending[index].remove()
        measure = functools.partial(_before_addition, weakref.ref(self), index)
        self._pending[index] = get_gradient_edge(parameter).node.register_prehook(measure)

    def measure(self, index: int, gradient: torch.Tensor | None) -> None:
        """Add the new part of a carried gradient to the ledger."""
        if index in self._pending:
            self._pending.pop(index).remove()
        if gradient is not None:
            parameter = self._parameters[index]
            self.ledger.add([parameter], self.ledger.measure([gradient]))
            # Several parts in one reduction have no known sum, which the noise scale would need.
            if id(parameter) in self._measured:
                self.ledger.dependent.add(id(parameter))
            self._measured.add(id(parameter))

    def end_backward(self) -> None:
        """Stop the clock, and seal the ledger unless a reduction has yet to end."""
        if not self._reducing:
            self.ledger.seal()
        self.ledger.end_lap()


@never_compiled
def _on_gradient(reference: "weakref.ref[Intake]", index: int, gradient: torch.Tensor) -> None:
    if (intake := reference()) is not None:
        intake.arrive(index, gradient)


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


def intake_of(ddp: DDP | None) -> Intake | None:
    """The intake of a stock DDP, if that is watched."""
    return None if ddp is None else ddp_phases.listener_of(ddp)


def watch_ddp(ddp: DDP, policy: ReducePolicy | None) -> None:
    """Give `ddp` an intake if `policy` has `watch=True`, and otherwise take its intake away."""
    intake = intake_of(ddp)
    if policy is not None and policy.watch:
        if intake is None:
            parameters = cast(list[nn.Parameter], reduced_by(ddp))
            ddp_phases.listen(ddp, Intake(parameters, Ledger(ddp.device, policy.kernels)))
    elif intake is not None:
        intake.stop()
        ddp_phases.listen(ddp, None)
