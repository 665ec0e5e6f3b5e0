"""Conversion between dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.exact import number as numbers
from jaxquant._backends.plans.convert import CastPlan, Rounding
from jaxquant._backends.xla.random import random_bits
from jaxquant._types.formats import FloatFormat, IntFormat
from jaxquant._types.names import DTYPE_FORMATS


def cast(plan: CastPlan, x: jax.Array, random: jax.Array | None) -> tuple[jax.Array]:
    source, target = DTYPE_FORMATS[x.dtype], DTYPE_FORMATS[plan.dtype]
    if isinstance(source, IntFormat) and isinstance(target, IntFormat):
        return (_between_integers(x, source, target, plan),)
    if (x.dtype, plan.dtype, plan.overflow) == (jnp.bfloat16, np.float32, "nonfinite"):
        # So short that XLA fuses it with whatever follows, and stores no copy.
        halves = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32)
        return (lax.bitcast_convert_type(halves << 16, jnp.float32),)

    word = np.uint64 if 64 in (source.bits, target.bits) else np.uint32
    number = numbers.from_array(x, word)
    mode, bits = plan.rounding.mode, random_bits(plan.rounding, random, x)
    if isinstance(target, FloatFormat):
        return (numbers.to_float_array(number, plan.dtype, mode, plan.overflow, bits),)
    if not isinstance(target, IntFormat):
        return (~number.zero,)

    magnitude, huge = numbers.to_magnitude(number, mode, bits)
    if plan.overflow == "saturate":
        limit = jnp.where(number.negative, word(-target.low), word(target.high))
        magnitude = jnp.where(huge, limit, jnp.minimum(magnitude, limit))
    return (jnp.where(number.negative, -magnitude, magnitude).astype(plan.dtype),)


def convert(x: jax.Array, dtype: np.dtype | type) -> jax.Array:
    """`x` in a float dtype, rounded to nearest even."""
    if x.dtype == dtype:
        return x
    return cast(CastPlan(np.dtype(dtype), Rounding(), "nonfinite"), x, None)[0]


def _between_integers(
    x: jax.Array, source: IntFormat, target: IntFormat, plan: CastPlan
) -> jax.Array:
    if source.bits < 8:
        x = x.astype(jnp.int8)
    if plan.overflow == "saturate":
        low, high = max(source.low, target.low), min(source.high, target.high)
        x = jnp.clip(x, x.dtype.type(low), x.dtype.type(high))
    return x.astype(plan.dtype)
