"""Primitives that place an array on devices, or run on its shards."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from jaxquant._interpret.interpreter import Place, Site, rule
from jaxquant._interpret.tracked import Tracked, Value, has_axes
from jaxquant._types.declined import DeclinedError
from jaxquant._types.qarray import QArray


def constrained(value: Value, sharding: Any) -> Value:
    if not isinstance(sharding, jax.NamedSharding):
        return value
    # A constraint on explicit axes would be an assertion.
    place: Any = jax.reshard if sharding.mesh.explicit_axes else lax.with_sharding_constraint
    return value.placed(place, sharding) if isinstance(value, Tracked) else place(value, sharding)


@rule("sharding_constraint")
def _constraint(site: Site, w: Tracked, *, sharding: Any, **_: Any) -> Value:
    return constrained(w, sharding)


@rule("reshard")
def _reshard(site: Site, w: Tracked, *, dst_sharding: Any, **_: Any) -> Tracked:
    return w.placed(jax.reshard, dst_sharding)


@rule("device_put")
def _device_put(site: Site, *values: Value, devices: Sequence[Any], **_: Any) -> list[Value]:
    def put(value: Value, device: Any) -> Value:
        if isinstance(value, Tracked) and isinstance(device, jax.NamedSharding):
            return value.placed(jax.device_put, device)
        return jax.device_put(value, device)

    return list(map(put, values, devices))


@rule("shard_map", needs_axes=False)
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
    def with_specs(value: Any, spec: jax.P) -> tuple[Value, Any]:
        """A weight that its shards would cut is dequantized, and the others stay packed."""
        if not has_axes(value):
            return value, spec
        try:
            return _with_specs(value.gathered(), jax.NamedSharding(mesh, spec))
        except DeclinedError as reason:
            return site.dequantized(value, str(reason)), spec

    def on_one_shard(place: Place | None, *values: Value) -> tuple[Any, ...]:
        results = dataclasses.replace(site.interpreter, place=place).evaluate(jaxpr, *values)
        reason = "it is a result of `shard_map`"
        return tuple(site.dequantized(y, reason) if has_axes(y) else y for y in results)

    values, specs = zip(*map(with_specs, values, in_specs), strict=True)
    mapped = partial(jax.shard_map, mesh=mesh, axis_names=newly_manual_axes, check_vma=check_vma)
    operands, ins = (site.interpreter.place, *values), (jax.P(), *specs)
    return site.handler.on_shards(mapped, on_one_shard, operands, ins, tuple(out_specs))


def _with_specs(w: Tracked, whole: jax.NamedSharding) -> tuple[Tracked, Tracked]:
    def for_label(label: jax.Array) -> jax.NamedSharding:
        pairs = zip(whole.spec, label.shape, strict=False)
        return whole.update(spec=jax.P(*(None if n == 1 else names for names, n in pairs)))

    shardings = w.shardings(whole).replace(labels=jax.tree.map(for_label, w.labels))
    specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
    if w.is_packed:
        _check_split_together(w.array, specs.array)
    if w.labels and whole.mesh.explicit_axes:
        w = w.replace(labels=jax.reshard(w.labels, shardings.labels))
    return w, specs


def _check_split_together(q: QArray, specs: Any) -> None:
    """A shard that gets all the parameters along an axis cannot know which of them are its own."""
    for leaf, spec in zip(jax.tree.leaves(q), jax.tree.leaves(specs), strict=True):
        for length, own, of_data in zip(leaf.shape, spec, specs.data, strict=True):
            if length > 1 and own != of_data:
                raise DeclinedError("its shards are parts of different blocks")
