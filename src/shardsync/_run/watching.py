"""`shardsync run --watch`: one report for each gradient, with no call from the script.

A gradient is reported when an optimiser steps with it. If none does on this rank, it is reported
just before the next backward drops its figures, or at exit. So all ranks report the same gradients,
whichever steps they skip.
"""

import contextlib
import multiprocessing.util
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._reduce.ledger import Ledger
from .._stats.inventory import Inventory
from .._stats.reading import Reading
from .._tools import switch
from .._tools.attachment import add_watch
from .._tools.reducers import reducers_of
from .._torch import autograd, c10d, capture
from .drift import Checksums
from .explaining import name_of
from .monitor import Monitor, Report
from .reporter import Listener, Reporter, tell

_IN_GRAPH = (
    "a step that is replayed from a CUDA graph runs no Python, so it is not watched. Training goes "
    "on. To watch such a job, call shardsync.stats(model) after each replay."
)


class Watch:
    """A `Follower` for all of a process's models. It lasts until `close`, or until exit.

    Args:
        record: The file of `--record`, if there is one.
        listener: Rank 0 calls it with each alarm, on another thread.
    """

    def __init__(self, record: str | None, listener: Listener | None = None) -> None:
        self._record, self._listener, self._inventory = record, listener, Inventory()
        self._models: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._reported: weakref.WeakKeyDictionary[Ledger, int] = weakref.WeakKeyDictionary()
        self._monitor: Monitor | None = None
        self._group: weakref.ref[dist.ProcessGroup] | None = None  # the one that it is for
        self._step = 0
        self._forward_unreported = False  # whether a model has run since the last step was counted
        self._stepped_in_backward = False
        self._told: set[str] = set()
        # The models, from a new gradient until it is reported, or until another model is followed.
        # A script that ends over a NaN would otherwise free the figures before they are read.
        self._held: list[nn.Module] = []
        self._hooks: contextlib.ExitStack | None = None  # from the first model on
        self._failed = False

    def __call__(self, model: nn.Module) -> None:
        try:
            add_watch(model)  # the script may have attached it with a policy of its own
        except (ValueError, RuntimeError) as error:
            self._tell_once(f"{name_of(model)} is not watched: {error}")
            return
        self._follow_group()
        self._models[model], self._held = None, []
        self._forward_unreported = True
        if self._hooks is None:
            self._hooks = hooks = contextlib.ExitStack()
            # A closure's backward runs inside the step, so only the later hook sees its gradient.
            for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
                hooks.callback(register(torch.compiler.disable(self._at_step)).remove)
            hooks.callback(switch.before_each_forward(self._before_forward))
            for name in ("after_reducing", "before_drop"):
                hooks.callback(setattr, Ledger, name, getattr(Ledger, name))
            Ledger.after_reducing, Ledger.before_drop = self._after_reducing, self._before_drop
            # Unlike `atexit`, this also runs in a rank that `multiprocessing` has forked.
            hooks.callback(multiprocessing.util.Finalize(None, self.close, exitpriority=1).cancel)

    def close(self) -> None:
        """Report what is left, sum up, and follow nothing more."""
        if dist.is_initialized():
            self._report(self._ledgers(), self._stepped_in_backward)
        if self._monitor is None and not self._told:
            tell("no step was watched, since no optimiser stepped with a watched gradient.")
        self._end_run()
        if self._hooks is not None:
            self._hooks.close()

    def _follow_group(self) -> None:
        """Begin a new run, if the script has made a new default process group."""
        if self._group is None or self._group() is not c10d.default_group():
            self._end_run()
            self._group, self._step = weakref.ref(c10d.default_group()), 0

    def _end_run(self) -> None:
        if self._monitor is not None:
            self._report(self._ledgers(), self._stepped_in_backward)
            self._monitor.close()
        self._monitor, self._held = None, []
        self._models.clear()

    def _before_forward(self) -> None:
        self._forward_unreported = True

    def _after_reducing(self) -> None:
        self._held = list(self._models)

    def _at_step(self, optimizer: object, *_: object) -> None:
        if autograd.in_backward():  # the other buckets are still to come
            self._stepped_in_backward = True
        elif capture.capturing():
            self._tell_once(_IN_GRAPH)
        elif self._forward_unreported or self._held:
            ledgers = self._ledgers()
            # Stock may be reducing the models just now, as in its turn under `--compare`.
            if self._forward_unreported and not ledgers:
                self._step, self._forward_unreported = self._step + 1, False
            # A `GradScaler` always steps a fused optimiser, which skips an overflow by itself.
            self._report(ledgers, applied=getattr(optimizer, "found_inf", None) is None)

    def _before_drop(self, ledger: Ledger) -> None:
        if self._is_unreported(ledger) and ledger in (ledgers := self._ledgers()):
            self._report(ledgers, self._stepped_in_backward)
            self._forward_unreported = True  # that of the backward which is beginning

    def _ledgers(self) -> list[Ledger]:
        found: dict[Ledger | None, None] = {}
        for model in self._models:
            try:
                found |= dict.fromkeys(reducer.ledger for reducer in reducers_of(model, "run"))
            except ValueError:  # it is under stock
                continue
        return list(filter(None, found))

    def _is_unreported(self, ledger: Ledger) -> bool:
        return ledger.complete and self._reported.get(ledger) != ledger.position

    def _report(self, ledgers: Sequence[Ledger], applied: bool) -> None:
        """Report the gradients of those of `ledgers` that have a new one, as one step."""
        _kept_until_return, self._held = self._held, []
        if self._failed or not (ledgers := list(filter(self._is_unreported, ledgers))):
            return
        self._step += 1
        self._forward_unreported = self._stepped_in_backward = False
        for ledger in ledgers:
            self._reported[ledger], ledger.measures = ledger.position, True
        if capture.capturing() or any(ledger.captured for ledger in ledgers):
            self._tell_once(_IN_GRAPH)
            return
        try:
            with torch.no_grad(), autograd.outside_functorch():
                self._submit(ledgers, applied)
        except Exception as error:  # watching must never end the job
            self._failed = True
            self._tell_once(
                f"the steps from {self._step} on are not watched. Training goes on. "
                f"The cause: {error}"
            )

    def _submit(self, ledgers: Sequence[Ledger], applied: bool) -> None:
        families = self._inventory.last  # if the script has destroyed its process group
        if self._monitor is None:
            reporter = Reporter(self._record, self._listener) if dist.get_rank() == 0 else None
            self._monitor = Monitor(reporter)
        if self._group is not None and (group := self._group()) and not c10d.is_destroyed(group):
            families = self._inventory.of(list(self._models))
        if self._monitor.running:
            reduced = {key: p for ledger in ledgers for key, p in ledger.parameters.items()}
            position = max(ledger.position for ledger in ledgers)
            checksums = Checksums.take(families, reduced, position)
            self._monitor.submit(Report(self._step, applied, families, Reading(ledgers), checksums))

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            tell(text)
