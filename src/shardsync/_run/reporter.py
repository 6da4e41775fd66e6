"""What rank 0 does with the figures of each step: it prints the alarms, and keeps the record."""

import math
import time
import uuid
from collections.abc import Callable, Sequence

from .._record.format import Alarm, Step
from .._record.writer import RecordWriter
from .._stats.noise import Terms
from .._stats.roster import Roster
from .._stats.survey import Summary
from .._tools.console import say
from .alarms import AlarmLog
from .stragglers import Stragglers

DECAY = 0.98  # of the two averages behind a record's noise scale, which so cover about 50 steps

Listener = Callable[[Alarm], object]


def tell(text: str) -> None:
    """Print a line of `--watch` on rank 0."""
    say(f"shardsync --watch: {text}")


class Reporter:
    """It lasts for one process group.

    Args:
        record: The file of `--record`, if there is one.
        listener: It is called with each alarm.
    """

    def __init__(self, record: str | None, listener: Listener | None) -> None:
        self._writer = None if record is None else RecordWriter(record, _say_of_record)
        self._log, self._stragglers = AlarmLog(tell), Stragglers()
        self._listener = listener
        self._run = uuid.uuid4().hex[:12]
        self._smoothed: Terms | None = None
        self._steps = self._alarmed = 0

    def note(
        self, step: int, applied: bool, roster: Roster, summary: Summary, drift: Sequence[Alarm]
    ) -> None:
        """Take in one step. `applied` says whether an optimiser stepped with its gradient."""
        stats, terms = summary.stats, summary.terms
        alarms = [
            Alarm("nonfinite", each.rank, each.host, each.parameter, None)
            if math.isnan(stats.rank_norms[each.rank])
            else Alarm("spike", each.rank, each.host, each.parameter, each.ratio)
            for each in stats.outliers
        ]
        # One rank's spike would swamp the averages for hundreds of steps.
        if terms is not None and not alarms and all(map(math.isfinite, terms)):
            old = self._smoothed or Terms(0.0, 0.0)  # the bias towards zero cancels in the ratio
            self._smoothed = Terms(*(DECAY * a + (1 - DECAY) * b for a, b in zip(old, terms)))
        if not summary.late:  # or else some rank has run out of data, and does no work
            alarms += self._stragglers.note(roster, stats)
        alarms += drift
        self._steps, self._alarmed = self._steps + 1, self._alarmed + bool(alarms)
        self._log.note(step, alarms, applied)
        if self._listener is not None:
            for alarm in alarms:
                self._listener(alarm)
        if self._writer is not None:
            noise, signal = terms or (None, None)
            scale = None if self._smoothed is None else self._smoothed.scale
            self._writer.write(
                Step(
                    step, time.time(), self._run, stats.norm, noise, signal, scale,
                    stats.rank_norms, stats.compute_seconds, stats.wait_seconds, alarms,
                )
            )  # fmt: skip

    def close(self) -> None:
        """Close the record, and sum up."""
        if self._writer is not None:
            self._writer.close()
        if self._steps:
            tell(f"steps watched: {self._steps}. Steps with an alarm: {self._alarmed}.")


def _say_of_record(text: str) -> None:
    say(f"shardsync {text}")
