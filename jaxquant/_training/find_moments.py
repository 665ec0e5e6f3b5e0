"""Tells an optimizer's moments from the rest of its state.

The states of optax are known by name. Any other has to show by its use that it bears rounding.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.arrays import AnyArray
from jaxquant._arguments.paths import Keys, leaves_with_keys, listed, path_of
from jaxquant._types.suspect import warn

# States of optax whose arrays look like moments, but do not bear rounding.
_FRAGILE = {
    "MultiStepsState",  # These four add up gradients, which stand for those of one large batch.
    "ApplyEvery",
    "AccumulateAvgUpdatesState",
    "PerElementMeanAndSumSqDiffGradsState",
    "EmaState",  # It may be fed parameters in place of gradients.
    "ScaleByLBFGSState",  # It subtracts one step's gradients from the next's.
    "ScaleByBacktrackingLinesearchState",  # These two hold the next step's gradients.
    "ScaleByZoomLinesearchState",
    "ScaleByRStdDevState",  # Centred RMSProp takes the root of `nu - mu**2`.
    "ScaleByRStdDevWithCountState",
    "SnapshotState",  # These two hold measurements.
    "MonitorState",
}
# How an optimizer fails that needs more arguments, a mesh's axes, or parameters of one size.
_REFUSALS = TypeError, ValueError, NameError, KeyError, AssertionError


def find_moments(optimizer: Any, params: Any, state: Any, among: Collection[int]) -> set[int]:
    """Those of these positions, among the leaves of `state`, that hold moments."""
    owners = list(_owners(state))
    found = {i for i in among if owners[i] not in _FRAGILE}
    found &= _like_gradients(optimizer, params, state) if found else set()
    foreign = {i for i in found if owners[i] is None}
    try:
        # A square matrix has the shape of its preconditioners until it is made wider.
        moments = found & _like_gradients(optimizer, params, state, stretch=2) if found else set()
        if unproven := moments & foreign:
            moments -= _weight_averages(optimizer, params, state, unproven)
            moments -= unproven & _accumulators(optimizer, params, state)
    except _REFUSALS as error:
        if foreign:
            paths = leaf_keys(state)
            warn(
                f"The state at {listed(path_of(paths[i]) for i in sorted(foreign))} stays float, "
                f"as it is not one of optax's and the optimizer cannot be tried by itself "
                f"({type(error).__name__}: {error}). Name it in `keep` to accept that."
            )
        return found - foreign
    return moments


def is_float_array(leaf: Any) -> bool:
    return isinstance(leaf, AnyArray) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _like_gradients(optimizer: Any, params: Any, state: Any, stretch: int = 1) -> set[int]:
    """The floats that take their shape from a parameter, but not their first values."""
    weights = [leaf for leaf in jax.tree.leaves(params) if is_float_array(leaf)]
    if not weights:
        return set()
    shapes = [(*w.shape[:-1], *(stretch * n for n in w.shape[-1:])) for w in weights]
    stand_ins = [jax.ShapeDtypeStruct(s, w.dtype) for s, w in zip(shapes, weights, strict=True)]
    results = _dependence(lambda *w: optimizer.init(_with_floats(params, w)), stand_ins)
    pairs = {(weight.shape, shape) for weight, shape in zip(weights, shapes, strict=True)}
    return {
        i
        for i, (leaf, (shape, is_copy)) in enumerate(
            zip(jax.tree.leaves(state), results, strict=True)
        )
        if is_float_array(leaf) and not is_copy and (leaf.shape, shape) in pairs
    }


def _owners(state: Any) -> Iterator[str | None]:
    """For each leaf, the name of the state of optax that it belongs to, if there is one."""

    def is_known(node: Any) -> bool:
        return type(node).__module__.startswith("optax.") and hasattr(node, "_fields")

    for node in jax.tree.leaves(state, is_leaf=is_known):
        if not is_known(node):
            yield None
            continue
        for field, value in node._asdict().items():
            # A wrapper holds another optimizer's state.
            if field.endswith(("state", "states")):
                yield from _owners(value)
            else:
                yield from (type(node).__name__ for _ in jax.tree.leaves(value))


def _accumulators(optimizer: Any, params: Any, state: Any) -> set[int]:
    """The leaves in which two opposite gradients cancel, as found on tiny parameters."""
    weights = [leaf for leaf in jax.tree.leaves(params) if is_float_array(leaf)]

    def filled(value: float) -> Any:
        tiny = [jnp.full([min(n, 2) for n in w.shape], value, w.dtype) for w in weights]
        return _with_floats(params, tiny)

    with jax.ensure_compile_time_eval(), jax.debug_nans(False):
        first = optimizer.update(filled(1), optimizer.init(filled(0)), filled(0))[1]
        second = optimizer.update(filled(-1), first, filled(0))[1]
    # The paths tell the leaves, since an optimizer may fill in a None at its first step.
    cancelled = {
        keys
        for keys, a, b in zip(leaf_keys(first), *map(jax.tree.leaves, (first, second)), strict=True)
        if is_float_array(a) and np.asarray(a).any() and not np.asarray(b).any()
    }
    return {i for i, keys in enumerate(leaf_keys(state)) if keys in cancelled}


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
