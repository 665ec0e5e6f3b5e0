"""Products in which each input gathers a matrix from a stack, and reads it where it lies."""

import math
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from jaxquant._backends.dispatch import run
from jaxquant._ops.convert.floats import to_float
from jaxquant._ops.moves.leaves import spread
from jaxquant._ops.moves.transpose import stored_as
from jaxquant._ops.products.activations import Activations, InputBlocks, with_activations
from jaxquant._ops.products.contract import Contraction, Operand
from jaxquant._ops.products.contraction import (
    Axes,
    as_matrices,
    contracting_as_stored,
    in_stored_order,
    lengths,
)
from jaxquant._ops.products.planning import Options, Route, Routed, plan_product
from jaxquant._ops.products.unfused import copying
from jaxquant._ops.products.weights import product_operands
from jaxquant._types.qarray import QArray


@partial(jax.jit, static_argnums=(3, 5))
def contract_gathered(
    x: Operand,
    stack: QArray,
    indices: jax.Array,
    how: Contraction,
    activations: Activations,
    is_sorted: bool,
) -> Routed:
    """`indices` index the one batch axis of `stack`. Their first axes are the batch axes of `x`.

    The result is (*indices.shape, *free of x, *free of the stack).
    """
    axes, _ = contracting_as_stored(
        how.a_axes._replace(batch=()), stack, how.b_axes._replace(batch=())
    )
    # Sorted indices are the rows of one ragged matrix, which has one tensor scale.
    batch = how.a_axes.batch
    axes = axes._replace(free=batch + axes.free) if is_sorted else axes._replace(batch=batch)
    product = partial(_product, how, is_sorted)
    return with_activations(product, x, axes, (stack, indices), activations)


def lies_as_stack(stack: QArray, axes: Axes) -> bool:
    """Whether `contract_gathered` needs no copy of its codes."""
    return as_matrices(stack, in_stored_order(axes, stack, axes).weights) is not None


def _product(
    how: Contraction,
    is_sorted: bool,
    blocks: InputBlocks | None,
    x: Operand,
    stack_and_indices: tuple[QArray, jax.Array],
) -> Routed:
    (q, indices), x_axes, q_axes = stack_and_indices, how.a_axes, how.b_axes
    (stacking,) = q_axes.batch
    if not lies_as_stack(q, q_axes):
        moved = stored_as(q, [stacking, *q_axes.free, *q_axes.contracting])
        again = partial(_product, how, is_sorted, blocks, x, (moved, indices))
        return copying("the stacking axis is stored last", again)
    if q._layout.extents(q.ndim)[q._permutation[stacking]] > 1:
        q = spread(q, q._permutation[stacking])
    order = in_stored_order(x_axes._replace(batch=()), q, q_axes._replace(batch=()))
    x_axes, q_axes = order.x._replace(batch=x_axes.batch), order.weights._replace(batch=(stacking,))
    assert how.dtype is not None
    plan = plan_product(x, x_axes, q, q_axes, Options(how.dtype, how.precision, blocks))
    assert not isinstance(plan, str), plan
    if has_choice := q.shape[stacking] > 1:
        plan = replace(plan, weights=plan.weights._replace(choices=q.shape[stacking]))
    operands = product_operands(plan, x, x_axes, q, blocks)

    # Inputs that gather the same matrix become neighbours, so that it is read once.
    flat = indices.ravel().astype(jnp.int32)
    ranks = None if is_sorted or indices.size < 2 else jnp.argsort(flat)

    def for_each_index(rows: jax.Array) -> jax.Array:
        batch = len(x_axes.batch)
        rows = rows.reshape(math.prod(rows.shape[:batch]), *rows.shape[batch:])
        repeats = math.prod(indices.shape[batch:])
        if ranks is not None:
            return rows[ranks // repeats]
        return rows if repeats == 1 else rows.repeat(repeats, axis=0)

    rows, x_params = jax.tree.map(for_each_index, operands[:2])
    flat = flat if ranks is None else flat[ranks]
    operands = operands._replace(x=rows, x_params=x_params, indices=flat if has_choice else None)
    (y,) = run(plan, operands)
    y = y if ranks is None else y[jnp.argsort(ranks)]
    y = y.reshape(*indices.shape, *y.shape[1:-1], *lengths(q.shape, q_axes.free))
    y = y.transpose(*range(indices.ndim), *(indices.ndim + axis for axis in order.restore))
    return to_float(y, how.dtype), Route.of(plan, operands)
