"""`Worker`: the order of its jobs, what it keeps alive, and how it meets fork and exit."""

import subprocess
import sys
import threading
import weakref

import pytest

from shardsync_kernels import worker
from shardsync_kernels.worker import Worker


class Thing:
    def __call__(self):
        return Thing()


def output_of(script):
    """Run `script` in a new Python. It loads the module's file alone, which spares it torch."""
    start = f"import runpy\nWorker = runpy.run_path({worker.__file__!r})['Worker']\n"
    start += "import atexit, os, threading\nworker = Worker('w')\n"
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", start + script],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_jobs_run_in_order_on_one_thread_that_starts_at_first_use():
    each, seen = Worker("in-order"), []
    assert "in-order" not in [thread.name for thread in threading.enumerate()]
    for index in range(20):
        last = each.submit(lambda index=index: seen.append((index, threading.current_thread())))
    last.result()
    assert seen == [(index, seen[0][1]) for index in range(20)]
    assert seen[0][1].name == "in-order"


def test_a_failed_or_cancelled_job_does_not_stop_the_next():
    each, gate, seen = Worker("w"), threading.Event(), []
    each.submit(gate.wait)
    failed, cancelled = each.submit(sys.exit), each.submit(lambda: seen.append(1))
    assert cancelled.cancel()
    gate.set()
    assert each.submit(lambda: 3).result(60) == 3 and not seen
    with pytest.raises(SystemExit):
        failed.result()


def test_a_finished_job_and_its_result_are_let_go():
    each, job, freed = Worker("w"), Thing(), threading.Event()
    gate, alive = threading.Event(), weakref.ref(job)
    each.submit(gate.wait)
    future = each.submit(job)
    del job
    gate.set()
    weakref.finalize(future.result(), freed.set)
    assert alive() is None
    del future
    assert freed.wait(60)


def test_the_thread_finishes_its_jobs_and_ends_with_the_worker():
    each, gate = Worker("w"), threading.Event()
    each.submit(gate.wait)
    future = each.submit(threading.current_thread)
    del each
    gate.set()
    future.result(60).join(60)
    assert not future.result().is_alive()


def test_it_takes_jobs_after_the_main_thread_has_returned():
    script = """
worker.submit(int).result()
def train():
    threading.main_thread().join()
    print(worker.submit(lambda: 1).result())
threading.Thread(target=train).start()
"""
    assert output_of(script) == ["1"]


def test_a_forked_child_runs_its_own_jobs_and_not_its_parents():
    script = """
gate = threading.Event()
worker.submit(gate.wait)
queued = worker.submit(lambda: print('parent', flush=True))
if os.fork() == 0:
    gate.set()
    worker.submit(lambda: print('child', flush=True)).result(30)
    os._exit(0)
os.wait()
gate.set()
queued.result()
"""
    assert output_of(script) == ["child", "parent"]


def test_a_job_that_never_ends_does_not_keep_the_process():
    assert output_of("worker.submit(threading.Event().wait)\nprint('end')") == ["end"]


@pytest.mark.parametrize("ending", ["", "del worker"])
def test_a_job_that_is_finishing_at_exit_may_finish(ending):
    script = """
gate = threading.Event()
atexit.register(gate.set)
worker.submit(gate.wait)
for _ in range(50):
    worker.submit(lambda: os.write(1, b'done '))
"""
    assert output_of(script + ending) == ["done"] * 50
