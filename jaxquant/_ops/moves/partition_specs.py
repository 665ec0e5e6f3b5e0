"""`partition_specs`."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxquant._arguments.paths import is_adapted, is_qarray, leaves_with_keys, path_of
from jaxquant._ops.moves.leaves import map_parameters
from jaxquant._types.declined import DeclinedError
from jaxquant._types.groups import Shape
from jaxquant._types.partly_quantized import PartlyQuantized
from jaxquant._types.qarray import QArray


def partition_specs(tree: Any, specs: Any) -> Any:
    """Turns the spec of each `QArray` in `tree` into specs for its codes and parameters.

    A parameter is split with the codes, and replicated along axes where shards share its entries.
    A shard must hold whole bytes, and either whole blocks or an equal part of one. Any other is an
    error: here if the mesh is known, from a `NamedSharding` or `jax.set_mesh`, and otherwise when
    the shard is used.

    Args:
      tree: A pytree of arrays and `QArray`s, or what `jax.eval_shape` gives for one.
      specs: The `PartitionSpec`s or `NamedSharding`s that the unquantized tree would take. One
        may stand for a whole subtree, whose scalars and axes of length 1 are then replicated.

    Returns:
      A tree like `tree`, for `jax.device_put`, `jax.shard_map` or `in_shardings`.

    Example:
      >>> q = jq.quantize(jnp.ones((8, 64)), jq.Scheme("int8", axis=0))
      >>> specs = jq.partition_specs(q, jax.P("rows", "columns"))
      >>> tuple(specs.data), tuple(specs.scale)
      (('rows', 'columns'), ('rows', None))
    """
    if any(map(is_qarray, jax.tree.leaves(specs, is_leaf=is_qarray))):
        raise TypeError(
            "`specs` holds a QArray, but needs one spec in its place. When you map over a "
            "quantized tree, pass `is_leaf=lambda x: isinstance(x, jaxquant.QArray)`."
        )
    leaves = list(leaves_with_keys(tree))
    if any(is_adapted(leaf) for _, leaf in leaves):
        raise TypeError("`tree` has adapters, whose bases are no leaves. Shard those beforehand.")
    if any(isinstance(leaf, PartlyQuantized) for _, leaf in leaves):
        raise TypeError(
            "`tree` has a weight with floats beside its codes, such as a stack with float layers. "
            "Shard the model before it is quantized."
        )
    per_leaf: list[Any] = []

    def spread(spec: Any, subtree: Any) -> None:
        per_leaf.extend(spec for _ in jax.tree.leaves(subtree, is_leaf=is_qarray))

    try:
        jax.tree.map(spread, specs, tree, is_leaf=lambda spec: spec is None)
    except ValueError as error:
        raise ValueError(
            f"`specs` must have the structure of `tree`, or of its upper levels. {error}"
        ) from None
    pairs = zip(leaves, per_leaf, strict=True)
    own = [_spec_for(path_of(keys), leaf, spec) for (keys, leaf), spec in pairs]
    return jax.tree.unflatten(jax.tree.structure(tree, is_leaf=is_qarray), own)


def _spec_for(path: str, leaf: Any, given: Any) -> Any:
    if given is None:
        return None
    if not is_qarray(leaf):
        return _without_short_axes(given, getattr(leaf, "shape", None))
    where = f"the QArray at {path!r}" if path else "the QArray"
    if not isinstance(given, PartitionSpec | NamedSharding):
        raise TypeError(
            f"`specs` must hold a PartitionSpec or a NamedSharding for {where}, but holds "
            f"{given!r}."
        )
    spec = given.spec if isinstance(given, NamedSharding) else given
    mesh = given.mesh if isinstance(given, NamedSharding) else jax.sharding.get_abstract_mesh()
    if len(spec) > leaf.ndim:
        raise ValueError(f"`specs` holds {spec} for {where}, which has only {leaf.ndim} axes.")
    entries = [*spec, *[None] * (leaf.ndim - len(spec))]

    def shards(entry: Any) -> int:
        names = entry if isinstance(entry, tuple) else (entry,)
        return math.prod(mesh.shape.get(name, 1) for name in names)

    for axis, entry in enumerate(entries):
        _check_shards(where, leaf, axis, shards(entry))
    stored = [entries[axis] for axis in np.argsort(leaf._permutation)]

    def like_given(partitions: list[Any]) -> Any:
        own = spec.update(partitions=partitions)
        return given.update(spec=own) if isinstance(given, NamedSharding) else own

    def for_part(part: Any) -> Any:
        pairs = zip(stored, part.shape, strict=True)
        spec = like_given([None if n == 1 or n % shards(entry) else entry for entry, n in pairs])
        return _spec_for(f"{path}.scale", part, spec)

    if leaf._input.transform and shards(stored[-1]) > 1:
        raise DeclinedError(
            f"`specs` cuts axis {leaf._permutation.index(leaf.ndim - 1)} of {where}, which is "
            f"{leaf._input.transform}. Shard another axis."
        )
    return dataclasses.replace(map_parameters(for_part, leaf), data=like_given(stored))


def _without_short_axes(given: Any, shape: Shape | None) -> Any:
    """So that one spec serves a node with scalars, or with arrays that broadcast, beside others."""
    if isinstance(given, NamedSharding):
        return given.update(spec=_without_short_axes(given.spec, shape))
    if shape is None or not isinstance(given, PartitionSpec):
        return given
    short = {axis for axis, length in enumerate(shape) if length == 1}
    entries = [None if axis in short else entry for axis, entry in enumerate(given)]
    return given.update(partitions=entries if shape else [])


def _check_shards(where: str, q: QArray, axis: int, shards: int) -> None:
    length, stored_axis = q.shape[axis], q._permutation[axis] - q.ndim
    block, unit = q._layout.blocks.get(stored_axis, 1), q._layout.byte_unit(stored_axis)
    each = length // shards
    cuts_blocks = length % block or (each % block and block % each)
    if shards > 1 and (length % (shards * unit) or cuts_blocks):
        or_part = ", or an equal part of a block" if block > 1 else ""
        raise DeclinedError(
            f"`specs` cuts axis {axis} of {where}, of length {length}, into {shards} shards. "
            f"Each needs whole blocks and bytes, a multiple of {q._layout.unit(stored_axis)} "
            f"values{or_part}. Shard another axis, or choose another block size."
        )
