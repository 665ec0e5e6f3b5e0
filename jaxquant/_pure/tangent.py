"""The derivatives of fake quantization. Only the mask of values in range has to be exact."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._pure.blocks import Blocks
from jaxquant._pure.cast import convert
from jaxquant._pure.dequantize import full_scale
from jaxquant._pure.quantize import quantize
from jaxquant._types.plans import TangentPlan


def tangent(plan: TangentPlan, tangent: jax.Array, x: jax.Array, *others: Any) -> tuple[jax.Array]:
    (inside,) = quantize(plan.quantize._replace(output="inside"), x, *others)
    if plan.quantize.output == "by_input":
        return (jnp.where(inside, tangent, 0),)
    (levels,) = quantize(plan.quantize._replace(output="levels"), x, *others)
    scale, _, tensor_scale, _ = others
    scale = convert(full_scale(scale, tensor_scale), np.float32)
    v = quotient(Blocks(x.shape, plan.quantize.extents), x, scale)
    return (jnp.where(inside, levels - v, levels) * tangent,)


def quotient(blocks: Blocks, x: jax.Array, scale: jax.Array) -> jax.Array:
    """`x / scale`, to within XLA's rounding."""
    # XLA takes a subnormal scale for zero, and an MX block of zeros has one.
    divisor = jnp.where(scale == 0, np.finfo(np.float32).smallest_normal, scale)
    return blocks.join(blocks.split(x.astype(jnp.float32)) / blocks.split(divisor))
