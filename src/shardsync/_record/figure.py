"""The whole picture: its title, the table of alarms, and five panels over the same steps."""

import io

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import labels, marks, names, panels
from .findings import Finding, choose, kind_of
from .grid import cell_size
from .summary import Summary
from .timeline import draw_timeline

# This goes on top of matplotlib's defaults, and not of the user's settings, which could send names
# to TeX or change the sizes that keep a single cell visible.
STYLE = {
    "text.parse_math": False,
    "font.size": 10.5,
    "axes.edgecolor": "#bbbbbb",
    "xtick.color": marks.MUTED,
    "ytick.color": marks.MUTED,
}
MOST_FINDINGS = 8
DPI = 160
# Sizes in inches. They are fixed, since the size of a cell in pixels follows from them.
WIDTH, LEFT, RIGHT = 11.5, 0.85, 1.0
TITLE, TABLE_LINE, GAP, FOOT = 0.75, 0.25, 0.52, 0.6
CURVE, LOW_MAP, HIGH_MAP = 1.05, 0.9, 1.4


def render(summary: Summary, name: str) -> bytes:
    """The PNG of the record called `name`."""
    picture = io.BytesIO()
    with matplotlib.style.context(["default", STYLE]):
        compose(summary, name).savefig(picture, format="png")
    return picture.getvalue()


def compose(summary: Summary, name: str) -> Figure:
    """The figure of the record called `name`. It needs `STYLE` to be in force."""
    findings = choose(summary.findings.values(), MOST_FINDINGS)
    left_out = len(summary.findings) - len(findings)
    table_height = TABLE_LINE * marks.table_lines(findings, left_out) if findings else 0
    heights = [CURVE] * 2 + [LOW_MAP if summary.ranks <= 4 else HIGH_MAP] * 3
    top = TITLE + table_height
    figure = Figure((WIDTH, top + sum(heights) + GAP * len(heights) + FOOT), dpi=DPI)
    _draw_title(figure, summary, name)
    if findings:
        table = _add_axes(figure, TITLE, table_height, width=WIDTH - LEFT - 0.35)
        marks.table(table, findings, left_out)
    stack = [
        _add_axes(figure, top + GAP * (index + 1) + sum(heights[:index]), height)
        for index, height in enumerate(heights)
    ]
    norm, noise_scale, rank_norms, compute, wait = stack
    _draw_curves(norm, noise_scale, summary)
    _draw_maps(rank_norms, compute, wait, summary)
    draw_timeline(stack, summary)
    _draw_alarms(rank_norms, compute, summary, findings)
    return figure


def _add_axes(
    figure: Figure, top: float, height: float, width: float = WIDTH - LEFT - RIGHT
) -> Axes:
    """New axes at the left margin, `top` inches below the top of the figure."""
    whole = figure.get_figheight()
    return figure.add_axes(
        (LEFT / WIDTH, 1 - (top + height) / whole, width / WIDTH, height / whole)
    )


def _draw_title(figure: Figure, summary: Summary, name: str) -> None:
    facts = [labels.counted(summary.steps, "step"), labels.counted(summary.ranks, "rank")]
    if summary.restarts:
        facts.append(labels.counted(summary.restarts, "restart"))
    if not summary.findings:
        facts.append("no alarms")
    line = 1 - 0.45 / figure.get_figheight()
    title = names.shown(name, 44)
    # Another font may have no bold face, and matplotlib would complain of that.
    weight = "bold" if title.families == [names.NAME_FONT] else "normal"
    figure.text(LEFT / WIDTH, line, title.text, family=title.families, size=14, weight=weight)
    figure.text(1 - 0.35 / WIDTH, line, ", ".join(facts), color=marks.MUTED, ha="right")
    width, height = cell_size(summary.steps, summary.ranks)
    if width * height > 1:
        cell = f"{labels.counted(width, 'step')} on {labels.counted(height, 'rank')}"
        note = f"A cell shows the largest value of {cell}"
        foot = 0.14 / figure.get_figheight()
        figure.text(1 - RIGHT / WIDTH, foot, note, color=marks.MUTED, size=9, ha="right")


def _draw_curves(norm: Axes, noise_scale: Axes, summary: Summary) -> None:
    for axes, values, title in (
        (norm, summary.norm, "Gradient norm"),
        (noise_scale, summary.noise_scale, "Noise scale, in batches of one rank"),
    ):
        _name_panel(axes, title)
        panels.curve(axes, values.low.table(summary.steps)[0], values.high.table(summary.steps)[0])
    broken = np.flatnonzero(summary.nonfinite_norm.table(summary.steps)[0] > 0)
    if len(broken):
        colour, along = marks.COLOURS["nonfinite"], norm.get_xaxis_transform()
        tops = np.ones(len(broken))
        norm.plot(broken + 0.5, tops, "x", color=colour, mew=2, transform=along, clip_on=False)
        norm.set_title("\N{MULTIPLICATION SIGN} inf or NaN", loc="right", color=colour, size=10)


def _draw_maps(rank_norms: Axes, compute: Axes, wait: Axes, summary: Summary) -> None:
    norms, working, waiting = (
        grid.table(summary.steps, summary.ranks)
        for grid in (summary.rank_norms, summary.compute_seconds, summary.wait_seconds)
    )
    for axes, cells, scale, title in (
        (rank_norms, norms, panels.norm_scale(norms), "Each rank's own norm"),
        (compute, working, panels.time_scale(working), "Seconds at work"),
        # Waiting is on no finer a scale than work, so that waits too short to matter stay pale.
        (wait, waiting, panels.time_scale(working, waiting), "Seconds waiting"),
    ):
        _name_panel(axes, title)
        panels.rank_ticks(axes, summary.ranks, cell_size(summary.steps, summary.ranks)[1])
        panels.heat_map(axes, axes.inset_axes((1.015, 0, 0.013, 1)), cells, scale)


def _draw_alarms(rank_norms: Axes, compute: Axes, summary: Summary, named: list[Finding]) -> None:
    """Mark slow ranks on the map of work, and every other alarm on the map of norms."""
    width, height = cell_size(summary.steps, summary.ranks)
    cells: dict[Axes, dict[int, tuple[int, int, str]]] = {rank_norms: {}, compute: {}}
    maps = {kind: compute if kind == "slow" else rank_norms for kind in summary.alarms}
    # The gravest kind comes first, and is drawn last so that it lies on top.
    for kind, grid in reversed(summary.alarms.items()):
        marks.outline(maps[kind], grid.table(summary.steps, summary.ranks) > 0, kind)
    for number, finding in enumerate(named, 1):
        kind = kind_of(finding.worst)
        column, row = finding.position // width, finding.worst.rank // height
        cells[maps[kind]][number] = (column, row, kind)
    for axes, numbered in cells.items():
        marks.point_out(axes, numbered)


def _name_panel(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", size=11, weight="bold", y=1, pad=6)
