"""The derivatives of fake quantization. Only the mask of values in range has to be exact."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._backends.plans.convert import TangentPlan
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.cast import convert
from jaxquant._backends.xla.dequantize import full_scale
from jaxquant._backends.xla.quantize import quantize
from jaxquant._types.params import QParams


def tangent(
    plan: TangentPlan, tangent: jax.Array, x: jax.Array, params: QParams, random: jax.Array | None
) -> tuple[jax.Array]:
    (inside,) = quantize(replace(plan.quantize, output="inside"), x, params, random)
    if plan.by == "input":
        return (jnp.where(inside, tangent, 0),)
    (levels,) = quantize(replace(plan.quantize, output="levels"), x, params, random)
    scale = convert(full_scale(params), np.float32)
    v = quotient(Blocks(x.shape, plan.quantize.extents), x, scale)
    return (jnp.where(inside, levels - v, levels) * tangent,)


def quotient(blocks: Blocks, x: jax.Array, scale: jax.Array) -> jax.Array:
    """`x / scale`, to within XLA's rounding."""
    # XLA takes a subnormal scale for zero, and an MX block of zeros has one.
    divisor = jnp.where(scale == 0, np.finfo(np.float32).smallest_normal, scale)
    return blocks.join(blocks.split(x.astype(jnp.float32)) / blocks.split(divisor))
