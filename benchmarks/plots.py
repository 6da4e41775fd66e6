"""The two plots."""

from pathlib import Path
from typing import Any

import torch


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


def losses(runs: dict[str, list[list[float]]], path: Path, where: dict[str, Any]) -> None:
    figure, axes = _figure(4, "Training loss by wire format, three seeds", where)
    for wire, seeds in runs.items():
        window = min(20, len(seeds[0]))
        smooth = torch.tensor(seeds).unfold(1, window, 1).mean(2)
        steps = range(window, window + smooth.shape[1])
        axes.plot(steps, smooth.mean(0), label=wire, linewidth=3 if wire == "exact" else 1)
        if wire == "exact":
            axes.fill_between(steps, *smooth.aminmax(dim=0), alpha=0.2, label="exact, all seeds")
    axes.set(xlabel="step", ylabel="loss, mean of 20 steps")
    axes.legend(frameon=False)
    figure.savefig(path)
