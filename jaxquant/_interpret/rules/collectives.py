"""Collectives that only move data. They send a weight's codes and scales."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._arguments.shardings import as_varying_as
from jaxquant._interpret.interpreter import Site, rule
from jaxquant._interpret.rules.moves import reshaped
from jaxquant._interpret.tracked import Tracked
from jaxquant._ops.moves.exchange import exchanged
from jaxquant._types.declined import DeclinedError


@rule("all_gather", "all_gather_invariant")
def _all_gather(
    site: Site,
    w: Tracked,
    *,
    all_gather_dimension: int,
    axis_name: Any,
    axis_size: int,
    tiled: bool,
    axis_index_groups: Any = None,
) -> Tracked:
    axis = all_gather_dimension
    w = w if tiled else reshaped(w, (*w.shape[:axis], 1, *w.shape[axis:]))

    def parameters(join: int, _: None) -> dict[str, Any]:
        return {"all_gather_dimension": join, "tiled": True}

    return _exchanged(site, w, parameters, axis_name, axis_size, axis, None)


@rule("all_to_all")
def _all_to_all(
    site: Site,
    w: Tracked,
    *,
    split_axis: int,
    concat_axis: int,
    axis_name: Any,
    tiled: bool,
    axis_index_groups: Any = None,
) -> Tracked:
    def parameters(join: int, split: int) -> dict[str, Any]:
        return {"concat_axis": join, "split_axis": split, "tiled": True}

    count = len(axis_index_groups[0]) if axis_index_groups else jax.lax.axis_size(axis_name)
    return _exchanged(site, w, parameters, axis_name, count, concat_axis, split_axis)


@rule("ppermute")
def _ppermute(site: Site, w: Tracked, *, perm: Sequence[Any], axis_name: Any) -> Tracked:
    if len(perm) != jax.lax.axis_size(axis_name):
        raise DeclinedError("some shards receive zeros in its place")
    return _passed_on(site, w)


@rule("pbroadcast")
def _passed_on(site: Site, w: Tracked, **_: Any) -> Tracked:
    w = w.gathered().replace(is_altered=True)
    return jax.tree.map(lambda leaf: site.bind(as_varying_as(leaf, w))[0], w)


def _exchanged(
    site: Site,
    w: Tracked,
    parameters: Callable[[int, Any], dict[str, Any]],
    axis_name: Any,
    count: int,
    join: int,
    split: int | None,
) -> Tracked:
    w = w.gathered()
    q, names = w.array, set(jax.tree.leaves(axis_name))
    axes = [join] if split is None else [join, split]

    def send(leaf: jax.Array, join: int, split: int | None) -> jax.Array:
        changed = site.eqn.params | parameters(join, split)
        return site.eqn.primitive.bind(as_varying_as(leaf, q), **changed)

    def is_shared(leaf: jax.Array) -> bool:
        # Without `check_vma`, no type says that it varies.
        return names <= _varying(jax.tree.leaves(q)[0]) and names.isdisjoint(_varying(leaf))

    def for_label(label: jax.Array) -> jax.Array:
        if all(label.shape[axis] == 1 < w.shape[axis] for axis in axes):
            return label
        shape = [w.shape[axis] if axis in axes else n for axis, n in enumerate(label.shape)]
        return send(jnp.broadcast_to(label, shape), join, split)

    def for_factor(factor: jax.Array) -> jax.Array:
        if all(factor.shape[axis] == w.shape[axis] for axis in axes):
            return send(factor, join, split)
        if all(factor.shape[axis] == 1 for axis in axes) and is_shared(factor):
            return factor
        raise DeclinedError("its adapter may differ between the shards that are joined")

    adapter, labels = jax.tree.map(for_factor, w.adapter), jax.tree.map(for_label, w.labels)
    array = (
        exchanged(q, send, is_shared, count, join, split) if w.is_packed else send(q, join, split)
    )
    return w.replace(array=array, adapter=adapter, labels=labels, is_altered=True)


def _varying(leaf: jax.Array) -> frozenset[Any]:
    return jax.typeof(leaf).manual_axis_type.varying
