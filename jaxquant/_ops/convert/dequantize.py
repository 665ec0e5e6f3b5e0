"""`dequantize`."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxquant._arguments.arrays import as_array, as_plain_qarray
from jaxquant._arguments.dtypes import as_dtype
from jaxquant._ops.convert.decode import decoded
from jaxquant._ops.convert.floats import to_float, to_values
from jaxquant._ops.convert.hadamard import rotated
from jaxquant._ops.moves.codes import broadcast_to
from jaxquant._types.checks import check_flag
from jaxquant._types.names import FLOAT32, FLOAT_NAMES
from jaxquant._types.qarray import QArray, untransformed


def dequantize(
    q: QArray, dtype: DTypeLike | None = None, *, bias: ArrayLike | None = None, fused: bool = False
) -> jax.Array:
    """Computes the values of `q`: `(code - zero_point) * scale`, rounded once in float32.

    Codes for NaN, ±inf and -0 keep their meaning, and subnormals are never flushed. It is
    differentiable in the scales and in `bias`. A derivative has the dtype of its scale, so float32
    numbers that were rounded to 8-bit scales get none. `fake_quantize` learns those.

    Args:
      q: The quantized array.
      dtype: float32, float16 or bfloat16, to which the float32 result is rounded. The default is
        `q.dtype`.
      bias: Added to the result in float32, with NumPy's broadcasting.
      fused: Round the product and the sum together, as a fused multiply-add does.

    Returns:
      An array of `dtype`, in the shape of `q` broadcast against `bias`.

    Example:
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
    stored, spec = untransformed(q), q._input
    if spec.permuted:
        if bias is not None and bias.shape[-1] != 1:
            bias = jnp.take_along_axis(bias, spec.sources, -1)
        y = jnp.take_along_axis(decoded(stored, dtype, bias, fused), jnp.argsort(spec.sources), -1)
    elif spec.rotated:
        y = rotated(decoded(stored), spec.rotation_block) / spec.smoothing
        y = to_float(y if bias is None else y + bias, dtype)
    else:
        y = decoded(q, dtype, bias, fused)
    return y.transpose(q._permutation)


def _broadcast_against(q: QArray, bias: jax.Array) -> QArray:
    try:
        shape = jnp.broadcast_shapes(q.shape, bias.shape)
    except (TypeError, ValueError):
        raise ValueError(
            f"`bias` has shape {bias.shape}, which does not broadcast against `q`, {q.shape}."
        ) from None
    return q if shape == q.shape else broadcast_to(q, shape)
