"""A large product on a CPU, a panel of weights at a time, whose floats stay in the cache."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._backends.xla.weights import Decoder

PANEL = 1 << 20  # Floats.


def by_outputs(times: Callable[[Decoder], jax.Array], w: Decoder, floats: int = 0) -> jax.Array:
    """`times(w)`, which would store that many floats, by default one for each weight."""
    if not (cut := _cut(w, w.free, floats or math.prod(w.shape))):
        return times(w)
    axis, width = cut
    count, rest = divmod(w.shape[axis], width)
    y = lax.map(lambda start: times(w.part(axis, start, width)), _starts(count, width))
    y = lax.collapse(jnp.moveaxis(y, 0, -2), y.ndim - 2)
    return jnp.concatenate([y, times(w.part(axis, count * width, rest))], -1) if rest else y


def by_inputs(
    times: Callable[[jax.Array, Decoder], jax.Array], x: jax.Array, w: Decoder, floats: int
) -> jax.Array:
    """The same for `times(x, w)`, in panels of K."""
    if not (cut := _cut(w, w.contracting, floats)):
        return times(x, w)
    axis, width = cut
    (count, rest), stride = divmod(w.shape[axis], width), x.shape[-1] // w.shape[axis]

    def inputs(start: jax.Array | int, width: int) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, start * stride, width * stride, x.ndim - 1)

    def step(arrays: Any, start: jax.Array) -> tuple[Any, jax.Array]:
        # The step before has copied the panel. XLA would fuse a slice, and then not vectorize.
        y = times(inputs(start, width), replace(first, data=arrays[0], params=arrays[1]))
        following = w.part(axis, start + width, width)
        return (following.data, following.params), y

    first = w.part(axis, 0, width)
    y = lax.scan(step, (first.data, first.params), _starts(count, width))[1].sum(0)
    end = count * width
    return y + times(inputs(end, rest), w.part(axis, end, rest)) if rest else y


def _starts(count: int, width: int) -> jax.Array:
    return jnp.arange(count, dtype=jnp.int32) * width


def _cut(w: Decoder, axes: tuple[int, ...], floats: int) -> tuple[int, int] | None:
    """The outermost of these axes that has any length, and a panel's width along it."""
    if not w.target.is_one_cpu or not w.is_large or floats <= 2 * PANEL:
        return None
    if (axis := next((axis for axis in axes if w.shape[axis] > 1), None)) is None:
        return None
    # Whole blocks and whole words.
    length, unit = w.shape[axis], math.lcm(w.block_along(axis), 32)
    units = max(length * PANEL // floats // unit, 1)
    even = (n * unit for n in range(units, units // 2, -1) if length % (n * unit) == 0)
    width = next(even, units * unit)
    return (axis, width) if 2 * width <= length else None
