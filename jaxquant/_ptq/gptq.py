"""Rounds one matrix so that its products lose least: GPTQ, with a step before it and one after.

With H the second moments of the inputs, the error e of a row costs e H eᵀ.

1. The target moves, so that the inputs that it really gets come nearer to giving the float model's
   outputs (Arai and Ichikawa, "Quantization Error Propagation", 2025).
2. Columns are rounded from the most important down, and each passes its error on to those that are
   left (Frantar et al., "GPTQ", 2022). The scales are fixed beforehand, so no order is stored.
3. The scales are fitted to the codes, and the codes to the scales, alternately.

A trellis takes the second step a word of columns at a time, and skips the third.
"""

from __future__ import annotations

import dataclasses
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jax.scipy.sparse.linalg import cg
from jax.typing import ArrayLike

from jaxquant._arguments.arrays import as_floats
from jaxquant._ops.calibrate.grid import Grid, for_each_value, grid_of, nearest_levels
from jaxquant._ops.calibrate.minmax import minmax
from jaxquant._ops.calibrate.mse import least_error
from jaxquant._ops.convert.parameters import rounded_params
from jaxquant._ops.convert.quantize import quantize
from jaxquant._ptq.importance import by_rows, weighted_mse
from jaxquant._ptq.moments import Statistics
from jaxquant._ptq.nonfinite import is_all_finite
from jaxquant._types.formats import WORD, largest_value, word_length
from jaxquant._types.layout import check_whole_words
from jaxquant._types.model_schemes import weight_scheme
from jaxquant._types.params import QParams
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, SchemeLike

_COLUMNS_AT_ONCE = 32
_ROUNDS, _FITTING_STEPS = 2, 3
# Other data has other moments. So H gains this share of its diagonal, more with few rows for each
# column, and a share of the diagonal's mean.
_SHRINKAGE, _SHRINKAGE_BY_COLUMNS, _DAMPING = 0.03, 0.5, 0.003
# Weak correlations, as of a language model's inputs, belong to the data as much as to the model.
# Strong ones, as between pixels, last. So it gains this times the square of their independence.
_SHRINKAGE_BY_INDEPENDENCE = 0.7
# Half of the step has most of its gain, and a quarter of its noise.
_SHARE_OF_DRIFT = 0.5

_times = partial(jnp.matmul, precision="highest")


class Cost(NamedTuple):
    """The damped H, with its rows and columns in the `order` of rounding."""

    order: jax.Array
    hessian: jax.Array
    root: jax.Array  # The upper triangle U with U Uᵀ = H.
    unit: jax.Array  # H is divided by it.
    drift: jax.Array | None = None  # That of the `Statistics`.

    def of(self, errors: jax.Array) -> jax.Array:
        errors = errors[:, self.order]
        return jnp.vdot(errors, _times(errors, self.hessian))


def gptq(weight: ArrayLike, statistics: Statistics, scheme: SchemeLike) -> QArray:
    """Rounds one matrix so that its products lose least. This is `method="gptq"`.

    Args:
      weight: An (out, in) matrix.
      statistics: Those of its inputs.
      scheme: As `weights` of `quantize_model`.

    Returns:
      A `QArray` that stands for float32.

    Example:
      >>> w, x = jnp.array([[7.0, 0.4, 0.4]]), jnp.array([[9.0, 0, 0], [0, 1, 1]] * 50)
      >>> jq.gptq(w, jq.Statistics(len(x), x.T @ x), "int4").codes[0, 1:].sum().tolist()
      1
    """
    w, scheme = jnp.asarray(as_floats("weight", weight)), weight_scheme(scheme)
    if not isinstance(statistics, Statistics):
        raise TypeError(f"`statistics` must be a Statistics, but is a {type(statistics).__name__}.")
    count, sums = statistics.count, jax.tree.map(partial(as_floats, "statistics"), statistics[1:])
    if w.ndim != 2 or {x.shape for x in jax.tree.leaves(sums)} != {w.shape[1:] * 2}:
        raise ValueError(
            f"`weight` must be (out, in) and the arrays of `statistics` (in, in), but they are "
            f"{w.shape} and {jax.tree.map(jnp.shape, sums)}."
        )
    hessian, drift = jax.tree.map(partial(jnp.asarray, dtype=jnp.float32), sums)
    if not isinstance(count, jax.core.Tracer) and not count:
        # No error can be passed on, and this is far quicker for a large table.
        return weighted_mse(w, Statistics(0, hessian), scheme)
    word = word_length(scheme._code_format)
    check_whole_words(scheme._code_format, w.shape)
    cost = cost_of(Statistics(jnp.float32(count), hessian), word)
    return by_rows(_by_words if word > 1 else _by_columns, w, cost._replace(drift=drift), scheme)


def cost_of(statistics: Statistics, word: int = 1) -> Cost:
    """Rounding errors can leave H indefinite. More damping cures that.

    H may outweigh its matrix, so all that follows reads these arrays in place.
    """

    def is_too_little(damping: Any) -> Any:
        return jnp.isfinite(damping) & ~jnp.isfinite(_damped(statistics, damping, word).root).all()

    cost = _damped(statistics, _DAMPING, word)
    if not isinstance(cost.root, jax.core.Tracer) and is_all_finite(cost.root):
        return cost
    del cost
    damping = lax.while_loop(is_too_little, lambda d: d * 10, jnp.float32(_DAMPING))
    return _damped(statistics, damping, word)


@partial(jax.jit, static_argnums=2)
def _damped(statistics: Statistics, damping: jax.Array, word: int) -> Cost:
    """The columns of a `word` stay together."""
    unit = jnp.maximum(statistics.diagonal.mean(), 1e-30)
    diagonal, rows = jnp.nan_to_num(statistics.diagonal / unit), jnp.maximum(statistics.count, 1)
    order = jnp.argsort(-diagonal.reshape(-1, word).sum(1).repeat(word)).astype(jnp.int32)
    hessian, diagonal = jnp.nan_to_num(statistics.hessian[order][:, order] / unit), diagonal[order]
    shrinkage = _SHRINKAGE + _SHRINKAGE_BY_COLUMNS * len(diagonal) / rows
    hessian += jnp.diag(shrinkage * diagonal + damping)
    # The share of a usual input that the later ones do not predict.
    independence = jnp.median(jnp.square(jnp.diagonal(_root(hessian))) / jnp.diagonal(hessian))
    hessian += jnp.diag(_SHRINKAGE_BY_INDEPENDENCE * independence**2 * diagonal)
    return Cost(order, hessian, _root(hessian), unit)


def _root(hessian: jax.Array) -> jax.Array:
    return lax.linalg.cholesky(hessian[::-1, ::-1], symmetrize_input=False)[::-1, ::-1]


def _target(w: jax.Array, cost: Cost) -> jax.Array:
    """A step towards w + w Dᵀ H⁻¹, where D is the drift."""
    if cost.drift is None:
        return w
    moves = jnp.nan_to_num(_times(w, cost.drift.T) / cost.unit)[:, cost.order]
    solved = solve_triangular(cost.root, solve_triangular(cost.root, moves.T), trans="T")
    return w + _SHARE_OF_DRIFT * solved.T[:, jnp.argsort(cost.order)]


@partial(jax.jit, static_argnums=2)
def _by_words(w: jax.Array, cost: Cost, scheme: Scheme) -> QArray:
    """A trellis rounds a word of columns at once, and then passes their errors on."""
    params = minmax(target := _target(w, cost), _for_any_tails(scheme))[0]
    targets, grids = jax.tree.map(lambda x: x[:, cost.order], (target, _grid(params, scheme, w)))

    def round_word(index: int, errors: jax.Array) -> jax.Array:
        word = partial(lax.dynamic_slice_in_dim, start_index=index * WORD, slice_size=WORD, axis=1)
        own, feedback, grid = jax.tree.map(word, (targets, cost.root, grids))
        moves = solve_triangular(word(feedback, axis=0), _times(errors, feedback).T, trans="T")
        values = nearest_levels(own + moves.T, grid, scheme) * grid.step
        return lax.dynamic_update_slice_in_dim(errors, own - values, index * WORD, 1)

    errors = lax.fori_loop(0, w.shape[1] // WORD, round_word, jnp.zeros_like(targets))
    return quantize(target - errors[:, jnp.argsort(cost.order)], scheme, params)


def _for_any_tails(scheme: Scheme) -> Scheme:
    """Each trial of a scale would cost a search. The fourth moment tells about as much."""
    format: Any = scheme._code_format

    def reach(group: jax.Array) -> jax.Array:
        unit = jnp.maximum(jnp.abs(group).max(), 1e-30)
        deviation = unit * (jnp.mean((group / unit) ** 4) / 3) ** 0.25
        return deviation * largest_value(format) / format.deviation

    return dataclasses.replace(scheme, scale_rule=reach)


@partial(jax.jit, static_argnums=2)
def _by_columns(w: jax.Array, cost: Cost, scheme: Scheme) -> QArray:
    target, pivots = _target(w, cost), jnp.diagonal(cost.root)
    # This is what an error in a column costs once the later ones have made up for it.
    importance = jnp.square(pivots)[jnp.argsort(cost.order)]
    params = least_error(target, scheme, importance[None])
    values = _sweep(target, target, params, scheme, cost.order, cost.root)

    def alternate(_: int, state: tuple[QParams, jax.Array]) -> tuple[QParams, jax.Array]:
        params, values = _refitted(target, *state, scheme, cost)
        return params, _sweep(target, values, params, scheme, cost.order, cost.hessian)

    params, values = lax.fori_loop(0, _ROUNDS, alternate, (params, values))
    return quantize(values, scheme, params)


def _grid(params: QParams, scheme: Scheme, like: jax.Array) -> Grid:
    return Grid(*(for_each_value(part, scheme, like.shape) for part in grid_of(params, scheme)))


def _sweep(
    target: jax.Array,
    values: jax.Array,
    params: QParams,
    scheme: Scheme,
    order: jax.Array,
    feedback: jax.Array,
) -> jax.Array:
    """Column j becomes the nearest to its target plus the others' errors.

    That of column i counts `feedback[i, j] / feedback[j, j]` times.
    """
    count, size = len(order), _COLUMNS_AT_ONCE
    padding = (0, -count % size)

    def in_batches(matrix: jax.Array) -> jax.Array:
        return jnp.pad(matrix.T[order], [padding, (0, 0)]).reshape(-1, size, len(matrix))

    pivots = jnp.pad(jnp.diagonal(feedback), padding, constant_values=1).reshape(-1, size, 1)
    feedback = jnp.pad(feedback, padding)
    targets, grids = jax.tree.map(in_batches, (target, _grid(params, scheme, target)))

    def round_batch(batch: int, errors: jax.Array) -> jax.Array:
        own = lax.dynamic_slice_in_dim(feedback, batch * size, size, 1).T / pivots[batch]
        rows, columns = jnp.indices(own.shape, jnp.int32)
        own = jnp.where(batch * size + rows == columns, 0, own)
        within = lax.dynamic_slice_in_dim(own, batch * size, size, 1)
        wanted = targets[batch] + _times(own, errors.reshape(len(feedback), -1))
        before = targets[batch] - errors[batch]

        def round_column(j: int, changes: jax.Array) -> jax.Array:
            grid = Grid(grids.step[batch, j], grids.shift[batch, j])
            levels = nearest_levels(wanted[j] + _times(within[j], changes), grid, scheme)
            return changes.at[j].set(before[j] - (levels * grid.step + grid.shift))

        return errors.at[batch].add(lax.fori_loop(0, size, round_column, jnp.zeros_like(wanted)))

    errors = lax.fori_loop(0, len(targets), round_batch, in_batches(target - values))
    return target - errors.reshape(len(feedback), -1)[jnp.argsort(order)].T


def _refitted(
    target: jax.Array, params: QParams, values: jax.Array, scheme: Scheme, cost: Cost
) -> tuple[QParams, jax.Array]:
    """The scales and offsets that suit the codes best, if they still gain once they are rounded."""
    if scheme.scale_dtype.itemsize == 1:
        return params, values
    old, grid = grid_of(params, scheme), _grid(params, scheme, target)
    levels = nearest_levels(values, grid, scheme)
    # A zero point stays, and so its shift moves with the scale.
    steps = levels if scheme.offset else jnp.where(grid.step == 0, 0, values / grid.step)
    slopes = [steps, jnp.ones_like(steps)][: 1 + scheme.offset]

    changes = _best_changes(target - values, slopes, old.step, scheme, cost)
    zero_point = old.shift + changes[1] if scheme.offset else params.zero_point
    fitted = rounded_params(QParams(old.step + changes[0], zero_point), scheme)
    grid = _grid(fitted, scheme, target)
    new = levels * grid.step + grid.shift
    gains = cost.of(target - new) < cost.of(target - values)
    return jax.tree.map(partial(jnp.where, gains), (fitted, new), (params, values))


def _best_changes(
    errors: jax.Array, slopes: list[jax.Array], like: jax.Array, scheme: Scheme, cost: Cost
) -> list[jax.Array]:
    """A few steps of least squares, for parameters that move each value by these `slopes`."""
    places = jnp.argsort(cost.order)
    diagonal = jnp.diagonal(cost.hessian)[places]

    def spread(per_group: jax.Array) -> jax.Array:
        return for_each_value(per_group, scheme, errors.shape)

    def group_sums(per_value: jax.Array) -> jax.Array:
        return jax.vjp(spread, like)[1](per_value)[0]

    def gradient(errors: jax.Array) -> list[jax.Array]:
        weighted = _times(errors[:, cost.order], cost.hessian)[:, places]
        return [group_sums(weighted * slope) for slope in slopes]

    def moved(changes: list[jax.Array]) -> jax.Array:
        return reduce(jnp.add, map(jnp.multiply, map(spread, changes), slopes))

    curvatures = [group_sums(diagonal[None] * slope * slope) for slope in slopes]
    return cg(
        lambda changes: gradient(moved(changes)),
        gradient(errors),
        M=lambda r: [jnp.where(c > 0, x / c, 0) for x, c in zip(r, curvatures, strict=True)],
        maxiter=_FITTING_STEPS,
    )[0]
