"""Tells an optimizer's moments from the rest of its state, by tracing it. Nothing is computed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._arguments.arrays import AnyArray
from jaxquant._arguments.paths import Keys, leaves_with_keys

# States of optax whose arrays look like moments, but do not bear rounding.
_FRAGILE = {
    "EmaState",  # It may be fed parameters in place of gradients.
    "ScaleByLBFGSState",  # It subtracts one step's gradients from the next's.
    "ScaleByBacktrackingLinesearchState",  # These two hold the next step's gradients.
    "ScaleByZoomLinesearchState",
    "ScaleByRStdDevState",  # Centred RMSProp takes the root of `nu - mu**2`.
}


def find_moments(optimizer: Any, params: Any, state: Any) -> set[int]:
    """Their positions among the leaves of `state`."""
    found = _like_gradients(optimizer, params, state) - _in_fragile_states(state)
    # An update cannot be traced here if it needs more arguments, or a mesh's axes.
    with suppress(Exception):
        found -= _weight_averages(optimizer, params, state, found)
    return found


def is_float_array(leaf: Any) -> bool:
    return isinstance(leaf, AnyArray) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _like_gradients(optimizer: Any, params: Any, state: Any) -> set[int]:
    """The floats that take their shape from a parameter, but not their first values."""
    weights = [leaf for leaf in jax.tree.leaves(params) if is_float_array(leaf)]
    leaves = jax.tree.leaves(state)

    def started_from(shapes: list[tuple[int, ...]]) -> set[int]:
        stand_ins = [jax.ShapeDtypeStruct(s, w.dtype) for s, w in zip(shapes, weights, strict=True)]
        results = _dependence(lambda *w: optimizer.init(_with_floats(params, w)), stand_ins)
        pairs = {(weight.shape, shape) for weight, shape in zip(weights, shapes, strict=True)}
        return {
            i
            for i, (leaf, (shape, is_copy)) in enumerate(zip(leaves, results, strict=True))
            if is_float_array(leaf) and not is_copy and (leaf.shape, shape) in pairs
        }

    if not weights:
        return set()
    # A square matrix has the shape of its preconditioners until it is made wider. An optimizer
    # that was built for one size may refuse that.
    with suppress(Exception):
        return started_from([(*w.shape[:-1], *(2 * n for n in w.shape[-1:])) for w in weights])
    return started_from([weight.shape for weight in weights])


def _in_fragile_states(state: Any) -> set[int]:
    def is_fragile(node: Any) -> bool:
        return type(node).__name__ in _FRAGILE

    nodes = jax.tree.leaves(state, is_leaf=is_fragile)
    flags = [is_fragile(node) for node in nodes for _ in jax.tree.leaves(node)]
    return {i for i, flag in enumerate(flags) if flag}


def _weight_averages(optimizer: Any, params: Any, state: Any, among: Collection[int]) -> set[int]:
    """The leaves that follow the parameters, and that no update reads."""
    leaves, structure = jax.tree.flatten(state)
    weights = [leaf for leaf in jax.tree.leaves(params) if is_float_array(leaf)]

    def next_state(*weights: jax.Array) -> Any:
        return optimizer.update(params, state, _with_floats(params, weights))[1]

    def is_read(field: list[int]) -> bool:
        def updates(*arrays: jax.Array) -> Any:
            changed = dict(enumerate(leaves)) | dict(zip(field, arrays, strict=True))
            probed = jax.tree.unflatten(structure, changed.values())
            return optimizer.update(params, probed, params)[0]

        return any(depends for _, depends in _dependence(updates, [leaves[i] for i in field]))

    # Weight decay makes momentum follow the parameters too.
    following = [i for i, (_, depends) in enumerate(_dependence(next_state, weights)) if depends]
    fields = _by_field(params, state, [i for i in following if i in among])
    return {i for field in fields if not is_read(field) for i in field}


def _by_field(params: Any, state: Any, positions: list[int]) -> list[list[int]]:
    """Groups leaves whose paths differ only in the parameter, to trace once for each group."""
    parameters = {keys for keys, _ in leaves_with_keys(params)}
    paths = leaf_keys(state)
    fields = defaultdict(list)
    for i in positions:
        keys = paths[i]
        start = next((n for n in range(len(keys)) if keys[n:] in parameters), len(keys))
        fields[keys[:start]].append(i)
    return list(fields.values())


def leaf_keys(tree: Any) -> list[Keys]:
    """The keys of each of JAX's leaves. Those within one `QArray` have the same."""
    return [keys for keys, leaf in leaves_with_keys(tree) for _ in jax.tree.leaves(leaf)]


def _with_floats(tree: Any, floats: Sequence[Any]) -> Any:
    remaining = iter(floats)
    return jax.tree.map(lambda leaf: next(remaining) if is_float_array(leaf) else leaf, tree)


def _dependence(function: Callable[..., Any], arrays: Sequence[Any]) -> list[tuple[Any, bool]]:
    """For each leaf of the result, its shape and whether it depends on the arrays' values.

    `vmap` keeps track of that, and tells a custom rule.
    """
    found: list[tuple[Any, bool]] = []

    def traced(marker: jax.Array, *arrays: jax.Array) -> None:
        marked = [array + marker.astype(array.dtype) for array in arrays]
        leaves = jax.tree.leaves(function(*marked))
        report = jax.custom_batching.custom_vmap(lambda marker, traced: marker)

        @report.def_vmap
        def _(size: int, is_mapped: Any, marker: jax.Array, traced: Any) -> Any:
            shapes = [getattr(leaf, "shape", None) for leaf in leaves]
            found[:] = [(shape, is_mapped[1].get(i, False)) for i, shape in enumerate(shapes)]
            return marker, True

        report(marker, {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)})

    mapped = jax.vmap(traced, in_axes=(0, *[None] * len(arrays)))
    with jax.numpy_dtype_promotion("standard"):
        jax.eval_shape(mapped, jax.ShapeDtypeStruct((1,), jnp.float32), *arrays)
    return found
