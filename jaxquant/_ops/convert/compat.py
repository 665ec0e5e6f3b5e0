"""`jaxquant.compat`, whose formulas need exact arithmetic that no public operation offers."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxquant._arguments.arrays import as_array, in_range
from jaxquant._arguments.dtypes import as_dtype
from jaxquant._arguments.parameters import check_scale
from jaxquant._backends.plans.convert import QuantizePlan, Rounding
from jaxquant._ops.calibrate.minmax import extremes
from jaxquant._ops.convert.arithmetic import exact_quotient, exact_sum
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._ops.convert.encode import encode
from jaxquant._ops.convert.floats import to_float, to_values
from jaxquant._types.checks import check_flag
from jaxquant._types.names import CODE_FORMATS, FLOAT32, FLOAT_NAMES
from jaxquant._types.params import QParams
from jaxquant._types.qarray import QArray


def quantize_minmax(x: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Quantizes as Arm Compute Library did before 19.05.

    The last three axes share one finite minimum and maximum, and a code is
    `trunc(min(255, (x - min) / (max - min) * 256))`. An equal minimum and maximum become (0, 1).
    ±inf saturate and NaN gives 0.

    Args:
      x: An array of three axes or more.

    Returns:
      The uint8 codes, and `min_max` in the shape (*batch, 2).

    Example:
      >>> codes, min_max = jq.compat.quantize_minmax([[[-1.0, 0.0, 1.0]]])
      >>> codes.tolist(), min_max.tolist()
      ([[[0, 128, 255]]], [-1.0, 1.0])
    """
    values = as_array("x", x)
    _check_rank("x", values.shape)
    return _quantize_minmax(values)


def dequantize_minmax(
    codes: ArrayLike, min_max: ArrayLike, *, dtype: DTypeLike = jnp.float32, fused: bool = False
) -> jax.Array:
    """Dequantizes as Arm Compute Library did before 19.05: `code * ((max - min) / 255) + min`.

    Args:
      codes: uint8, with three axes or more.
      min_max: A pair for the last three axes of `codes`, in the shape (*batch, 2).
      dtype: A float type.
      fused: Match a build whose compiler contracted the last two steps, as GCC does.

    Returns:
      An array of `dtype`, in the shape of `codes`.

    Example:
      >>> jq.compat.dequantize_minmax([[[0, 255]]], [-1.0, 509.0]).tolist()
      [[[-1.0, 509.0]]]
    """
    array, pairs = as_array("codes", codes), as_array("min_max", min_max)
    _check_rank("codes", array.shape)
    if isinstance(array, jax.Array) and array.dtype != np.uint8:
        raise TypeError(f"`codes` must hold uint8, but holds {array.dtype}.")
    if pairs.shape != (expected := (*array.shape[:-3], 2)):
        raise ValueError(
            f"`min_max` must have shape {expected} for codes of shape {array.shape}, but has "
            f"{pairs.shape}."
        )
    scale, low = _step_and_minimum(pairs)
    return dequantize(QArray.from_codes(array, "uint8", scale), dtype, bias=low, fused=fused)


def bolt_dequantize(
    codes: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    dtype: DTypeLike = jnp.float32,
    fused: bool = False,
) -> jax.Array:
    """Dequantizes as Huawei Bolt does: `code * (1 / scale)`.

    Args:
      codes: int8, int32, or uint8 with the zero point 128.
      scale: One number, the inverse of what `quantize` calls a scale.
      bias: A vector. Flat element `i` gets `bias[i % len(bias)]`.
      dtype: A float type.
      fused: Match a build whose compiler contracted the last two steps.

    Returns:
      An array of `dtype`, in the shape of `codes`.

    Example:
      >>> jq.compat.bolt_dequantize(np.uint8([128, 130, 132]), 2.0, [10.0, 20.0]).tolist()
      [10.0, 21.0, 12.0]
    """
    array, inverse = as_array("codes", codes), check_scale("scale", scale, FLOAT32, False)
    if isinstance(array, np.ndarray) and array.dtype == np.int64:
        array = in_range("codes", array, -(2**31), 2**31 - 1, np.dtype(np.int32))
    if array.dtype not in (np.int8, np.uint8, np.int32):
        raise TypeError(f"`codes` must hold int8, uint8 or int32, but holds {array.dtype}.")
    if inverse.size != 1:
        raise ValueError(f"`scale` must be one number, but has shape {inverse.shape}.")
    offsets = None if bias is None else as_array("bias", bias)
    if offsets is not None and (offsets.ndim > 1 or offsets.size == 0):
        raise ValueError(f"`bias` must be a vector with entries, but has shape {offsets.shape}.")
    options = as_dtype("dtype", dtype, FLOAT_NAMES), check_flag("fused", fused)
    return _bolt_dequantize(array, inverse, offsets, *options)


def _check_rank(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) < 3:
        raise ValueError(f"`{name}` must have 3 axes or more, but has shape {shape}.")


@jax.jit
def _quantize_minmax(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = to_values(x)
    low, high = extremes(x, (None, None, None))
    span_bits = lax.bitcast_convert_type(exact_sum(high, -low), jnp.int32)
    is_flat = ~jnp.isfinite(low) | (span_bits << 1 == 0)
    low, high = jnp.where(is_flat, 0, low), jnp.where(is_flat, 1, high)
    plan = QuantizePlan(CODE_FORMATS["uint8"], (), "minmax", Rounding("toward_zero"), "codes")
    codes = encode(plan, x, QParams(exact_sum(high, -low), low), None)
    return codes, jnp.stack([low, high], axis=-1).reshape(*x.shape[:-3], 2)


@jax.jit
def _step_and_minimum(min_max: jax.Array) -> tuple[jax.Array, jax.Array]:
    low, high = (bound[..., None, None, None] for bound in jnp.unstack(to_float(min_max), axis=-1))
    return exact_quotient(exact_sum(high, -low), jnp.float32(255)), low


@partial(jax.jit, static_argnums=(3, 4))
def _bolt_dequantize(
    codes: jax.Array, inverse: jax.Array, bias: jax.Array | None, dtype: np.dtype, fused: bool
) -> jax.Array:
    shape = codes.shape
    if bias is not None and not (shape and shape[-1] == bias.size):
        bias = bias.ravel()
        if shape and shape[-1] % bias.size == 0:
            bias = jnp.tile(bias, shape[-1] // bias.size)
        elif codes.size % bias.size:
            bias = jnp.resize(bias, shape)
        else:
            codes = codes.reshape(codes.size // bias.size, bias.size)
    scale = exact_quotient(jnp.float32(1), to_float(inverse))
    q = QArray.from_codes(codes, codes.dtype, scale, 128 if codes.dtype == np.uint8 else None)
    return dequantize(q, dtype, bias=bias, fused=fused).reshape(shape)
