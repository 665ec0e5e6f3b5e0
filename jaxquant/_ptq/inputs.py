"""The handler that runs a model on floats, and shows the inputs of each labelled matrix."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._interpret.interpreter import Site
from jaxquant._interpret.labels import Labels, replicated
from jaxquant._interpret.passes import Pass
from jaxquant._interpret.patterns.matching import has_attention, with_attention
from jaxquant._interpret.product import Product
from jaxquant._interpret.tracked import values_of
from jaxquant._ops.products.contraction import lengths
from jaxquant._ptq.padding import KnowsPadding


class Seen(NamedTuple):
    """The inputs of one product: each of the matrices `numbers[b]` multiplies `rows[b]`."""

    numbers: np.ndarray
    rows: np.ndarray
    # Whether a row stands for the same thing in every run on this data, whatever the weights are.
    is_stable: bool


class Inputs(KnowsPadding):
    """Each product becomes a callback at the top level, where the program can be cut."""

    unrolls = True

    def __init__(self) -> None:
        super().__init__()
        self._shown: list[tuple[Any, ...]] = []
        # Layers then have equal equations, where each callback of its own would differ.
        self._show = jax.jit(self._call_back, static_argnames="is_stable")

    def equations(self, jaxpr: Any, within: Pass) -> Sequence[Any]:
        """Padding is followed through primitives alone."""
        is_plain = within is Pass.VALUES and self._mask is None
        return with_attention(jaxpr) if is_plain else super().equations(jaxpr, within)

    def enters(self, eqn: Any) -> bool:
        return has_attention(eqn) if self._mask is None else super().enters(eqn)

    def observed(self, site: Site, product: Product) -> jax.Array:
        labels = product.w.gathered().labels
        if labels and labels.spans_inputs(product.w_axes.contracting):
            x = replicated(self.without_padding(product))
            if site.name == "conv_general_dilated":
                self._show_convolution(x, product, labels, **site.eqn.params)
            elif product.group_sizes is not None:
                self._show_ragged(x, product, labels, replicated(product.group_sizes))
            else:
                self._show_dot(x, product, labels)
        return site.bind(*map(values_of, product.operands))[0]

    def take_seen(self) -> list[tuple[int, Seen]]:
        """What the products have shown since the last call, each with its shard."""
        jax.effects_barrier()
        shown, self._shown, seen = self._shown, [], []
        for arrays, is_stable in shown:
            # As a JAX array, `rows` would tie all that is fitted to it to the callback's device.
            shard, numbers, columns, rows = map(np.asarray, arrays)
            order = np.argsort(columns)
            if np.array_equal(columns[order], np.arange(rows.shape[-1])):
                rows = rows if (order == columns[order]).all() else rows.take(order, -1)
                seen.append((int(shard), Seen(numbers, rows, is_stable)))
        return seen

    def _show_dot(self, x: jax.Array, product: Product, labels: Labels) -> None:
        _, w, x_axes, w_axes, *_ = product
        in_x = dict(
            zip(w_axes.batch + w_axes.contracting, x_axes.batch + x_axes.contracting, strict=True)
        )
        inputs = [axis for axis in sorted(w_axes.contracting) if labels.column.shape[axis] > 1]
        # A sum over matrices, as over a token's experts, is one of several products.
        batch = [axis for axis in in_x if axis not in inputs]
        shape = [
            n if axis in batch else labels.matrix.shape[axis] for axis, n in enumerate(w.shape)
        ]
        numbers = jnp.moveaxis(jnp.broadcast_to(labels.matrix, shape), batch, range(len(batch)))
        rows = x.transpose(*(in_x[a] for a in batch), *x_axes.free, *(in_x[a] for a in inputs))
        count, width = math.prod(lengths(w.shape, batch)), math.prod(lengths(w.shape, inputs))
        rows = rows.reshape(count, -1, width)
        self._show(numbers.reshape(count, -1), _columns(labels, inputs), rows, is_stable=True)

    def _show_ragged(
        self, x: jax.Array, product: Product, labels: Labels, sizes: jax.Array
    ) -> None:
        _, _, x_axes, w_axes, *_ = product
        rows = x.transpose(*x_axes.batch, *x_axes.contracting)
        places = jnp.arange(len(rows), dtype=jnp.int32)
        experts = jnp.searchsorted(jnp.cumsum(sizes, dtype=jnp.int32), places, "right")
        rows = jnp.where((experts < len(sizes))[:, None, None], rows.reshape(len(rows), 1, -1), 0)
        numbers = jnp.moveaxis(labels.matrix, w_axes.batch[0], 0)
        numbers = numbers.reshape(len(numbers), -1).take(experts, 0, mode="clip")
        self._show(numbers, _columns(labels, w_axes.contracting), rows, is_stable=False)

    def _show_convolution(self, x: jax.Array, product: Product, labels: Labels, **how: Any) -> None:
        if how["batch_group_count"] > 1:
            return
        *taps, inputs = product.w_axes.contracting
        window, pixels = lengths(product.w.shape, taps), x.transpose(how["dimension_numbers"][0])
        geometry = (how[n] for n in ("window_strides", "padding", "lhs_dilation", "rhs_dilation"))
        patches = jnp.moveaxis(lax.conv_general_dilated_patches(pixels, window, *geometry), 1, -1)
        # Each group's patches count as more rows, as all filters are rounded for the same inputs.
        rows = patches.reshape(1, -1, product.w.shape[inputs] * math.prod(window))
        columns, is_stable = _columns(labels, [inputs, *taps]), how["feature_group_count"] == 1
        self._show(labels.matrix.reshape(1, -1), columns, rows, is_stable=is_stable)

    def _call_back(self, numbers: Any, columns: Any, rows: jax.Array, is_stable: bool) -> None:
        def keep(*arrays: Any) -> None:
            # To read them here would wait for a thread of JAX's, and this may be its only one.
            self._shown.append((arrays, is_stable))

        axes = jax.sharding.get_abstract_mesh().manual_axes
        jax.debug.callback(keep, lax.axis_index(axes) if axes else 0, numbers, columns, rows)


def _columns(labels: Labels, axes: Sequence[int]) -> jax.Array:
    """Which of the matrix's inputs each value along these axes is."""
    column = jnp.moveaxis(labels.column, axes, range(len(axes)))
    return column.reshape(math.prod(column.shape[: len(axes)]), -1)[:, 0]
