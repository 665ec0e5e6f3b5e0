"""Trellis codes to levels, and the search for the codes whose levels lie nearest to values."""

import math
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.xla.blocks import check_whole_shards
from jaxquant._backends.xla.target import Target
from jaxquant._types.formats import WORD, Trellis

# The search is in sixteenths of a level, up to this many levels: 32 squared errors fit in 31 bits.
_ONE, _FARTHEST = 16, 384
_UNREACHABLE = 1 << 31
# So many words are searched at a time. Those of a CPU stay in its cache.
_CHUNK_ON_A_CPU, _CHUNK = 1 << 10, 1 << 18


def trellis_levels(codes: jax.Array, format: Trellis) -> jax.Array:
    """In int8."""
    words = _as_words(codes)
    index = (words ^ (jnp.roll(words, 2, -1) & 1)).astype(jnp.int32)
    # Four entries to an int32, since XLA vectorizes shifts and no look-up.
    first, *others = np.array(format.table, np.int8).view("<i4")
    entries = first
    for i, four in enumerate(others, 1):
        entries = jnp.where(index >= 4 * i, four, entries)
    level = entries << (24 - 8 * (index & 3)) >> 24
    return _joined(jnp.where(jnp.roll(words, 1, -1) & 1, -level, level).astype(jnp.int8))


def best_codes(scaled: jax.Array, format: Trellis, target: Target) -> jax.Array:
    """The codes with the least squared error. The sums are integers, so any device finds them."""
    fixed = jnp.rint(jnp.clip(scaled, -_FARTHEST, _FARTHEST) * _ONE)
    words = _as_words(jnp.where(jnp.isnan(scaled), 0, fixed).astype(jnp.int16))
    count = math.prod(words.shape[:-1])
    chunk = _CHUNK_ON_A_CPU if target.platform == "cpu" else _CHUNK
    if not target.is_local or jax.export.is_symbolic_dim(count) or count <= chunk:
        return _joined(_search(words, format))
    chunks = jnp.pad(words.reshape(count, WORD), [(0, -count % chunk), (0, 0)])
    codes = lax.map(lambda words: _search(words, format), chunks.reshape(-1, chunk, WORD))
    return codes.reshape(-1, WORD)[:count].reshape(scaled.shape)


def _search(words: jax.Array, format: Trellis) -> jax.Array:
    # With the words last, each is one lane of a vector.
    values = jnp.moveaxis(words, -1, 0).astype(jnp.int32)
    halves = _ONE * np.array(format.table, np.int32).reshape(-1, 2).T  # Even and odd entries.

    def errors(sign: int, half: np.ndarray) -> jax.Array:
        return reduce(jnp.minimum, (jnp.abs(values - sign * entry) for entry in half)) ** 2

    costs = jnp.stack([errors(sign, half) for sign in (1, -1) for half in halves], 1)
    path = _best_path(costs.astype(jnp.uint32))
    places = np.arange(WORD, dtype=np.uint32).reshape(-1, *[1] * path.ndim)
    own, negates, flips = (path[None] >> (places - back) % WORD & 1 == 1 for back in range(3))
    signed = jnp.where(negates, -values, values)
    middles = (halves[:, 1:] + halves[:, :-1]) // 2
    rank = sum(
        (signed > jnp.where(own ^ flips, odd, even)).astype(jnp.uint8) for even, odd in middles.T
    )
    return jnp.moveaxis(2 * rank + own.astype(jnp.uint8), 0, -1)


def _best_path(costs: jax.Array) -> jax.Array:
    """The codes' lowest bits, as one uint32 for each word. Of equally good paths, the smallest.

    `costs` is (place, 2 * u[i-1] + (u[i] ^ u[i-2]), *words). A word must end in the state in which
    it starts, so Viterbi's algorithm runs from each state. A state is `2 * u[i-1] + u[i-2]`.
    """
    ones = [1] * (costs.ndim - 2)

    def step(carry: tuple[jax.Array, jax.Array], cost: jax.Array) -> Any:
        # Both are (state, first state, *words).
        totals, paths = carry
        new_totals, new_paths = [], []
        for own, last in np.ndindex(2, 2):
            zero, one = (totals[2 * last + b] + cost[2 * last + (own ^ b)][None] for b in (0, 1))
            path = jnp.where(one < zero, paths[2 * last + 1], paths[2 * last])
            new_totals.append(jnp.minimum(zero, one))
            new_paths.append(path >> 1 | np.uint32(own << 31))
        return (jnp.stack(new_totals), jnp.stack(new_paths)), None

    blank = jnp.stack([jnp.zeros_like(costs[0])] * 4)
    start = np.where(np.eye(4), 0, _UNREACHABLE).astype(np.uint32).reshape(4, 4, *ones)
    (totals, paths), _ = lax.scan(step, (blank + start, blank), costs)
    total, path = totals[0, 0], paths[0, 0]
    for state in 1, 2, 3:
        path = jnp.where(totals[state, state] < total, paths[state, state], path)
        total = jnp.minimum(totals[state, state], total)
    return path


def _as_words(array: jax.Array) -> jax.Array:
    count = array.shape[-1] // WORD
    check_whole_shards(array, array.ndim - 1, count, f"words of {WORD} trellis codes")
    return array.reshape(*array.shape[:-1], count, WORD)


def _joined(words: jax.Array) -> jax.Array:
    return lax.collapse(words, words.ndim - 2)
