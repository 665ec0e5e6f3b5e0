"""Primitives that place an array on devices, or run on its shards."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from jaxquant._interpret.interpreter import Site, call_rule, rule
from jaxquant._interpret.weight import Value, Weight
from jaxquant._views.partition_specs import partition_specs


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
        shardings = partition_specs(value.array, jax.NamedSharding(mesh, spec))
        specs = jax.tree.map(lambda s: s.spec, shardings)
        adapter = jax.tree.map(partial(_for_factor, spec), value.adapter)
        return dataclasses.replace(value, array=specs, adapter=adapter)

    def on_one_shard(*values: Value) -> tuple[jax.Array, ...]:
        results = site.interpreter.evaluate(jaxpr, *values)
        return tuple(
            site.dequantized(result, "it is a result of `shard_map`") for result in results
        )

    values = tuple(value.gathered() if isinstance(value, Weight) else value for value in values)
    return jax.shard_map(
        on_one_shard,
        mesh=mesh,
        in_specs=tuple(map(specs_for, values, in_specs)),
        out_specs=tuple(out_specs),
        axis_names=newly_manual_axes,
        check_vma=check_vma,
    )(*values)


def _for_factor(spec: jax.P, factor: jax.Array) -> jax.P:
    return jax.P(*(None if n == 1 else names for names, n in zip(spec, factor.shape, strict=False)))
