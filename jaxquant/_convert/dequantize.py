"""`dequantize`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxquant._arguments.arrays import as_array, as_plain_qarray
from jaxquant._arguments.dtypes import as_dtype
from jaxquant._arguments.shardings import split_like
from jaxquant._backends.dispatch import run
from jaxquant._convert.floats import to_float, to_values
from jaxquant._convert.tangents import moves_scale, nonzero, value_tangent
from jaxquant._plans.convert import DequantizeOperands, DequantizePlan
from jaxquant._plans.stored import stored_operands
from jaxquant._types.checks import check_flag
from jaxquant._types.names import FLOAT32, FLOAT_NAMES, VALUE_DTYPES
from jaxquant._types.qarray import QArray
from jaxquant._views.codes import broadcast_to


def dequantize(
    q: QArray, dtype: DTypeLike | None = None, *, bias: ArrayLike | None = None, fused: bool = False
) -> jax.Array:
    """The values that `q` stands for: `(code - zero_point) * scale`, rounded once in float32.

    Codes for NaN, ±inf and -0 keep their meaning, and subnormals are never flushed. It is
    differentiable in the scales and in `bias`. A derivative has the dtype of its scale, so float32
    numbers that were rounded to 8-bit scales get none. `fake_quantize` learns those.

    Args:
      q: The quantized array.
      dtype: float32, float16 or bfloat16, to which the float32 result is rounded. The default is
        `q.dtype`.
      bias: Added to the result in float32, with NumPy's broadcasting.
      fused: Round the product and the sum together, as a fused multiply-add does.

    >>> q = jq.QArray.from_codes([0, 128, 255], "uint8", scale=0.5, zero_point=128)
    >>> jq.dequantize(q, bias=1.0).tolist()
    [-63.0, 1.0, 64.5]
    """
    if not isinstance(q, QArray):
        raise TypeError(
            f"`q` must be a QArray, but is {type(q).__name__}. `QArray.from_codes` makes one from "
            f"codes and a scale."
        )
    dtype = q.dtype if dtype is None else as_dtype("dtype", dtype, FLOAT_NAMES)
    offset = None if bias is None else as_array("bias", bias)
    return _dequantize(as_plain_qarray(q), offset, dtype, check_flag("fused", fused))


def source_values(x: jax.Array | QArray) -> jax.Array:
    return _dequantize(x, None, FLOAT32, False) if isinstance(x, QArray) else x


@partial(jax.jit, static_argnums=(2, 3))
def _dequantize(q: QArray, bias: jax.Array | None, dtype: np.dtype, fused: bool) -> jax.Array:
    if bias is not None:
        q = _broadcast_against(q, bias)
        bias = to_values(bias).reshape((1,) * (q.ndim - bias.ndim) + bias.shape)
        bias = bias.transpose(np.argsort(q._permutation))
        bias = bias[..., None] if q._layout.byte_per_code else bias
    stored, data, params = stored_operands(q)
    if bias is not None:
        data = split_like(data, bias)
    plan = DequantizePlan(stored, dtype if dtype in VALUE_DTYPES else FLOAT32, fused)
    y = to_float(_decode(plan, DequantizeOperands(data, params, bias)), dtype)
    return (y.squeeze(-1) if q._layout.byte_per_code else y).transpose(q._permutation)


def _broadcast_against(q: QArray, bias: jax.Array) -> QArray:
    try:
        shape = jnp.broadcast_shapes(q.shape, bias.shape)
    except (TypeError, ValueError):
        raise ValueError(
            f"`bias` has shape {bias.shape}, which does not broadcast against `q`, {q.shape}."
        ) from None
    return q if shape == q.shape else broadcast_to(q, shape)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _decode(plan: DequantizePlan, operands: DequantizeOperands) -> jax.Array:
    return run(plan, operands)[0]


@partial(_decode.defjvp, symbolic_zeros=True)
def _decode_jvp(plan: DequantizePlan, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (operands,) = primals
    y = _decode(plan, operands)
    _, d_params, d_bias = jax.tree.map(nonzero, *tangents)
    tangent = jnp.zeros_like(y, FLOAT32)
    if moves_scale(d_params):
        tangent += value_tangent(plan.stored, operands.data, operands.params, d_params)
    if d_bias is not None:
        tangent += d_bias.astype(FLOAT32)
    return y, tangent.astype(y.dtype)
