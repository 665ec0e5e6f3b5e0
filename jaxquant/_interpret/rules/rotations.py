"""Turns a product's input as its weight was turned, so that the stored codes serve as they are."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxquant._convert.hadamard import rotated
from jaxquant._interpret.weight import Value, Weight, long_axes
from jaxquant._products.contraction import Axes
from jaxquant._types.rotated import RotatedQArray


def in_stored_basis(x: Value, x_axes: Axes, w: Weight, w_axes: Axes) -> tuple[Value, Weight]:
    """Operands with the same product, of which `w` is not rotated."""
    q = w.array
    if not isinstance(q, RotatedQArray):
        return x, w
    smoothing = w.of_picked(q.smoothing).transpose(q._permutation)
    last = q._permutation.index(q.ndim - 1) - (w.rows is not None)
    pairs = dict(zip(w_axes.summed, x_axes.summed, strict=True))
    varying = [axis - (w.rows is not None) for axis in long_axes(smoothing.shape)]
    if isinstance(x, Weight) or not {last, *varying} <= pairs.keys():
        raise ValueError("it is rotated, and the product does not sum one matrix's inputs")
    factors = _along(smoothing.squeeze(), [pairs[axis] for axis in varying], jnp.ndim(x))
    x = rotated(jnp.asarray(x, jnp.float32) / factors, q.block, pairs[last])
    return x, dataclasses.replace(w, array=q._untransformed)


def _along(values: jax.Array, axes: list[int], ndim: int) -> jax.Array:
    """With its axes at these places among others of length 1."""
    padded = values.reshape(*values.shape, *[1] * (ndim - values.ndim))
    return jnp.moveaxis(padded, range(len(axes)), axes)
