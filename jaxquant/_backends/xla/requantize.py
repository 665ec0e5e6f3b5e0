"""int32 accumulators to codes, in 32-bit integers only."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._backends.exact import wide
from jaxquant._backends.exact.rounding import round_shifted
from jaxquant._backends.plans.convert import RequantizePlan

_INT32 = np.iinfo(np.int32)


def requantize(
    plan: RequantizePlan,
    acc: jax.Array,
    multiplier: jax.Array,
    shift: jax.Array,
    zero_point: jax.Array,
    bias: jax.Array | None,
) -> tuple[jax.Array]:
    if bias is not None:
        room = _INT32.min - jnp.minimum(bias, 0), _INT32.max - jnp.maximum(bias, 0)
        acc = jnp.clip(acc, *room) + bias
    negative = acc < 0
    magnitude = jnp.abs(acc).astype(jnp.uint32)
    multiplier, shift = jnp.maximum(multiplier, 0).astype(jnp.uint32), jnp.clip(shift, -31, 30)

    if plan.rounding == "double":
        left = jnp.maximum(shift, 0).astype(jnp.uint32)
        limit = np.uint32(_INT32.max) + negative.astype(jnp.uint32)
        magnitude = jnp.where(magnitude > limit >> left, limit, magnitude << left)
        high = _rounded_product(magnitude, multiplier, jnp.int32(31), ties_down=negative)
        magnitude = round_shifted(high, jnp.maximum(-shift, 0), negative, "nearest_away", None)
    else:
        ties_down = negative & (plan.rounding == "single_up")
        magnitude = _rounded_product(magnitude, multiplier, 31 - shift, ties_down)

    limits = np.iinfo(plan.dtype)
    zero_point = jnp.clip(zero_point, limits.min, limits.max)
    headroom = jnp.where(negative, zero_point - limits.min, limits.max - zero_point)
    steps = jnp.minimum(magnitude, headroom.astype(jnp.uint32)).astype(jnp.int32)
    return ((zero_point + jnp.where(negative, -steps, steps)).astype(plan.dtype),)


def _rounded_product(
    a: jax.Array, b: jax.Array, dropped: jax.Array, ties_down: jax.Array
) -> jax.Array:
    """`a * b / 2^dropped` to the nearest uint32, saturated."""
    dropped = dropped.astype(jnp.uint32)
    zero = jnp.zeros((), jnp.uint32)
    half = wide.shift_left(wide.Wide(zero, zero + 1), dropped - 1)
    minus_one = -ties_down.astype(jnp.uint32)
    total = wide.add(wide.add(wide.product(a, b), half), wide.Wide(minus_one, minus_one))
    high, low = wide.shift_right(total, dropped)
    return jnp.where(high == 0, low, np.uint32(0xFFFFFFFF))
