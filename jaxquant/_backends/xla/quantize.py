"""Values to codes, with given parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.exact import float32
from jaxquant._backends.exact import number as numbers
from jaxquant._backends.plans.convert import QuantizePlan
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.cast import convert
from jaxquant._backends.xla.dequantize import full_scale, levels
from jaxquant._backends.xla.packing import pack
from jaxquant._backends.xla.random import random_bits
from jaxquant._backends.xla.target import Target
from jaxquant._backends.xla.trellis import best_codes, trellis_levels
from jaxquant._types.formats import Codebook, FloatFormat, IntFormat, Trellis, codebook_edges
from jaxquant._types.params import QParams


def quantize(
    plan: QuantizePlan,
    x: jax.Array,
    params: QParams,
    random: jax.Array | None,
    target: Target = Target(),  # noqa: B008
) -> tuple[jax.Array]:
    blocks = Blocks(x.shape, plan.extents)
    bits = blocks.split(random_bits(plan.rounding, random, x))
    value = numbers.from_array(blocks.split(x))
    scale = blocks.split(full_scale(params))
    zero_point = blocks.split(params.zero_point)

    scaled = _scaled(plan.formula, value, scale, zero_point)
    match plan.format:
        case IntFormat():
            offset = zero_point if plan.formula in ("divide", "reciprocal") else None
            codes, inside = integer_codes(scaled, plan.format, plan.rounding.mode, offset, bits)
            if plan.formula == "fused" and zero_point is not None:
                zero_code = jnp.clip(
                    zero_point.astype(jnp.int32), plan.format.low, plan.format.high
                )
                codes = jnp.where(jnp.isnan(scaled), zero_code, codes)
        case FloatFormat():
            number = numbers.from_array(scaled)
            codes, inside = numbers.to_float_codes(
                number, plan.format, plan.rounding.mode, "saturate", bits
            )
        case Codebook():
            codes, inside = _nearest_entries(scaled, plan.format)
        case Trellis():
            _, inside = _nearest_entries(scaled, Codebook(plan.format.values))
            codes = best_codes(blocks.join(scaled), plan.format, target)
            if plan.output != "codes":
                codes = trellis_levels(codes, plan.format)
            codes = blocks.split(codes)

    if plan.output == "codes":
        return (pack(blocks.join(codes), plan.format),)
    if plan.output == "inside":
        return (blocks.join(inside),)
    level = levels(codes, plan.format, zero_point)
    if plan.output == "levels":
        return (blocks.join(float32.rounded(level)),)
    y = float32.multiply(level._replace(nan=level.nan | value.nan), scale)
    return (blocks.join(convert(y, x.dtype)),)


def _scaled(
    formula: str, x: numbers.Number, scale: jax.Array, zero_point: jax.Array | None
) -> jax.Array:
    """The float32 that is rounded to a code."""
    if formula == "divide":
        return float32.divide(x, scale)
    if formula == "minmax":
        assert zero_point is not None
        return float32.multiply(float32.divide(float32.subtract(x, zero_point), scale), 256)
    if formula == "fused" and zero_point is not None:
        return float32.fused_multiply_add(x, float32.divide(1, scale), zero_point)
    return float32.multiply(x, float32.divide(1, scale))


def integer_codes(
    scaled: jax.Array,
    format: IntFormat,
    rounding: str = "nearest_even",
    zero_point: jax.Array | None = None,
    random: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`clamp(round(scaled) + zero_point)` in int32, and whether that left it alone. NaN is 0."""
    number = numbers.from_array(scaled)
    magnitude, huge = numbers.to_magnitude(number, rounding, random)
    if format.bits == 32:
        limit = jnp.where(number.negative, np.uint32(-format.low), np.uint32(format.high))
    else:
        limit = jnp.uint32(1 << 30)  # Out of range with any zero point, and safe to add one to.
    huge |= magnitude > limit
    steps = jnp.where(huge, limit, magnitude).astype(jnp.int32)
    unclamped = jnp.where(number.negative, -steps, steps)
    if zero_point is not None:
        unclamped += zero_point.astype(jnp.int32)
    codes = jnp.clip(unclamped, format.low, format.high)
    return codes, (codes == unclamped) & ~(huge | number.nan)


def _nearest_entries(scaled: jax.Array, codebook: Codebook) -> tuple[jax.Array, jax.Array]:
    nan = jnp.isnan(scaled)
    key = jnp.where(nan, 0, _sign_blind_key(lax.bitcast_convert_type(scaled, jnp.int32)))
    first, *inner, last = _sign_blind_key(codebook_edges(codebook).view(np.int32)).tolist()
    codes = sum(((key > edge).astype(jnp.int32) for edge in inner), jnp.int32(0))
    return codes, (key > first) & (key <= last) & ~nan


def _sign_blind_key(bits: Any) -> Any:
    """Integers that compare as the float32s with these bits do: -0 equals +0."""
    sign = bits >> 31
    return ((bits & 0x7FFFFFFF) ^ sign) - sign
