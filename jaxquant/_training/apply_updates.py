"""`apply_updates`."""

from __future__ import annotations

import itertools
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._arguments.rounding import check_key
from jaxquant._ops.convert.cast import cast
from jaxquant._training.amax_history import AmaxHistory


def apply_updates(params: Any, updates: Any, *, key: jax.Array) -> Any:
    """Adds updates to parameters, rounding stochastically where those are narrower than float32.

    NaN and overflow are as in `cast`. A bfloat16 weight ignores an update of less than 2^-9 of
    itself under nearest rounding. Here it moves by that much on average. Other parameters get the
    sum that `optax.apply_updates` gives.

    Args:
      params: A pytree of arrays. An `AmaxHistory` in it stays as it is.
      updates: A pytree of the same structure. Where it has None, the parameters stay as they are.
      key: A new random key at each step, and the same one on all replicas. Each leaf gets its own
        bits.

    Returns:
      The new parameters, in the dtypes of the old ones.

    Example:
      >>> weights = jnp.ones(100_000, jnp.bfloat16)
      >>> moved = jq.apply_updates(weights, jnp.full(100_000, 0.001), key=jax.random.key(0))
      >>> round(float(moved.mean(dtype=jnp.float32)), 4)
      1.001
    """
    check_key(key)
    streams = itertools.count()

    def add(update: Any, param: Any) -> Any:
        if param is None or update is None or isinstance(param, AmaxHistory):
            return param
        param, update = jnp.asarray(param), jnp.asarray(update)
        if not jnp.issubdtype(param.dtype, jnp.floating) or param.dtype.itemsize >= 4:
            with jax.numpy_dtype_promotion("standard"):
                return (param + update).astype(param.dtype)
        total = param.astype(jnp.float32) + update.astype(jnp.float32)
        own_key = jax.random.fold_in(key, next(streams))
        return cast(total, param.dtype, rounding="stochastic", key=own_key)

    return jax.tree.map(add, updates, params, is_leaf=lambda x: isinstance(x, AmaxHistory | None))
