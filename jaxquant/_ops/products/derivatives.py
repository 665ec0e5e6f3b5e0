"""The derivatives of the product plans, and the straight-through rule of `activations=`."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax

from jaxquant._backends.dispatch import define_jvp, define_transpose, run
from jaxquant._backends.lowering import without_fusion
from jaxquant._backends.plans.joint import JointOperands, JointPlan
from jaxquant._backends.plans.products import (
    NO_PARAMS,
    BinaryMatmulPlan,
    ConvolutionPlan,
    IntegerMatmulPlan,
    MatmulPlan,
    ProductOperands,
    ProductPlan,
)
from jaxquant._backends.xla.convolution import dense_convolution
from jaxquant._backends.xla.gather import gathering
from jaxquant._backends.xla.inputs import input_values
from jaxquant._backends.xla.matmul import dense_matmul
from jaxquant._backends.xla.weights import Decoder
from jaxquant._ops.convert.custom_tangent import with_tangent
from jaxquant._ops.convert.decode import has_tangent, value_tangent


def _tangent(plan: ProductPlan, operands: ProductOperands, tangents: Any) -> jax.Array:
    """A product is linear in float inputs, and in each operand's scales."""
    x, x_params, data, params, indices = operands
    in_floats: ProductPlan = MatmulPlan(plan.weights, plan.dtype, plan.precision)
    dense: Callable[..., jax.Array] = dense_matmul
    if isinstance(plan, ConvolutionPlan):
        in_floats, dense = replace(plan, block=None, levels=None), dense_convolution
    d_x = tangents.x
    if tangents.x_params.scale is not None:
        d_x = input_values(plan, x, replace(x_params, scale=tangents.x_params.scale))
    parts: list[jax.Array] = []
    if d_x is not None:
        parts += run(in_floats, operands._replace(x=d_x, x_params=NO_PARAMS))
    if has_tangent(tangents.params):
        without_fusion("its derivative by the weights' scales is as large as the float weights")
        d_w = value_tangent(plan.weights.stored, data, params, tangents.params)
        times = partial(dense, plan, input_values(plan, x, x_params))
        parts.append(gathering(plan.weights, indices, times, d_w))
    return sum(parts[1:], parts[0])


def _cotangent(plan: MatmulPlan, operands: ProductOperands, d_y: jax.Array) -> jax.Array:
    """The same kernel, summing over the weights' other axes."""
    other_way = plan.weights._replace(sums_rows=not plan.weights.sums_rows)
    backward = replace(plan, weights=other_way, dtype=operands.x.dtype)
    return run(backward, operands._replace(x=d_y))[0]


def _joint_tangents(plan: JointPlan, operands: JointOperands, tangents: Any) -> list[Any]:
    pairs = zip(operands.apart(), tangents.apart(), strict=True)
    return [_tangent(plan.each, own, d) if jax.tree.leaves(d) else None for own, d in pairs]


def _joint_cotangent(plan: Any, operands: JointOperands, *d_ys: jax.Array) -> jax.Array:
    return reduce(operator.add, map(partial(_cotangent, plan.each), operands.apart(), d_ys))


def _convolution_cotangent(
    plan: ConvolutionPlan, operands: ProductOperands, d_y: jax.Array
) -> jax.Array:
    without_fusion("the gradient of a convolution dequantizes its filters")
    filters = Decoder.of(plan.weights, operands.data, operands.params).values()
    return jax.linear_transpose(partial(dense_convolution, plan, w=filters), operands.x)(d_y)[0]


define_jvp(MatmulPlan, _tangent)
define_jvp(IntegerMatmulPlan, _tangent)
define_jvp(BinaryMatmulPlan, _tangent)
define_jvp(ConvolutionPlan, _tangent)
define_jvp(JointPlan, _joint_tangents)
define_transpose(MatmulPlan, _cotangent)
define_transpose(JointPlan, _joint_cotangent)
define_transpose(ConvolutionPlan, _convolution_cotangent)


def straight_through(
    in_floats: Callable[[jax.Array, Any], jax.Array], y: jax.Array, x: jax.Array, q: Any
) -> jax.Array:
    """`y`, which came from a constant `x`, moving with `x` as `in_floats(x, q)` does."""

    def tangent(primals: Any, tangents: Any) -> jax.Array | None:
        (_, _, q), (d_y, d_x, _) = primals, tangents
        if d_x is None:
            return d_y
        return in_floats(d_x, q) if d_y is None else d_y + in_floats(d_x, q)

    return with_tangent(tangent, y, x, q)
