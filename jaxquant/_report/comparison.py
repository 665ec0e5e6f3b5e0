"""`Comparison`: what `compare` measured, as records and as a table."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxquant._arguments.paths import listed
from jaxquant._extras import needs_extra
from jaxquant._report.records import Channels, Layer, LayerRecord, Part
from jaxquant._report.tables import Table, Tabular, printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LAYERS = 12


class Comparison(Tabular):
    """Holds what `compare` measured, and shows as a table in a terminal and in a notebook.

    The layers' losses, `from_activations` and `unexplained` add up to `loss`.

    Attributes:
      loss, loss_name: The output's error over all the data, and `"kl"`, `"mse"`, or `"loss"` for a
        function.
      agreement: How often both models have the same top class. None unless under `"kl"`.
      from_activations: What quantized activations add to the loss of the weights alone.
      unexplained: What is left: terms of higher order, and rounding in the products.

    A record is a dict of Python values, for one matrix:

    - `layer`, `path`, `index`: Its name, the path of its array, and its place if that is a stack.
    - `scheme`, `size`, `bits_per_value`, `sqnr_db`: As in a `Report`.
    - `input_peak`: The root mean square of its largest input channel, over the median one's.
      NaN if it multiplies nothing, as with a table that is only looked up.
    - `loss`, `share`: Its part of the loss, and that over the whole. It is negative where its
      error cancels those of others.
    - `method`: `"gradient"`, or `"alone"` for the loss with only this matrix quantized.

    Example:
      >>> w = jnp.array([[1.0, 0.0], [0.375, 1.0]])
      >>> data = [(jnp.array([[1.0, 4.0]]),)]
      >>> jq.compare(lambda p, x: x @ p["w"], {"w": w}, {"w": jq.quantize(w, "int2", 1.0)}, data)
      layer           bits  SQNR dB  input peak   MSE   share
      w              12.00     11.8        1.6x  1.12  100.0%
      (unexplained)                               ...    0.0%
      (all)                                      1.12  100.0%
    """

    def __init__(
        self,
        _layers: Sequence[Layer],
        *,
        loss_name: str,
        loss: float,
        agreement: float | None,
        from_activations: float,
    ) -> None:
        self._layers = list(_layers)
        self.loss_name, self.loss, self.agreement = loss_name, loss, agreement
        self.from_activations = from_activations
        self.unexplained = loss - from_activations - sum(x.record["loss"] for x in _layers)

    @property
    def records(self) -> list[LayerRecord]:
        """A record for each matrix, in the order of the tree. Tied ones have one."""
        return [layer.record.copy() for layer in self._layers]

    def channels(self, layer: str | None = None) -> Channels:
        """Gives the sizes and the errors of a layer's input channels.

        A convolution has all its channels at one place in its window, then at the next, and so on.

        Args:
          layer: Its name, as in the records. The default is the worst one that has inputs.

        Returns:
          A dict of arrays with an entry for each channel:

          - `input_rms`: The root mean square of the float model's input.
          - `weight_error`: That of the error of the weights which the channel multiplies.
          - `output_error`: The square of their product, which is what the channel adds to the mean
            squared error of the layer's output, unless the errors of channels cancel.

        Example:
          >>> w, data = jnp.eye(2) * 0.75, [jnp.array([[1.0, 4.0]])]
          >>> found = jq.compare(lambda w, x: x @ w, w, jq.quantize(w, "int2", 1.0), data)
          >>> found.channels()["input_rms"].tolist()
          [1.0, 4.0]
        """
        chosen = self._with_channels(layer)
        if chosen is None or chosen.channels is None:
            raise ValueError("No layer multiplies the data, so none has input channels.")
        return copy.deepcopy(chosen.channels)

    def plot(self, layer: str | None = None, *, ax: Any = None) -> Figure:
        """Draws the largest parts of the loss, and the `channels` of a layer.

        It needs `jaxquant[plot]`.

        Args:
          layer: As for `channels`.
          ax: A matplotlib `Axes`, to draw only the shares in. Or a dict of them for any of the
            panels `"shares"`, `"inputs"` and `"errors"`.

        Returns:
          A matplotlib figure.

        Example:
          >>> w, data = jnp.eye(2) * 0.75, [jnp.array([[1.0, 4.0]])]
          >>> figure = jq.compare(lambda w, x: x @ w, w, jq.quantize(w, "int2", 1.0), data).plot()
        """
        with needs_extra("plot", "`Comparison.plot`"):
            from jaxquant._report.plots import draw_comparison

        return draw_comparison(
            self._parts(), self.loss_name, self.loss, self._with_channels(layer), ax
        )

    def _worst_first(self) -> list[Layer]:
        losses = np.array([layer.record["loss"] for layer in self._layers])
        order = np.argsort(-np.where(np.isnan(losses), np.inf, losses), kind="stable")
        return [self._layers[i] for i in order]

    def _with_channels(self, name: str | None) -> Layer | None:
        layers = {x.record["layer"]: x for x in self._worst_first() if x.channels is not None}
        if name is None:
            return next(iter(layers.values()), None)
        if name not in layers:
            raise ValueError(
                f"`layer` is {name!r}, but the layers with input channels are {listed(layers)}."
            )
        return layers[name]

    def _parts(self) -> list[Part]:
        parts = [Part(x.record["layer"], x.record["loss"], x.record) for x in self._worst_first()]
        if len(others := parts[_MOST_LAYERS:]) > 1:
            together = Part(f"({len(others)} others)", sum(part.loss for part in others))
            parts = [*parts[:_MOST_LAYERS], together]
        if self.from_activations:
            parts.append(Part("(activations)", self.from_activations))
        return [*parts, Part("(unexplained)", self.unexplained)]

    def _table(self) -> Table:
        rows = [
            [
                printable(name),
                *_cells(record),
                f"{loss:.3g}",
                f"{loss / self.loss:z.1%}" if 0 < abs(self.loss) < math.inf else "",
            ]
            for name, loss, record in [*self._parts(), Part("(all)", self.loss)]
        ]
        notes = []
        if self.agreement is not None:
            notes.append(f"The top class agrees in {self.agreement:.2%} of the outputs.")
        if alone := sum(layer.record["method"] == "alone" for layer in self._layers):
            notes.append(f"Measured alone, for lack of a gradient: {alone} of {len(self._layers)}.")
        header = ["layer", "bits", "SQNR dB", "input peak", self.loss_name.upper(), "share"]
        return Table(header, rows, 1, " ".join(notes))


def _cells(record: LayerRecord | None) -> list[str]:
    if record is None:
        return [""] * 3
    peak = "" if math.isnan(record["input_peak"]) else f"{record['input_peak']:.1f}x"
    return [f"{record['bits_per_value']:.2f}", f"{record['sqnr_db']:.1f}", peak]
