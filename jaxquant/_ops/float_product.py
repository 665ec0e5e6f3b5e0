"""A float array times a `QArray`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._dispatch import Operation, without_kernel
from jaxquant._ops.codes import stored_operands
from jaxquant._ops.contraction import (
    Axes,
    as_matrices,
    as_rows,
    axes_from,
    in_stored_order,
    lengths,
)
from jaxquant._ops.dequantize import decode, dequantize, value_tangent
from jaxquant._ops.inputs import FLOAT32, as_varying_as
from jaxquant._pure import matmul as pure
from jaxquant._types.params import leaves_of
from jaxquant._types.plans import DequantizePlan, MatmulPlan
from jaxquant._types.qarray import QArray


def _dequantize_first(plan: MatmulPlan, x: jax.Array, data: jax.Array, *params: Any) -> Any:
    """The kernel dequantizes each shard, and XLA sums across them."""
    w = decode(DequantizePlan(plan.weights.stored, FLOAT32), data, *params, None)
    return (pure.dense_matmul(plan, x, w.reshape(plan.weights.matrix_shape(data))),)


_MATMUL = Operation(
    pure.matmul,
    mapped=lambda mapped: (0, 1) if any(mapped[1:]) else (0,),
    in_parts=lambda _: _dequantize_first,
)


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
        w = jnp.broadcast_to(dequantize(q, FLOAT32), shape)
        return dense_product(x, x_axes, w, q_axes, dtype, precision)

    # This makes the cotangent of a replicated `x` a sum over the shards.
    rows = as_varying_as(as_rows(x, order.x), q)
    (y,) = _MATMUL(MatmulPlan(weights, dtype, precision), rows, data, *leaves_of(params))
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


def _tangent(plan: MatmulPlan, operands: Any, tangents: Any) -> jax.Array:
    x, data, *params = operands
    d_x, _, d_scale, _, d_tensor_scale = tangents
    terms = [] if d_x is None else [*_MATMUL(plan, d_x, data, *params)]
    if d_scale is not None or d_tensor_scale is not None:
        to_float = DequantizePlan(plan.weights.stored, FLOAT32)
        scale, zero_point, tensor_scale = params
        d_w = value_tangent(
            to_float, data, scale, zero_point, tensor_scale, d_scale, d_tensor_scale
        )
        terms.append(pure.dense_matmul(plan, x, d_w.reshape(plan.weights.matrix_shape(data))))
    return sum(terms[1:], terms[0])


def _cotangent(plan: MatmulPlan, d_y: jax.Array, dtype: np.dtype, *weights: Any) -> jax.Array:
    """The same kernel, summing over the weights' other axes."""
    other_way = plan.weights._replace(sums_rows=not plan.weights.sums_rows)
    return _MATMUL(MatmulPlan(other_way, dtype, plan.precision), d_y, *weights)[0]


_MATMUL.define_jvp(_tangent)
_MATMUL.define_transpose(_cotangent)
