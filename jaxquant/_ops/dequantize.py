"""`dequantize`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from jaxquant._dispatch import Operation
from jaxquant._ops.codes import broadcast_to, stored_operands
from jaxquant._ops.convert import to_float, to_values
from jaxquant._ops.explicit import split_like
from jaxquant._ops.inputs import FLOAT32, FLOAT_NAMES, VALUE_DTYPES, AnyArray, as_array, as_dtype
from jaxquant._pure import dequantize as pure
from jaxquant._pure.blocks import Blocks
from jaxquant._types.checks import check_flag
from jaxquant._types.params import leaves_of
from jaxquant._types.plans import DequantizePlan
from jaxquant._types.qarray import QArray

_DEQUANTIZE = Operation(pure.dequantize)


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
    return _dequantize(q, offset, dtype, check_flag("fused", fused))


def as_source(name: str, x: Any) -> AnyArray | QArray:
    return x if isinstance(x, QArray) else as_array(name, x)


def source_values(x: jax.Array | QArray) -> jax.Array:
    return dequantize(x, FLOAT32) if isinstance(x, QArray) else x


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
    y = to_float(decode(plan, data, *leaves_of(params), bias), dtype)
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
def decode(
    plan: DequantizePlan,
    data: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array | None,
    tensor_scale: jax.Array | None,
    bias: jax.Array | None,
) -> jax.Array:
    return _DEQUANTIZE(plan, data, scale, zero_point, tensor_scale, bias)[0]


@partial(decode.defjvp, symbolic_zeros=True)
def _decode_jvp(plan: DequantizePlan, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    y = decode(plan, *primals)
    data, scale, zero_point, tensor_scale, _ = primals
    _, d_scale, _, d_tensor_scale, d_bias = map(nonzero, tangents)
    tangent = jnp.zeros_like(y, FLOAT32)
    if d_scale is not None or d_tensor_scale is not None:
        tangent += value_tangent(
            plan, data, scale, zero_point, tensor_scale, d_scale, d_tensor_scale
        )
    if d_bias is not None:
        tangent += d_bias.astype(FLOAT32)
    return y, tangent.astype(y.dtype)


def value_tangent(
    plan: DequantizePlan,
    data: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array | None,
    tensor_scale: jax.Array | None,
    d_scale: jax.Array | None,
    d_tensor_scale: jax.Array | None,
) -> jax.Array:
    """How the float32 values move with the scales."""
    one = jnp.ones((1,) * data.ndim, FLOAT32)
    (levels,) = _DEQUANTIZE(plan._replace(dtype=FLOAT32), data, one, zero_point, None, None)
    blocks = Blocks(levels.shape, plan.stored.extents)
    d_full = scale_tangent(scale, tensor_scale, d_scale, d_tensor_scale)
    return blocks.join(blocks.split(levels) * blocks.split(d_full))


def scale_tangent(
    scale: jax.Array,
    tensor_scale: jax.Array | None,
    d_scale: jax.Array | None,
    d_tensor_scale: jax.Array | None,
) -> jax.Array:
    """The tangent of `scale * tensor_scale`. At least one of theirs must be given."""
    terms = []
    if d_scale is not None:
        terms.append(d_scale.astype(FLOAT32) * (1 if tensor_scale is None else tensor_scale))
    if d_tensor_scale is not None:
        terms.append(to_float(scale) * d_tensor_scale)
    return sum(terms[1:], terms[0])


def nonzero(tangent: Any) -> jax.Array | None:
    is_zero = tangent is None or type(tangent) is SymbolicZero or tangent.dtype == jax.dtypes.float0
    return None if is_zero else tangent
