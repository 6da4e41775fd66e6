"""All that the picture shows of a record, gathered in one pass and in bounded memory."""

from itertools import groupby

import numpy as np

from .findings import KINDS, Finding, kind_of
from .grid import Grid
from .reader import Batch, ByRank


class Range:
    """The smallest and the largest value of one figure, in each column of the picture."""

    def __init__(self) -> None:
        self.low = Grid(np.fmin)
        self.high = Grid(np.fmax)

    def add(self, positions: np.ndarray, values: np.ndarray) -> None:
        """Take in one value for each position. A NaN is left out."""
        self.low.add(positions, 0, values)
        self.high.add(positions, 0, values)


class Summary:
    """A record's figures, by rank and position.

    A position is a step's index in the record. Step numbers would not do, since a restart may
    repeat them, and the steps that were lost with the failed run are often the ones of interest.
    """

    def __init__(self) -> None:
        self.steps = 0  # How many have been added.
        self.ranks = 1  # The most that any step has.
        self.restarts = 0
        self.step = Range()  # The steps' own numbers.
        self.restart_step = Grid()  # The number of a step that is the first after a restart.
        self.norm = Range()
        self.nonfinite_norm = Grid()  # 1 where the norm was inf or NaN.
        self.noise_scale = Range()
        self.rank_norms = Grid()  # inf where a norm was inf or NaN, so that it outlasts merging.
        self.compute_seconds = Grid()
        self.wait_seconds = Grid()
        self.alarms = {kind: Grid() for kind in KINDS}  # 1 where there was one.
        self.findings: dict[tuple[str, int, str], Finding] = {}  # By kind, rank and host.
        self._run: str | None = None  # That of the last step.

    def add(self, batch: Batch) -> None:
        """Take in the next steps of the record."""
        positions = self.steps + np.arange(len(batch.step))
        self.step.add(positions, batch.step.astype(float))
        self._add_restarts(positions, batch)
        self.norm.add(positions, _finite_or(batch.norm, np.nan))
        broken = positions[~np.isfinite(batch.norm)]
        self.nonfinite_norm.add(broken, 0, np.ones(len(broken)))
        # While the signal is lost in the noise its estimate can be negative, and so is the ratio.
        scale = _finite_or(batch.noise_scale, np.nan)
        self.noise_scale.add(positions, np.where(scale >= 0, scale, np.nan))
        self._add_by_rank(self.rank_norms, batch.rank_norms, missing=np.inf)
        self._add_by_rank(self.compute_seconds, batch.compute_seconds, missing=np.nan)
        self._add_by_rank(self.wait_seconds, batch.wait_seconds, missing=np.nan)
        self._add_alarms(batch)
        self.steps += len(positions)

    def _add_restarts(self, positions: np.ndarray, batch: Batch) -> None:
        before = [self._run if self.steps else batch.run[0], *batch.run]
        starts = [index for index, run in enumerate(batch.run) if run != before[index]]
        self.restart_step.add(positions[starts], 0, batch.step[starts].astype(float))
        self.restarts += len(starts)
        self._run = batch.run[-1]

    def _add_by_rank(self, grid: Grid, lists: ByRank, missing: float) -> None:
        """Put `lists` into `grid`, with `missing` in place of a value that is not finite."""
        values, position = _finite_or(lists.values, missing), self.steps
        # The number of ranks changes only at a restart, so most batches are a single block.
        for ranks, alike in groupby(lists.lengths.tolist()):
            steps = len(list(alike))
            grid.add_block(position, values[: steps * ranks].reshape(steps, ranks))
            values, position = values[steps * ranks :], position + steps
            self.ranks = max(self.ranks, ranks)

    def _add_alarms(self, batch: Batch) -> None:
        places: dict[str, list[tuple[int, int]]] = {}
        steps = batch.step.tolist()
        for index, alarm in batch.alarms:
            kind, step, position = kind_of(alarm), steps[index], self.steps + index
            places.setdefault(kind, []).append((position, alarm.rank))
            if (key := (kind, alarm.rank, alarm.host)) in self.findings:
                self.findings[key].add(alarm, step, position)
            else:
                self.findings[key] = Finding(alarm, step, position, step, position, step, position)
        for kind, pairs in places.items():
            positions, ranks = np.array(pairs).T
            self.alarms[kind].add(positions, ranks, np.ones(len(pairs)))
            self.ranks = max(self.ranks, int(ranks.max()) + 1)


def _finite_or(values: np.ndarray, other: float) -> np.ndarray:
    return np.where(np.isfinite(values), values, other)
