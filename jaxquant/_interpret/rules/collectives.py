"""Collectives that only move data. They send a weight's codes and scales."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxquant._arguments.shardings import as_varying_as
from jaxquant._interpret.interpreter import Site, rule
from jaxquant._interpret.rules.moves import reshaped
from jaxquant._interpret.weight import Weight
from jaxquant._ops.moves.exchange import exchanged
from jaxquant._types.declined import DeclinedError


@rule("all_gather", "all_gather_invariant")
def _all_gather(
    site: Site,
    w: Weight,
    *,
    all_gather_dimension: int,
    axis_name: Any,
    axis_size: int,
    tiled: bool,
    axis_index_groups: Any = None,
) -> Weight:
    axis = all_gather_dimension
    w = w if tiled else reshaped(w, (*w.shape[:axis], 1, *w.shape[axis:]))

    def parameters(join: int, _: None) -> dict[str, Any]:
        return {"all_gather_dimension": join, "tiled": True}

    return _exchanged(site, w, parameters, axis_name, axis_size, axis, None)


@rule("all_to_all")
def _all_to_all(
    site: Site,
    w: Weight,
    *,
    split_axis: int,
    concat_axis: int,
    axis_name: Any,
    tiled: bool,
    axis_index_groups: Any = None,
) -> Weight:
    def parameters(join: int, split: int) -> dict[str, Any]:
        return {"concat_axis": join, "split_axis": split, "tiled": True}

    count = len(axis_index_groups[0]) if axis_index_groups else jax.lax.axis_size(axis_name)
    return _exchanged(site, w, parameters, axis_name, count, concat_axis, split_axis)


@rule("ppermute")
def _ppermute(site: Site, w: Weight, *, perm: Sequence[Any], axis_name: Any) -> Weight:
    if len(perm) != jax.lax.axis_size(axis_name):
        raise DeclinedError("some shards receive zeros in its place")
    return _passed_on(site, w)


@rule("pbroadcast")
def _passed_on(site: Site, w: Weight, **_: Any) -> Weight:
    w = dataclasses.replace(w.gathered(), is_altered=True)
    return jax.tree.map(lambda leaf: site.bind(as_varying_as(leaf, w))[0], w)


def _exchanged(
    site: Site,
    w: Weight,
    parameters: Callable[[int, Any], dict[str, Any]],
    axis_name: Any,
    count: int,
    join: int,
    split: int | None,
) -> Weight:
    w = w.gathered()
    q, names = w.array, set(jax.tree.leaves(axis_name))

    def send(leaf: jax.Array, join: int, split: int | None) -> jax.Array:
        changed = site.eqn.params | parameters(join, split)
        return site.eqn.primitive.bind(as_varying_as(leaf, q), **changed)

    def is_shared(leaf: jax.Array) -> bool:
        # Without `check_vma`, no type says that it varies.
        return names <= _varying(q.data) and names.isdisjoint(_varying(leaf))

    def for_factor(factor: jax.Array) -> jax.Array:
        axes = [axis for axis in (join, split) if axis is not None]
        if all(factor.shape[axis] == w.shape[axis] for axis in axes):
            return send(factor, join, split)
        if all(factor.shape[axis] == 1 for axis in axes) and is_shared(factor):
            return factor
        raise DeclinedError("its adapter may differ between the shards that are joined")

    adapter = jax.tree.map(for_factor, w.adapter)
    array = exchanged(q, send, is_shared, count, join, split)
    return dataclasses.replace(w, array=array, adapter=adapter, is_altered=True)


def _varying(leaf: jax.Array) -> frozenset[Any]:
    return jax.typeof(leaf).manual_axis_type.varying
