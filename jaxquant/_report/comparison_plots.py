"""The figure of a comparison."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxquant._report.comparison import Channels, Layer, Part
from jaxquant._report.plots import label_of, percentages

_MOST_NAMED = 3
_OUTLIER = 5  # Times the median.


def draw(parts: Sequence[Part], loss_name: str, loss: float, layer: Layer | None) -> Figure:
    figure = plt.figure(figsize=(10, 4.8), layout="constrained")
    if layer is None or layer.channels is None:
        _shares(figure.subplots(), parts, loss_name, loss)
    else:
        places = figure.subplot_mosaic("si;se", width_ratios=[2, 3])
        _shares(places["s"], parts, loss_name, loss)
        _channels(places["i"], places["e"], layer.record["layer"], layer.channels)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _shares(axes: Axes, parts: Sequence[Part], loss_name: str, loss: float) -> None:
    shares = _over([part.loss for part in parts], loss)
    axes.barh(range(len(parts)), shares, color=["C0" if part.record else "0.65" for part in parts])
    axes.set_yticks(range(len(parts)), [label_of(part.name) for part in parts], fontsize="small")
    axes.axvline(0, color="0.2", lw=0.8)
    axes.set(ylim=(len(parts) - 0.5, -0.5), xlabel="share of the loss")
    axes.set_title(f"{loss_name.upper()} of the output: {loss:.3g}")
    axes.xaxis.set_major_formatter(percentages())


def _channels(upper: Axes, lower: Axes, name: str, channels: Channels) -> None:
    sizes, errors = channels["input_rms"], channels["output_error"]
    _spikes(upper, sizes, "C1")
    _spikes(lower, _over(errors, errors.sum()), "C3")
    upper.set(title=f"{label_of(name)}, by input channel", ylabel="root mean square\nof the input")
    lower.set(xlabel="input channel", ylabel="share of the layer's\nsquared error")
    lower.yaxis.set_major_formatter(percentages())
    lower.xaxis.set_major_locator(MaxNLocator(integer=True))
    upper.sharex(lower)


def _spikes(axes: Axes, heights: np.ndarray, color: str) -> None:
    """Lines keep their width however many there are, so that no outlier is too thin to see."""
    axes.vlines(range(len(heights)), 0, heights, color, lw=np.clip(200 / len(heights), 1, 12))
    limit = max(_OUTLIER * np.median(heights), heights.max() / 10)
    for channel in np.argsort(-heights)[:_MOST_NAMED]:
        if heights[channel] > limit:
            place = channel, heights[channel]
            axes.annotate(str(channel), place, (3, -3), textcoords="offset points", size="small")
    axes.set_ylim(0, None)


def _over(parts: Sequence[float] | np.ndarray, whole: float) -> np.ndarray:
    """Zeros if the whole is zero or not finite."""
    return np.asarray(parts) / whole if 0 < abs(whole) < np.inf else np.zeros(len(parts))
