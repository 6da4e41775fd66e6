"""`shardsync run --watch` and `--record`, on scripts that know nothing of them."""

import itertools
import json
import os
from pathlib import Path

import pytest

from tests.support.launch import python
from tests.support.scripts import RUN

pytestmark = pytest.mark.slow
JOBS = Path(__file__).with_name("watched_jobs.py")


def watch(folder, *jobs, ranks=2, flags=("--record", "record.jsonl")):
    done = python(*RUN, *flags, JOBS, folder, *jobs, ranks=ranks, cwd=folder)
    prefix = "shardsync --"
    return done, [line for line in done.stderr.splitlines() if line.startswith(prefix)]


def runs(folder):
    lines = map(json.loads, (folder / "record.jsonl").read_text().splitlines())
    return [list(steps) for _, steps in itertools.groupby(lines, lambda line: line["run"])]


def alarms(steps):
    found = [(s["step"], a["kind"], a["rank"]) for s in steps for a in s["alarms"]]
    return [alarm for alarm in found if alarm[1] != "slow"]  # the test's ranks share their cores


def test_faults_are_named_however_the_script_steps(tmp_path):
    healthy = ["closure", "two_optimisers", "uneven_inputs", "in_backward"]
    done, said = watch(tmp_path, "ddp_faults", "hsdp_faults", "own_policy", *healthy, ranks=3)
    assert done.stdout.count("trained") == 3
    ddp, hsdp, *others = runs(tmp_path)
    for steps in (ddp, hsdp):
        assert [each["step"] for each in steps] == list(range(1, 10))
        expected = [(3, "spike", 1), (5, "nonfinite", 2), (8, "drift", 1), (9, "drift", 1)]
        assert alarms(steps) == expected
        assert steps[0]["norm"] > 0.1 and steps[2]["norm"] > 1e4  # as it was before clipping
        assert steps[-1]["noise_scale"] == pytest.approx(steps[1]["noise_scale"], rel=0.5)
    assert [alarms(steps) for steps in others] == [[]] * 5
    assert [len(steps) for steps in others] == [2, 4, 4, 8, 4]

    log = "\n".join(said)
    for words in (
        "step 3: rank 1 on host node1 has sent a spike in ",
        "step 5: rank 2 on host node2 has sent a NaN or an inf in ",
        "step 8: rank 1 on host node1 has drifted apart from the other replicas in ",
    ):
        assert log.count(words) == 2
    assert "step 9" not in log and "not watched" not in log


def test_a_restart_appends_and_a_last_nan_is_still_named(tmp_path):
    old = Path(__file__).parents[1] / "data" / "record-1.jsonl"
    (tmp_path / "record.jsonl").write_bytes(old.read_bytes())
    _, said = watch(tmp_path, "crash")
    before, last = (tmp_path / "record.jsonl").read_bytes().rstrip().rsplit(b"\n", 1)
    assert before == old.read_bytes().rstrip()  # its last line was cut short
    assert alarms([json.loads(last)]) == [(1, "nonfinite", 0)]
    assert "step 1: rank 0 on host node0 has sent a NaN" in said[0]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_training_outlasts_a_full_disk_and_a_rank_that_never_reports(tmp_path):
    jobs = "closure", "one_rank_has_no_model"
    done, said = watch(tmp_path, *jobs, flags=["--record", "/dev/full"])
    assert done.stdout.count("trained") == 2
    assert sum("No space left on device" in line for line in said) == 1
    assert sum("steps are left out" in line for line in said) == 1
    assert "only 1 of 2 ranks have a model" in said[-1]


def test_a_record_never_goes_into_another_file(tmp_path):
    (script := tmp_path / "train.py").write_text("print('trained')\n")
    done = python(*RUN, "--record", script, script, status=2)
    assert "is not a record" in done.stderr and script.read_text() == "print('trained')\n"
