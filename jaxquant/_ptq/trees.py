"""`quantize_tree` and `dequantize_tree`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
from jax.typing import DTypeLike

from jaxquant._arguments.arrays import as_given, from_torch
from jaxquant._arguments.calibration import warn_of_unused_percentile
from jaxquant._arguments.paths import (
    is_adapted,
    is_leaf,
    is_qarray,
    is_quantized,
    leaves_with_keys,
    listed,
    path_of,
)
from jaxquant._arguments.ties import once_per_array, with_leaves_and_ties
from jaxquant._interpret.foreign import refuse_foreign_models
from jaxquant._ops.calibrate.calibrate import calibrate
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._ops.convert.quantize import quantize
from jaxquant._ops.moves.low_rank import merged
from jaxquant._ptq.nonfinite import hides_nonfinite, with_nonfinite
from jaxquant._ptq.rules import Rule, check_rules, holds_floats, winning_rules
from jaxquant._ptq.scales import given_scales, sources_of_scales
from jaxquant._ptq.stacked_vectors import beside_stacks, like_stacked_vectors
from jaxquant._types.adapter import with_tied_factors
from jaxquant._types.fake_quantized import FakeQuantized
from jaxquant._types.partly_quantized import PartlyQuantized
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, SchemeLike
from jaxquant._types.suspect import warn


def quantize_tree(
    tree: Any,
    rules: SchemeLike | Mapping[str, SchemeLike | None],
    *,
    method: str = "minmax",
    percentile: float = 99.99,
    scales: Any = None,
) -> Any:
    """Quantizes the float arrays of a pytree that `rules` select.

    Each scheme applies to an array's axes as they are. For a model, `quantize_model` finds the
    weights and their axes for you.

    Everything else passes through, torch tensors as NumPy arrays, and what was tied stays tied. A
    rule that matches nothing, or only what earlier rules took, is an error. Blocks that cost more
    than they save give a warning. NaN or ±inf that a scheme cannot hold make their group NaN.

    Args:
      tree: Any pytree, such as a dict, an Equinox module, or a Flax NNX module or state.
      rules: `{pattern: scheme}`, where the first match wins and None leaves an array alone. A
        pattern is a glob on paths such as `"layers/0/weight"`, in which `*` also crosses slashes.
        One that ends in `*` quantizes only arrays of two or more axes (after the scheme's
        `batch_dims`), and so skips biases and gains. It refuses what may as well be those of
        stacked layers. A bare scheme means `{"*": scheme}`.
      method, percentile: As for `calibrate`.
      scales: Learned parameters, to use in place of calibration: a `QParams` or a scale at an
        array's path, in a like tree or a dict by path. What has none is calibrated, unless it is
        tied to an array that has.

    Returns:
      A tree like `tree`, with `QArray`s in place of those arrays.

    Example:
      >>> model = {"embed": jnp.ones((9, 32)), "head": {"w": jnp.ones((32, 4)), "b": jnp.ones(4)}}
      >>> small = jq.quantize_tree(model, {"embed": None, "*": "int8"})
      >>> small["head"]["w"]
      QArray(float32[32,4], Scheme('int8'), 132 bytes)
      >>> small["embed"] is model["embed"], small["head"]["b"] is model["head"]["b"]
      (True, True)
    """
    refuse_foreign_models([tree])
    leaves = leaves_with_paths(tree)
    winners = winning_rules("rules", check_rules("rules", rules), leaves)
    schemes = {i: r.scheme for i, r in winners.items() if r.scheme and not is_qarray(leaves[i][1])}
    given = given_scales({"": scales} if is_leaf(tree) else scales, leaves, schemes)
    _check_stacks(leaves, winners, {i: s for i, s in schemes.items() if i not in given})

    # Scales may be unhashable, so they go by their position.
    @once_per_array
    def quantized(x: Any, scheme: Scheme, position: int | None) -> tuple[QArray, bool]:
        if position is None:
            q = calibrate_and_quantize(x, scheme, method, percentile)
        else:
            q = quantize(x, scheme, given[position])
        hides = hides_nonfinite(x, q)
        return with_nonfinite(x, q) if hides or isinstance(q.data, jax.core.Tracer) else q, hides

    sources = sources_of_scales(given, leaves, schemes)
    results, broken, bloated = [], [], []
    for i, (path, leaf) in enumerate(leaves):
        if i not in schemes:
            results.append(leaf)
            continue
        with noting_array(path, leaf):
            q, hides = quantized(as_given(path or "tree", leaf), schemes[i], sources[i])
        results.append(q)
        if hides:
            broken.append(path)
        if _has_costly_blocks(q):
            bloated.append(path)
    if broken:
        warn(
            f"The arrays at {listed(broken)} hold NaN or ±inf, which their schemes cannot. The "
            f"groups that hold them are now NaN."
        )
    if bloated:
        warn(
            f"The blocks of the arrays at {listed(bloated)} cost more than they save, as the axis "
            f"that they run along is short. `jaxquant.quantize_model` finds the axes to use."
        )
    return with_leaves_and_ties(tree, results)


def dequantize_tree(tree: Any, dtype: DTypeLike | None = None) -> Any:
    """Dequantizes every `QArray` of a pytree. An adapter is added to its base.

    Args:
      tree: Any pytree.
      dtype: That of the results. The default is each `QArray`'s own.

    Returns:
      A tree like `tree`, with floats in their place.

    Example:
      >>> jq.dequantize_tree({"w": jq.quantize([1.0, 2.1], "int8", 0.5), "step": 3})
      {'step': 3, 'w': Array([1., 2.], dtype=float32)}
    """

    @once_per_array
    def dequantized(q: Any) -> Any:
        if isinstance(q, PartlyQuantized):
            return merged(q, dtype)
        if isinstance(q, FakeQuantized):
            return q.values.astype(dtype or q.dtype)
        return q._boxed(merged(q, dtype)) if is_adapted(q) else dequantize(q, dtype)

    found = list(leaves_with_keys(tree))
    leaves = with_tied_factors([keys for keys, _ in found], [x for _, x in found])
    return with_leaves_and_ties(tree, [dequantized(x) if is_quantized(x) else x for x in leaves])


def leaves_with_paths(tree: Any) -> list[tuple[str, Any]]:
    """The leaves, with each torch tensor as one NumPy array however often it occurs."""
    leaves = list(leaves_with_keys(tree))
    converted = {id(leaf): from_torch(leaf) for _, leaf in leaves}
    return [(path_of(keys), converted[id(leaf)]) for keys, leaf in leaves]


@contextmanager
def noting_array(path: str, array: Any) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        if path:
            error.add_note(f"This is about the array at {path!r}, of shape {array.shape}.")
        raise


def calibrate_and_quantize(x: Any, scheme: Scheme, method: str, percentile: float) -> QArray:
    if method != "minmax":
        return quantize(x, scheme, calibrate(x, scheme, method, percentile=percentile))
    warn_of_unused_percentile(method, percentile)
    # `quantize` finds the extremes itself, in the same pass over the data.
    return quantize(x, scheme)


def _check_stacks(
    leaves: list[tuple[str, Any]], winners: dict[int, Rule], schemes: dict[int, Scheme]
) -> None:
    """A rule that ends in `*` is for matrices, and must neither take vectors nor miss any."""
    floats = {path: x for path, x in leaves if holds_floats(x)}
    by_rank = [i for i in schemes if winners[i].skips_vectors]
    as_they_are = {leaves[i][0] for i in by_rank if not schemes[i].batch_dims}
    if doubtful := [path for path in like_stacked_vectors(floats) if path in as_they_are]:
        raise ValueError(
            f"The arrays at {listed(doubtful)} may be matrices, or the biases or gains of stacked "
            f"layers. Give stacked layers a `Scheme` with `batch_dims=1`, or give these arrays a "
            f"rule that ends in their name. `jaxquant.quantize_model` finds out by their use."
        )
    stacks = [i for i in by_rank if schemes[i].batch_dims]
    rules = {winners[i].pattern: winners[i] for i in stacks}.values()
    left = {
        path: x
        for i, (path, x) in enumerate(leaves)
        if i not in winners and path in floats and not is_qarray(x)
        if any(rule.covers(path) for rule in rules)
    }
    if missed := beside_stacks(left, (leaves[i][1] for i in stacks)):
        warn(
            f"The matrices at {listed(missed)} stay floats, as their rule has `batch_dims` and "
            f"they are no stacks. Give them a rule of their own."
        )


def _has_costly_blocks(q: QArray) -> bool:
    """Whether short blocks make narrow codes bigger than int8, or others bigger than 16 bits."""
    layout, stored = q._layout, q._layout.stored_shape(q.data.shape)
    has_short_blocks = any(stored[axis] < block for axis, block in layout.blocks.items())
    return has_short_blocks and q.nbytes > q.size * (1 if layout.format.bits < 8 else 2)
