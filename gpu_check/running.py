"""Runs the parts in processes of their own, side by side, and ends those that overrun."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from . import results
from .results import FAILED, SKIPPED, Result

ROOT = Path(__file__).parents[1]
POLL_SECONDS = 0.1
ALONE = "alone"  # the queue of the parts that measure time, and so need the machine to themselves


class Part(NamedTuple):
    """One command of `make gpu`.

    The parts of one queue run one after another, and the queues run at the same time. The queue
    `ALONE` starts when all others have ended.
    """

    name: str
    queue: str
    seconds: float  # it may take this long, and also whatever the parts before it left unused
    command: Sequence[str]
    skip: str | None = None  # why it cannot run here
    environment: tuple[tuple[str, str], ...] = ()


def deadlines(parts: Sequence[Part]) -> dict[str, float]:
    """By name, how many seconds after the start of the whole run each part must have ended."""
    ends: dict[str, float] = {}  # by queue
    found = {}
    for part in sorted(parts, key=lambda part: part.queue == ALONE):
        begins = max(ends.values(), default=0) if part.queue == ALONE else ends.get(part.queue, 0)
        found[part.name] = ends[part.queue] = begins + part.seconds
    return found


class Running:
    """A part whose process has been started. It writes a log and its results into `folder`."""

    def __init__(self, part: Part, deadline: float, folder: Path, device: str) -> None:
        self.part, self.started, self._deadline = part, time.time(), deadline
        self._file, self._log = folder / f"{part.name}.jsonl", folder / f"{part.name}.log"
        self._file.write_text("")
        environment = {
            **os.environ,
            **dict(part.environment),
            results.FILE: str(self._file.resolve()),
            results.DEADLINE: str(deadline),
            "TRITON_INTERPRET": str(int(device == "cpu")),
        }
        for name in ("RANK", "WORLD_SIZE"):  # or the part would wait for a launcher's other ranks
            environment.pop(name, None)
        with self._log.open("w") as output:
            self._process = subprocess.Popen(
                part.command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL,
                stdout=output, stderr=subprocess.STDOUT, start_new_session=True,
            )  # fmt: skip

    def is_over(self) -> bool:
        """Whether the process has ended, or has run out of time."""
        return self._process.poll() is not None or time.time() >= self._deadline

    def kill(self) -> None:
        """End the process, and the ranks that it started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def finish(self) -> list[Result]:
        """End the part. Returns what it recorded, and a failure too if it did not end well."""
        code = self._process.poll()
        self.kill()
        if self.part.name == "sanitizer" and b"Device not supported" in self._log.read_bytes():
            return skipped("compute-sanitizer refuses this device")
        found = results.read(self._file)
        if code == 0 and found:
            return found
        problem = f"exit status {code}" if code else "no result"
        if code is None:
            problem = f"timed out after {self._deadline - self.started:.0f} s"
        detail = f"{problem}; see {self._log}"
        return [*found, {"check": "the run", "status": FAILED, "detail": detail}]


def skipped(reason: str) -> list[Result]:
    """The results of a part that could not run."""
    return [{"check": "", "status": SKIPPED, "detail": reason}]


def run(
    parts: Sequence[Part], folder: Path, device: str
) -> Iterator[tuple[Part, float, list[Result]]]:
    """Run all `parts`. As each one ends, yield it, the seconds that it took, and its results."""
    start, due = time.time(), deadlines(parts)
    waiting = sorted(parts, key=lambda part: part.queue == ALONE)
    busy: dict[str, Running] = {}  # by queue
    try:
        while waiting or busy:
            for part in list(waiting):
                if part.queue in busy or (part.queue == ALONE and busy):
                    continue
                waiting.remove(part)
                if part.skip:
                    yield part, 0, skipped(part.skip)
                else:
                    print(f"{part.name} ...", flush=True)
                    busy[part.queue] = Running(part, start + due[part.name], folder, device)
            time.sleep(POLL_SECONDS)
            for queue in [queue for queue, running in busy.items() if running.is_over()]:
                running = busy.pop(queue)
                yield running.part, time.time() - running.started, running.finish()
    finally:  # Ctrl-C does not reach the parts, since each has a session of its own
        for running in busy.values():
            running.kill()
