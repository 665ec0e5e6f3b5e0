"""`cast`."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxquant._arguments.arrays import as_source
from jaxquant._arguments.dtypes import as_dtype, no_arrays
from jaxquant._arguments.rounding import check_rounding
from jaxquant._arguments.shardings import as_varying_as
from jaxquant._backends.plans.convert import CastPlan, QuantizePlan, Rounding
from jaxquant._ops.convert.dequantize import source_values
from jaxquant._ops.convert.encode import encode, random_operand
from jaxquant._ops.convert.floats import convert, to_float, with_cast_tangent
from jaxquant._types.checks import check_choice
from jaxquant._types.formats import Codebook, FloatFormat, Format, IntFormat
from jaxquant._types.names import (
    CODE_FORMATS,
    DTYPE_FORMATS,
    DTYPES,
    FLOAT32,
    FORMAT_NAMES,
    dtype_name,
)
from jaxquant._types.params import QParams
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import PRESETS, Scheme

_TARGETS = tuple(name for name in DTYPES if name != "float8_e8m0fnu")


def cast(
    x: ArrayLike | QArray,
    dtype: DTypeLike,
    *,
    rounding: str | None = None,
    overflow: str | None = None,
    key: jax.Array | None = None,
) -> jax.Array:
    """Converts `x` to `dtype`, rounding its exact value once.

    NaN stays NaN, and is 0 where `dtype` has none. -0 is +0 where it has none. ±inf follow
    `overflow`. To bool, everything but ±0 is true.

    Args:
      x: An array, or a `QArray`, which is dequantized to float32 first.
      dtype: A bool, integer or float dtype, or its name.
      rounding: `"nearest_even"` (the default for floats), `"nearest_away"`, `"toward_zero"` (the
        default for integers), `"floor"`, `"ceil"`, `"to_odd"` or `"stochastic"`.
      overflow: `"saturate"` (the default for integers and for floats of up to 8 bits), `"wrap"`
        (integers only) or `"nonfinite"` (the default for wider floats).
      key: The random key, which only stochastic rounding reads.

    Returns:
      An array of `dtype`, in the shape of `x`.

    Example:
      >>> jq.cast([300, -1], "uint8").tolist()
      [255, 0]
      >>> jq.cast([465.0, float("inf")], jnp.float8_e4m3fn).tolist()
      [448.0, 448.0]
    """
    source = as_source("x", x)
    target = _check_target(dtype)
    format = DTYPE_FORMATS[target]
    default = "nearest_even" if isinstance(format, FloatFormat) else "toward_zero"
    mode, key = check_rounding(rounding, default, key)
    choices = _overflow_modes(format)
    if overflow is not None:
        check_choice(f"overflow` for `{target}", overflow, choices)
    return _cast(source, key, target, mode, overflow or choices[0])


def nearest(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """`cast` to a float dtype, with its defaults."""
    return _cast(x, None, dtype, "nearest_even", _overflow_modes(DTYPE_FORMATS[dtype])[0])


@partial(jax.jit, static_argnums=(2, 3, 4))
def _cast(source: jax.Array | QArray, key: Any, dtype: np.dtype, mode: str, overflow: str) -> Any:
    x = source_values(source)
    if DTYPE_FORMATS[x.dtype].bits == 6:
        x = to_float(x)
    rounding, random = random_operand(mode, key, x)
    if DTYPE_FORMATS[dtype].bits == 6:
        return _to_float6(dtype, rounding, x, random)
    return convert(CastPlan(dtype, rounding, overflow), x, random)


def _to_float6(dtype: np.dtype, rounding: Rounding, x: jax.Array, random: Any) -> jax.Array:
    """JAX cannot make a 6-bit array from bits, so this rounds in float32 and converts exactly."""
    wide = convert(CastPlan(FLOAT32, Rounding("to_odd"), "nonfinite"), x, None)
    plan = QuantizePlan(CODE_FORMATS[dtype.name], (), "divide", rounding, "levels")
    y = encode(plan, wide, QParams(jnp.ones((1,) * x.ndim, FLOAT32)), random).astype(dtype)
    return with_cast_tangent(y, as_varying_as(x, random), "saturate")


def _overflow_modes(format: Format) -> tuple[str, ...]:
    """The legal modes, the default first."""
    if isinstance(format, IntFormat):
        return ("saturate", "wrap")
    if not isinstance(format, FloatFormat) or format.specials == "none":
        return ("saturate",)
    return ("saturate", "nonfinite") if format.bits <= 8 else ("nonfinite", "saturate")


def _check_target(dtype: Any) -> np.dtype:
    if isinstance(dtype, FloatFormat):
        dtype = FORMAT_NAMES.get(dtype, dtype)
    name = dtype_name(dtype) or dtype
    if isinstance(name, FloatFormat | Codebook | Scheme) or (
        isinstance(name, str) and name not in DTYPES and (name in CODE_FORMATS or name in PRESETS)
    ):
        raise no_arrays("dtype", name)
    if isinstance(name, str) and name == "float8_e8m0fnu":
        raise ValueError(
            "`dtype` is float8_e8m0fnu, which is only a source and a scale type. "
            "`Scheme(..., scale_dtype='float8_e8m0fnu')` makes such scales."
        )
    return as_dtype("dtype", name if isinstance(dtype, str) else dtype, _TARGETS)
