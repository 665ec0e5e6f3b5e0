"""Order statistics of each group's finite values, chosen as NumPy chooses them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.exact import float32
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._types.groups import Extents

_SIGN = np.uint32(1 << 31)
_LAST = np.uint32(0xFFFFFFFF)


def percentile_bounds(
    x: jax.Array, extents: Extents, percentile: float, symmetric: bool
) -> tuple[jax.Array, jax.Array]:
    """The elements at both ends of a float32 array's central range. NaN for a group with none."""
    blocks = Blocks(x.shape, extents)
    x = blocks.split(x, fill=np.nan)
    keys = float32.order_key(x)
    if symmetric:
        keys = jnp.maximum(keys, ~keys)
    finite = jnp.isfinite(x)
    keys = jnp.where(finite, keys.astype(jnp.uint32) ^ _SIGN, _LAST)
    axes = blocks.inner_axes
    last = jnp.sum(finite, axes, jnp.int32, keepdims=True) - 1
    size = int(np.prod([x.shape[axis] for axis in axes]))

    def element(rank: jax.Array) -> jax.Array:
        key = (_select(keys, rank, axes) ^ _SIGN).astype(jnp.int32)
        return blocks.per_group(jnp.where(last < 0, np.nan, float32.from_order_key(key)))

    high = element(last - _at(last, size, lambda n: n - np.ceil(n * (percentile / 100))))
    if symmetric:
        return high, high
    return element(_at(last, size, lambda n: np.floor(n * ((100 - percentile) / 100)))), high


def _at(n: jax.Array, size: int, staircase: Callable[[np.ndarray], np.ndarray]) -> jax.Array:
    """`staircase(n)` for a traced `n` under `size`, from the places at which it steps up.

    NumPy finds a rank in float64, which is not available at run time.
    """
    heights = np.arange(1, staircase(np.array(max(size - 1, 0))) + 1)
    before, steps = np.zeros_like(heights), np.full_like(heights, size)
    while (steps - before > 1).any():
        middle = (before + steps) // 2
        reached = staircase(middle) >= heights
        before, steps = np.where(reached, before, middle), np.where(reached, middle, steps)
    places = steps.astype(np.int32).reshape((1,) * n.ndim + (-1,))
    return jnp.sum(n[..., None] >= places, -1, jnp.int32)


def _select(keys: jax.Array, rank: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The key of that rank, found bit by bit. Unlike a sort, counting moves no data."""

    def try_bit(step: jax.Array, found: jax.Array) -> jax.Array:
        candidate = found | (_SIGN >> jnp.asarray(step, jnp.uint32))
        below = jnp.sum(keys < candidate, axes, jnp.int32, keepdims=True)
        return jnp.where(below <= rank, candidate, found)

    return lax.fori_loop(0, 32, try_bit, jnp.zeros_like(rank, jnp.uint32))
