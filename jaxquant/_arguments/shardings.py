"""Under explicit sharding and `shard_map`, an array's type says how it is split."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jaxquant._types.qarray import QArray


def spec_of(x: jax.Array | QArray) -> tuple[Any, ...]:
    """The mesh axes that split each axis of `x`. All are None unless it is sharded explicitly."""
    if isinstance(x, QArray):
        return tuple(spec_of(x.data)[axis] for axis in x._permutation)
    return tuple(jax.typeof(x).sharding.spec)


def split_leaves(*arrays: Any) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(arrays) if any(spec_of(leaf))]


def sharding_for(spec: Sequence[Any], *arrays: Any) -> jax.NamedSharding | None:
    """`spec` on the mesh of those `arrays` that are split, or None if none is."""
    split = split_leaves(*arrays)
    return jax.NamedSharding(jax.typeof(split[0]).sharding.mesh, jax.P(*spec)) if split else None


def with_automatic_axes(function: Callable[..., Any], shardings: Any, *arrays: Any) -> Any:
    """`function(*arrays)` with results of these `shardings`, and XLA left to cut all else."""
    mesh = jax.tree.leaves(shardings)[0].mesh if shardings else None
    if mesh is None or not mesh.explicit_axes:
        return function(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        axes = mesh.explicit_axes
        return jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)(*arrays)


def split_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """`x`, also split wherever `like`, of the same rank, is. Axes of length 1 stay whole."""
    spec = [
        own or (None if length == 1 else other)
        for own, other, length in zip(spec_of(x), spec_of(like), x.shape, strict=True)
    ]
    return x if tuple(spec) == spec_of(x) else jax.reshard(x, sharding_for(spec, like))


def whole_along(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    spec = tuple(None if axis in axes else own for axis, own in enumerate(spec_of(x)))
    return x if spec == spec_of(x) else jax.reshard(x, sharding_for(spec, x))


def as_varying_as(x: jax.Array, others: Any) -> jax.Array:
    """Under `shard_map`, `x` typed as differing between shards wherever one of `others` does."""

    def varying(array: jax.Array) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    missing = frozenset().union(*map(varying, jax.tree.leaves(others))) - varying(x)
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def is_reduced(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer):
        return bool(jax.typeof(x).sharding.spec.reduced or jax.typeof(x).manual_axis_type.reduced)
    sharding = getattr(x, "sharding", None)
    return isinstance(sharding, jax.NamedSharding) and bool(sharding.spec.reduced)


def without_reduced(x: Any) -> Any:
    """The same values, in a type that all of JAX's operations take. No data moves."""
    if not is_reduced(x):
        return x
    typed = jax.typeof(x)
    if (spec := typed.sharding.spec).reduced:
        x = jax.reshard(x, typed.sharding.update(spec=spec.update(reduced=frozenset())))
    manual = tuple(typed.manual_axis_type.reduced)
    return lax.pcast(x, manual, to="varying") if manual else x
