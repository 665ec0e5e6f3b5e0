"""The values that a product with `activations` multiplies, as floats to train with."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._ops.convert.arithmetic import straight_through
from jaxquant._ops.convert.dequantize import source_values
from jaxquant._ops.products.activations import (
    Activations,
    ForRows,
    rounded_input,
    without_integer_kernel,
)
from jaxquant._ops.products.contraction import Axes
from jaxquant._ops.products.convolve import int8_for_pixels
from jaxquant._types.scheme import Scheme


@partial(jax.jit, static_argnums=1)
def fake_quantized_input(x: jax.Array, axes: Axes, activations: Activations) -> jax.Array:
    """Derivatives pass straight through, but for a static range, which has those of LSQ+."""
    blocks, rounded = rounded_input(x, axes, activations)
    y = source_values(without_integer_kernel(rounded, axes, blocks)).astype(x.dtype)
    if activations.bounds is None:
        return straight_through(y, x)
    assert isinstance(activations.rule, Scheme)
    low, high = activations.bounds
    if activations.rule.symmetric:
        high = jnp.maximum(-low, high)
        low = -high if activations.rule._symmetric_by_default else 0 * high
    exact, span = x.astype(jnp.float32), high - low
    clipped = jnp.where(exact < low, low, jnp.where(exact > high, high, exact))
    # The error of rounding grows with the range.
    error = lax.stop_gradient((y.astype(jnp.float32) - clipped) / span)
    return straight_through(y, (clipped + span * error).astype(x.dtype))


def for_convolution(activations: Activations, group_channels: int) -> Activations:
    """The rule as `convolve` reads it."""
    rule = activations.rule
    if rule == "int8":
        scheme = int8_for_pixels(group_channels)
        return Activations(scheme and ForRows(scheme))
    is_for_images = isinstance(rule, ForRows) and rule.scheme.axis == 0
    return Activations(rule.scheme) if isinstance(rule, ForRows) and is_for_images else activations
