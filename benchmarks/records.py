"""Writing a step to a record, and `shardsync plot` on long and on wide records."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from shardsync._record.format import OPENING, Alarm, Step, encode
from shardsync._record.reader import RecordReader
from shardsync._record.writer import RecordWriter

from . import harness

# Steps and ranks. The first case shows what it costs to start Python, torch and matplotlib.
CASES = [(100, 8), (1_000_000, 2), (1_000_000, 8), (100_000, 64), (2_000, 4096)]
PERIOD = 100  # A record repeats this many different steps, so that it is quick to make.


def period(ranks: int) -> Iterator[Step]:
    """`PERIOD` steps with random figures. The last has an alarm."""
    random = np.random.default_rng(0)
    for number in range(1, PERIOD + 1):
        norm, noise, signal = random.lognormal(0, 0.1, 3).tolist()
        by_rank = (random.lognormal(0, 0.1, (3, ranks)) * [[2], [0.3], [0.02]]).tolist()
        alarms = [Alarm("spike", 1, "node-0", "layers.0.weight", 20.0)] * (number == PERIOD)
        yield Step(number, time.time(), "a", norm, noise, signal, noise / signal, *by_rank, alarms)


def make_record(path: Path, steps: int, ranks: int) -> None:
    """Write a record of so many steps, and check that they can all be read."""
    opening = OPENING.encode()
    rests = [encode(step).removeprefix(opening).partition(b",")[2] for step in period(ranks)]
    with path.open("wb") as file:
        file.writelines(b"%s%d,%s" % (opening, n + 1, rests[n % PERIOD]) for n in range(steps))
    if sum(len(batch.step) for batch in RecordReader(str(path))) != steps:
        raise RuntimeError("the reader left out steps; nothing was timed")


def write_ms(path: Path, ranks: int) -> float:
    """The median time that a job spends on appending one step."""
    writer, seconds = RecordWriter(str(path), sys.exit), []
    for step in period(ranks):
        start = time.perf_counter()
        writer.write(step)
        seconds.append(time.perf_counter() - start)
    writer.close()
    return 1e3 * statistics.median(seconds)


def plot(record: Path) -> tuple[float, float]:
    """The seconds that the whole command takes, by the clock and on the CPU."""
    command = [sys.executable, "-m", "shardsync", "plot", record, "-o", record.with_suffix(".png")]
    before = os.times()
    subprocess.run(command, check=True)
    after = os.times()
    busy = [each.children_user + each.children_system for each in (before, after)]
    return after.elapsed - before.elapsed, busy[1] - busy[0]


def measure(steps: int, ranks: int, repeats: int) -> harness.Row:
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "record.jsonl")
        make_record(record, steps, ranks)
        clock, busy = zip(*(plot(record) for _ in range(repeats)))
        return {
            "steps": steps,
            "ranks": ranks,
            "MB": record.stat().st_size / 1e6,
            "write a step, ms": write_ms(Path(folder, "written.jsonl"), ranks),
            "plot, s": statistics.median(clock),
            "on the CPU, s": statistics.median(busy),
        }


def main() -> None:
    arguments = harness.parser(__doc__, repeats=3).parse_args()
    rows = [measure(steps, ranks, arguments.repeats) for steps, ranks in CASES]
    # None of this runs on a GPU, so the report must not name one.
    harness.report("records", rows, argparse.Namespace(device="cpu", out=arguments.out))


if __name__ == "__main__":
    main()
