"""Runs each part in processes of its own, under a timeout, and sums up in a table and in JSON."""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness
from shardsync._demo.ranks import best_device

from . import running
from .results import FAILED, MISSED, PASSED, SKIPPED, Result
from .running import ALONE, Part

REHEARSAL_SECONDS = 300  # for any one part; two CPU cores are slower than a GPU's host
# Two queues share the card. The first mostly waits for Triton's compiler, and the second for NCCL.
ONE_PROCESS, RANKS = "one process", "ranks"


def parts(device: str) -> list[Part]:
    """Every part, with its timeout on a GPU. On one card, the last deadline is within 450 s."""
    gpu = device == "cuda"

    def module(name: str, *words: str) -> list[str]:
        return [sys.executable, "-m", f"gpu_check.{name}", device, *words]

    tool = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    sanitized = module("kernels", "sanitized")
    if gpu and tool:
        sanitized = [tool, "--tool=memcheck", "--error-exitcode=1", *sanitized]
    no_tool = "compute-sanitizer is not on the PATH" if gpu and not tool else None
    uncached = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)  # so each tensor has its own bounds
    few = "needs 4 GPUs" if gpu and torch.cuda.device_count() < 4 else None
    missing = [name for name in ("pytest", "hypothesis") if not importlib.util.find_spec(name)]
    no_pytest = f"needs {' and '.join(missing)}" if missing else None
    # `tests`, `suite` and `sweep` leave out what does not fit. So each comes last in its queue,
    # where it gets all the time that the others did not use.
    return [
        Part("kernels", ONE_PROCESS, 90, module("kernels")),
        Part("rotated", ONE_PROCESS, 100, module("kernels", "rotated")),
        Part("sanitizer", ONE_PROCESS, 115, sanitized, no_tool, uncached),
        Part("tests", ONE_PROCESS, 60, module("suite", "marked"), no_pytest),
        Part("parity", RANKS, 110, module("parity")),
        Part("features", RANKS, 60, module("features")),
        Part("watching", RANKS, 30, module("watching")),
        Part("all_reduce", RANKS, 30, module("all_reduce")),
        Part("graphs", RANKS, 55, module("graphs")),
        Part("peer", RANKS, 55, module("parity", "peer")),
        Part("suite", RANKS, 25 if few else 400, module("suite"), no_pytest),
        Part("speed", ALONE, 55, module("speed")),
        Part("sweep", ALONE, 30 if few else 60, module("speed", "sweep")),
        Part("training", ALONE, 0 if few else 360, module("training"), few),
    ]


def summarise(name: str, found: list[Result], measured: bool) -> list[harness.Row]:
    """A line for the part, one for each of its first failures, and one for each of its figures."""
    statuses = [result["status"] for result in found]
    status = next(each for each in (FAILED, MISSED, PASSED, SKIPPED) if each in statuses)
    detail = ", ".join(f"{statuses.count(each)} {each.lower()}" for each in dict.fromkeys(statuses))
    if errors := [result["error"] for result in found if "error" in result]:
        detail += f"; errors from {min(errors):.0e} to {max(errors):.0e}"
    failures = {result["check"]: result for result in found if result["status"] == FAILED}
    figures = {result["line"]: result for result in found if measured and result.get("line")}
    lines = [*list(failures.items())[:3], *figures.items()]
    return [
        {"part": name, "result": status, "": found[0]["detail"] if status == SKIPPED else detail},
        *({"part": f"  {line}", "result": r["status"], "": r["detail"][:110]} for line, r in lines),
    ]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the parts that the command line `argv` picks. Returns 1 if one failed, or else 0."""
    parser = argparse.ArgumentParser(prog="make gpu", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=best_device())
    parser.add_argument("--out", type=Path, default=Path("results"), help="for the JSON and logs")
    names = [part.name for part in parts("cpu")]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="PART")
    parser.add_argument("--patience", type=float, default=1, help="multiplies every timeout")
    arguments = parser.parse_args(argv)
    device, gpu = arguments.device, arguments.device == "cuda"
    if gpu and best_device() == "cpu":
        parser.error("--device cuda: torch finds no GPU here. Use --device cpu to rehearse.")
    if not 0 < arguments.patience < math.inf:
        parser.error(f"--patience must be a positive number, such as 2, not {arguments.patience}.")

    name = "gpu" if gpu else "rehearsal"
    (folder := arguments.out / name).mkdir(parents=True, exist_ok=True)
    where = {**harness.environment(device), "GPUs": torch.cuda.device_count() if gpu else 0}
    report: dict[str, Any] = {**where, "rehearsal": not gpu, "parts": {}}
    chosen = [
        part._replace(seconds=(part.seconds if gpu else REHEARSAL_SECONDS) * arguments.patience)
        for part in parts(device)
        if part.name in arguments.only
    ]
    lines = {}
    with contextlib.closing(running.run(chosen, folder, device)) as ended:
        for part, seconds, found in ended:
            report["parts"][part.name] = {"seconds": seconds, "results": found}
            (arguments.out / f"{name}.json").write_text(json.dumps(report, indent=1))
            lines[part.name] = summarise(part.name, found, measured=gpu)
    rows = [row for part in chosen for row in lines[part.name]]

    print("\n" + ", ".join(f"{key} {value}" for key, value in where.items()))
    if not gpu:
        print("A REHEARSAL on the CPU, without NCCL, a sanitizer or a graph. It measures nothing.")
    print(harness.table(rows))
    print(f"Every result is in {arguments.out / name}.json, and the logs are in {folder}.")
    return int(any(row["result"] == FAILED for row in rows))


if __name__ == "__main__":
    sys.exit(main())
