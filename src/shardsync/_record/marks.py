"""Drawing alarms: their outlines on a heat map, and the numbered table that names them."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from . import labels, names
from .findings import Finding, kind_of

COLOURS = {
    "nonfinite": "#d6008f",
    "spike": "#e02b20",
    "slow": "#e07b00",
    "drift": "#7a3fc4",
    "other": "#555555",
}
MUTED = "#666666"
# An outline is at least this many pixels each way, so that it leaves a small cell in view.
LEAST_OUTLINE = 14
BADGE_DROP = 24  # In pixels, from a heat map down to the numbers that point into it.
# With more outlines than this on one map, they are drawn thin and tight, or they would cover it.
MANY_OUTLINES = 60

# Each column of the table: its heading, and where it starts, as a share of the table's width.
TABLE = {"Alarm": 0.025, "Step": 0.115, "Rank": 0.305, "Host": 0.36, "Parameter": 0.565}
HOST_ROOM, PARAMETER_ROOM = 24, 45  # In characters.


def outline(axes: Axes, marked: np.ndarray, kind: str) -> None:
    """Draw a box round each run of true cells in a row of `marked`, on the heat map `axes`."""
    edges = np.diff(marked.astype(int), axis=1, prepend=0, append=0)
    (rows, starts), (_, ends) = np.nonzero(edges > 0), np.nonzero(edges < 0)
    few = len(rows) <= MANY_OUTLINES
    least = LEAST_OUTLINE * few * np.array(marked.shape[::-1]) / axes.bbox.size
    centres = np.stack([(starts + ends) / 2, rows + 0.5], axis=1)
    sizes = np.maximum(np.stack([ends - starts, np.ones(len(rows))], axis=1), least)
    corners = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])
    boxes = PolyCollection(
        list(centres[:, None] + sizes[:, None] * corners),
        facecolors="none",
        edgecolors=COLOURS[kind],
        linewidths=1.8 if few else 0.4,
        clip_on=False,
        zorder=4,
    )
    axes.add_collection(boxes, autolim=False)


def point_out(axes: Axes, cells: dict[int, tuple[int, int, str]]) -> None:
    """Put each number of `cells` below the heat map, with a line up to its column and row.

    Args:
        axes: The heat map.
        cells: For each number in the table, from left to right, a column, a row and a kind.
    """
    columns, room = axes.get_xlim()[1], 0.022
    # Each number moves right of the one before, and leaves room for those still to come.
    place = -room
    for index, (number, (column, row, kind)) in enumerate(cells.items()):
        place = min(
            max((column + 0.5) / columns, place + room), 1 - room * (len(cells) - index - 1)
        )
        axes.annotate(
            str(number),
            (column + 0.5, row + 1),
            xytext=(place, -BADGE_DROP / axes.bbox.height),
            textcoords="axes fraction",
            arrowprops={"arrowstyle": "-", "color": COLOURS[kind], "shrinkA": 0, "shrinkB": 3},
            annotation_clip=False,
            **_badge(kind),
        )


def table(axes: Axes, findings: list[Finding], left_out: int) -> None:
    """Fill `axes` with a heading, a line for each finding, and a line for those `left_out`."""
    axes.set_axis_off()
    axes.set_ylim(table_lines(findings, left_out) - 0.5, -0.5)
    for heading, start in TABLE.items():
        axes.text(start, 0, heading, color=MUTED, va="center")
    axes.text(1, 0, "Ratio", color=MUTED, va="center", ha="right")
    axes.axhline(0.45, color="#cccccc", linewidth=0.8)
    for line, finding in enumerate(findings, 1):
        alarm, kind = finding.worst, kind_of(finding.worst)
        axes.text(0.008, line, str(line), **_badge(kind))
        axes.text(TABLE["Alarm"], line, kind, color=COLOURS[kind], weight="bold", va="center")
        axes.text(TABLE["Step"], line, labels.when(finding), va="center")
        axes.text(TABLE["Rank"], line, str(alarm.rank), weight="bold", va="center")
        for heading, name in (
            ("Host", names.shown(alarm.host, HOST_ROOM)),
            ("Parameter", names.shown(alarm.parameter or "", PARAMETER_ROOM)),
        ):
            axes.text(TABLE[heading], line, name.text, family=name.families, size=9.5, va="center")
        if alarm.ratio is not None:
            ratio = labels.number(alarm.ratio) + "\N{MULTIPLICATION SIGN}"
            axes.text(1, line, ratio, va="center", ha="right")
    if left_out:
        more = f"and {left_out:,} more, outlined below"
        axes.text(TABLE["Alarm"], len(findings) + 1, more, color=MUTED, va="center")


def table_lines(findings: list[Finding], left_out: int) -> int:
    """How many lines `table` writes."""
    return 1 + len(findings) + bool(left_out)


def _badge(kind: str) -> dict:
    """The style of a white number on a disc of the kind's colour."""
    disc = {"boxstyle": "circle,pad=0.2", "facecolor": COLOURS[kind], "edgecolor": "none"}
    return {
        "color": "white",
        "weight": "bold",
        "size": 9,
        "ha": "center",
        "va": "center",
        "bbox": disc,
    }
