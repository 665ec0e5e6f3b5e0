"""Products in which each batch of inputs picks its matrix."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._backends.plans.products import ProductPlan, Weights
from jaxquant._backends.xla.target import Target
from jaxquant._types.params import QParams

Product = Callable[..., tuple[jax.Array]]


def with_picks(product: Product) -> Product:
    def picking(
        target: Target,
        plan: ProductPlan,
        x: Any,
        x_params: QParams,
        data: Any,
        params: QParams,
        picks: Any,
    ) -> tuple[jax.Array]:
        def multiply(data: jax.Array, params: QParams) -> jax.Array:
            return product(target, plan, x, x_params, data, params)[0]

        return (by_picks(plan.weights, picks, multiply, data, params),)

    return picking


def by_picks(
    weights: Weights, picks: jax.Array | None, multiply: Callable[..., jax.Array], *stored: Any
) -> jax.Array:
    """`multiply(*stored)`, with the picked matrices of those arrays, which have the stored axes."""
    if picks is None:
        return multiply(*stored)
    ndim = jax.tree.leaves(stored)[0].ndim
    batch = weights.axes(ndim).batch

    def times(pick: Callable[[jax.Array], jax.Array]) -> jax.Array:
        return multiply(*jax.tree.map(lambda a: a if a.shape[batch[-1]] == 1 else pick(a), stored))

    if picks.shape[-1] <= weights.choices:
        indices = jnp.expand_dims(picks, [axis for axis in range(ndim) if axis not in batch])
        return times(lambda array: jnp.take_along_axis(array, indices, batch[-1], mode="clip"))

    # A copy for each pick would be larger than all the matrices.
    def times_matrix(index: Any) -> jax.Array:
        return times(lambda array: lax.dynamic_slice_in_dim(array, index, 1, batch[-1]))

    def step(y: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
        reaches = jnp.expand_dims(picks >= index, range(picks.ndim, y.ndim))
        return jnp.where(reaches, times_matrix(index), y), None

    return lax.scan(step, times_matrix(0), jnp.arange(1, weights.choices, dtype=picks.dtype))[0]
