"""The two plots."""

from pathlib import Path
from typing import Any

import torch

from shardsync._plan.policy import CHOICES


def _figure(height: float, title: str, where: dict[str, Any]) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, height), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.set_title(f"{title}\n{where['hardware']}, torch {where['torch']}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def speedups(rows: list[dict[str, Any]], path: Path, where: dict[str, Any]) -> None:
    ours = [row for row in rows if row["contender"] == "shardsync"][::-1]
    ratios = torch.tensor([[row[key] for key in ("from", "x stock", "to")] for row in ours])
    figure, axes = _figure(1.2 + 0.25 * len(ours), "One bucket's backward path", where)
    axes.barh([row["case"] for row in ours], ratios[:, 1], xerr=ratios.diff().T.numpy())
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("times stock's speed (median, and its 95% interval)")
    figure.savefig(path)


def losses(
    curves: dict[str, list[list[tuple[int, float]]]],
    seconds: dict[str, float],
    title: str,
    path: Path,
    where: dict[str, Any],
) -> None:
    """`curves` has each contender's (step, loss) for each seed, and `seconds` its time a step."""
    figure, axes = _figure(4.5, title, where)
    later = []
    for name, seeds in curves.items():
        steps, values = torch.tensor(seeds, dtype=torch.float64).unbind(2)
        times, style = steps[0] * seconds[name], "-" if name in CHOICES["wire"] else "--"
        (line,) = axes.plot(times, values.mean(0), style, marker=".", label=name)
        axes.fill_between(times, *values.aminmax(dim=0), alpha=0.15, color=line.get_color())
        later += values[:, 1:][values[:, 1:].isfinite()].tolist()
    if later:  # the first steps' fall would squeeze the differences at the end out of sight
        margin = 0.05 * (max(later) - min(later)) + 1e-3
        axes.set_ylim(min(later) - margin, max(later) + 3 * margin)
    axes.set_xlabel("seconds: steps, times the measured time of a step on the link")
    axes.set_ylabel("held-out loss (the seeds' mean and range)")
    axes.legend(frameon=False, ncols=2)
    figure.savefig(path)
