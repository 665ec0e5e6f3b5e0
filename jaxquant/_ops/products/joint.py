"""Several products with one float input, in as few calls as their weights' formats allow."""

from collections.abc import Sequence
from functools import partial

import jax

from jaxquant._ops.products.activations import Activations, rounded_input
from jaxquant._ops.products.contraction import Axes
from jaxquant._ops.products.derivatives import straight_through
from jaxquant._ops.products.planning import Options, Routed
from jaxquant._ops.products.weights import times_each, times_weights
from jaxquant._types.qarray import QArray


@partial(jax.jit, static_argnums=(1, 3, 4))
def contract_jointly(
    x: jax.Array,
    x_axes: Axes,
    weights: Sequence[QArray],
    axes: tuple[Axes, ...],
    options: Options,
    activations: Activations,
) -> list[Routed]:
    """What `contract` gives for each, if nothing is batched, sharded explicitly or rotated."""

    def in_floats(q_axes: Axes, x: jax.Array, q: QArray) -> jax.Array:
        return times_weights(x, x_axes, q, q_axes, options)[0]

    blocks, rounded = rounded_input(x, x_axes, activations)
    products = times_each(rounded, x_axes, weights, axes, options._replace(blocks=blocks))
    if activations.rule is None:
        return products
    return [
        (straight_through(partial(in_floats, q_axes), y, x, q), route)
        for (y, route), q, q_axes in zip(products, weights, axes, strict=True)
    ]
