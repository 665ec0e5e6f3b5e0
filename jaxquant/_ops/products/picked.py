"""Products in which each input picks one of a stack of matrices, which is read where it lies."""

import math
from functools import partial

import jax
import jax.numpy as jnp

from jaxquant._ops.convert.floats import to_float
from jaxquant._ops.moves.leaves import spread
from jaxquant._ops.moves.transpose import stored_as
from jaxquant._ops.products.activations import Activations, InputBlocks, with_activations
from jaxquant._ops.products.contract import Contraction, Operand
from jaxquant._ops.products.contraction import (
    Axes,
    as_matrices,
    in_stored_order,
    lengths,
    summed_as_stored,
)
from jaxquant._ops.products.route import note_copy, run_fused, with_route
from jaxquant._ops.products.weights import Options, planned
from jaxquant._types.qarray import QArray


@partial(jax.jit, static_argnums=(3, 5))
@with_route
def contract_picked(
    x: Operand,
    stack: QArray,
    picks: jax.Array,
    how: Contraction,
    activations: Activations,
    is_sorted: bool,
) -> jax.Array:
    """`picks` index the one batch axis of `stack`. Their first axes are the batch axes of `x`.

    The result is (*picks.shape, *free of x, *free of the stack).
    """
    axes, _ = summed_as_stored(how.a_axes._replace(batch=()), stack, how.b_axes._replace(batch=()))
    # Sorted picks are the rows of one ragged matrix, which has one tensor scale.
    batch = how.a_axes.batch
    axes = axes._replace(free=batch + axes.free) if is_sorted else axes._replace(batch=batch)
    product = partial(_product, how, is_sorted)
    return with_activations(product, x, axes, (stack, picks), activations)


def lies_as_stack(stack: QArray, axes: Axes) -> bool:
    """Whether `contract_picked` needs no copy of its codes."""
    return as_matrices(stack, in_stored_order(axes, stack, axes).weights) is not None


def _product(
    how: Contraction,
    is_sorted: bool,
    blocks: InputBlocks | None,
    x: Operand,
    stack_and_picks: tuple[QArray, jax.Array],
) -> jax.Array:
    (q, picks), x_axes, q_axes = stack_and_picks, how.a_axes, how.b_axes
    (picked,) = q_axes.batch
    if not lies_as_stack(q, q_axes):
        note_copy("the stacking axis is stored last")
        q = stored_as(q, [picked, *q_axes.free, *q_axes.contracting])
    if q._layout.extents(q.ndim)[q._permutation[picked]] > 1:
        q = spread(q, q._permutation[picked])
    order = in_stored_order(x_axes._replace(batch=()), q, q_axes._replace(batch=()))
    x_axes, q_axes = order.x._replace(batch=x_axes.batch), order.weights._replace(batch=(picked,))
    weights = as_matrices(q, q_axes)
    assert weights is not None
    assert how.dtype is not None
    has_choice = q.shape[picked] > 1
    weights = weights._replace(choices=q.shape[picked] if has_choice else 0)
    options = Options(how.dtype, how.precision, blocks)
    plan, operands = planned(x, x_axes, q, q_axes, weights, options)

    # Inputs that meet the same matrix become neighbours, so that it is read once.
    flat = picks.ravel().astype(jnp.int32)
    ranks = None if is_sorted or picks.size < 2 else jnp.argsort(flat)

    def for_each_pick(rows: jax.Array) -> jax.Array:
        batch = len(x_axes.batch)
        rows = rows.reshape(math.prod(rows.shape[:batch]), *rows.shape[batch:])
        repeats = math.prod(picks.shape[batch:])
        if ranks is not None:
            return rows[ranks // repeats]
        return rows if repeats == 1 else rows.repeat(repeats, axis=0)

    rows, x_params = jax.tree.map(for_each_pick, operands[:2])
    flat = flat if ranks is None else flat[ranks]
    y = run_fused(
        plan, operands._replace(x=rows, x_params=x_params, picks=flat if has_choice else None)
    )
    y = y if ranks is None else y[jnp.argsort(ranks)]
    y = y.reshape(*picks.shape, *y.shape[1:-1], *lengths(q.shape, q_axes.free))
    y = y.transpose(*range(picks.ndim), *(picks.ndim + axis for axis in order.restore))
    return to_float(y, how.dtype)
