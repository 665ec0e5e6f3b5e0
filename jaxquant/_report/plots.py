"""The figures of a `Report` and of a `Comparison`. Only this file imports matplotlib."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from jaxquant._arguments.paths import listed
from jaxquant._report.measure import ERROR_EDGES, Grid, grid_of
from jaxquant._report.records import Channels, Entry, Layer, Part

_COLUMNS = 3
_MOST_LAYERS = 12
_MOST_GRID_LINES = 32
_LONGEST_LABEL = 44
_MARKERS = "osD^vP"
_MOST_NAMED = 3
_OUTLIER = 5  # Times the median.


def draw_report(entries: Sequence[Entry], totals: Sequence[Entry], ax: Any) -> Figure:
    """`entries` holds, for one array after another, an entry for each of the `totals`."""
    panels: dict[str, Callable[[Axes], None]] = {
        "sqnr": partial(_sqnr, entries=entries, schemes=len(totals)),
        "errors": partial(_errors, totals=totals),
    }
    for index, total in enumerate(totals):
        panels[f"values of {total.name}"] = partial(_values, total=total, color=f"C{index}")
    return _draw(panels, _report_axes(list(panels)[2:]) if ax is None else ax)


def _draw(panels: Mapping[str, Callable[[Axes], None]], ax: Any) -> Figure:
    """One `Axes` gets the first panel."""
    places = dict(ax) if isinstance(ax, Mapping) else {next(iter(panels)): ax}
    if not (places and all(isinstance(axes, Axes) for axes in places.values())):
        raise TypeError(f"`ax` must be a matplotlib Axes, or a dict of them, but is {ax!r}.")
    if unknown := [name for name in places if name not in panels]:
        raise ValueError(f"`ax` has the key {unknown[0]!r}, but the panels are {listed(panels)}.")
    for name, axes in places.items():
        panels[name](axes)
        axes.spines[["top", "right"]].set_visible(False)
    return axes.figure.figure  # That of a subfigure too.


def _report_axes(grids: Sequence[str]) -> dict[str, Axes]:
    columns = min(len(grids), _COLUMNS)
    rows = math.ceil(len(grids) / columns)
    heights = [2.1 * rows, 3.5]
    figure = plt.figure(figsize=(10, sum(heights)), layout="constrained")
    upper, lower = figure.subfigures(2, 1, height_ratios=heights, squeeze=False).flat
    upper.suptitle("Values over the grid, in units of their scale")
    places = {name: upper.add_subplot(rows, columns, i + 1) for i, name in enumerate(grids)}
    return places | lower.subplot_mosaic([["errors", "sqnr"]])


def _values(axes: Axes, total: Entry, color: str) -> None:
    grid, counts = grid_of(total.scheme._code_format), total.measured.value_counts
    if grid.smallest_normal is not None:
        _use_log_axis(axes, grid, grid.smallest_normal)
    axes.stairs(counts / max(counts.sum(), 1), grid.edges, fill=True, color=color, alpha=0.75)
    if grid.values is not None:
        _grid_lines(axes, grid.values)
    for outside in (grid.edges[0], grid.low), (grid.high, grid.edges[-1]):
        axes.axvspan(*outside, color="0.93", zorder=0)
    axes.set(xlim=(grid.edges[0], grid.edges[-1]), ylim=(0, None), yticks=[])
    axes.spines["left"].set_visible(False)
    axes.set_title(_label_of(total.name), fontsize="medium")


def _grid_lines(axes: Axes, values: np.ndarray) -> None:
    """Too many would run together, so a fine grid shows every nth, counted from zero."""
    values = np.unique(values)
    step = 1 << ((values.size - 1) // _MOST_GRID_LINES).bit_length()
    lines = values[np.abs(values).argmin() % step :: step]
    width = 0.6 if lines.size <= 16 else 0.3
    axes.vlines(lines, 0, 1, "0.2", lw=width, transform=axes.get_xaxis_transform())
    if step > 1:
        axes.set_xlabel(f"lines are {step} codes apart", fontsize="small", color="0.4")


def _use_log_axis(axes: Axes, grid: Grid, smallest_normal: float) -> None:
    # With this `linscale` the slope has no jump, as in `Grid.positions`.
    axes.set_xscale("symlog", base=math.e, linthresh=smallest_normal, linscale=1 - 1 / math.e)
    halfway = smallest_normal * math.exp(grid.positions(grid.high) / 2 - 1)
    middle = 2.0 ** round(math.log2(halfway))
    ticks = [-grid.high, -middle, 0, middle, grid.high]
    texts = [format(tick, "g" if 0.01 < abs(tick) < 1e5 else ".2g") for tick in ticks]
    axes.set_xticks(ticks, [text.replace("-", "\N{MINUS SIGN}") for text in texts])
    axes.minorticks_off()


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
    axes.yaxis.set_major_formatter(_percentages())
    axes.legend(lines, [_label_of(t.name) for t in totals], fontsize="small", loc="upper left")


def _sqnr(axes: Axes, entries: Sequence[Entry], schemes: int) -> None:
    sqnr = np.array([entry.record["sqnr_db"] for entry in entries]).reshape(-1, schemes)
    if len(sqnr) == 1:
        labels, title = [entry.name for entry in entries], "Schemes"
        points = [(sqnr[:, index], np.array([index])) for index in range(schemes)]
    else:
        worst = np.argsort(sqnr.min(axis=1), kind="stable")[:_MOST_LAYERS]
        labels = [entries[row * schemes].path or "" for row in worst]
        title = "Largest weight error first\n(jaxquant.compare ranks by harm)"
        points = [(sqnr[worst, index], np.arange(len(worst))) for index in range(schemes)]
    for index, (point, marker) in enumerate(zip(points, itertools.cycle(_MARKERS))):
        axes.plot(*point, linestyle="", marker=marker, markersize=5, color=f"C{index}")
    axes.set_yticks(range(len(labels)), map(_label_of, labels), fontsize="small")
    exact = "; exact results are not drawn" if np.isposinf(sqnr).any() else ""
    axes.set(ylim=(len(labels) - 0.5, -0.5), title=title, xlabel=f"SQNR (dB){exact}")
    axes.grid(color="0.92")


def draw_comparison(
    parts: Sequence[Part], loss_name: str, loss: float, layer: Layer | None, ax: Any
) -> Figure:
    panels = {"shares": partial(_shares, parts=parts, loss_name=loss_name, loss=loss)}
    mosaic: Any = [["shares"]]
    if layer is not None and layer.channels is not None:
        panels["inputs"] = partial(_inputs, name=layer.record["layer"], channels=layer.channels)
        panels["errors"] = partial(_output_errors, channels=layer.channels)
        mosaic = [["shares", "inputs"], ["shares", "errors"]]
    if ax is None:
        figure = plt.figure(figsize=(10, 4.8), layout="constrained")
        ax = figure.subplot_mosaic(mosaic, width_ratios=[2, 3][: len(mosaic)])
        if "inputs" in ax:
            ax["inputs"].sharex(ax["errors"])
    return _draw(panels, ax)


def _shares(axes: Axes, parts: Sequence[Part], loss_name: str, loss: float) -> None:
    shares = _over([part.loss for part in parts], loss)
    axes.barh(range(len(parts)), shares, color=["C0" if part.record else "0.65" for part in parts])
    axes.set_yticks(range(len(parts)), [_label_of(part.name) for part in parts], fontsize="small")
    axes.axvline(0, color="0.2", lw=0.8)
    axes.set(ylim=(len(parts) - 0.5, -0.5), xlabel="share of the loss")
    axes.set_title(f"{loss_name.upper()} of the output: {loss:.3g}")
    axes.xaxis.set_major_formatter(_percentages())


def _inputs(axes: Axes, name: str, channels: Channels) -> None:
    _spikes(axes, channels["input_rms"], "C1")
    axes.set(title=f"{_label_of(name)}, by input channel", ylabel="root mean square\nof the input")


def _output_errors(axes: Axes, channels: Channels) -> None:
    errors = channels["output_error"]
    _spikes(axes, _over(errors, errors.sum()), "C3")
    axes.set(xlabel="input channel", ylabel="share of the layer's\nsquared error")
    axes.yaxis.set_major_formatter(_percentages())


def _spikes(axes: Axes, heights: np.ndarray, color: str) -> None:
    """Lines keep their width however many there are, so that no outlier is too thin to see."""
    axes.vlines(range(len(heights)), 0, heights, color, lw=np.clip(200 / len(heights), 1, 12))
    limit = max(_OUTLIER * np.median(heights), heights.max() / 10)
    for channel in np.argsort(-heights)[:_MOST_NAMED]:
        if heights[channel] > limit:
            place = channel, heights[channel]
            axes.annotate(str(channel), place, (3, -3), textcoords="offset points", size="small")
    axes.set_ylim(0, None)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _over(parts: Sequence[float] | np.ndarray, whole: float) -> np.ndarray:
    """Zeros if the whole is zero or not finite."""
    return np.asarray(parts) / whole if 0 < abs(whole) < np.inf else np.zeros(len(parts))


def _percentages() -> FuncFormatter:
    """Each tick gets the decimals that it needs."""
    return FuncFormatter(lambda share, _: f"{round(100 * share, 9) + 0:g}%")


def _label_of(name: str) -> str:
    name = "".join(character if character.isprintable() else "?" for character in name)
    if len(name) > _LONGEST_LABEL:
        name = "…" + name[1 - _LONGEST_LABEL :]
    # matplotlib reads text between dollar signs as mathematics.
    return name.replace("$", r"\$")
