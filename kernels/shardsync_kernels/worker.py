"""A background thread that runs jobs in order.

`concurrent.futures.ThreadPoolExecutor` does not suit a training job, for two reasons. It refuses
work once the main thread has returned, although training may go on in another thread. And Python
waits for its jobs at exit, so a rank that has raised would hang on a job that waits for a peer.
"""

import atexit
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")

# How long an exiting process waits for unfinished jobs, in all. Python's shutdown ends a daemon
# thread wherever it next asks for the GIL, and if that is inside torch, the process aborts.
EXIT_SECONDS = 1.0


class Worker:
    """Runs jobs one at a time, in the order in which they were submitted, on one daemon thread.

    The thread starts with the first job. It ends when the worker has been garbage collected and
    the remaining jobs have run. A forked child starts a thread of its own when it first submits a
    job, and never runs its parent's jobs.

    Args:
        name: The thread's name, which debuggers and profilers show.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._thread: _JobThread | None = None

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        """Queue a job. Any thread may call this.

        Args:
            job: A function without arguments. The worker lets go of it before the future is done.

        Returns:
            A future for what the job returns or raises. Cancelling it before the job has started
            keeps the job from running.

        Raises:
            RuntimeError: If the thread has yet to start, and the system refuses to start it.
        """
        future: Future[_T] = Future()
        self._started().jobs.put([job, future])
        return future

    def _started(self) -> "_JobThread":
        with _process.lock:
            if self._thread is None or self._thread not in _process.threads:
                thread = _JobThread(self._name)
                thread.start()
                _process.threads.add(thread)
                weakref.finalize(self, thread.stop).atexit = False
                self._thread = thread
            return self._thread


class _JobThread(threading.Thread):
    """A worker's thread and queue. It does not refer to the worker, which can thus be collected."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        # Each entry is `[job, future]`, or None to end the thread. Unlike `Queue`, a `SimpleQueue`
        # is safe to use from a finaliser.
        self.jobs: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self._stopping = False

    def run(self) -> None:
        while (entry := self.jobs.get()) is not None:
            _run(entry)
        _process.threads.discard(self)

    def stop(self) -> None:
        """End the thread after the jobs that are already queued."""
        if self in _process.threads:  # otherwise it belongs to the parent of this process
            self._stopping = True
            self.jobs.put(None)

    def wait_until_idle(self, seconds: float) -> None:
        """Wait for the queued jobs, but no longer than `seconds`."""
        if self._stopping:
            self.join(seconds)
        else:
            reached = threading.Event()
            self.jobs.put([reached.set, Future()])
            reached.wait(seconds)


def _run(entry: list[Any]) -> None:
    """Run the job in `entry`, and empty the list so that the thread keeps nothing of it alive."""
    future = entry.pop()
    if not future.set_running_or_notify_cancel():
        entry.clear()
        return
    try:
        result = entry.pop()()
    except BaseException as error:
        future.set_exception(error)
        del future  # the error's traceback holds this frame, which would make a reference cycle
    else:
        future.set_result(result)


class _Process:
    """The worker threads that are running in this process."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start with no threads. A forked child has none, and may have inherited a held lock."""
        self.lock = threading.RLock()  # held while a thread is started
        self.threads: set[_JobThread] = set()

    def wait_at_exit(self) -> None:
        """Give unfinished jobs a moment. Python first waits for all non-daemon threads."""
        deadline = time.monotonic() + EXIT_SECONDS
        for thread in self.threads.copy():
            thread.wait_until_idle(max(deadline - time.monotonic(), 0))


_process = _Process()
atexit.register(_process.wait_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.forget)
