"""The kernels' speed against their targets, and the sweep of their launch parameters."""

import itertools
import sys

from benchmarks import kernels as benchmark
from benchmarks.handover import llama_block
from shardsync._plan.policy import select_kernels

from .results import MISSED, PASSED, SKIPPED, record, seconds_left

OF_A_COPY, OF_STOCKS_COPY_IN = 0.9, 1.8
REFERENCE = "Llama-3 8B block"  # the targets hold for this and the 70B block
TINY = {REFERENCE: llama_block(8, 16)[:2]}


def compare(device: str) -> None:
    """Record each kernel's speed beside a device copy and stock, and whether it is on target."""
    gpu = device == "cuda"
    cases, worlds, repeats = (benchmark.buckets(1), (8, 64), 9) if gpu else (TINY, (2,), 2)
    for row in benchmark.compare(cases, worlds, device, select_kernels("triton", device), repeats):
        short = row["x copy"] < OF_A_COPY
        short |= row["kernel"] == "pack" and row["x stock"] < OF_STOCKS_COPY_IN
        status = MISSED if gpu and short and row["bucket"].startswith("Llama") else PASSED
        check = f"{row['kernel']}, {row['bucket']}, {row['ranks']} ranks"
        detail = f"{row['x copy']:.0%} of a copy's bandwidth, {row['x stock']:.2f}x stock's speed"
        shown = row["bucket"] == REFERENCE and row["ranks"] == worlds[0]
        record(check, status, detail, line=check if shown else None, **row)


def sweep(device: str) -> None:
    """Try launch parameters until time is short. The table shows each kernel's best."""
    gpu, best = device == "cuda", dict[str, float]()
    shapes = (benchmark.buckets(1) if gpu else TINY)[REFERENCE]
    settings = benchmark.SETTINGS if gpu else benchmark.SETTINGS[:1]
    in_time = itertools.takewhile(lambda _: seconds_left() > 10, settings)
    untried = len(settings) * 3
    for row in benchmark.sweep(shapes, in_time, device, 7 if gpu else 2):
        kernel, speed = row["kernel"], row["x copy"]
        best[kernel] = max(speed, best.get(kernel, 0))
        setting = "block {block}, {warps} warps, register cap {registers}".format(**row)
        line = f"best for {kernel}" if speed == best[kernel] else None
        record(
            f"{kernel}, {setting}", PASSED, f"{setting}: {speed:.0%} of a copy", line=line, **row
        )
        untried -= 1
    if untried:
        record("the other settings", SKIPPED, "out of time; pass ARGS='--patience 2'")


if __name__ == "__main__":
    (sweep if "sweep" in sys.argv else compare)(sys.argv[1])
