"""How dequantized values move with their scales. A tangent of None is zero."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxquant._backends.dispatch import run
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._convert.floats import to_float
from jaxquant._plans.convert import DequantizeOperands, DequantizePlan
from jaxquant._plans.stored import Stored
from jaxquant._types.names import FLOAT32
from jaxquant._types.params import QParams


def nonzero(tangent: Any) -> jax.Array | None:
    is_zero = tangent is None or type(tangent) is SymbolicZero or tangent.dtype == jax.dtypes.float0
    return None if is_zero else tangent


def moves_scale(d_params: QParams) -> bool:
    return d_params.scale is not None or d_params.tensor_scale is not None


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
    """The tangent of the float32 values, if `moves_scale(d_params)`."""
    unscaled = QParams(jnp.ones((1,) * data.ndim, FLOAT32), params.zero_point)
    (levels,) = run(DequantizePlan(stored), DequantizeOperands(data, unscaled))
    blocks = Blocks(levels.shape, stored.extents)
    return blocks.join(blocks.split(levels) * blocks.split(scale_tangent(params, d_params)))
