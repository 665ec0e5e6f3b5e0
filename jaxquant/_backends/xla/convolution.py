"""Convolutions with quantized filters, as XLA's own on their values."""

from typing import Any

import jax
from jax import lax

from jaxquant._backends.plans.products import ConvolutionPlan
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.precision import convolution_dtype
from jaxquant._backends.xla.target import Target
from jaxquant._backends.xla.weights import Decoder, as_matrices, scaled, steps
from jaxquant._types.params import QParams


def convolution(
    target: Target,
    plan: ConvolutionPlan,
    x: jax.Array,
    x_params: QParams,
    data: jax.Array,
    params: QParams,
    _: Any,
) -> tuple[jax.Array]:
    filters = Decoder.of(plan.weights, target.after(x, data), params, plan.levels, target).values()
    return (dense_convolution(plan, image_values(plan, x, x_params), filters),)


def image_values(plan: ConvolutionPlan, x: jax.Array, x_params: QParams) -> jax.Array:
    if plan.block is None:
        return x
    blocks = Blocks(x.shape, (plan.block,))
    return scaled(blocks, steps(blocks, x, x_params.zero_point), x_params.scale)


def dense_convolution(plan: ConvolutionPlan, x: jax.Array, w: jax.Array) -> jax.Array:
    """For float filters with the stored axes."""
    sums = convolution_dtype(plan.precision, plan.dtype if plan.block else x.dtype, plan.dtype)
    rank, channels = len(plan.windows), x.shape[-1]
    sizes, strides, padding, of_x, of_w = zip(*plan.windows, strict=True)
    images = (0, rank + 1, *range(1, rank + 1))
    numbers = lax.ConvDimensionNumbers(images, (rank + 1, rank, *range(rank)), images)

    def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
        if w.ndim > 2:
            if len(w) == 1:
                return jax.vmap(convolve, (0, None))(x, w[0])
            return jax.vmap(convolve)(x, w)
        groups = channels if plan.depthwise else 1
        filters = w.reshape(*sizes, channels // groups, w.shape[-1])
        return lax.conv_general_dilated(
            x, filters, strides, padding, of_x, of_w, numbers, groups, precision=plan.precision
        )

    return convolve(x.astype(sums), as_matrices(plan.weights, w.astype(sums))).astype(plan.dtype)
