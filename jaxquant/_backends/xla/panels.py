"""A large product on a CPU, a few outputs at a time, so that their floats stay in the cache."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._backends.xla.weights import Decoder

PANEL = 1 << 20  # Floats.


def by_panels(times: Callable[[Decoder], jax.Array], w: Decoder, width: int) -> jax.Array:
    """`times(w)`, for `width` along `w.output_axis` at a time."""
    length = w.shape[w.output_axis]
    count = length // width

    def panel(index: jax.Array) -> jax.Array:
        return times(w.outputs(index * width, width))

    y = lax.map(panel, jnp.arange(count, dtype=jnp.int32))
    y = lax.collapse(jnp.moveaxis(y, 0, -2), y.ndim - 2)
    if rest := length % width:
        y = jnp.concatenate([y, times(w.outputs(length - rest, rest))], -1)
    return y


def panel_width(w: Decoder, floats: int) -> int | None:
    """For a product that would store this many floats. None if one panel takes them all."""
    if floats <= 2 * PANEL or not w.free:
        return None
    length = w.shape[w.output_axis]
    # Whole blocks, and whole words.
    is_packed_along_it = w.output_axis == w.data.ndim - 1
    unit = math.lcm(w.block_along(w.output_axis), 32 if is_packed_along_it else 1)
    units = max(length * PANEL // floats // unit, 1)
    even = (n * unit for n in range(units, units // 2, -1) if length % (n * unit) == 0)
    width = next(even, units * unit)
    return width if 2 * width <= length else None
