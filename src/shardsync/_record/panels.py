"""Drawing one panel: a curve, or a heat map. Both count cells of a `Grid` along their axes."""

from functools import partial

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from . import labels
from .marks import COLOURS, MUTED

INK = "#1f5c99"
# Values are clipped to this and its inverse, since ticks overflow near the limits of a float.
LARGEST = 1e100


def curve(axes: Axes, low: np.ndarray, high: np.ndarray) -> None:
    """Draw the line `high` over a band down to `low`, on a log scale if they span a wide range."""
    axes.spines[["top", "right"]].set_visible(False)
    known = ~np.isnan(high)
    if not known.any():
        _say_empty(axes)
        return
    low, high = np.clip(low, 0, LARGEST), np.clip(high, 0, LARGEST)
    centres = np.arange(len(high)) + 0.5
    axes.fill_between(centres, low, high, color=INK, alpha=0.25, linewidth=0)
    # A value with no neighbour has no line to lie on, so it gets a dot.
    beside = np.pad(known, 1)
    alone = known & ~beside[:-2] & ~beside[2:]
    axes.plot(centres, high, color=INK, linewidth=1.4, marker=".", markevery=alone)
    axes.grid(axis="y", color="#e8e8e8")
    axes.set_axisbelow(True)
    least, most = max(low[low > 0].min(initial=LARGEST), 1 / LARGEST), high[known].max()
    if logarithmic := most > 30 * least:
        axes.set_yscale("log")
        margin = (most / least) ** 0.08
        axes.set_ylim(least / margin, most * margin)
    else:
        axes.set_ylim(0, 1.1 * most if most > 1 / LARGEST else 1)
    _number_ticks(axes.yaxis, logarithmic)


def heat_map(axes: Axes, bar: Axes, cells: np.ndarray, scale: Normalize) -> None:
    """Draw `cells`, with their colour bar in `bar`. A NaN is left blank, and an inf stands out."""
    axes.spines[:].set_visible(False)
    rows, columns = cells.shape
    axes.set_ylim(rows, 0)
    if np.isnan(cells).all():
        bar.set_axis_off()
        _say_empty(axes)
        return
    # The palest colours are left out, so that a low value differs from a blank.
    palette = ListedColormap(colormaps["Blues"](np.linspace(0.08, 1, 256)))
    show = partial(
        axes.imshow, extent=(0, columns, rows, 0), aspect="auto", interpolation="nearest"
    )
    clipped = np.clip(cells, scale.vmin, scale.vmax)
    image = show(clipped, cmap=palette, norm=scale)
    nonfinite = np.where(np.isinf(cells), 1.0, np.nan)
    show(nonfinite, cmap=ListedColormap([COLOURS["nonfinite"]]))
    beyond = (cells > clipped).any()
    key = axes.figure.colorbar(image, bar, extend="max" if beyond else "neither", extendfrac=0.08)
    key.outline.set_visible(False)
    _number_ticks(bar.yaxis, isinstance(scale, LogNorm))


def norm_scale(cells: np.ndarray) -> Normalize:
    """A log scale for norms, on which healthy ranks are pale and a spike of any size is dark."""
    usual = np.clip(cells[np.isfinite(cells) & (cells > 0)], 1 / LARGEST, LARGEST)
    low, high = np.quantile(usual, [0.01, 0.9], method="lower") if len(usual) else (1, 1)
    return LogNorm(low, 10 * high)


def time_scale(*tables: np.ndarray) -> Normalize:
    """A linear scale on which the usual time is at most half way, and twice that is dark.

    It fits all `tables`, apart from rare long steps such as the first.
    """
    top = 0.0
    for cells in tables:
        if len(usual := cells[np.isfinite(cells)]):
            median, high = np.quantile(usual, [0.5, 0.9], method="lower").tolist()
            top = max(top, 2 * median, high)
    return Normalize(0, min(top, LARGEST) if top > 1 / LARGEST else 1)


def rank_ticks(axes: Axes, ranks: int, height: int) -> None:
    """Number the ranks of a heat map that has `height` of them in a row."""
    stride = 1 << ((ranks - 1) // 8).bit_length()
    ticks = range(0, ranks, stride)
    axes.set_yticks([(rank + 0.5) / height for rank in ticks], [str(rank) for rank in ticks])
    axes.tick_params(axis="y", length=0, labelsize=9.5)
    axes.set_ylabel("Rank", color=MUTED)


def _number_ticks(axis: Axis, logarithmic: bool) -> None:
    """Give `axis` a few ticks with plain numbers, in place of matplotlib's mathtext."""
    if logarithmic:
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 3), numticks=6))
    else:
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: labels.number(value)))


def _say_empty(axes: Axes) -> None:
    axes.set_yticks([])
    axes.text(0.5, 0.5, "no values", color=MUTED, ha="center", transform=axes.transAxes)
