"""Products in which each batch of inputs gathers its matrix from a stack."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._backends.plans.products import Weights


def gathering(
    weights: Weights, indices: jax.Array | None, multiply: Callable[..., jax.Array], *stored: Any
) -> jax.Array:
    """`multiply(*stored)`, on the indexed matrices of those arrays, which have the stored axes."""
    if indices is None:
        return multiply(*stored)
    ndim = jax.tree.leaves(stored)[0].ndim
    batch = weights.axes(ndim).batch

    def times(take: Callable[[jax.Array], jax.Array]) -> jax.Array:
        return multiply(*jax.tree.map(lambda a: a if a.shape[batch[-1]] == 1 else take(a), stored))

    if indices.shape[-1] <= weights.choices:
        along = jnp.expand_dims(indices, [axis for axis in range(ndim) if axis not in batch])
        return times(lambda array: jnp.take_along_axis(array, along, batch[-1], mode="clip"))

    # A copy for each index would be larger than all the matrices.
    def times_matrix(index: Any) -> jax.Array:
        return times(lambda array: lax.dynamic_slice_in_dim(array, index, 1, batch[-1]))

    def step(y: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
        reaches = jnp.expand_dims(indices >= index, range(indices.ndim, y.ndim))
        return jnp.where(reaches, times_matrix(index), y), None

    return lax.scan(step, times_matrix(0), jnp.arange(1, weights.choices, dtype=indices.dtype))[0]
