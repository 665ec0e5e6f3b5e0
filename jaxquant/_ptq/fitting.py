"""The methods that choose each matrix's codes by the inputs that it multiplies."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._arguments.paths import listed
from jaxquant._ops.calibrate.mse import least_error
from jaxquant._ops.convert.quantize import quantize
from jaxquant._ops.moves.concatenate import concatenate
from jaxquant._ptq.gptq import cost_of, gptq
from jaxquant._ptq.layerwise import Layers, Matrix, visit_layers
from jaxquant._ptq.matrices import Roles
from jaxquant._ptq.model import Model
from jaxquant._ptq.moments import Moments
from jaxquant._ptq.outliers import Rotation, with_spread_outliers
from jaxquant._ptq.shards import without_mesh
from jaxquant._ptq.trees import calibrate_and_quantize
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, extents_of
from jaxquant._types.suspect import warn

# The searches hold some ten copies of what they work on.
_MOST_VALUES = 1 << 21
# The share of the mean that each input counts at least, since other data may well use it more.
_LEAST_IMPORTANCE = 0.01


def fitted(
    model: Model,
    roles: Mapping[int, Roles],
    schemes: Mapping[int, Scheme],
    batches: Iterable[Any],
    rotations: Mapping[int, Rotation],
    method: str,
    percentile: float,
) -> dict[int, QArray]:
    layers = Layers(model, {key: roles[key] for key in schemes})
    doubts: dict[str, list[str]] = {}

    def note(doubt: str, matrix: Matrix) -> None:
        index = f"[{matrix.layer}]" if layers.is_stack(matrix.key) else ""
        doubts.setdefault(doubt, []).append(model.path(matrix.key) + index)

    def rounded(matrix: Matrix, w: jax.Array, moments: Moments | None) -> QArray:
        scheme = schemes[matrix.key]
        if method not in ("mse", "gptq"):
            return calibrate_and_quantize(w, scheme, method, percentile)
        if moments is None:
            return _by_rows(by_importance, w, jnp.ones(w.shape[1], w.dtype), scheme)
        if method == "gptq":
            return _by_rows(gptq, w, cost_of(moments, roles[matrix.key].is_table), scheme)
        importance = moments.diagonal / moments.diagonal.mean() + _LEAST_IMPORTANCE
        return _by_rows(by_importance, w, jnp.nan_to_num(importance), scheme)

    @without_mesh()
    def visit(matrix: Matrix, w: jax.Array, moments: Moments | None) -> QArray:
        if moments is not None and not moments.diagonal.all():
            note(
                "have inputs that were always zero, whose weights are rounded to the nearest",
                matrix,
            )
        if moments is not None and method == "gptq" and moments.count < w.shape[1]:
            note("saw fewer rows of data than they have inputs, and so gain less", matrix)
        if rotation := rotations.get(matrix.key):
            return with_spread_outliers(partial(rounded, matrix), rotation, w, moments)
        return rounded(matrix, w, moments)

    # Tables come first, so that later matrices can make up for their errors.
    for matrix in layers.matrices:
        if not roles[matrix.key].is_multiplied:
            layers.finish(matrix, visit(matrix, layers.floats(matrix), None))
    visit_layers(layers, batches, visit, carries=method == "gptq")
    for matrix in layers.matrices:
        if matrix not in layers.done:
            note("saw no data, and are rounded by their own values alone", matrix)
            layers.finish(matrix, visit(matrix, layers.floats(matrix), None))
    for doubt, names in doubts.items():
        warn(f"The weights at {listed(names)} {doubt}. More `data`, or more varied, would help.")
    return {key: layers.quantized(key) for key in schemes}


@partial(jax.jit, static_argnums=2)
def by_importance(w: jax.Array, importance: jax.Array, scheme: Scheme) -> QArray:
    """Searches for the scales with the least squared error, weighted for each column."""
    return quantize(w, scheme, least_error(w, scheme, importance[None]))


def _by_rows(method: Callable[..., QArray], w: jax.Array, cost: Any, scheme: Scheme) -> QArray:
    """Large matrices go in parts, if their rows share no parameter."""
    rows = max(_MOST_VALUES // w.shape[1], 1)
    if len(w) <= rows or extents_of(scheme, 2)[0] != 1 or scheme._has_two_levels:
        return method(w, cost, scheme)
    count = math.ceil(len(w) / rows)
    rows = math.ceil(len(w) / count)
    parts = []
    for start in range(0, len(w), rows):
        overlap = max(start + rows - len(w), 0)  # So that the last part has the same shape.
        parts.append(method(w[start - overlap :][:rows], cost, scheme)[overlap:])
    return concatenate(parts)
