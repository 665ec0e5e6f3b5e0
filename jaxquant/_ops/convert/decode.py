"""Codes to values along the stored axes, and their tangents. Quantized scales are decoded alike."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxquant._arguments.shardings import split_like
from jaxquant._backends.dispatch import run
from jaxquant._backends.plans.convert import DequantizeOperands, DequantizePlan
from jaxquant._backends.plans.stored import Stored, stored_operands
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.weights import unquantized
from jaxquant._ops.convert.arithmetic import exact_quotient, exact_sum
from jaxquant._ops.convert.custom_tangent import with_tangent
from jaxquant._ops.convert.floats import to_float
from jaxquant._types.names import FLOAT32, VALUE_DTYPES
from jaxquant._types.params import QParams, map_params, without_offset
from jaxquant._types.qarray import QArray, stored_params, with_params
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
    operands = DequantizeOperands(data, params, bias if offset is None else offset)
    (y,) = run(plan, jax.lax.stop_gradient(operands))
    y = with_tangent(partial(_tangent, plan), y, operands)
    return to_float(y.squeeze(-1) if q._layout.byte_per_code else y, dtype)


def plain(parameter: Any) -> Any:
    """A parameter as an array, even if it is quantized."""
    if isinstance(parameter, QArray):
        return decoded(parameter).transpose(parameter._permutation)
    return parameter


def plain_params(params: QParams, scheme: Scheme) -> QParams:
    """Arrays that give the same values, with no tensor scale but one that multiplies."""
    params = map_params(plain, params)
    if scheme.divide_by_tensor_scale and params.tensor_scale is not None:
        scale = exact_quotient(to_float(params.scale), params.tensor_scale)
        return QParams(scale, params.zero_point)
    return params


def with_plain_scales(q: QArray) -> QArray:
    return with_params(q, map_params(plain, stored_params(q)))


def _tangent(plan: DequantizePlan, primals: Any, tangents: Any) -> jax.Array:
    (y, operands), (_, d_params, d_bias) = primals, tangents[1]
    tangent = jnp.zeros_like(y, FLOAT32)
    if has_tangent(d_params):
        tangent += value_tangent(plan.stored, operands.data, operands.params, d_params)
    if d_bias is not None:
        blocks = Blocks(y.shape, plan.stored.extents)
        tangent = blocks.join(blocks.split(tangent) + blocks.split(d_bias.astype(FLOAT32)))
    return tangent.astype(y.dtype)


def has_scale_tangent(d_params: QParams) -> bool:
    return d_params.scale is not None or d_params.tensor_scale is not None


def has_tangent(d_params: Any) -> bool:
    """For the tangents of stored parameters, of which an integer zero point has none."""
    tangents = jax.tree.leaves(d_params)
    return any(type(d) is not SymbolicZero and d.dtype != jax.float0 for d in tangents)


def scale_tangent(params: QParams, d_params: QParams) -> jax.Array:
    """The tangent of `scale * tensor_scale`, if `has_scale_tangent(d_params)`."""
    parts = []
    if d_params.scale is not None:
        factor = 1 if params.tensor_scale is None else params.tensor_scale
        parts.append(d_params.scale.astype(FLOAT32) * factor)
    if d_params.tensor_scale is not None:
        parts.append(to_float(params.scale) * d_params.tensor_scale)
    return sum(parts[1:], parts[0])


def value_tangent(stored: Stored, data: jax.Array, params: QParams, d_params: QParams) -> jax.Array:
    """The tangent of the float32 values, if `has_tangent(d_params)`."""
    d_params = map_params(_parameter_tangent, params, d_params)
    params, _ = without_offset(map_params(unquantized, params))
    unscaled = QParams(jnp.ones((1,) * data.ndim, FLOAT32), params.zero_point)
    (levels,) = run(DequantizePlan(stored), DequantizeOperands(data, unscaled))
    blocks = Blocks(levels.shape, stored.extents)
    levels = blocks.split(levels)
    parts = []
    if has_scale_tangent(d_params):
        parts.append(levels * blocks.split(scale_tangent(params, d_params)))
    if d_params.zero_point is not None:
        parts.append(jnp.ones_like(levels) * blocks.split(d_params.zero_point.astype(FLOAT32)))
    return blocks.join(sum(parts[1:], parts[0]))


def _parameter_tangent(parameter: Any, tangent: Any) -> jax.Array | None:
    if not has_tangent(tangent):
        return None
    if isinstance(parameter, QArray):
        return value_tangent(*stored_operands(parameter), stored_params(tangent))
    return tangent
