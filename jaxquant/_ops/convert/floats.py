"""Casts and their derivative, for the operations that convert on the way."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._arguments.shardings import as_varying_as
from jaxquant._backends.dispatch import run
from jaxquant._backends.plans.convert import CastOperands, CastPlan, Rounding
from jaxquant._ops.convert.custom_tangent import with_tangent
from jaxquant._types.formats import FloatFormat, largest_value
from jaxquant._types.names import DTYPE_FORMATS, FLOAT32, VALUE_DTYPES, is_float


def convert(plan: CastPlan, x: jax.Array, random: jax.Array | None) -> jax.Array:
    x = as_varying_as(x, random)
    (y,) = run(plan, CastOperands(lax.stop_gradient(x), random))
    return with_cast_tangent(y, x, plan.overflow)


def with_cast_tangent(y: jax.Array, x: jax.Array, overflow: str) -> jax.Array:
    """`y`, which was cast from `x`. Between floats, the tangent passes unless `y` saturates."""
    dtype, target = y.dtype, DTYPE_FORMATS[y.dtype]

    def tangent(primals: Any, tangents: Any) -> jax.Array:
        x, d_x = primals[1], tangents[1]
        if overflow == "saturate" and isinstance(target, FloatFormat):
            wide = np.float64 if np.float64 in (x.dtype, dtype) else np.float32
            d_x = jnp.where(jnp.abs(x.astype(wide)) > largest_value(target), 0, d_x.astype(wide))
        return d_x.astype(dtype)

    return with_tangent(tangent, y, x) if is_float(x.dtype) and is_float(dtype) else y


def to_float(x: jax.Array, dtype: np.dtype = FLOAT32) -> jax.Array:
    """`x` in a float dtype, rounded to nearest even."""
    if x.dtype == dtype:
        return x
    if DTYPE_FORMATS[x.dtype].bits == 6:
        # JAX cannot show the bits of a 6-bit array, but its conversion to float32 is exact.
        return to_float(x.astype(FLOAT32), dtype)
    return convert(CastPlan(dtype, Rounding(), "nonfinite"), x, None)


def to_values(x: jax.Array) -> jax.Array:
    """`x` in one of the dtypes that the backends take values in."""
    return x if x.dtype in VALUE_DTYPES else to_float(x)
