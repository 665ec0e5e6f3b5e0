"""Runs a method on each matrix of a model, with the statistics of the inputs that it multiplies."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial

import jax
import jax.numpy as jnp

from jaxquant._arguments.paths import listed
from jaxquant._ptq.batches import Batch
from jaxquant._ptq.journal import Journal
from jaxquant._ptq.layerwise import Layers, Matrix, visit_layers
from jaxquant._ptq.matrices import Roles
from jaxquant._ptq.methods import Method
from jaxquant._ptq.model import Model
from jaxquant._ptq.moments import Statistics
from jaxquant._ptq.nonfinite import with_nonfinite
from jaxquant._ptq.rotations import Rotation, rotate
from jaxquant._ptq.shards import without_mesh
from jaxquant._ptq.trees import noting_array
from jaxquant._types.qarray import QArray, with_rotation
from jaxquant._types.scheme import Scheme
from jaxquant._types.suspect import warn


def fitted(
    model: Model,
    roles: Mapping[int, Roles],
    schemes: Mapping[int, Scheme],
    batches: Iterable[Batch] | None,
    rotations: Mapping[int, Rotation],
    methods: Mapping[int, Method],
    reads_hessian: bool,
    float_layers: Mapping[int, Iterable[int]],
    journal: Journal,
) -> dict[int, QArray]:
    """Unless a method `reads_hessian`, it gets only the diagonal, for the float model's inputs."""
    layers = Layers(model, {key: roles[key] for key in schemes})
    layers.in_floats = {Matrix(key, layer) for key in float_layers for layer in float_layers[key]}
    doubts: dict[Matrix, list[str]] = {}

    def rounded(matrix: Matrix, w: jax.Array, seen: Statistics | None) -> QArray:
        if seen is None:
            seen = Statistics(0, (jnp.eye if reads_hessian else jnp.ones)(w.shape[1], dtype="f4"))
        elif roles[matrix.key].is_table:
            seen = seen._replace(drift=None)
        q = methods[matrix.key](w, seen, schemes[matrix.key])
        return with_nonfinite(w, q) if isinstance(w, jax.core.Tracer) else q

    def quantized(matrix: Matrix, w: jax.Array, seen: Statistics | None) -> QArray:
        if rotation := rotations.get(matrix.key):
            w, seen, smoothing = rotate(w, seen, rotation)
            return with_rotation(rounded(matrix, w, seen), smoothing, rotation.block)
        return rounded(matrix, w, seen)

    @without_mesh()
    def visit(matrix: Matrix, w: jax.Array, seen: Statistics | None) -> QArray:
        expects_data = batches is not None and roles[matrix.key].is_multiplied
        doubts[matrix] = _doubts(seen) if expects_data else []
        with noting_array(layers.name(matrix), w):
            q = jax.block_until_ready(quantized(matrix, w, seen))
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
    if batches is not None:
        visit_layers(layers, batches, visit, carries=reads_hessian)
    finish_without_data(m for m in layers.matrices if m not in layers.done)
    layers.restored.clear()
    _report(layers, doubts)
    return {key: layers.quantized(key) for key in schemes}


def _doubts(seen: Statistics | None) -> list[str]:
    if seen is None:
        return ["saw no data, and are rounded by their own values alone"]
    doubts = []
    if not seen.diagonal.all():
        doubts.append("have inputs that were always zero, whose weights are rounded to the nearest")
    if seen.hessian.ndim == 2 and seen.count < len(seen.hessian):
        doubts.append("saw fewer rows of data than they have inputs, and so gain less")
    return doubts


def _report(layers: Layers, doubts: Mapping[Matrix, list[str]]) -> None:
    names = defaultdict(list)
    for matrix, own in doubts.items():
        for doubt in own:
            names[doubt].append(layers.name(matrix))
    for doubt, own in names.items():
        warn(f"The weights at {listed(own)} {doubt}. More `data`, or more varied, would help.")
