"""The round trip through a table that is being learned, and so cannot be a static `Codebook`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._arguments.shardings import sharding_for, spec_of
from jaxquant._backends.exact import float32
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._ops.convert.arithmetic import exact_product, exact_sum, straight_through
from jaxquant._ops.convert.decode import plain_params
from jaxquant._ops.convert.floats import to_float
from jaxquant._ops.convert.parameters import rounded_params
from jaxquant._types.params import QParams
from jaxquant._types.scheme import Scheme, extents_of


def looked_up(table: jax.Array, indices: jax.Array) -> jax.Array:
    return table.at[indices].get(mode="clip", out_sharding=sharding_for(spec_of(indices), indices))


def increasing(table: jax.Array) -> jax.Array:
    """The entries as a `Codebook` takes them: sorted, with repeats one float apart and no -0."""
    keys = float32.order_key(lax.stop_gradient(table))
    order, places = jnp.argsort(keys), jnp.arange(len(table), dtype=jnp.int32)
    keys = keys[order] + (keys[order] < 0).astype(jnp.int32)
    keys = lax.cummax(keys - places) + places
    return straight_through(
        float32.from_order_key(keys - (keys < 0).astype(jnp.int32)), table[order]
    )


def through_table(
    x: jax.Array, table: jax.Array, params: QParams, scheme: Scheme, estimator: Any = "clipped"
) -> tuple[jax.Array, jax.Array]:
    """The codes of `x`, and the float32 values that `dequantize` gives for them. NaN stays.

    The derivatives are those of `fake_quantize`. Each entry gets those of the values that take it.
    """
    x, blocks = to_float(x), Blocks(x.shape, extents_of(scheme, x.ndim))
    stored = plain_params(rounded_params(lax.stop_gradient(params), scheme), scheme)
    stored = jax.tree.map(straight_through, jax.tree.map(to_float, stored), params)
    scale, offset = blocks.split(stored.scale), blocks.split(stored.zero_point)
    moved = blocks.split(x) if offset is None else exact_sum(blocks.split(x), -offset)

    # Nothing here can fuse into an FMA. The barrier keeps XLA from inverting constant scales.
    entries, divisor = lax.optimization_barrier(lax.stop_gradient((table, scale)))
    scaled = jnp.where(divisor == 0, 0, lax.stop_gradient(moved) / divisor)
    edges = (entries[:-1] + entries[1:]) / 2
    codes = jnp.searchsorted(edges, scaled, method="compare_all" if len(table) <= 16 else "scan")
    ends = 1.5 * entries[0] - entries[1] / 2, 1.5 * entries[-1] - entries[-2] / 2
    inside = (ends[0] <= scaled) & (scaled <= ends[1])

    values = exact_product(looked_up(table, codes), scale)
    values = straight_through(values, values + jnp.where(inside, moved - scaled * scale, 0))
    if callable(estimator):
        slope = jnp.broadcast_to(
            jnp.float32(estimator(*map(blocks.join, (scaled, inside)))), x.shape
        )
        more = lax.stop_gradient(blocks.split(slope) - inside.astype(jnp.float32))
        values = straight_through(values, values + more * blocks.split(x))
    values = blocks.join(values if offset is None else exact_sum(values, offset))
    return blocks.join(codes), jnp.where(jnp.isnan(x), x, values)
