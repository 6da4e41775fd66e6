"""When `--watch` calls a rank slow or drifted, and how much it prints."""

import types

import numpy as np
import pytest
import torch
from torch import nn

from shardsync._record.format import Alarm
from shardsync._reduce.ledger import totals
from shardsync._run import drift
from shardsync._run.alarms import AlarmLog
from shardsync._run.stragglers import Stragglers


def slow_ranks(steps, teams=((0, 1, 2, 3),)):
    """The (step, rank) of each alarm. A step is each rank's seconds of work, and of waiting."""
    roster = types.SimpleNamespace(ranks=range(4), hosts="aabb", teams=list(map(np.array, teams)))
    stragglers, found = Stragglers(), []
    for number, (work, wait) in enumerate(steps, 1):
        stats = types.SimpleNamespace(compute_seconds=work, wait_seconds=wait)
        found += [(number, alarm.rank) for alarm in stragglers.note(roster, stats)]
    return found


EVEN = [1, 1, 1, 1], [0.1] * 4
SLOW = [1, 1, 2, 1], [1.1, 1.1, 0.1, 1.1]


def test_a_rank_is_slow_only_while_it_lags_steadily():
    assert slow_ranks([SLOW] * 6 + [EVEN, SLOW]) == [(5, 2), (6, 2)]
    assert slow_ranks(([SLOW] * 4 + [EVEN]) * 10) == []
    assert slow_ranks([([1, 1, 60, 1], [60, 60, 0, 60])] + [EVEN] * 10) == []


def test_a_small_lag_takes_longer_to_count_and_a_tiny_one_never_does():
    assert slow_ranks([([1, 1, 1.25, 1], [0.25, 0.25, 0, 0.25])] * 10) == [(10, 2)]
    assert slow_ranks([([1, 1, 1.05, 1], [0.05, 0.05, 0, 0.05])] * 500) == []


def test_a_rank_that_loads_its_data_slowly_is_named():
    assert slow_ranks([([1, 1, 1, 1], [1, 0, 1, 1])] * 5) == [(5, 1)]


def test_a_longer_pipeline_stage_is_not_slow():
    stages = (0, 1), (2, 3)
    assert slow_ranks([([1, 1, 3, 3], [2, 2, 0, 0])] * 20, stages) == []
    assert slow_ranks([([1, 1, 3, 9], [8, 8, 6, 0])] * 5, stages) == [(5, 3)]


def said(alarms_of, steps):
    lines = []
    log = AlarmLog(lines.append)
    for step in range(1, steps + 1):
        log.note(step, alarms_of(step), applied=True)
    return lines


@pytest.mark.parametrize("kind", ["nonfinite", "spike", "slow", "drift"])
@pytest.mark.parametrize("who", ["one", "all", "each in turn"])
def test_the_log_is_not_flooded(kind, who):
    def alarms(step):
        ranks = {"one": [3], "all": range(64), "each in turn": [step]}[who]
        return [Alarm(kind, rank, "node", "weight", 20.0) for rank in ranks]

    lines = said(alarms, 3000)
    assert 3 <= len(lines) <= 25 and lines[0].startswith("step 1: ")
    assert max(map(len, lines)) < 400 and "since the last line" in lines[-1]


def test_another_rank_is_news_and_so_is_an_alarm_after_a_quiet_time():
    def alarms(step):
        ranks = [0] * (step <= 100 or step == 2000) + [1] * (step == 50)
        return [Alarm("spike", rank, "node", "weight", 20.0) for rank in ranks]

    lines = said(alarms, 2000)
    assert any(line.startswith("step 50: rank 1 ") for line in lines)
    assert lines[-1].startswith("step 2000: rank 0 ")


def test_a_name_stays_on_its_line():
    [line] = said(lambda _: [Alarm("spike", 0, "a\x1b[2J", "b\nc", 20.0)], 1)
    assert line.isprintable()


def checksums(parameters, position=1):
    by_id = {id(parameter): parameter for parameter in parameters}
    family = types.SimpleNamespace(keys=list(by_id), copies=2)
    return totals(drift.Checksums.take([family], by_id, position).entries)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_one_flipped_bit_changes_a_checksum(dtype):
    values = torch.randn(5, 7, generator=torch.Generator().manual_seed(0)).to(dtype)
    parameter = nn.Parameter(values.t())
    before = checksums([parameter])
    values.view(torch.uint8)[3, 4] ^= 1
    assert checksums([parameter]) != before


@pytest.mark.parametrize("microbatches", [1, 2, 8, 10, 64])
def test_a_large_model_is_read_a_tenth_at_a_time(microbatches, monkeypatch):
    monkeypatch.setattr(drift, "PART_BYTES", 1)
    parameters = [nn.Parameter(torch.ones(4)) for _ in range(50)]
    read = [checksums(parameters, step * microbatches) for step in range(30)]
    assert {len(each) for each in read} == {5} and len(set().union(*read)) == 50
