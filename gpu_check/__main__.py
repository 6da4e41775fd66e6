"""Runs each part in processes of its own, under a timeout, and sums up in a table and in JSON."""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import harness
from shardsync._demo.ranks import best_device

from . import results
from .results import FAILED, MISSED, PASSED, SKIPPED

ROOT = Path(__file__).parents[1]
REHEARSAL_SECONDS = 300  # for any one part; two CPU cores are slower than a GPU's host


class Part(NamedTuple):
    name: str
    seconds: float  # the parts for one GPU add up to under eight minutes
    command: Sequence[str]
    skip: str | None = None  # why it cannot run here
    environment: tuple[tuple[str, str], ...] = ()
    reports: bool = True  # False if its exit status is its only result


def parts(device: str) -> list[Part]:
    gpu = device == "cuda"

    def module(name: str, *words: str) -> list[str]:
        return [sys.executable, "-m", f"gpu_check.{name}", device, *words]

    tool = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    sanitizer = [tool, "--tool=memcheck", "--error-exitcode=1"] if gpu and tool else []
    no_tool = "compute-sanitizer is not on the PATH" if gpu and not tool else None
    few = "needs 4 GPUs" if gpu and torch.cuda.device_count() < 4 else None
    missing = [name for name in ("pytest", "hypothesis") if not importlib.util.find_spec(name)]
    no_suite = few or (f"needs {' and '.join(missing)}" if missing else None)
    suite = [sys.executable, "-m", "pytest", "-q", "tests/fsdp/test_parity.py"]
    uncached = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)  # so each tensor has its own bounds
    return [
        Part("kernels", 75, module("kernels")),
        Part("sanitizer", 50, [*sanitizer, *module("kernels", "sanitized")], no_tool, uncached),
        Part("speed", 55, module("speed")),
        Part("sweep", 60, module("speed", "sweep")),
        Part("parity", 105, module("parity")),
        Part("peer", 45, module("parity", "peer")),
        Part("graphs", 60, module("graphs")),
        Part("suite", 400, suite + ([] if gpu else ["-k", "each_algorithm"]), no_suite, (), False),
        Part("training", 300, module("training"), few),
    ]


def run(part: Part, folder: Path, device: str) -> list[dict[str, Any]]:
    """The part's results, and one more if it did not end well."""
    if part.skip:
        return [{"check": "", "status": SKIPPED, "detail": part.skip}]
    file, log = folder / f"{part.name}.jsonl", folder / f"{part.name}.log"
    file.write_text("")
    environment = {**os.environ, **dict(part.environment), results.FILE: str(file.resolve())}
    environment[results.DEADLINE] = str(time.time() + part.seconds)
    environment["TRITON_INTERPRET"] = str(int(device == "cpu"))
    for name in ("RANK", "WORLD_SIZE"):  # or a part would wait for a launcher's other ranks
        environment.pop(name, None)
    with log.open("w") as output:
        process = subprocess.Popen(
            part.command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL,
            stdout=output, stderr=subprocess.STDOUT, start_new_session=True,
        )  # fmt: skip
        try:
            code = process.wait(part.seconds)
            problem = f"exit status {code}" if code else None
        except subprocess.TimeoutExpired:
            problem = f"timed out after {part.seconds:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its ranks too
            process.wait()
    if part.name == "sanitizer" and b"Device not supported" in log.read_bytes():
        return [{"check": "", "status": SKIPPED, "detail": "compute-sanitizer refuses this device"}]
    found = results.read(file)
    if problem or (part.reports and not found):
        detail = f"{problem or 'no result'}; see {log}"
        return [*found, {"check": "the run", "status": FAILED, "detail": detail}]
    return found or [{"check": "", "status": PASSED, "detail": ""}]


def summarise(name: str, found: list[dict[str, Any]], measured: bool) -> list[harness.Row]:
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

    name = "gpu" if gpu else "rehearsal"
    (folder := arguments.out / name).mkdir(parents=True, exist_ok=True)
    where = {**harness.environment(device), "GPUs": torch.cuda.device_count() if gpu else 0}
    report: dict[str, Any] = {**where, "rehearsal": not gpu, "parts": {}}
    rows = []
    for part in parts(device):
        if part.name in arguments.only:
            print(f"{part.name} ...", flush=True)
            seconds = (part.seconds if gpu else REHEARSAL_SECONDS) * arguments.patience
            start, found = time.monotonic(), run(part._replace(seconds=seconds), folder, device)
            report["parts"][part.name] = {"seconds": time.monotonic() - start, "results": found}
            (arguments.out / f"{name}.json").write_text(json.dumps(report, indent=1))
            rows += summarise(part.name, found, measured=gpu)

    print("\n" + ", ".join(f"{key} {value}" for key, value in where.items()))
    if not gpu:
        print("A REHEARSAL on the CPU, without NCCL, a sanitizer or a graph. It measures nothing.")
    print(harness.table(rows))
    print(f"Every result is in {arguments.out / name}.json, and the logs are in {folder}.")
    return int(any(row["result"] == FAILED for row in rows))


if __name__ == "__main__":
    sys.exit(main())
