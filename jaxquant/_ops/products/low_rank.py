"""Products with an adapter, which take its factors one after the other."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._ops.moves.low_rank import LowRank
from jaxquant._ops.products.contraction import Axes, lengths
from jaxquant._types.declined import DeclinedError


def times_low_rank(
    x: jax.Array, x_axes: Axes, adapter: LowRank, axes: Axes, precision: Any
) -> jax.Array:
    """In float32, with the axes (*batch, *free of x, *free of the adapter)."""
    ndim = len(adapter.shape)
    shared = dict(
        zip(x_axes.batch + x_axes.contracting, axes.batch + axes.contracting, strict=True)
    )
    # The adapter's axes go by their numbers, and the free ones of `x` by those after the rank's.
    x_labels = [shared.get(axis, ndim + 1 + axis) for axis in range(x.ndim)]
    labels = [*axes.batch, *lengths(tuple(x_labels), x_axes.free), *axes.free]
    factors = [part for f in (adapter.down, adapter.up) for part in _long(f, range(ndim + 1))]
    operands = [*_long(x, x_labels), *factors]
    present = {label for own in operands[1::2] for label in own}
    y = jnp.einsum(*operands, [label for label in labels if label in present], precision=precision)
    return jnp.expand_dims(y, [i for i, label in enumerate(labels) if label not in present])


def ragged_times_low_rank(
    x: jax.Array, x_axes: Axes, adapter: LowRank, axes: Axes, sizes: jax.Array, precision: Any
) -> jax.Array:
    """The same for `x` whose one batch axis holds groups of rows."""
    kept = [
        math.prod(lengths(adapter.shape, side))
        for side in (axes.batch, axes.contracting, axes.free)
    ]
    flat = adapter.transpose((*axes.batch, *axes.contracting, *axes.free)).reshape(tuple(kept))
    first, second = sorted((flat.down, flat.up), key=lambda factor: factor.shape[2])
    if first.shape[2] != 1 or second.shape[1] != 1:
        raise DeclinedError("its adapter does not lie as its experts' matrices do")
    y = x.transpose(*x_axes.batch, *x_axes.contracting).reshape(-1, kept[1]).astype(jnp.float32)
    for matrices in first.squeeze(2), second.squeeze(1).mT:
        stack = jnp.broadcast_to(matrices, (kept[0], *matrices.shape[1:])).astype(jnp.float32)
        y = lax.ragged_dot(y, stack, sizes, precision)
    return y.reshape(-1, *lengths(adapter.shape, axes.free))


def _long(x: jax.Array, labels: Any) -> tuple[jax.Array, list[int]]:
    kept = [label for label, length in zip(labels, x.shape, strict=True) if length != 1]
    return x.squeeze().astype(jnp.float32), kept
