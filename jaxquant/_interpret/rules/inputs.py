"""What each kind of product multiplies a weight by, as rows, for `Settings.observe`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._arguments.shardings import sharding_for
from jaxquant._interpret.interpreter import Site
from jaxquant._interpret.weight import Value, Weight, long_axes
from jaxquant._ops.products.contraction import Axes, lengths
from jaxquant._ops.products.convolve import Convolution
from jaxquant._types.with_activations import QArrayWithActivations


def observed(site: Site, show: Callable[..., None], *operands: Any) -> jax.Array:
    """The primitive's own result on floats, after `show(observe)`."""
    show(site.interpreter.settings.observe)
    return site.bind(*map(_values, operands))[0]


def show_product(x: Value, x_axes: Axes, w: Weight, w_axes: Axes, observe: Any) -> None:
    # A sum over picked matrices, as over a token's experts, is one of several products.
    pairs = dict(zip(w_axes.summed, x_axes.summed, strict=True))
    picked = [axis for axis in w_axes.summed if axis in w.row_axes]
    numbers, summed = _numbers(w, [axis for axis in w_axes.summed if axis not in picked])
    if numbers is None:
        return
    batch, x_batch = [*w_axes.batch, *picked], [*x_axes.batch, *map(pairs.__getitem__, picked)]
    shape = [n if axis in batch else numbers.shape[axis] for axis, n in enumerate(w.shape)]
    numbers = jnp.moveaxis(jnp.broadcast_to(numbers, shape), batch, range(len(batch)))
    rows = _whole(_values(x)).transpose(*x_batch, *x_axes.free, *map(pairs.__getitem__, summed))
    count, width = math.prod(lengths(w.shape, batch)), math.prod(lengths(w.shape, summed))
    observe(numbers.reshape(count, -1), rows.reshape(count, -1, width), True)


def show_ragged(
    x: Value, x_axes: Axes, w: Weight, w_axes: Axes, sizes: jax.Array, observe: Any
) -> None:
    numbers, summed = _numbers(w, w_axes.summed)
    if numbers is None:
        return
    pairs = dict(zip(w_axes.summed, x_axes.summed, strict=True))
    rows = _whole(_values(x)).transpose(*x_axes.batch, *map(pairs.__getitem__, summed))
    numbers = jnp.moveaxis(numbers, w_axes.batch[0], 0)
    places = jnp.arange(len(rows), dtype=jnp.int32)
    picks = jnp.searchsorted(jnp.cumsum(_whole(sizes), dtype=jnp.int32), places, "right")
    rows = jnp.where((picks < len(sizes))[:, None, None], rows.reshape(len(rows), 1, -1), 0)
    observe(numbers.reshape(len(numbers), -1).take(picks, 0, mode="clip"), rows, False)


def show_convolution(x: Value, w: Weight, how: Convolution, observe: Any) -> None:
    (images, channels, *spatial), (_, inputs, *taps), _ = how.dimension_numbers
    numbers, summed = _numbers(w, [*taps, inputs])
    if numbers is None or how.batch_group_count > 1:
        return
    window, groups = lengths(w.shape, taps), how.feature_group_count
    pixels = _whole(_values(x)).transpose(images, channels, *spatial)
    patches = lax.conv_general_dilated_patches(pixels, window, *how[:4])
    # Each group's patches count as more rows, as all filters are rounded for the same inputs.
    patches = jnp.moveaxis(patches, 1, -1).reshape(-1, w.shape[inputs], *window)
    rows = patches.transpose(0, *(1 + [inputs, *taps].index(axis) for axis in summed))
    observe(numbers.reshape(1, -1), rows.reshape(1, len(rows), -1), groups == 1)


def _numbers(w: Weight, summed: Sequence[int]) -> tuple[jax.Array | None, list[int]]:
    """Which matrix each value is from, and `summed` in the order of that matrix's columns.

    The numbers are None if the product sums other axes than the matrices' inputs.
    """
    q = w.gathered().array
    stored = sorted(long_axes(q.shape), key=q._permutation.__getitem__)
    order = sorted(summed, key=q._permutation.__getitem__)
    long = [axis for axis in order if axis in stored]
    if not (isinstance(q, QArrayWithActivations) and long and stored[-len(long) :] == long):
        return None, order
    assert q.input_low is not None
    return _whole(q.input_low).transpose(q._permutation), order


def _whole(x: jax.Array) -> jax.Array:
    """Explicit sharding would refuse to join the axes of shards. The observer gets all anyway."""
    sharding = sharding_for((), x)
    return x if sharding is None else jax.reshard(x, sharding)


def _values(value: Any) -> jax.Array:
    return value.values() if isinstance(value, Weight) else jnp.asarray(value)
