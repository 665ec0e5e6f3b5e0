"""Primitives that place an array on devices, or run on its shards."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxquant._interpret.float_weight import Place
from jaxquant._interpret.interpreter import Site, call_rule, rule
from jaxquant._interpret.weight import Value, Weight, is_weight
from jaxquant._types.declined import DeclinedError
from jaxquant._types.qarray import QArray


def constrained(value: Value, sharding: Any) -> Value:
    if not isinstance(sharding, jax.NamedSharding):
        return value
    # A constraint on explicit axes would be an assertion.
    place: Any = jax.reshard if sharding.mesh.explicit_axes else lax.with_sharding_constraint
    return value.placed(place, sharding) if isinstance(value, Weight) else place(value, sharding)


@rule("sharding_constraint")
def _constraint(site: Site, w: Weight, *, sharding: Any, **_: Any) -> Value:
    return constrained(w, sharding)


@rule("reshard")
def _reshard(site: Site, w: Weight, *, dst_sharding: Any, **_: Any) -> Weight:
    return w.placed(jax.reshard, dst_sharding)


@rule("device_put")
def _device_put(site: Site, *values: Value, devices: Sequence[Any], **_: Any) -> list[Value]:
    def put(value: Value, device: Any) -> Value:
        if isinstance(value, Weight) and isinstance(device, jax.NamedSharding):
            return value.placed(jax.device_put, device)
        return jax.device_put(value, device)

    return list(map(put, values, devices))


@call_rule("shard_map")
def _shard_map(
    site: Site,
    *values: Value,
    jaxpr: Any,
    mesh: Any,
    in_specs: Sequence[jax.P],
    out_specs: Sequence[jax.P],
    newly_manual_axes: frozenset[Any],
    check_vma: bool,
) -> Sequence[jax.Array]:
    def specs_for(value: Value, spec: jax.P) -> Any:
        if not isinstance(value, Weight):
            return spec
        specs = jax.tree.map(lambda s: s.spec, value.shardings(jax.NamedSharding(mesh, spec)))
        _check_split_together(value.array, specs.array)
        return specs

    def shardable(value: Value, spec: jax.P) -> Value:
        """A weight that its shards would cut is dequantized, and the others stay packed."""
        if not isinstance(value, Weight):
            return value
        try:
            specs_for(value := value.gathered(), spec)
        except DeclinedError as reason:
            return site.dequantized(value, str(reason))
        return value

    def on_one_shard(place: Place, *values: Value) -> tuple[Any, ...]:
        results = dataclasses.replace(site.interpreter, place=place).evaluate(jaxpr, *values)
        reason = "it is a result of `shard_map`"
        return tuple(site.dequantized(y, reason) if is_weight(y) else y for y in results)

    values = tuple(map(shardable, values, in_specs))
    return jax.shard_map(
        on_one_shard,
        mesh=mesh,
        in_specs=(jax.P(), *map(specs_for, values, in_specs)),
        out_specs=tuple(out_specs),
        axis_names=newly_manual_axes,
        check_vma=check_vma,
    )(site.interpreter.place, *values)


def _check_split_together(q: QArray, specs: Any) -> None:
    """A shard that gets all the parameters along an axis cannot know which of them are its own."""
    for leaf, spec in zip(jax.tree.leaves(q), jax.tree.leaves(specs), strict=True):
        for length, own, of_data in zip(leaf.shape, spec, specs.data, strict=True):
            if length > 1 and own != of_data:
                raise DeclinedError("its shards are parts of different blocks")
