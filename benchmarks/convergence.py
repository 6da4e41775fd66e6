"""Fine-tunes a pretrained model with each wire, beside stock DDP and torch's compressing hooks.

A link's speed changes no loss. So the part `losses` trains over loopback, and the part `link` times
a few steps of each contender on two hosts that a slow link joins. Each saves its results as it
gets them. The table and the plot of loss against wall time show all that has been saved so far.
"""

import argparse
import contextlib
import gc
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist

from shardsync._demo import ranks

from . import fine_tuning, harness, network, plots
from .fine_tuning import CONTENDERS, Run, Task

MODEL = "EleutherAI/pythia-14m"
POINTS = 6  # how often the held-out loss is taken in a run, besides at the start


class Saved:
    """One part's results, in a JSON file. It drops any that had other `settings`."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        found = json.loads(path.read_text()) if path.exists() else {}
        self._path, self._settings = path, settings
        self.results: dict[str, Any] = found["results"] if found.get("settings") == settings else {}

    def write(self) -> None:
        """Replace the file in one step, so that an interrupted run loses no earlier one."""
        if dist.get_rank() == 0:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._path.with_suffix(".draft")
            draft.write_text(json.dumps({"settings": self._settings, "results": self.results}))
            draft.replace(self._path)


def train(task: Task, runs: list[tuple[str, int]], saved: Saved) -> Saved:
    """Adds the held-out loss by step, for each contender and seed of `runs`."""
    points = {-(-task.steps * point // POINTS) for point in range(1, POINTS + 1)}
    for contender, seed in runs:
        started, run = time.perf_counter(), Run(task, contender, seed)
        curve = [(0, run.held_out_loss())]
        for step in range(1, task.steps + 1):
            run.step()
            if step in points:
                curve.append((step, run.held_out_loss()))
        saved.results.setdefault(contender, {})[str(seed)] = curve
        saved.write()
        if dist.get_rank() == 0:
            line = (
                f"{contender}, seed {seed}: held-out loss {curve[0][1]:.4f} to {curve[-1][1]:.4f}"
            )
            print(f"{line}, in {time.perf_counter() - started:.0f} s", file=sys.stderr, flush=True)
        del run
        gc.collect()
    return saved


def time_steps(task: Task, contenders: list[str], repeats: int, saved: Saved) -> Saved:
    """Adds each contender's times for a step. DDP and PowerSGD have settled after three steps."""
    runs = {contender: Run(task, contender, 0) for contender in contenders}
    turns = {contender: lambda run=run: run.step for contender, run in runs.items()}
    saved.results |= harness.race(turns, repeats, task.device, warm_up=3)
    saved.write()
    return saved


def rows_of(losses: dict[str, Any], times: dict[str, harness.Row]) -> list[harness.Row]:
    """The final losses, each one's distance from the exact run with its seed, and a step's time."""
    exact, rows = losses.get("exact", {}), []
    seeds = sorted({seed for curves in losses.values() for seed in curves}, key=int)
    for contender in (name for name in CONTENDERS if name in losses or name in times):
        finals = {seed: curve[-1][1] for seed, curve in losses.get(contender, {}).items()}
        gaps = {seed: loss - exact[seed][-1][1] for seed, loss in finals.items() if seed in exact}
        row: harness.Row = {"contender": contender}
        for seed in seeds:
            row[f"seed {seed}"] = f"{finals[seed]:.4f}" if seed in finals else None
            row[f"{seed} - exact"] = f"{gaps[seed]:+.4f}" if seed in gaps else None
        row["distance"] = f"{statistics.mean(map(abs, gaps.values())):.4f}" if gaps else None
        if contender in times:
            row["ms a step"] = times[contender]["ms"]
            row["x stock"] = times["stock"]["ms"] / row["ms a step"] if "stock" in times else None
        rows.append(row)
    return rows


def describe(task: Task, world: int, megabits: int) -> str:
    weights = sum(
        each.numel() for each in fine_tuning.load(task._replace(device="cpu")).parameters()
    )
    return (
        f"{task.model}, with its vocabulary cut to the text's {len(task.vocabulary):,} tokens. All "
        f"{weights:,} weights are trained, under DDP on {world} ranks, for {task.steps} steps of "
        f"{fine_tuning.BATCH * fine_tuning.LENGTH} tokens a rank.\n"
        f"Losses are of {len(task.held_out) * fine_tuning.LENGTH:,} held-out tokens, and were "
        f"taken without the slow link. Steps were timed apart, on {megabits} Mbit/s. The plot's "
        "wall time is steps times that.\n"
        "Distance is the mean absolute difference from the exact run with the same seed. PowerSGD "
        f"has rank {fine_tuning.POWER_SGD_RANK}, error feedback and one bucket."
    )


def make_parser() -> argparse.ArgumentParser:
    parser = harness.parser(__doc__, repeats=7)
    parser.prog, add = "python -m benchmarks.convergence", parser.add_argument
    add("--part", choices=["all", "losses", "link", "report"], default="all")
    add("--only", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS), metavar="NAME")
    add("--seeds", nargs="+", type=int, default=[0, 1])
    add("--steps", type=int, default=300)
    add("--resume", action="store_true", help="leave out the runs whose losses are saved")
    add("--model", default=MODEL, help="a causal language model's name or folder (%(default)s)")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (Python's reference manual)")
    add("--megabits", type=int, default=200, help="the link's speed")
    return parser


def main() -> None:
    parser, (world,) = make_parser(), harness.worlds(2)
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.repeats < 2:
        parser.error("--steps must be at least 1, and --repeats at least 2.")
    try:
        task = fine_tuning.make_task(
            arguments.model, arguments.text, arguments.steps, arguments.device
        )
    except ValueError as error:
        parser.error(str(error))
    shared = {"model": task.model, "text": str(arguments.text), "ranks": world, "on": task.device}
    losses = Saved(arguments.out / "convergence-losses.json", {**shared, "steps": task.steps})
    times = Saved(arguments.out / "convergence-link.json", {**shared, "link": arguments.megabits})
    on: dict[str, Any] = {"ranks": world, "device": task.device}

    if arguments.part in ("all", "losses"):
        runs = [
            (contender, seed)
            for seed in arguments.seeds
            for contender in arguments.only
            if not (arguments.resume and str(seed) in losses.results.get(contender, ()))
        ]
        losses = ranks.launch(train, task, runs, losses, **on, place=network.name_host)
    if arguments.part in ("all", "link"):
        sys.argv += ["--part", "link"]  # `enter` starts this program again
        with contextlib.suppress(SystemExit):  # without namespaces, report the losses alone
            network.enter("benchmarks.convergence", arguments.megabits)
            job = (time_steps, task, arguments.only, arguments.repeats, times)
            times = ranks.launch(*job, **on, place=network.move_to_host)

    if harness.report("convergence", rows_of(losses.results, times.results), arguments):
        print(describe(task, world, arguments.megabits))
        if timed := [name for name in CONTENDERS if name in losses.results.keys() & times.results]:
            plots.losses(
                {name: list(losses.results[name].values()) for name in timed},
                {name: times.results[name]["ms"] / 1e3 for name in timed},
                f"Fine-tuning {Path(task.model).name} over {arguments.megabits} Mbit/s",
                arguments.out / "convergence.png",
                harness.environment(task.device),
            )


if __name__ == "__main__":
    main()
