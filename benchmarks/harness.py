"""Timing contenders in turn, and reporting them as a table and as JSON."""

import argparse
import importlib.util
import json
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardsync._demo import meters, ranks
from shardsync._tools.measuring import speed

Row = dict[str, Any]
# A contender prepares one run, untimed, and returns what is to be timed.
Contender = Callable[[], Callable[[], Any]]


def parser(description: str | None, repeats: int = 21) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--repeats", type=int, default=repeats)
    made.add_argument("--device", choices=["cpu", "cuda"], default=ranks.best_device())
    made.add_argument("--out", type=Path, default=Path("results"), help="folder for the JSON")
    return made


def worlds(*sizes: int) -> Sequence[int]:
    """The numbers of local ranks to try, or under torchrun the one that there is."""
    return [int(os.environ["WORLD_SIZE"])] if "WORLD_SIZE" in os.environ else sizes


def race(
    contenders: dict[str, Contender], repeats: int, device: str, warm_up: int = 3
) -> dict[str, Row]:
    """Each contender's median and quartiles in milliseconds; on several ranks, the slowest's.

    They take turns, in rotating order, so that drift and what ran before affect all alike.
    """
    names = list(contenders)
    seconds = torch.zeros(len(names), repeats + warm_up, dtype=torch.float64)
    together = dist.is_initialized() and dist.get_backend() != "fake"
    for turn in range(repeats + warm_up):
        for index in torch.arange(len(names)).roll(turn).tolist():
            run = contenders[names[index]]()
            if together:
                meters.synchronize()
            seconds[index, turn] = _time(run, device, alone=not together)
    if together:
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
    rows = {}
    for name, samples in zip(names, (1e3 * seconds[:, warm_up:]).tolist()):
        low, median, high = statistics.quantiles(samples, n=4)
        rows[name] = {"ms": median, "q1": low, "q3": high, "turns": samples}
    return rows


def speedup(row: Row, peer: Row) -> float:
    return speed(row["turns"], peer["turns"])[0]


def _time(run: Callable[[], Any], device: str, alone: bool) -> float:
    if device == "cuda" and alone:
        # Filling a large buffer empties L2, and keeps the GPU busy while the host launches.
        torch.empty(2**30, dtype=torch.uint8, device=device).zero_()
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        begin.record()
        run()
        end.record()
        end.synchronize()
        return begin.elapsed_time(end) / 1e3
    start = time.perf_counter()
    run()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def beside(case: str, results: dict[str, Row], peer: str = "stock") -> list[Row]:
    """One row for each contender, with its speed as a multiple of `peer`'s."""
    rows = []
    for name, row in results.items():
        ratios = zip((f"x {peer}", "from", "to"), speed(row["turns"], results[peer]["turns"]))
        rows.append({"case": case, "contender": name, **row, **dict(ratios)})
    return rows


def require_close(got: torch.Tensor, want: torch.Tensor, tolerance: float, what: str) -> float:
    error = float((got.double() - want.double()).norm() / want.double().norm().clamp(min=1e-30))
    if not error <= tolerance:
        raise RuntimeError(f"{what} is wrong, by a relative {error:.1e}; nothing was timed")
    return error


def environment(device: str) -> Row:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    hardware = f"{model[1] if model else platform.machine()} CPU, {os.cpu_count()} cores"
    found = {"hardware": torch.cuda.get_device_name() if device == "cuda" else hardware}
    for name in ("torch", "triton"):
        if importlib.util.find_spec(name):
            found[name] = str(importlib.import_module(name).__version__)
    return {**found, "python": platform.python_version()}


def table(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(key for row in rows for key in row if key != "turns"))
    cells = [columns, *([_cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def report(name: str, rows: list[Row], arguments: argparse.Namespace) -> bool:
    """Leave the job, and on its first rank print and save `rows`. True on that rank."""
    first = not dist.is_initialized() or dist.get_rank() == 0
    ranks.leave()
    if not first:
        return False
    where = environment(arguments.device)
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / f"{name}.json").write_text(json.dumps({**where, "rows": rows}, indent=1))
    print(f"\n{name}: " + ", ".join(f"{key} {value}" for key, value in where.items()))
    print(table(rows), flush=True)
    return True


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.{3 if value < 1 else 4}g}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
