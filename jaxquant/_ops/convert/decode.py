"""Codes to values, along the stored axes. Scales that are quantized are decoded the same way."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.shardings import split_like
from jaxquant._backends.dispatch import run
from jaxquant._backends.plans.convert import DequantizeOperands, DequantizePlan
from jaxquant._backends.plans.stored import stored_operands
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._ops.convert.arithmetic import exact_quotient, exact_sum
from jaxquant._ops.convert.floats import to_float
from jaxquant._ops.convert.moving import moving
from jaxquant._ops.convert.tangents import moves_values, value_tangent
from jaxquant._types.names import FLOAT32, VALUE_DTYPES
from jaxquant._types.params import QParams, leaves_of, without_offset
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme


def decoded(
    q: QArray, dtype: np.dtype = FLOAT32, bias: jax.Array | None = None, fused: bool = False
) -> jax.Array:
    """`bias` has the stored axes too."""
    stored, data, params = stored_operands(q)
    params, offset = without_offset(plain_params(params, q._layout.scheme))
    if offset is not None and bias is not None:
        return to_float(exact_sum(decoded(q), to_float(bias)), dtype)
    if bias is not None:
        bias = bias[..., None] if q._layout.byte_per_code else bias
        data = split_like(data, bias)
    plan = DequantizePlan(
        stored, dtype if dtype in VALUE_DTYPES else FLOAT32, fused and offset is None
    )
    y = _decode(plan, DequantizeOperands(data, params, bias if offset is None else offset))
    return to_float(y.squeeze(-1) if q._layout.byte_per_code else y, dtype)


def plain(parameter: Any) -> Any:
    """A parameter as an array, even if it is quantized."""
    if isinstance(parameter, QArray):
        return decoded(parameter).transpose(parameter._permutation)
    return parameter


def plain_params(params: QParams, scheme: Scheme) -> QParams:
    """Arrays that give the same values, with no tensor scale but one that multiplies."""
    scale, zero_point, tensor_scale = map(plain, leaves_of(params))
    if scheme.divide_by_tensor_scale and tensor_scale is not None:
        return QParams(exact_quotient(to_float(scale), tensor_scale), zero_point)
    return QParams(scale, zero_point, tensor_scale)


def with_plain_scales(q: QArray) -> QArray:
    return dataclasses.replace(q, scale=plain(q.scale), zero_point=plain(q.zero_point))


def _decode(plan: DequantizePlan, operands: DequantizeOperands) -> jax.Array:
    (y,) = run(plan, jax.lax.stop_gradient(operands))
    return moving(partial(_tangent, plan), y, operands)


def _tangent(plan: DequantizePlan, primals: Any, tangents: Any) -> jax.Array:
    (y, operands), (_, d_params, d_bias) = primals, tangents[1]
    tangent = jnp.zeros_like(y, FLOAT32)
    if moves_values(d_params):
        tangent += value_tangent(plan.stored, operands.data, operands.params, d_params)
    if d_bias is not None:
        blocks = Blocks(y.shape, plan.stored.extents)
        tangent = blocks.join(blocks.split(tangent) + blocks.split(d_bias.astype(FLOAT32)))
    return tangent.astype(y.dtype)
