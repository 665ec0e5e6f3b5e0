"""A step's maximum, in a form that stays a maximum when derivatives are added up or averaged.

Maxima leave a step as a derivative, and those of micro-batches are combined linearly. So a window's
derivative holds three plain entries, and a vote whose weight doubles with each level of magnitude:

    | 1 | maximum | the window's maximum | 0 ... 2^level ... 0 |

One float spans too few levels, so each entry has its own run of them. Dividing by the first entry
gives means, whether the derivatives were summed or averaged. If the mean vote is that of the mean
maximum, all maxima were the same. Otherwise none of n votes can exceed n times the mean vote.
"""

import jax
import jax.numpy as jnp
from jax import lax

# All entries are this small, so that a gradient's norm or an optimizer's step ignores them.
_UNIT = 2.0**-50
_PLAIN, _LEVELS = 3, 60  # The plain entries, and the levels of each other one.
_SHORTEST = 8  # In a shorter window, the levels would be too far apart to be of use.
_DOUBLINGS = 8  # The bound holds for up to 2^8 micro-batches.
_NOISE = 2e-6  # What rounding moves a level by, as a share of all levels.


def vote(amax: jax.Array, past: jax.Array) -> jax.Array:
    """The derivative by a window `past`, in a step whose largest magnitude is `amax`."""
    if len(past) == 1:
        return amax[None]
    plain = jnp.stack([jnp.ones_like(amax), amax, past.max()])
    if len(past) < _SHORTEST:
        return jnp.pad(plain, (0, len(past)))[: len(past)] * _UNIT
    runs = len(past) - _PLAIN
    above = _share(amax, past.max()) * (runs * _LEVELS) - _run_ends(runs)
    is_own = (above > -_LEVELS) & (above <= 0)
    return jnp.concatenate([plain, jnp.where(is_own, jnp.exp2(above), 0)]) * _UNIT


@jax.jit
def largest(votes: jax.Array) -> jax.Array:
    """The maximum that the last axis stands for, a bound on it, or 0. That axis keeps length 1."""
    if votes.shape[-1] == 1:
        return votes
    means = votes / jnp.where(votes[..., :1] > 0, votes[..., :1], 1)
    amax, past = means[..., 1:2], means[..., 2:3]
    if votes.shape[-1] < _SHORTEST:
        return amax
    runs = votes.shape[-1] - _PLAIN
    ends = lax.broadcast_to_rank(_run_ends(runs), votes.ndim)
    share = jnp.max(jnp.log2(means[..., _PLAIN:]) + ends, -1, keepdims=True) / (runs * _LEVELS)
    bound = _magnitude(share + _DOUBLINGS / (runs * _LEVELS), past)
    are_same = jnp.abs(share - _share(amax, past)) < _NOISE
    return jnp.where(are_same, amax, jnp.clip(bound, amax, amax * 2**_DOUBLINGS))


def _run_ends(runs: int) -> jax.Array:
    return jnp.arange(1, runs + 1, dtype=jnp.float32) * _LEVELS


def _share(amax: jax.Array, past: jax.Array) -> jax.Array:
    """Its place among the levels, from 0 to 1."""
    centre, focus, width = _ladder(past)
    return jnp.clip((1 + jnp.arcsinh(jnp.log2(amax / centre) / focus) / width) / 2, 2**-20, 1)


def _magnitude(share: jax.Array, past: jax.Array) -> jax.Array:
    centre, focus, width = _ladder(past)
    return centre * jnp.exp2(focus * jnp.sinh((2 * share - 1) * width))


def _ladder(past: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Levels are densest within `focus` octaves of the centre, and reach 40 octaves each way."""
    focus = jnp.where(past > 0, jnp.float32(0.5), 16)
    return jnp.where(past > 0, past, 2.0**-8), focus, jnp.arcsinh(40 / focus)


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
