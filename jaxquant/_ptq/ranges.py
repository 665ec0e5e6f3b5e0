"""Static ranges for the inputs of products, from runs on data."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._interpret.fused import Fused, has_float_input, in_stored_basis
from jaxquant._interpret.interpreter import Site
from jaxquant._interpret.product import Product
from jaxquant._ptq.batches import Batch
from jaxquant._ptq.matrices import Roles, numbered
from jaxquant._ptq.model import Model
from jaxquant._ptq.padding import KnowsPadding
from jaxquant._types.qarray import QArray, with_activations, without_activations
from jaxquant._types.scheme import Scheme


class _Extremes(KnowsPadding):
    """Runs the quantized model with float inputs, and notes their finite extremes."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[Any, ...]] = []

    def observed(self, site: Site, product: Product) -> jax.Array:
        if not (labels := product.w.labels):
            return Fused().product(site, product)
        _, w, _, w_axes, *_ = stored = in_stored_basis(site, product)
        if labels.spans_inputs(w.in_array(w_axes.contracting)) and has_float_input(site, product):
            x = in_stored_basis(site, product._replace(x=self.without_padding(product))).x
            x = jnp.asarray(x, jnp.float32)
            x = jnp.where(jnp.isfinite(x), x, 0)
            found = w.for_layer(labels.matrix, 0), x.min(initial=0), x.max(initial=0)
            jax.debug.callback(lambda *found: self.seen.append(jax.device_get(found)), *found)
        return Fused().product(
            site, stored._replace(w=w.replace(array=without_activations(w.array)))
        )


def with_static_ranges(
    model: Model,
    weights: Mapping[int, QArray],
    roles: Mapping[int, Roles],
    scheme: Scheme,
    batches: Iterable[Batch],
) -> dict[int, QArray]:
    """Gives a range to each matrix of the weights in `roles`."""
    labels, handler = numbered(weights, roles), _Extremes()
    lows, highs = np.full((2, sum(own.matrix.size for own in labels.values())), np.nan, np.float32)

    @jax.jit
    def run(leaves: Mapping[int, Any], batch: Batch) -> None:
        with handler.masking(batch.mask, leaves):
            model.run(leaves, batch, handler, labels)

    leaves = {**model.read_all_but(weights), **model.packed, **weights}
    for batch in batches:
        run(leaves, batch)
        jax.effects_barrier()
        for numbers, low, high in model.seen_by_all(handler.seen):
            np.fmin.at(lows, numbers, low)
            np.fmax.at(highs, numbers, high)
        handler.seen.clear()
    only_zeros = lows == highs
    lows[only_zeros] = highs[only_zeros] = np.nan

    def ranged(key: int) -> QArray:
        numbers = np.asarray(labels[key].matrix).transpose(roles[key].order)
        low, high = lows[numbers], highs[numbers]
        if (unseen := np.isnan(low)).all():
            return with_activations(weights[key], scheme)  # Its range is then found at each call.
        low[unseen], high[unseen] = np.nanmin(low), np.nanmax(high)
        return with_activations(weights[key], scheme, jnp.asarray(low), jnp.asarray(high))

    return {key: ranged(key) for key in roles}


def bytes_of_ranges(model: Model, roles: Mapping[int, Roles]) -> int:
    return 8 * sum(math.prod(r.as_matrices(model.array(k).shape)[:-2]) for k, r in roles.items())
