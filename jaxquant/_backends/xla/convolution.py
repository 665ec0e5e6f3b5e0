"""Convolutions with quantized filters, as XLA's own on their values."""

import jax
from jax import lax

from jaxquant._backends.plans.products import ConvolutionPlan
from jaxquant._backends.xla.inputs import input_values
from jaxquant._backends.xla.precision import convolution_dtype
from jaxquant._backends.xla.weights import Decoder, as_matrices
from jaxquant._types.params import QParams


def convolution(plan: ConvolutionPlan, x: jax.Array, x_params: QParams, w: Decoder) -> jax.Array:
    return dense_convolution(plan, input_values(plan, x, x_params), w.values())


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
