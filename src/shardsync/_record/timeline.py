"""The axis that all panels share: which step each column holds, and where the job restarted."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .marks import MUTED
from .summary import Summary

# With more restarts than this, lines would hide the panels, so only short ticks are drawn.
MANY_RESTARTS = 20


def step_ticks(summary: Summary) -> dict[int, int]:
    """The columns that get a tick, and the number of a step in each.

    The record's first step and the first after each restart have priority. Round numbers follow,
    where there is room.
    """
    low, high, restart = (
        grid.table(summary.steps)[0]
        for grid in (summary.step.low, summary.step.high, summary.restart_step)
    )
    restarted = ~np.isnan(restart)
    wanted = {column: restart[column] for column in np.flatnonzero(restarted).tolist()}
    wanted = {0: low[0]} | wanted
    span = max(np.diff(high)[~restarted[1:]].clip(0).sum(), 1)
    rounds = MaxNLocator(10, steps=[1, 2, 5, 10], integer=True).tick_values(0, span)
    stride = max(rounds[1] - rounds[0], 1)
    for column in (np.flatnonzero(np.diff(high // stride) > 0) + 1).tolist():
        # Where steps are missing from the record, the round number may be among them.
        wanted.setdefault(column, max(high[column] // stride * stride, low[column]))

    room = len(high) * 0.011 * (len(f"{high.max():,.0f}") + 1)  # A digit is about 1% of the axis.
    ticks: dict[int, int] = {}
    for column, step in wanted.items():
        if all(abs(column - other) >= room for other in ticks):
            ticks[column] = int(step)
    return ticks


def draw_timeline(panels: list[Axes], summary: Summary) -> None:
    """Number the steps below the last of `panels`, and mark the restarts on all of them."""
    restart = summary.restart_step.table(summary.steps)[0]
    restarts = np.flatnonzero(~np.isnan(restart))
    few = len(restarts) <= MANY_RESTARTS
    ticks = step_ticks(summary)
    for axes in panels:
        axes.set_xticks([column + 0.5 for column in ticks], [f"{s:,}" for s in ticks.values()])
        axes.tick_params(axis="x", labelbottom=axes is panels[-1])
        axes.vlines(
            restarts,
            0 if few else -0.05,
            1 if few else 0,
            transform=axes.get_xaxis_transform(),
            colors="#222222",
            linewidths=0.9,
            linestyles="dashed" if few else "solid",
            clip_on=False,
        )
        axes.set_xlim(0, len(restart))
    panels[-1].set_xlabel("Step", color=MUTED)

    # A restart is named only where the word does not run into the one before it.
    top, free = panels[0], 0.0
    for column in restarts.tolist() if few else ():
        if column >= free:
            top.text(
                column, 0.97, " restart", size=9, va="top", transform=top.get_xaxis_transform()
            )
            free = column + 0.06 * len(restart)
