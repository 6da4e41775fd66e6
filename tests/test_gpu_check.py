"""The runner behind `make gpu`. `make rehearsal` runs its real parts."""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from gpu_check import __main__ as runner
from gpu_check import kernels
from shardsync_kernels.torch_ops import TorchKernels
from tests.support.tensors import Guarded

HEADER = "import subprocess, sys, time; from gpu_check.results import *\n"


def part(name, program, **options):
    return runner.Part(name, 1, [sys.executable, "-c", HEADER + program], **options)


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


def test_one_gpu_takes_under_eight_minutes():
    with mock.patch.object(runner.torch.cuda, "device_count", lambda: 1):
        parts = [each for each in runner.parts("cuda") if each.skip != "needs 4 GPUs"]
    assert len(parts) == 7 and sum(each.seconds for each in parts) <= 450


@pytest.mark.parametrize("wire", kernels.WIRES[:3], ids=str)
def test_the_kernel_check_notices_a_wrong_result(wire):
    right = TorchKernels()
    kernels.run_all(right, Guarded("cpu"), kernels.ODD, wire, 0)
    wrong = mock.Mock(wraps=right)
    wrong.reduce = lambda *args, **kwargs: right.reduce(*args, **{**kwargs, "divisor": 3.1})
    with pytest.raises(AssertionError):
        kernels.run_all(wrong, Guarded("cpu"), kernels.ODD, wire, 0)
