"""Codes to values."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._backends.exact import float32
from jaxquant._backends.exact import number as numbers
from jaxquant._backends.exact.number import Number
from jaxquant._backends.plans.convert import DequantizePlan
from jaxquant._backends.plans.stored import Stored
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.cast import convert
from jaxquant._backends.xla.packing import unpack
from jaxquant._backends.xla.trellis import trellis_levels
from jaxquant._types.formats import Codebook, CodeFormat, FloatFormat, Trellis
from jaxquant._types.params import QParams


def dequantize(
    plan: DequantizePlan,
    data: jax.Array,
    params: QParams,
    bias: jax.Array | None,
) -> tuple[jax.Array]:
    codes = separate_codes(data, plan.stored)
    blocks = Blocks(codes.shape, plan.stored.extents)
    level = levels(blocks.split(codes), plan.stored.format, blocks.split(params.zero_point))
    scale = blocks.split(full_scale(params))
    if bias is None:
        y = float32.multiply(level, scale)
    elif plan.fused:
        y = float32.fused_multiply_add(level, scale, blocks.split(bias))
    else:
        y = float32.add(float32.multiply(level, scale), blocks.split(bias))
    return (blocks.join(convert(y, plan.dtype)),)


def separate_codes(data: jax.Array, stored: Stored) -> jax.Array:
    """Codes that each have a value by themselves. For a trellis those are its int8 levels."""
    codes, format = unpack(data, stored), stored.format
    return trellis_levels(codes, format) if isinstance(format, Trellis) else codes


def full_scale(params: QParams) -> jax.Array:
    """What multiplies a group's levels."""
    scale, factor = params.scale, params.tensor_scale
    return scale if factor is None else float32.multiply(scale, factor)


def levels(codes: jax.Array, format: CodeFormat, zero_point: jax.Array | None) -> Number:
    """What the scale multiplies: `float32(code - z)`, or the value of one of `separate_codes`."""
    if isinstance(format, FloatFormat):
        return numbers.from_float_codes(codes.astype(jnp.uint32), format)
    if isinstance(format, Codebook):
        return numbers.from_array(look_up(np.array([*format.values, np.nan], np.float32), codes))
    steps = codes.astype(jnp.int32)
    if zero_point is not None:
        steps -= zero_point.astype(jnp.int32)
    exact = numbers.from_integers(steps)
    return exact if format.bits <= 16 else numbers.from_array(float32.rounded(exact))


def look_up(table: np.ndarray, indices: jax.Array) -> jax.Array:
    """`table[indices]`, with the last entry for any index past the end."""
    sharding = jax.typeof(indices).sharding
    entries = jnp.asarray(table).at[indices.astype(jnp.int32)]
    return entries.get(mode="clip", out_sharding=None if sharding.mesh.empty else sharding)
