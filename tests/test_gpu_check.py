"""The runner behind `make gpu`. `make rehearsal` runs its real parts."""

import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from gpu_check import __main__ as runner
from gpu_check import kernels, results, running
from shardsync_kernels.torch_ops import TorchKernels
from tests.support.launch import python
from tests.support.tensors import Guarded

HEADER = "import subprocess, sys, time; from gpu_check.results import *\n"


def part(name, program="", queue="first", seconds=1, **options):
    return running.Part(name, queue, seconds, [sys.executable, "-c", HEADER + program], **options)


@pytest.mark.slow
def test_a_part_that_fails_or_hangs_stops_no_other(tmp_path, capsys):
    hangs = """
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
record("first", PASSED, child=child.pid)
time.sleep(60)"""
    parts = [
        part("hangs", hangs),
        part("crashes", "record('first', PASSED); sys.exit(3)"),
        part("wrong", "with checking('sum'): assert 1 == 2, 'off by one'"),
        part("silent", "pass"),
        part("absent", "sys.exit(1)", skip="needs 4 GPUs"),
        part("slow", "record('pack', MISSED)"),
        part("fine", "with checking('sum') as data: data['error'] = 1e-7"),
    ]
    with mock.patch.multiple(runner, parts=lambda device: parts, REHEARSAL_SECONDS=3):
        assert runner.main(["--device", "cpu", "--out", str(tmp_path)]) == 1
        report = json.loads((tmp_path / "rehearsal.json").read_text())["parts"]
        assert runner.main(["--device=cpu", f"--out={tmp_path}", "--only", "slow", "fine"]) == 0
    assert {name: [r["status"] for r in each["results"]] for name, each in report.items()} == {
        "hangs": ["passed", "FAILED"],
        "crashes": ["passed", "FAILED"],
        "wrong": ["FAILED"],
        "silent": ["FAILED"],
        "absent": ["skipped"],
        "slow": ["missed"],
        "fine": ["passed"],
    }
    table = capsys.readouterr().out
    for expected in ("REHEARSAL", "timed out after 3 s", "exit status 3", "off by one", "4 GPUs"):
        assert expected in table
    time.sleep(0.2)
    state = Path(f"/proc/{report['hangs']['results'][0]['child']}/stat")
    assert not state.exists() or state.read_text().split()[2] == "Z"


def test_the_timeouts_for_one_gpu_end_within_eight_minutes():
    with mock.patch.object(runner.torch.cuda, "device_count", lambda: 1):
        parts = runner.parts("cuda")
    assert [each.name for each in parts if each.skip == "needs 4 GPUs"] == ["training"]
    assert max(running.deadlines(parts).values()) <= 450


def test_a_deadline_counts_the_parts_that_must_end_first():
    seconds = {"timed": 1, "a": 2, "other": 16, "b": 4, "timed too": 8}
    queues = {"timed": running.ALONE, "timed too": running.ALONE, "other": "second"}
    parts = [part(name, "", queues.get(name, "first"), each) for name, each in seconds.items()]
    assert running.deadlines(parts) == {"a": 2, "b": 6, "other": 16, "timed": 17, "timed too": 25}


def test_queues_run_side_by_side_and_timed_parts_after_them(tmp_path):
    def meets(name, other):  # neither of the two can end unless the other has started
        return f"""
Path(r"{tmp_path / name}").touch()
while not Path(r"{tmp_path / other}").exists():
    time.sleep(0.01)
record("met", PASSED)"""

    after = f"record('after', PASSED if read(Path(r'{tmp_path}/last.jsonl')) else FAILED)"
    parts = [
        part("timed", after, running.ALONE, 30),
        part("a", meets("a", "b"), "first", 30),
        part("absent", queue="second", skip="needs pytest"),
        part("b", meets("b", "a"), "second", 30),
        part("last", "record('last', PASSED)", "second", 30),
    ]
    ended = {
        each.name: found[-1]["status"] for each, _, found in running.run(parts, tmp_path, "cpu")
    }
    assert ended.pop("absent") == "skipped"
    assert set(ended.values()) == {"passed"} and list(ended)[-1] == "timed"


def test_an_interrupted_run_leaves_no_process(tmp_path):
    file = tmp_path / "waits.jsonl"
    parts = [
        part("waits", "record('', PASSED, pid=os.getpid()); time.sleep(60)", "first", 30),
        part("ends", f"while not read(Path(r'{file}')): time.sleep(0.01)", "second", 30),
    ]
    ended = running.run(parts, tmp_path, "cpu")
    assert next(ended)[0].name == "ends"
    ended.close()
    with pytest.raises(ProcessLookupError):
        os.kill(results.read(file)[0]["pid"], 0)


@pytest.mark.parametrize("patience", ["0", "-1", "nan"])
def test_patience_must_be_positive(patience, capsys):
    with pytest.raises(SystemExit):
        runner.main(["--device=cpu", f"--patience={patience}"])
    assert "--patience must be a positive number" in capsys.readouterr().err


@pytest.mark.slow
def test_pytests_results_are_recorded_until_time_is_short(tmp_path):
    (tmp_path / "test_broken.py").write_text("import absent_package")
    (tmp_path / "test_some.py").write_text(f"""
import os, pytest
@pytest.mark.ranks(3)
def test_on_three_ranks(): pass
def test_right(): pass
def test_wrong(): raise ValueError("off by one\\nand more")
def test_unfit(): pytest.skip("needs more memory")
def test_that_uses_up_the_time(): os.environ["{results.DEADLINE}"] = "0"
""")
    file = tmp_path / "results.jsonl"
    program = f"from gpu_check import suite; raise SystemExit(suite.run(r'{tmp_path}'))"
    python("-c", program, cwd=running.ROOT, **{results.FILE: str(file), results.DEADLINE: "inf"})
    found = results.read(file)
    assert [(each["check"].rpartition("/")[2], each["status"]) for each in found] == [
        ("test_broken.py", "FAILED"),
        ("test_right", "passed"),
        ("test_wrong", "FAILED"),
        ("test_unfit", "skipped"),
        ("test_that_uses_up_the_time", "passed"),
        ("test_on_three_ranks", "skipped"),
        ("1 tests", "skipped"),
    ]
    table = str(runner.summarise("suite", found, measured=True))
    for expected in ("absent_package", "ValueError: off by one", "out of time"):
        assert expected in table


@pytest.mark.parametrize("wire", kernels.WIRES[:3], ids=str)
def test_the_kernel_check_notices_a_wrong_result(wire):
    right = TorchKernels()
    kernels.run_all(right, Guarded("cpu"), kernels.ODD, wire, 0)
    wrong = mock.Mock(wraps=right)
    wrong.reduce = lambda *args, **kwargs: right.reduce(*args, **{**kwargs, "divisor": 3.1})
    with pytest.raises(AssertionError):
        kernels.run_all(wrong, Guarded("cpu"), kernels.ODD, wire, 0)
