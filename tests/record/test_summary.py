"""What is kept of a record for its picture."""

import math

import numpy as np
import pytest

from shardsync._record import labels
from shardsync._record.findings import choose
from shardsync._record.format import Alarm
from shardsync._record.grid import COLUMNS, ROWS, Grid, cell_size
from shardsync._record.timeline import step_ticks
from tests.record.steps import lines, saved, step, summarise


@pytest.mark.parametrize("keep", [np.fmax, np.fmin])
@pytest.mark.parametrize(("steps", "ranks"), [(1, 1), (512, 64), (513, 65), (2500, 3), (9, 4096)])
def test_a_cell_holds_the_extreme_of_its_steps_and_ranks(keep, steps, ranks):
    values, grid = np.random.default_rng(0).random((ranks, steps)), Grid(keep)
    for position in range(steps):
        grid.add(np.full(ranks, position), np.arange(ranks), values[:, position])
    by_blocks = Grid(keep)
    for position in range(0, steps, 7):
        by_blocks.add_block(position, values.T[position : position + 7])
    width, height = cell_size(steps, ranks)
    want = keep.reduceat(values, range(0, ranks, height), axis=0)
    want = keep.reduceat(want, range(0, steps, width), axis=1)
    assert want.shape[0] <= ROWS and want.shape[1] <= COLUMNS
    np.testing.assert_array_equal(grid.table(steps, ranks), want)
    np.testing.assert_array_equal(by_blocks.table(steps, ranks), want)


def test_one_spike_and_one_nan_outlast_merging(tmp_path):
    steps = [step(number) for number in range(2000)]
    steps[100] = step(100, norm=50.0, rank_norms=[2, 99])
    steps[1500] = step(1500, norm=math.nan, rank_norms=[math.nan, 2])
    summary = summarise(saved(tmp_path, steps))
    want = np.full((2, 500), 2.0)
    want[1, 25], want[0, 375] = 99, math.inf
    np.testing.assert_array_equal(summary.rank_norms.table(2000, 2), want)
    assert summary.norm.high.table(2000)[0, 25] == 50
    assert summary.norm.low.table(2000)[0, 25] == 1.5
    assert np.flatnonzero(summary.nonfinite_norm.table(2000) > 0).tolist() == [375]


def test_a_restart_keeps_the_repeated_steps_and_may_change_the_ranks(tmp_path):
    record = lines(*range(1, 301)) + lines(*range(201, 301), run="b", ranks=3)
    summary = summarise(saved(tmp_path, record))
    assert (summary.steps, summary.ranks, summary.restarts) == (400, 3, 1)
    assert np.isnan(summary.compute_seconds.table(400, 3)).sum(axis=1).tolist() == [0, 0, 300]
    ticks = step_ticks(summary)
    assert (ticks[0], ticks[300]) == (1, 201)
    assert all(n == (column + 1 if column < 300 else column - 99) for column, n in ticks.items())


def test_a_flood_of_one_kind_hides_neither_its_origin_nor_other_kinds(tmp_path):
    nans = [Alarm("nonfinite", rank, "a", "weight", None) for rank in range(32)]
    alarms = {
        1: [Alarm("spike", 3, "a", "weight", 11.0)],
        2: [Alarm("spike", 3, "a", "bias", 90.0)],
        4: [Alarm("spike", 3, "a", "weight", 12.0)],
        5: [nans[20]],
        6: nans,
        7: [*nans, Alarm("slow", 9, "a", None, 2.0)],
    }
    steps = [step(number, 32, alarms=raised) for number, raised in alarms.items()]
    chosen = choose(summarise(saved(tmp_path, steps)).findings.values(), 3)
    assert [(each.worst, labels.when(each)) for each in chosen] == [
        (alarms[2][0], "2 and 2 more"),
        (nans[20], "5 to 7"),
        (alarms[7][-1], "7"),
    ]
