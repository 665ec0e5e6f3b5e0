"""Casts and their derivative, for the operations that convert on the way."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._arguments.shardings import as_varying_as
from jaxquant._backends.dispatch import run
from jaxquant._backends.plans.convert import CastOperands, CastPlan, Rounding
from jaxquant._ops.convert.moving import moving
from jaxquant._types.formats import FloatFormat, largest_value
from jaxquant._types.names import DTYPE_FORMATS, FLOAT32, VALUE_DTYPES, is_float


def convert(plan: CastPlan, x: jax.Array, random: jax.Array | None) -> jax.Array:
    if is_float(x.dtype) and is_float(plan.dtype):
        return _between_floats(plan, as_varying_as(x, random), random)
    return run(plan, CastOperands(lax.stop_gradient(x), random))[0]


def _between_floats(plan: CastPlan, x: jax.Array, random: jax.Array | None) -> jax.Array:
    def tangent(primals: Any, tangents: Any) -> jax.Array:
        return passed_tangent(primals[1], tangents[1], plan.dtype, plan.overflow)

    return moving(tangent, run(plan, CastOperands(lax.stop_gradient(x), random))[0], x)


def passed_tangent(x: jax.Array, tangent: jax.Array, dtype: np.dtype, overflow: str) -> jax.Array:
    target = DTYPE_FORMATS[dtype]
    if overflow == "saturate" and isinstance(target, FloatFormat):
        wide = np.float64 if np.float64 in (x.dtype, dtype) else np.float32
        clipped = jnp.abs(x.astype(wide)) > largest_value(target)
        tangent = jnp.where(clipped, 0, tangent.astype(wide))
    return tangent.astype(dtype)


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
