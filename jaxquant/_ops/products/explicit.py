"""Products of explicitly sharded operands, which are run a shard at a time."""

from collections.abc import Callable
from typing import Any

import jax

from jaxquant._arguments.shardings import sharding_for, spec_of, split_like, with_automatic_axes
from jaxquant._ops.products.contraction import Axes, lengths
from jaxquant._ops.products.planning import Routed
from jaxquant._ops.products.unfused import dequantizing
from jaxquant._types.qarray import QArray


def product_by_shards(
    product: Callable[..., Routed], a: Any, a_axes: Axes, b: Any, b_axes: Axes
) -> Routed | None:
    """`product(a, b)` on each shard, or None if shards would have to exchange anything."""
    a_batch, a_free, a_contracting = (lengths(spec_of(a), axes) for axes in a_axes)
    b_batch, b_free, b_contracting = (lengths(spec_of(b), axes) for axes in b_axes)
    spec = a_batch + a_free + b_free
    names = jax.tree.leaves(spec)
    if (
        any(a_contracting + b_contracting)
        or a_batch != b_batch
        or not 0 < len(names) == len(set(names))
    ):
        return None

    def aligned(x: Any) -> Any:
        return (
            jax.tree.map(lambda leaf: split_like(leaf, x.data), x) if isinstance(x, QArray) else x
        )

    a, b = aligned(a), aligned(b)
    sharding = sharding_for(spec, a, b)
    assert sharding is not None
    return jax.shard_map(
        product,
        mesh=sharding.mesh,
        in_specs=jax.tree.map(lambda leaf: jax.P(*spec_of(leaf)), (a, b)),
        out_specs=sharding.spec,
        axis_names=set(sharding.mesh.explicit_axes),
    )(a, b)


def automatically(
    name: str, product: Callable[..., Routed], dense: Callable[..., jax.Array], *operands: Any
) -> Routed:
    """`product`, for which XLA chooses how to cut the operands. Its type is that of `dense`."""
    (result,) = jax.make_jaxpr(dense)(*operands).out_avals
    sharding = result.sharding
    if sharding.spec.unreduced or sharding.spec.reduced:
        reason = "its `out_sharding` is reduced or unreduced"
        return dequantizing(name, reason, lambda: dense(*operands))
    return with_automatic_axes(product, sharding, *operands)
