"""`method="mse"` with data: each error counts by the mean square of its input."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._ops.calibrate.mse import least_error
from jaxquant._ops.convert.quantize import quantize
from jaxquant._ops.moves.concatenate import concatenate
from jaxquant._ptq.moments import Statistics
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, extents_of

# The searches hold some ten copies of what they work on.
_MOST_VALUES = 1 << 21
# The share of the mean that each input counts at least, since other data may well use it more.
_LEAST_IMPORTANCE = 0.01


def weighted_mse(weight: jax.Array, statistics: Statistics, scheme: Scheme) -> QArray:
    squares = statistics.diagonal
    importance = jnp.nan_to_num(squares / squares.mean() + _LEAST_IMPORTANCE)
    return by_rows(by_importance, weight, jnp.where(statistics.count, importance, 1), scheme)


@partial(jax.jit, static_argnums=2)
def by_importance(w: jax.Array, importance: jax.Array, scheme: Scheme) -> QArray:
    """Searches for the scales with the least squared error, weighted for each column."""
    return quantize(w, scheme, least_error(w, scheme, importance[None]))


def by_rows(method: Callable[..., QArray], w: jax.Array, cost: Any, scheme: Scheme) -> QArray:
    """Large matrices go in parts, if their rows share no parameter."""
    rows = max(_MOST_VALUES // w.shape[1], 1)
    if len(w) <= rows or extents_of(scheme, 2)[0] != 1 or scheme._has_two_levels:
        return method(w.astype(jnp.float32), cost, scheme)
    count = math.ceil(len(w) / rows)
    rows = math.ceil(len(w) / count)
    parts = []
    for start in range(0, len(w), rows):
        overlap = max(start + rows - len(w), 0)  # So that the last part has the same shape.
        part = lax.dynamic_slice_in_dim(w, start - overlap, rows).astype(jnp.float32)
        parts.append(jax.block_until_ready(method(part, cost, scheme)[overlap:]))
    return concatenate(parts)
