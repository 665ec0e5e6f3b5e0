"""A float array times a `QArray`."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._arguments.shardings import as_varying_as
from jaxquant._backends.dispatch import define_jvp, define_transpose, run, without_kernel
from jaxquant._backends.xla.matmul import dense_matmul
from jaxquant._convert.dequantize import source_values
from jaxquant._convert.tangents import moves_scale, value_tangent
from jaxquant._plans.products import MatmulOperands, MatmulPlan
from jaxquant._plans.stored import stored_operands
from jaxquant._products.contraction import (
    Axes,
    as_matrices,
    as_rows,
    axes_from,
    in_stored_order,
    lengths,
)
from jaxquant._types.qarray import QArray


def float_product(
    x: jax.Array, x_axes: Axes, q: QArray, q_axes: Axes, dtype: np.dtype, precision: Any
) -> jax.Array:
    """The product, with the axes (*batch, *free of x, *free of q)."""
    stored, data, params = stored_operands(q)
    order = in_stored_order(x_axes, q, q_axes)
    weights = as_matrices(q, stored, order.weights)
    if weights is None and (axis := _stacking_axis(q, q_axes)) is not None:
        stack = jnp.broadcast_to(x[..., None], (*x.shape, q.shape[axis]))
        stack_axes = x_axes._replace(batch=(x.ndim, *x_axes.batch))
        matrix_axes = axes_from((axis, *q_axes.batch), q_axes.summed, q.ndim)
        y = float_product(stack, stack_axes, q, matrix_axes, dtype, precision)
        return jnp.moveaxis(y, 0, q_axes.free.index(axis) - len(q_axes.free))
    if weights is None:
        without_kernel("matmul", "the summed axes are neither the first nor the last ones stored")
        shape = list(q.shape)
        for x_axis, q_axis in zip(x_axes.batch, q_axes.batch, strict=True):
            shape[q_axis] = x.shape[x_axis]
        w = jnp.broadcast_to(source_values(q), shape)
        return dense_product(x, x_axes, w, q_axes, dtype, precision)

    # This makes the cotangent of a replicated `x` a sum over the shards.
    rows = as_varying_as(as_rows(x, order.x), q)
    (y,) = run(MatmulPlan(weights, dtype, precision), MatmulOperands(rows, data, params))
    return y.reshape(*y.shape[:-1], *lengths(q.shape, order.weights.free)).transpose(order.restore)


def _stacking_axis(q: QArray, axes: Axes) -> int | None:
    """A free axis along which whole matrices are stacked, so that it can serve as a batch axis."""
    batch, free, summed = (lengths(q._permutation, part) for part in axes)
    if summed and free and max((*batch, min(free))) < min(summed):
        return q._permutation.index(min(free))
    return None


def dense_product(
    a: jax.Array,
    a_axes: Axes,
    b: jax.Array,
    b_axes: Axes,
    dtype: np.dtype,
    precision: Any,
    **options: Any,
) -> jax.Array:
    sums = np.float64 if np.float64 in (a.dtype, b.dtype, dtype) else np.float32
    numbers = (a_axes.summed, b_axes.summed), (a_axes.batch, b_axes.batch)
    y = lax.dot_general(a.astype(sums), b.astype(sums), numbers, precision, **options)
    return y.astype(dtype)


def _tangent(plan: MatmulPlan, operands: MatmulOperands, tangents: Any) -> jax.Array:
    x, data, params = operands
    parts = [] if tangents.x is None else [*run(plan, operands._replace(x=tangents.x))]
    if moves_scale(tangents.params):
        d_w = value_tangent(plan.weights.stored, data, params, tangents.params)
        parts.append(dense_matmul(plan, x, d_w.reshape(plan.weights.matrix_shape(data))))
    return sum(parts[1:], parts[0])


def _cotangent(plan: MatmulPlan, operands: MatmulOperands, d_y: jax.Array) -> jax.Array:
    """The same kernel, summing over the weights' other axes."""
    other_way = plan.weights._replace(sums_rows=not plan.weights.sums_rows)
    return run(replace(plan, weights=other_way, dtype=operands.x.dtype), operands._replace(x=d_y))[
        0
    ]


define_jvp(MatmulPlan, _tangent)
define_transpose(MatmulPlan, _cotangent)
