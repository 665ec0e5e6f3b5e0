"""A step's maximum, in a form that stays a maximum when derivatives are added up or averaged.

Maxima leave a step as a derivative, and those of micro-batches are combined linearly. So a maximum
is cast as a vote `(weight, weight * maximum)`, whose weight doubles with each level of magnitude.
The ratio of any sum or mean of votes is then near the largest, and exact for a single one. One
float spans too few levels, so they are spread over pairs of the window's entries. The pair with
the largest ratio counts.
"""

import jax
import jax.numpy as jnp
from jax import lax

# Weights go from 2^-88 to 2^-48, so that a gradient's norm or an optimizer's step ignores them.
_LOWEST, _LEVELS = -88, 40
# Half of the levels lie within this many octaves of the window's maximum.
_FOCUS = 2


def vote(amax: jax.Array, past: jax.Array) -> jax.Array:
    """The derivative by a window `past`, in a step whose largest magnitude is `amax`."""
    if not (pairs := len(past) // 2):
        return amax[None]
    octaves = jnp.log2(jnp.maximum(amax, 2**-126)) - jnp.log2(reach(past, jnp.float32(1)))
    share = (1 + octaves / (jnp.abs(octaves) + _FOCUS)) / 2
    pair, level = jnp.divmod((share * (pairs * _LEVELS)).astype(jnp.int32), _LEVELS)
    power = lax.bitcast_convert_type((127 + _LOWEST + level) << 23, jnp.float32)
    weights = jnp.where(jnp.arange(pairs, dtype=jnp.int32) == pair, power, 0)
    return jnp.pad(jnp.concatenate([weights, weights * amax]), (0, len(past) % 2))


def largest(votes: jax.Array) -> jax.Array:
    """The maximum that the votes along the last axis stand for, or 0. That axis keeps length 1."""
    if not (pairs := votes.shape[-1] // 2):
        return votes
    weights, sums = votes[..., :pairs], votes[..., pairs : 2 * pairs]
    return jnp.max(sums / jnp.where(weights > 0, weights, 1), -1, keepdims=True)


def reach(past: jax.Array, default: jax.Array) -> jax.Array:
    """The window's maximum. The first step has no past."""
    return jnp.where(past.max() > 0, past.max(), default)


def over_shards_and_examples(amax: jax.Array, past: jax.Array) -> jax.Array:
    """The exact maximum over all that JAX runs side by side under the same window."""
    own, shared = (jax.typeof(x).manual_axis_type.varying for x in (amax, past))
    axes = tuple(sorted(own - shared, key=str))
    return _over_examples(lax.pmax(amax, axes) if axes else amax, past)


@jax.custom_batching.custom_vmap
def _over_examples(amax: jax.Array, past: jax.Array) -> jax.Array:
    return amax


@_over_examples.def_vmap
def _(size: int, is_mapped: list[bool], amax: jax.Array, past: jax.Array) -> tuple[jax.Array, bool]:
    is_own = is_mapped[0] and is_mapped[1]
    return _over_examples(amax.max(0) if is_mapped[0] and not is_own else amax, past), is_own
