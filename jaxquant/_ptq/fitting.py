"""The methods that choose each matrix's codes by the inputs that it multiplies."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._arguments.paths import listed
from jaxquant._ops.calibrate.mse import least_error
from jaxquant._ops.convert.quantize import quantize
from jaxquant._ops.moves.concatenate import concatenate
from jaxquant._ptq.gptq import cost_of, gptq
from jaxquant._ptq.journal import Journal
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
    journal: Journal,
) -> dict[int, QArray]:
    layers = Layers(model, {key: roles[key] for key in schemes})
    doubts: dict[Matrix, list[str]] = {}

    def rounded(matrix: Matrix, w: jax.Array, moments: Moments | None) -> QArray:
        scheme = schemes[matrix.key]
        if method not in ("mse", "gptq"):
            return calibrate_and_quantize(w.astype(jnp.float32), scheme, method, percentile)
        if moments is None:
            return _by_rows(by_importance, w, jnp.ones(w.shape[1], jnp.float32), scheme)
        if method == "gptq":
            return _by_rows(gptq, w, cost_of(moments, roles[matrix.key].is_table), scheme)
        importance = moments.diagonal / moments.diagonal.mean() + _LEAST_IMPORTANCE
        return _by_rows(by_importance, w, jnp.nan_to_num(importance), scheme)

    def quantized(matrix: Matrix, w: jax.Array, moments: Moments | None) -> QArray:
        if rotation := rotations.get(matrix.key):
            w = w.astype(jnp.float32)
            return with_spread_outliers(partial(rounded, matrix), rotation, w, moments)
        return rounded(matrix, w, moments)

    @without_mesh()
    def visit(matrix: Matrix, w: jax.Array, moments: Moments | None) -> QArray:
        doubts[matrix] = _doubts(moments, method) if roles[matrix.key].is_multiplied else []
        q = jax.block_until_ready(quantized(matrix, w, moments))
        journal.put(f"{matrix.key}-{matrix.layer}", q, stage=layers.stage, doubts=doubts[matrix])
        return q

    def finish_without_data(matrices: Iterable[Matrix]) -> None:
        for matrix in matrices:
            _, q = layers.restored.get(matrix, (None, None))
            layers.finish(matrix, visit(matrix, layers.floats(matrix), None) if q is None else q)

    def blank(matrix: Matrix) -> QArray:
        w = jax.ShapeDtypeStruct(layers.shapes[matrix.key][-2:], jnp.float32)
        return jax.eval_shape(lambda w: quantized(matrix, w, None), w)

    for matrix in layers.matrices:
        with without_mesh():
            kept = journal.get(f"{matrix.key}-{matrix.layer}", partial(blank, matrix))
        if kept:
            layers.restored[matrix], doubts[matrix] = (kept[1]["stage"], kept[0]), kept[1]["doubts"]
    # Tables come first, so that later matrices can make up for their errors.
    finish_without_data(m for m in layers.matrices if not roles[m.key].is_multiplied)
    visit_layers(layers, batches, visit, carries=method == "gptq")
    finish_without_data(m for m in layers.matrices if m not in layers.done)
    layers.restored.clear()
    _report(layers, doubts)
    return {key: layers.quantized(key) for key in schemes}


def _doubts(moments: Moments | None, method: str) -> list[str]:
    if moments is None:
        return ["saw no data, and are rounded by their own values alone"]
    doubts = []
    if not moments.diagonal.all():
        doubts.append("have inputs that were always zero, whose weights are rounded to the nearest")
    if method == "gptq" and moments.count < len(moments.diagonal):
        doubts.append("saw fewer rows of data than they have inputs, and so gain less")
    return doubts


def _report(layers: Layers, doubts: Mapping[Matrix, list[str]]) -> None:
    names = defaultdict(list)
    for matrix, own in doubts.items():
        index = f"[{matrix.layer}]" if layers.is_stack(matrix.key) else ""
        for doubt in own:
            names[doubt].append(layers.model.path(matrix.key) + index)
    for doubt, own in names.items():
        warn(f"The weights at {listed(own)} {doubt}. More `data`, or more varied, would help.")


@partial(jax.jit, static_argnums=2)
def by_importance(w: jax.Array, importance: jax.Array, scheme: Scheme) -> QArray:
    """Searches for the scales with the least squared error, weighted for each column."""
    return quantize(w, scheme, least_error(w, scheme, importance[None]))


def _by_rows(method: Callable[..., QArray], w: jax.Array, cost: Any, scheme: Scheme) -> QArray:
    """Large matrices go in parts, if their rows share no parameter."""
    rows = max(_MOST_VALUES // w.shape[1], 1)
    if len(w) <= rows or extents_of(scheme, 2)[0] != 1 or scheme._has_two_levels:
        return method(w.astype(jnp.float32), cost, scheme)
    count = math.ceil(len(w) / rows)
    rows = math.ceil(len(w) / count)
    parts = []
    for start in range(0, len(w), rows):
        overlap = max(start + rows - len(w), 0)  # So that the last part has the same shape.
        part = lax.dynamic_slice_in_dim(w, start - overlap, rows).astype(jnp.float32)
        parts.append(jax.block_until_ready(method(part, cost, scheme)[overlap:]))
    return concatenate(parts)
