"""Finding the ranks that are steadily slower than their data-parallel peers."""

import numpy as np

from .._record.format import Alarm
from .._stats.channel import Floats
from .._stats.result import Stats
from .._stats.roster import Roster

LAG = 0.1  # a rank is behind in a step if it lags by more than this share of its peers' step
STEPS = 5  # it is slow once it has been behind in this many steps in a row,
LOST_STEPS, LOST_SECONDS = 2.0, 0.25  # and has lost both this many steps and this much time in them


class Stragglers:
    """For each rank, what it has lost in the present run of steps in which it was behind.

    A rank lags if it works for longer than its peers. It also lags if they wait for longer than it
    does, since it has then lost time outside forward and backward, as in loading data.
    """

    def __init__(self) -> None:
        # By rank: the steps, the lag, and its peers' work and whole time.
        self._runs: Floats = np.zeros((4, 1))

    def note(self, roster: Roster, stats: Stats) -> list[Alarm]:
        """Count one step, and return an alarm for each rank that is slow."""
        work, wait = np.array(stats.compute_seconds), np.array(stats.wait_seconds)
        usual_work, usual_wait = work.copy(), wait.copy()
        for rows in roster.teams:
            usual_work[rows], usual_wait[rows] = _of_others(work[rows]), _of_others(wait[rows])
        lag, step = np.maximum(work - usual_work, usual_wait - wait), usual_work + usual_wait
        added = self._runs + np.stack([np.ones_like(lag), lag, usual_work, step])
        self._runs = np.where(lag > LAG * step, added, 0)

        steps, lost, worked, spent = self._runs
        enough = np.maximum(LOST_STEPS * spent / np.maximum(steps, 1), LOST_SECONDS)
        return [
            Alarm("slow", roster.ranks[row], roster.hosts[row], None, 1 + lost[row] / worked[row])
            for row in np.flatnonzero((steps >= STEPS) & (lost >= enough) & (worked > 0)).tolist()
        ]


def _of_others(values: Floats) -> Floats:
    """For each of `values`, the median of the others."""
    ordered, place = np.sort(values), values.argsort().argsort()
    low, high = (len(values) - 2) // 2, (len(values) - 1) // 2
    return (ordered[low + (low >= place)] + ordered[high + (high >= place)]) / 2
