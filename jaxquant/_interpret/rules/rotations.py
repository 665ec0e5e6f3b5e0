"""Turns a product's input as its weight was turned, so that the stored codes serve as they are."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxquant._convert.hadamard import rotated
from jaxquant._interpret.weight import Value, Weight, long_axes
from jaxquant._products.contraction import Axes
from jaxquant._types.declined import DeclinedError
from jaxquant._types.rotated import RotatedQArray


def in_stored_basis(x: Value, x_axes: Axes, w: Weight, w_axes: Axes) -> tuple[Value, Weight]:
    """Operands with the same product, of which `w` is not rotated."""
    q = w.array
    if not isinstance(q, RotatedQArray):
        return x, w
    smoothing = w.of_picked(q.smoothing)
    varying = [w.axis_stored_at(stored) for stored in long_axes(smoothing.shape)]
    last, pairs = w.axis_stored_at(q.ndim - 1), dict(zip(w_axes.summed, x_axes.summed, strict=True))
    if isinstance(x, Weight) or not {last, *varying} <= pairs.keys():
        raise DeclinedError("it is rotated, and the product does not sum one matrix's inputs")
    factors = _along(smoothing, [pairs[axis] for axis in varying], jnp.ndim(x))
    x = rotated(jnp.asarray(x, jnp.float32) / factors, q.block, pairs[last])
    return x, dataclasses.replace(w, array=q._untransformed)


def check_not_rotated(w: Weight) -> None:
    if isinstance(w.array, RotatedQArray):
        raise DeclinedError("it is rotated, which only `dot_general` makes up for")


def _along(values: jax.Array, axes: list[int], ndim: int) -> jax.Array:
    """With its long axes at these places, among others of length 1."""
    padded = jnp.expand_dims(values.squeeze(), range(len(axes), ndim))
    return jnp.moveaxis(padded, range(len(axes)), axes)
