"""The figure of a report. Only this module imports matplotlib."""

import itertools
import math
from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from jaxquant._report.measure import ERROR_EDGES, grid_of
from jaxquant._report.records import Entry

_COLUMNS = 3
_MOST_LAYERS = 12
_MOST_GRID_LINES = 256
_LONGEST_LABEL = 44
_MARKERS = "osD^vP"


def draw(entries: Sequence[Entry], totals: Sequence[Entry]) -> Figure:
    """`entries` holds, for one array after another, an entry for each of the `totals`."""
    columns = min(len(totals), _COLUMNS)
    rows = math.ceil(len(totals) / columns)
    heights = [2.1 * rows, 3.5]
    figure = plt.figure(figsize=(10, sum(heights)), layout="constrained")
    upper, lower = figure.subfigures(2, 1, height_ratios=heights, squeeze=False).flat
    upper.suptitle("Values over the grid, in units of their scale")
    for index, total in enumerate(totals):
        _values(upper.add_subplot(rows, columns, index + 1), total, f"C{index}")
    left, right = lower.subplots(1, 2)
    _errors(left, totals)
    _sensitivity(right, entries, len(totals))
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _values(axes: Axes, total: Entry, color: str) -> None:
    grid, counts = grid_of(total.scheme._code_format), total.measured.value_counts
    axes.stairs(counts / max(counts.sum(), 1), grid.edges, fill=True, color=color, alpha=0.75)
    if grid.values is not None and grid.codes <= _MOST_GRID_LINES:
        width = 0.6 if grid.codes <= 32 else 0.15
        axes.vlines(grid.values, 0, 1, "0.2", lw=width, transform=axes.get_xaxis_transform())
    for outside in (grid.edges[0], grid.low), (grid.high, grid.edges[-1]):
        axes.axvspan(*outside, color="0.93", zorder=0)
    axes.set(xlim=(grid.edges[0], grid.edges[-1]), ylim=(0, None), yticks=[])
    axes.spines["left"].set_visible(False)
    axes.set_title(_label(total.name), fontsize="medium")


def _errors(axes: Axes, totals: Sequence[Entry]) -> None:
    shares = np.array([t.measured.error_counts / max(t.measured.size, 1) for t in totals])
    centres = 10 ** ((ERROR_EDGES[1:] + ERROR_EDGES[:-1]) / 2)
    lines = [
        axes.plot(centres, share, color=f"C{index}", marker=marker, markevery=[share.argmax()])[0]
        for index, (share, marker) in enumerate(zip(shares, itertools.cycle(_MARKERS)))
    ]
    axes.set(xscale="log", ylim=(0, None), title="Error")
    axes.set(xlabel="|error| / root mean square of the array", ylabel="share of values")
    if (visible := centres[shares.max(axis=0) > shares.max() / 20]).size:
        # The room on the left is for the legend.
        axes.set_xlim(visible[0] / 10, visible[-1] * 3)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(lines, [_label(t.name) for t in totals], fontsize="small", loc="upper left")


def _sensitivity(axes: Axes, entries: Sequence[Entry], schemes: int) -> None:
    sqnr = np.array([entry.record["sqnr_db"] for entry in entries]).reshape(-1, schemes)
    if len(sqnr) == 1:
        labels, title = [entry.name for entry in entries], "Schemes"
        points = [(sqnr[:, index], np.array([index])) for index in range(schemes)]
    else:
        worst = np.argsort(sqnr.min(axis=1), kind="stable")[:_MOST_LAYERS]
        labels, title = [entries[row * schemes].path or "" for row in worst], "Most sensitive first"
        points = [(sqnr[worst, index], np.arange(len(worst))) for index in range(schemes)]
    for index, (point, marker) in enumerate(zip(points, itertools.cycle(_MARKERS))):
        axes.plot(*point, linestyle="", marker=marker, markersize=5, color=f"C{index}")
    axes.set_yticks(range(len(labels)), map(_label, labels), fontsize="small")
    exact = "; exact results are not drawn" if np.isposinf(sqnr).any() else ""
    axes.set(ylim=(len(labels) - 0.5, -0.5), title=title, xlabel=f"SQNR (dB){exact}")
    axes.grid(color="0.92")


def _label(name: str) -> str:
    name = "".join(character if character.isprintable() else "?" for character in name)
    if len(name) > _LONGEST_LABEL:
        name = "…" + name[1 - _LONGEST_LABEL :]
    # matplotlib reads text between dollar signs as mathematics.
    return name.replace("$", r"\$")
