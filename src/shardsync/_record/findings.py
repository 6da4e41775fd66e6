"""Boiling a record's alarms down to the few that a picture has room to name."""

import dataclasses
from collections.abc import Iterable
from itertools import chain, zip_longest
from typing import get_args

from .format import Alarm, AlarmKind

# A kind that a later release adds is drawn as "other".
KINDS: tuple[str, ...] = (*get_args(AlarmKind), "other")


@dataclasses.dataclass(slots=True)
class Finding:
    """All the alarms of one kind for one rank on one host."""

    worst: Alarm  # The one with the largest ratio, or the first if none has a ratio.
    worst_step: int
    worst_position: int  # The index of that step in the record.
    first_step: int
    first_position: int
    last_step: int
    last_position: int
    steps: int = 1  # In how many steps there was such an alarm.

    @property
    def unbroken(self) -> bool:
        """Whether the alarm came in every step from its first to its last."""
        return (
            self.steps - 1
            == self.last_step - self.first_step
            == self.last_position - self.first_position
        )

    @property
    def position(self) -> int:
        """Where the picture points to: the start of an unbroken span, or else the worst step."""
        return self.first_position if self.unbroken else self.worst_position

    def add(self, alarm: Alarm, step: int, position: int) -> None:
        """Take in a further alarm, from the same step as the last or from a later one."""
        self.steps += position != self.last_position
        self.last_step, self.last_position = step, position
        if (alarm.ratio or 0) > (self.worst.ratio or 0):
            self.worst, self.worst_step, self.worst_position = alarm, step, position


def kind_of(alarm: Alarm) -> str:
    """Which of `KINDS` the alarm is drawn as."""
    return alarm.kind if alarm.kind in KINDS else "other"


def choose(findings: Iterable[Finding], count: int) -> list[Finding]:
    """The `count` findings that matter most, in the order of the record.

    The kinds take turns, so that a flood of one cannot hide another. Within a kind the largest
    ratio comes first. Without ratios the earliest does, since later NaNs tend to follow from it.
    """
    ordered = sorted(findings, key=lambda each: (-(each.worst.ratio or 0), each.worst_position))
    by_kind = [[each for each in ordered if kind_of(each.worst) == kind] for kind in KINDS]
    turns = [each for each in chain.from_iterable(zip_longest(*by_kind)) if each]
    return sorted(turns[:count], key=lambda each: (each.position, each.worst.rank))
