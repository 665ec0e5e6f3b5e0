"""Explicit sharding, under which an array's type says how it is split and must be kept right."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxquant._ops.contraction import Axes, lengths
from jaxquant._types.qarray import QArray


def spec_of(x: jax.Array | QArray) -> tuple[Any, ...]:
    """The mesh axes that split each axis of `x`. All are None unless it is sharded explicitly."""
    if isinstance(x, QArray):
        return lengths(spec_of(x.data), x._permutation)
    return tuple(jax.typeof(x).sharding.spec)


def split_leaves(*arrays: Any) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(arrays) if any(spec_of(leaf))]


def sharding_for(spec: Sequence[Any], *arrays: Any) -> jax.NamedSharding | None:
    """`spec` on the mesh of those `arrays` that are split, or None if none is."""
    split = split_leaves(*arrays)
    return jax.NamedSharding(jax.typeof(split[0]).sharding.mesh, jax.P(*spec)) if split else None


def split_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """`x`, also split wherever `like`, of the same rank, is. Axes of length 1 stay whole."""
    spec = [
        own or (None if length == 1 else other)
        for own, other, length in zip(spec_of(x), spec_of(like), x.shape, strict=True)
    ]
    return x if tuple(spec) == spec_of(x) else jax.reshard(x, sharding_for(spec, like))


def product_by_shards(
    product: Callable[..., jax.Array], a: Any, a_axes: Axes, b: Any, b_axes: Axes
) -> jax.Array | None:
    """`product(a, b)` on each shard, or None if shards would have to exchange anything."""
    a_batch, a_free, a_summed = (lengths(spec_of(a), axes) for axes in a_axes)
    b_batch, b_free, b_summed = (lengths(spec_of(b), axes) for axes in b_axes)
    spec = a_batch + a_free + b_free
    names = jax.tree.leaves(spec)
    if any(a_summed + b_summed) or a_batch != b_batch or not 0 < len(names) == len(set(names)):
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
