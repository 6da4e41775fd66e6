"""The helper threads of the CPU's kernels."""

import subprocess
import sys
import threading
from concurrent.futures import wait
from unittest import mock

import pytest

from shardsync_kernels.numba_ops import threads, tuning
from shardsync_kernels.worker import Worker

COLUMNS = range(8, 8 + 2 * tuning.GRAIN)
SCRIPT = """
import os, threading, torch
from shardsync_kernels import Wire
from shardsync_kernels.numba_ops import NumbaKernels, tuning

torch.get_num_threads, tuning.GRAIN = lambda: 3, 64

def relay(where):
    out, wire = torch.zeros(4096), Wire(torch.float32)
    NumbaKernels().relay([torch.ones(2, 4096)], wire, out, wire)
    helpers = [t for t in threading.enumerate() if t.name.startswith("shardsync-kernels")]
    print(where, out.tolist() == [2] * 4096, len(helpers), flush=True)

def train():
    threading.main_thread().join()
    relay("late")

relay("main")
if os.fork() == 0:
    relay("child")
    os._exit(0)
os.wait()
threading.Thread(target=train).start()
"""


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)


@pytest.mark.slow
def test_they_work_in_a_forked_child_and_after_the_main_thread_has_returned():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=300
    )
    assert done.stdout.splitlines() == ["main True 2", "child True 2", "late True 2"], done.stderr


def test_the_caller_does_the_work_if_no_thread_can_start():
    columns = []
    with mock.patch.object(Worker, "submit", side_effect=RuntimeError("can't start new thread")):
        threads.run(lambda first, last: columns.extend(range(first, last)), COLUMNS, 1)
    assert sorted(columns) == list(COLUMNS)


def test_an_interrupt_is_passed_on_only_when_the_helpers_have_finished():
    gate, finished, waits = threading.Event(), [], []

    def kernel(first, last):
        if first != COLUMNS.start:
            finished.append(gate.wait(60))

    def interrupted_once(futures):
        waits.append(None)
        if len(waits) == 1:
            raise KeyboardInterrupt
        gate.set()
        wait(futures)

    with mock.patch.object(threads, "wait", interrupted_once), pytest.raises(KeyboardInterrupt):
        threads.run(kernel, COLUMNS, 1)
    assert finished == [True]
