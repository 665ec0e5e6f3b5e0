"""`bits=`: gives each weight the scheme under which the whole model loses least at a size."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._arguments.shardings import split_leaves
from jaxquant._interpret.interpreter import Handler, Site
from jaxquant._interpret.product import Product
from jaxquant._interpret.stages import Staged
from jaxquant._interpret.tracked import values_of
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._ptq.batches import Batch
from jaxquant._ptq.importance import by_importance
from jaxquant._ptq.losses import Loss, float_outputs, probe
from jaxquant._ptq.matrices import Roles, as_matrices, numbered, template
from jaxquant._ptq.model import Model
from jaxquant._ptq.moments import Statistics
from jaxquant._ptq.progress import with_progress
from jaxquant._ptq.rotations import Rotation, rotate
from jaxquant._ptq.shards import gathered, without_mesh
from jaxquant._ptq.spill import Spill, SpilledDict, return_freed_memory
from jaxquant._types.scheme import Scheme

_MOST_BATCHES, _SAMPLED_ROWS = 8, 32
_BYTES_IN_A_STAGE, _MOST_AT_ONCE = 1 << 27, 1 << 26
# About the share of its error that GPTQ leaves a matrix. It does not help a table's lookups.
_LEFT_BY_GPTQ = 0.5


class Option(NamedTuple):
    nbytes: int
    loss: float
    scheme: Scheme


class Sensitivity(NamedTuple):
    """An error e in one weight costs about `e² * rows * columns / rows.sum()`, matrix by matrix."""

    rows: jax.Array
    columns: jax.Array


def within_budget(
    model: Model,
    roles: Mapping[int, Roles],
    choices: Mapping[int, Sequence[Scheme]],
    rotations: Mapping[int, Rotation],
    bits: float,
    batches: Sequence[Batch],
    loss: Loss,
    by_gptq: bool,
    other_bytes: int,
) -> dict[int, Scheme]:
    sizes = {
        key: [template(model.array(key), roles[key], scheme).nbytes for scheme in schemes]
        for key, schemes in choices.items()
    }
    leaves = model.arrays | model.packed
    floats = {key: x for key, x in leaves.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    count = sum(x.size for x in floats.values())
    fixed = other_bytes + sum(_nbytes(x) for key, x in floats.items() if key not in choices)
    least = fixed + sum(map(min, sizes.values()))
    if 8 * least > bits * count:
        raise ValueError(
            f"`bits` is {bits}, but the smallest schemes take {np.ceil(800 * least / count) / 100} "
            f"bits a value, with the arrays that stay floats. `weights` can list smaller ones."
        )
    found = _sensitivities(model, {key: roles[key] for key in choices}, batches, loss)
    options = {}
    for key in with_progress(choices, "Trying schemes", unit=" weights"):
        share = _LEFT_BY_GPTQ if by_gptq and roles[key].is_multiplied else 1
        matrices = as_matrices(gathered(model.read(key)), roles[key])
        losses = _losses(matrices, found[key], choices[key], rotations.get(key))
        options[key] = sorted(
            map(Option, sizes[key], share * losses, choices[key]), key=lambda o: o[:2]
        )
    return _best(options, bits * count / 8 - least)


def _best(options: Mapping[int, list[Option]], room: float) -> dict[int, Scheme]:
    """From the smallest ones, it always takes the step that gains most for each byte."""
    chosen = {key: own[0] for key, own in options.items()}
    while steps := [
        ((now.loss - option.loss) / (option.nbytes - now.nbytes), key, option)
        for key, now in chosen.items()
        for option in options[key]
        if 0 < option.nbytes - now.nbytes <= room and option.loss <= now.loss
    ]:
        _, key, option = max(steps, key=lambda step: step[0])
        room -= option.nbytes - chosen[key].nbytes
        chosen[key] = option
    return {key: option.scheme for key, option in chosen.items()}


def _sensitivities(
    model: Model, roles: Mapping[int, Roles], batches: Sequence[Batch], loss: Loss
) -> dict[int, Sensitivity]:
    """The diagonal of the loss's curvature, by random probes, as sums over rows and columns."""

    def squared_slopes(arrays: dict[int, Any], batch: Batch, random: jax.Array) -> dict[int, Any]:
        def probed(weights: dict[int, Any]) -> jax.Array:
            result = model.run(arrays | weights, batch, *inlined)
            return probe(loss, float_outputs(result, batch.mask), random)

        slopes = jax.grad(probed)({key: arrays[key] for key in roles})
        return {key: _squared_sums(as_matrices(x, roles[key])) for key, x in slopes.items()}

    # A jitted call would need all its weights at once.
    inlined = (_OnFloats(), numbered(model.arrays, roles)) if model.is_lazy else ()
    measure = (
        _in_stages(squared_slopes, model)
        if model.is_lazy
        else partial(jax.jit(squared_slopes), model.arrays)
    )
    # With few batches, each is probed several times.
    chosen = np.linspace(0, len(batches) - 1, _MOST_BATCHES).round().astype(int)
    found = [
        jax.block_until_ready(measure(batches[index], jax.random.key(seed)))
        for seed, index in enumerate(
            with_progress(chosen, "Measuring sensitivity", unit=" batches")
        )
    ]
    return jax.tree.map(lambda *parts: np.mean(parts, axis=0), *gathered(found))


@jax.jit
def _squared_sums(slopes: jax.Array) -> Sensitivity:
    """A band of rows at a time, or XLA would hold all the squares in float32."""

    def add(columns: jax.Array, band: jax.Array) -> tuple[jax.Array, jax.Array]:
        squares = jnp.nan_to_num(jnp.square(band.astype(jnp.float32)), posinf=0)
        return columns + squares.sum(-2), squares.sum(-1)

    *stack, count, width = slopes.shape
    if slopes.size <= _MOST_AT_ONCE or stack or split_leaves(slopes):
        return Sensitivity(*add(jnp.float32(0), slopes)[::-1])
    bands = slopes.reshape(-1, math.gcd(count, 256), width)
    columns, rows = lax.scan(add, jnp.zeros(width, jnp.float32), bands)
    return Sensitivity(rows.ravel(), columns)


class _OnFloats(Handler):
    def product(self, site: Site, product: Product) -> jax.Array:
        return site.bind(*map(values_of, product.operands))[0]


def _in_stages(function: Callable[..., Any], model: Model) -> Callable[..., Any]:
    """`function(arrays, *data)` as one of the data, which reads each array where it needs it."""
    known: dict[Any, tuple[Staged, Any]] = {}
    keys = sorted(model.arrays)

    def run(*data: Any) -> Any:
        leaves, structure = jax.tree.flatten(data)
        if (kind := (structure, *map(jax.typeof, leaves))) not in known:
            closed, shapes = jax.make_jaxpr(function, return_shape=True)(model.arrays, *data)
            known[kind] = Staged(closed, len(keys), _BYTES_IN_A_STAGE), jax.tree.structure(shapes)
        program, results = known[kind]
        with Spill() as spill:
            state = SpilledDict(spill, program.start(leaves))
            for stage in program.stages:
                stage.advance(stage.constants(lambda position: model.read(keys[position])), state)
                return_freed_memory()
            return results.unflatten([state[variable] for variable in program.results])

    return run


def _nbytes(x: Any) -> int:
    return getattr(x, "nbytes", None) or x.size * x.dtype.itemsize


@jax.jit
def _mean_squares(matrix: jax.Array) -> jax.Array:
    return jnp.square(matrix.astype(jnp.float32)).mean(-1)


@without_mesh()
def _losses(
    matrices: Any, found: Sensitivity, schemes: Sequence[Scheme], rotation: Rotation | None
) -> np.ndarray:
    """What each scheme would cost a weight, going by a sample of the rows of each matrix."""
    losses = np.zeros(len(schemes))
    for index in np.ndindex(matrices.shape[:-2]):
        matrix, rows, columns = matrices[index], found.rows[index], found.columns[index]
        if rotation:
            matrix, (_, columns, _), _ = rotate(matrix, Statistics(1, columns), rotation)
        chosen = np.linspace(0, len(rows) - 1, _SAMPLED_ROWS).round().astype(int)
        sample = jnp.asarray(matrix[chosen], jnp.float32)
        # How a row's error grows with its size is known, so the sample only has to find the rest.
        sizes = np.asarray(_mean_squares(matrix))
        factor = (rows @ sizes) / max(rows.sum() * sizes[chosen].sum(), 1e-30)
        losses += [factor * float(_weighted_error(sample, columns, scheme)) for scheme in schemes]
    return losses


@partial(jax.jit, static_argnums=2)
def _weighted_error(w: jax.Array, columns: jax.Array, scheme: Scheme) -> jax.Array:
    importance = jnp.nan_to_num(columns / columns.mean(), nan=1)
    return jnp.square(dequantize(by_importance(w, importance, scheme)) - w).sum(0) @ columns
