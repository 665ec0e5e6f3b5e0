"""Turns a product's input as its weight was turned, so that the stored codes serve as they are."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jaxquant._interpret.weight import Value, Weight
from jaxquant._ops.products import carried
from jaxquant._ops.products.contraction import Axes
from jaxquant._types.declined import DeclinedError
from jaxquant._types.rotated import RotatedQArray


def in_stored_basis(x: Any, x_axes: Axes, w: Weight, w_axes: Axes) -> tuple[Value, Weight]:
    """Operands with the same product, of which `w` is not rotated."""
    q: Any = w.array
    if not isinstance(q, RotatedQArray):
        return x, w
    q = dataclasses.replace(q, smoothing=w.of_picked(q.smoothing))
    if not isinstance(x, Weight):
        x, q = carried.in_stored_basis(jnp.asarray(x), x_axes, q, Axes(*map(w.in_array, w_axes)))
    if isinstance(q, RotatedQArray):
        raise DeclinedError("it is rotated, and the product does not sum one matrix's inputs")
    return x, dataclasses.replace(w, array=q)


def check_not_rotated(w: Weight) -> None:
    if isinstance(w.array, RotatedQArray):
        raise DeclinedError("it is rotated, which only `dot_general` makes up for")
