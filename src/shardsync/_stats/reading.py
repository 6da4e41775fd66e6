"""A copy of what some ledgers hold, which stays valid while training goes on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from .._reduce.ledger import Entry, Ledger, to_host, totals
from .channel import Floats
from .inventory import Family


class Figures(NamedTuple):
    """One rank's figures for each parameter of a family."""

    sent: Floats  # the sum of squares of what it sent, over all reductions
    reduced: Floats  # that of its part of the reduced gradient
    present: Floats  # 1 where there is a gradient, and otherwise 0
    reductions: Floats
    gain: Floats  # the reduced gradient over the sum of the reductions' means
    dependent: Floats  # 1 where the ranks' gradients are no independent samples


class Reading:
    """Making it does not wait for a device. Its methods do, and may run on another thread.

    Args:
        ledgers: They must be complete.
        others: The sums of squares of reduced gradients that no ledger covers.
    """

    def __init__(self, ledgers: Sequence[Ledger], others: Sequence[Entry] = ()) -> None:
        self.empty = not ledgers
        self.device = ledgers[0].clock.device if ledgers else torch.device("cpu")
        self.position = max((ledger.position for ledger in ledgers), default=0)
        found = [ledger.reduced() for ledger in ledgers]
        self.late = None in found  # some reduced gradient is gone, and was not measured
        sent = [entry for ledger in ledgers for entry in ledger.sent]
        reduced = [*others, *(entry for entries in found for entry in entries or ())]
        self._sent, self._reduced = to_host(sent), to_host(reduced)
        self._copies = [_mark(d) for d in {e.squares.device for e in (*sent, *reduced)}]
        # Models that share a clock may list the same lap.
        self._laps = list({id(lap): lap for ledger in ledgers for lap in ledger.laps}.values())
        self._counts: dict[int, int] = {}
        self._divisors: dict[int, float] = {}
        self._microbatches: dict[int, int] = {}
        self._dependent: set[int] = set()
        for ledger in ledgers:
            self._counts.update(ledger.counts)
            self._divisors.update(ledger.divisors)
            self._microbatches.update(dict.fromkeys(ledger.counts, ledger.microbatches))
            self._dependent.update(ledger.dependent)

    def seconds(self) -> tuple[float, float]:
        """This rank's seconds of work and of waiting."""
        laps = [lap.seconds() for lap in self._laps]
        return sum(work for work, _ in laps), sum(wait for _, wait in laps)

    def figures(self, families: Sequence[Family]) -> list[Figures]:
        """The figures of each of `families`."""
        for event in filter(None, self._copies):
            event.synchronize()
        sent, reduced = totals(self._sent), totals(self._reduced)
        found = []
        for family in families:
            rows = [
                (
                    sent.get(key, 0.0),
                    reduced.get(key, 0.0),
                    key in reduced or (self.late and key in self._counts),
                    self._counts.get(key, 0),
                    family.peers / self._divisors.get(key, family.peers)
                    / self._microbatches.get(key, 1),
                    key in self._dependent,
                )
                for key in family.keys
            ]  # fmt: skip
            found.append(Figures(*np.array(rows, np.float64).T))
        return found


def _mark(device: torch.device) -> torch.Event | None:
    """An event after all that is queued on the current stream of `device`, if it has streams."""
    if device.type == "cpu":
        return None
    event = torch.Event(device)
    event.record(torch.accelerator.current_stream(device))
    return event
