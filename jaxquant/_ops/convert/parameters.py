"""Scales and zero points, rounded to what a `QArray` stores."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._arguments.parameters import shaped_params
from jaxquant._backends.xla.calibrate import stored_scale
from jaxquant._ops.calibrate.minmax import quantized_parameter, stored_offset
from jaxquant._ops.convert.custom_tangent import with_tangent
from jaxquant._ops.convert.floats import to_float
from jaxquant._ops.moves.transpose import stored_as
from jaxquant._types.formats import IntFormat, integer_dtype
from jaxquant._types.groups import Shape
from jaxquant._types.names import FLOAT32, is_float
from jaxquant._types.params import QParams, leaves_of, map_params
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme

# The kernels add zero points in float32, which is exact up to here.
_FARTHEST_ZERO_POINT = 1 << 23


@partial(jax.jit, static_argnums=(1, 2))
def params_to_store(params: QParams, scheme: Scheme, shape: Shape) -> QParams:
    """The leaves of a `QArray`. They span its batch axes, so that it can be scanned over them."""
    batch = shape[: scheme.batch_dims]

    def spanning(parameter: Any) -> Any:
        if isinstance(parameter, QArray):
            return stored_as(parameter, range(parameter.ndim))
        return jnp.broadcast_to(parameter, batch + parameter.shape[len(batch) :])

    return map_params(spanning, rounded_params(shaped_params(params, scheme, shape), scheme))


def rounded_params(params: QParams, scheme: Scheme) -> QParams:
    """The parameters in the types that are stored. Codes are always computed from these."""
    scale, zero_point, tensor_scale = leaves_of(params)
    if zero_point is not None:
        zero_point = (stored_offset if scheme.offset else _rounded_zero_point)(zero_point, scheme)
    if scheme.scale_scheme:
        scale = quantized_parameter(scale, scheme)
    elif scale.dtype != scheme.scale_dtype:
        if scheme.scale_dtype.itemsize == 1:
            # A tangent has its value's dtype, in which it would be NaN if negative or large.
            scale = lax.stop_gradient(scale)
        scale = _rounded_scale(to_float(scale), scheme.scale_dtype)
    rounded = QParams(scale, zero_point, None if tensor_scale is None else to_float(tensor_scale))
    # A traced Python number is weakly typed, and would give the QArray another type.
    return jax.tree.map(lambda leaf: lax.convert_element_type(leaf, leaf.dtype), rounded)


def _rounded_scale(scale: jax.Array, dtype: np.dtype) -> jax.Array:
    rounded = stored_scale(lax.stop_gradient(scale), dtype)
    return with_tangent(lambda _, tangents: tangents[1].astype(dtype), rounded, scale)


def _rounded_zero_point(zero_point: jax.Array, scheme: Scheme) -> jax.Array:
    format = scheme._code_format
    assert isinstance(format, IntFormat)
    dtype = integer_dtype(format)
    if zero_point.dtype == dtype:
        return zero_point
    numbers = zero_point.astype(FLOAT32)
    if is_float(zero_point.dtype):
        nearest = jnp.nan_to_num(jnp.round(lax.stop_gradient(numbers)))
        return jnp.clip(nearest, format.low, format.high).astype(dtype)
    # Nobody checked this one, so it keeps room for a value that the codes' type would wrap.
    return jnp.clip(numbers, -_FARTHEST_ZERO_POINT, _FARTHEST_ZERO_POINT).astype(jnp.int32)
