"""Parameters from the extremes of each group."""

from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from jaxquant._backends.exact import float32
from jaxquant._backends.exact import number as numbers
from jaxquant._backends.plans.calibrate import CalibratePlan, ExtremesPlan
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.cast import convert
from jaxquant._backends.xla.quantize import integer_codes, quantize
from jaxquant._types.formats import IntFormat, integer_dtype
from jaxquant._types.names import FLOAT32
from jaxquant._types.params import QParams
from jaxquant._types.scheme import E8M0

_INFINITY = 0x7F800000  # As an order key. That of -inf is its complement.


def extremes(plan: ExtremesPlan, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    blocks = Blocks(x.shape, plan.extents)
    keys = _order_keys(blocks.split(x, fill=np.inf))
    infinity = int(np.array(np.inf, x.dtype).view(keys.dtype))

    def end(reduce: Any, initial: int) -> jax.Array:
        finite = jnp.where((keys < infinity) & (keys > ~infinity), keys, initial)
        key = reduce(finite, blocks.inner_axes, keepdims=True, initial=initial)
        return _from_order_keys(blocks.per_group(key), x.dtype)

    return end(jnp.min, infinity), end(jnp.max, ~infinity)


def calibrate(
    plan: CalibratePlan, x: jax.Array, tensor_scale: jax.Array | None, random: jax.Array | None
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    under, over = _reach(plan, x)
    if plan.marks_nonfinite:
        is_finite = jnp.maximum(under, over) < _INFINITY
        under, over = jnp.where(is_finite, under, 0), jnp.where(is_finite, over, 0)
    if plan.symmetric:
        scale, zero_point = _symmetric(plan, _as_float(jnp.maximum(under, over)), tensor_scale)
    else:
        scale, zero_point = _asymmetric(plan, _as_float(under), _as_float(over))
    if plan.marks_nonfinite:
        scale = jnp.where(is_finite, scale, np.array(np.nan, scale.dtype))
    if plan.quantize is None:
        return scale, zero_point, None
    params = QParams(scale, zero_point, tensor_scale)
    return scale, zero_point, *quantize(plan.quantize, x, params, random)


def _order_keys(x: jax.Array) -> jax.Array:
    """As `float32.order_key`, in the width of `x`. XLA would store keys that took longer."""
    return float32.flip_negatives(
        lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))
    )


def _from_order_keys(keys: jax.Array, dtype: np.dtype) -> jax.Array:
    return convert(lax.bitcast_convert_type(float32.flip_negatives(keys), dtype), np.float32)


def _reach(plan: CalibratePlan, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How far each group reaches under and over zero, as the bits of two magnitudes."""
    if not plan.marks_nonfinite:
        low, high = map(float32.order_key, extremes(ExtremesPlan(plan.extents), x))
        return jnp.maximum(~low, 0), jnp.maximum(high, 0)
    blocks = Blocks(x.shape, plan.extents)
    keys = _order_keys(blocks.split(x))
    under, over = (
        blocks.per_group(jnp.max(k, blocks.inner_axes, keepdims=True, initial=0))
        for k in (~keys, keys)
    )
    under, over = (float32.order_key(_from_order_keys(k, x.dtype)) for k in (under, over))
    return under, over


def _symmetric(
    plan: CalibratePlan, absmax: jax.Array, tensor_scale: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    if plan.scale_dtype == E8M0:
        scale = _power_of_two_ratio(absmax, plan.largest, plan.scale_rule)
    elif tensor_scale is None:
        scale = _stored(float32.divide(absmax, plan.largest), _is_zero(absmax), plan.scale_dtype)
    else:
        ratio = float32.divide(float32.divide(absmax, plan.largest), tensor_scale)
        scale = block_scale(ratio, plan.scale_dtype, plan.scale_rule)
    if not plan.has_zero_point:
        return scale, None
    return scale, jnp.full_like(absmax, int(plan.largest) + 1, integer_dtype(plan.format))


def _asymmetric(
    plan: CalibratePlan, under: jax.Array, over: jax.Array
) -> tuple[jax.Array, jax.Array]:
    assert isinstance(plan.format, IntFormat)
    steps = plan.format.high - plan.format.low
    span = float32.add(over, under)
    in_parts = float32.add(float32.divide(over, steps), float32.divide(under, steps))
    step = jnp.where(jnp.isinf(span), in_parts, float32.divide(span, steps))
    if plan.scale_dtype == E8M0:
        scale = _power_of_two_ratio(step, 1.0, "ceil")
    else:
        scale = _stored(step, _is_zero(span), plan.scale_dtype)
    offset = float32.add(plan.format.low, float32.divide(under, scale))
    return scale, integer_codes(offset, plan.format)[0].astype(integer_dtype(plan.format))


def block_scale(ratio: jax.Array, dtype: np.dtype, rule: str) -> jax.Array:
    """A scale under a tensor scale, as a normal number of `dtype`."""
    bits = lax.bitcast_convert_type(_normal(ratio, dtype), jnp.int32)
    if rule == "ceil":
        dropped = (1 << (23 - ml_dtypes.finfo(dtype).nmant)) - 1
        bits = (bits + dropped) & ~dropped
    return convert(_as_float(bits), dtype)


def _stored(scale: jax.Array, blank: jax.Array, dtype: np.dtype) -> jax.Array:
    """`scale` as a positive, finite number of `dtype`, or 1 for a group without values."""
    scale = _normal(jnp.where(blank, 1, scale), FLOAT32)
    usable, limits = _normal(scale, dtype), ml_dtypes.finfo(dtype)
    normal, step = float(limits.smallest_normal), float(limits.smallest_subnormal)
    if normal > np.finfo(FLOAT32).smallest_normal:
        # Subnormals lie so far apart that rounding down would clip up to a third of the range.
        # Every step here is exact, however XLA rewrites it.
        usable = jnp.where(scale < normal, jnp.ceil(scale / step) * step, usable)
    return convert(usable, dtype)


def _normal(magnitude: jax.Array, dtype: np.dtype) -> jax.Array:
    """Clamps a float32 to the normal numbers of `dtype`."""
    limits = ml_dtypes.finfo(dtype)
    low, high = np.array([limits.smallest_normal, limits.max], np.float32).view(np.int32)
    return _as_float(jnp.clip(lax.bitcast_convert_type(magnitude, jnp.int32), low, high))


def _power_of_two_ratio(magnitude: jax.Array, unit: float, rule: str) -> jax.Array:
    """`magnitude / unit` in e8m0: from the exponents alone, or rounded up."""
    a, b = numbers.from_array(magnitude), numbers.from_array(jnp.float32(unit))
    exponent = a.exponent - b.exponent
    if rule == "ceil":
        exponent += (a.significand > b.significand).astype(jnp.int32)
    return lax.bitcast_convert_type((jnp.clip(exponent, -127, 127) + 127).astype(jnp.uint8), E8M0)


def stored_scale(scale: jax.Array, dtype: np.dtype) -> jax.Array:
    """A given float32 scale in `dtype`. One that is finite and not zero stays so."""
    if dtype == np.float32:
        return scale
    number = numbers.from_array(scale)
    if dtype == E8M0:
        codes = lax.bitcast_convert_type(_power_of_two_ratio(scale, 1.0, "ceil"), jnp.uint8)
        # A learned scale may step below zero. From the smallest one, its gradient leads back.
        codes = jnp.where(number.negative, 0, codes)
        return lax.bitcast_convert_type(jnp.where(number.nan | number.infinite, 255, codes), E8M0)
    limits = ml_dtypes.finfo(dtype)
    low, high = np.array([limits.smallest_subnormal, limits.max], np.float32).view(np.int32)
    bits = lax.bitcast_convert_type(scale, jnp.int32)
    magnitude = bits & 0x7FFFFFFF
    kept = bits ^ magnitude ^ jnp.clip(magnitude, low, high)
    ordinary = ~(number.zero | number.infinite | number.nan)
    return convert(_as_float(jnp.where(ordinary, kept, bits)), dtype)


def _as_float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _is_zero(magnitude: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(magnitude, jnp.int32) == 0
