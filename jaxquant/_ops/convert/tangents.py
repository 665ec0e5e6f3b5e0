"""How dequantized values move with their scales and offsets. A tangent of None is zero."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxquant._backends.dispatch import run
from jaxquant._backends.plans.convert import DequantizeOperands, DequantizePlan
from jaxquant._backends.plans.stored import Stored, stored_operands
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.weights import unquantized
from jaxquant._ops.convert.floats import to_float
from jaxquant._types.names import FLOAT32
from jaxquant._types.params import QParams, leaves_of, without_offset
from jaxquant._types.qarray import QArray, stored_params


def nonzero(tangent: Any) -> jax.Array | None:
    is_zero = tangent is None or type(tangent) is SymbolicZero or tangent.dtype == jax.dtypes.float0
    return None if is_zero else tangent


def moves_scale(d_params: QParams) -> bool:
    return d_params.scale is not None or d_params.tensor_scale is not None


def moves_values(d_params: Any) -> bool:
    """For the tangents of stored parameters, of which an integer zero point has none."""
    return bool(jax.tree.leaves(jax.tree.map(nonzero, d_params)))


def scale_tangent(params: QParams, d_params: QParams) -> jax.Array:
    """The tangent of `scale * tensor_scale`, if `moves_scale(d_params)`."""
    parts = []
    if d_params.scale is not None:
        factor = 1 if params.tensor_scale is None else params.tensor_scale
        parts.append(d_params.scale.astype(FLOAT32) * factor)
    if d_params.tensor_scale is not None:
        parts.append(to_float(params.scale) * d_params.tensor_scale)
    return sum(parts[1:], parts[0])


def value_tangent(stored: Stored, data: jax.Array, params: QParams, d_params: QParams) -> jax.Array:
    """The tangent of the float32 values, if `moves_values(d_params)`."""
    d_params = QParams(*map(_parameter_tangent, leaves_of(params), leaves_of(d_params)))
    params, _ = without_offset(QParams(*map(unquantized, leaves_of(params))))
    unscaled = QParams(jnp.ones((1,) * data.ndim, FLOAT32), params.zero_point)
    (levels,) = run(DequantizePlan(stored), DequantizeOperands(data, unscaled))
    blocks = Blocks(levels.shape, stored.extents)
    levels = blocks.split(levels)
    parts = []
    if moves_scale(d_params):
        parts.append(levels * blocks.split(scale_tangent(params, d_params)))
    if d_params.zero_point is not None:
        parts.append(jnp.ones_like(levels) * blocks.split(d_params.zero_point.astype(FLOAT32)))
    return blocks.join(sum(parts[1:], parts[0]))


def _parameter_tangent(parameter: Any, tangent: Any) -> jax.Array | None:
    if not moves_values(tangent):
        return None
    if isinstance(parameter, QArray):
        return value_tangent(*stored_operands(parameter), stored_params(tangent))
    return tangent
