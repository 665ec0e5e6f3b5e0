"""One operand of one product: as matrices, rotated, and quantized along its contracting axis."""

import dataclasses
import math
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._ops.calibrate.calibrate import calibrate
from jaxquant._ops.calibrate.minmax import extremes
from jaxquant._ops.convert.dequantize import source_values
from jaxquant._ops.convert.floats import to_values
from jaxquant._ops.convert.hadamard import hadamard_matrix
from jaxquant._ops.convert.quantize import quantize
from jaxquant._ops.products.contraction import Axes, lengths
from jaxquant._training.recipe import Operand
from jaxquant._training.tally import reach
from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, named_axes, with_axes

Matrices = jax.Array | QArray  # (batch, free, contracting)


class Rounded(NamedTuple):
    matrices: Matrices
    amax: jax.Array | None  # Under delayed scaling: the largest finite magnitude.


def rounded(x: jax.Array, axes: Axes, operand: Operand, key: Any, past: Any) -> Rounded:
    """`past` is None, or the window of maxima that a scale for the whole tensor comes from."""
    # Quantizing down the columns is faster than a copy that makes rows of them.
    is_flipped = axes.sums_rows
    sides = axes.other_way if is_flipped else axes
    x = x.transpose(sum(sides, ())).reshape([math.prod(lengths(x.shape, side)) for side in sides])
    if operand.hadamard:
        x = _rotated(x.astype(jnp.float32), operand.hadamard, is_flipped)
    result = Rounded(x, None)
    if operand.scheme:
        scheme, params, amax = _for_matrices(operand.scheme, is_flipped), None, None
        if past is not None and is_delayed(operand):
            low, high = extremes(to_values(x), (None,) * 3)
            amax = jnp.maximum(jnp.maximum(-low, high), 0).reshape(())
            end = reach(past, amax)
            params = calibrate(jnp.stack([-end, end]), operand.scheme)
            params = jax.tree.map(jnp.squeeze, params)
        key = _own_key(key, x) if operand.rounding == "stochastic" else None
        result = Rounded(quantize(x, scheme, params, rounding=operand.rounding, key=key), amax)
    return result._replace(matrices=result.matrices.mT) if is_flipped else result


def is_delayed(operand: Operand) -> bool:
    """Whether a history can serve it."""
    scheme = operand.scheme
    return bool(scheme and scheme.axis is None and scheme.scale_rule in ("floor", "ceil", "signed"))


def restored(matrices: Matrices, shape: Shape, axes: Axes) -> jax.Array:
    """The values in float32, as an array of `shape` again."""
    order = sum(axes, ())
    values = source_values(matrices).astype(jnp.float32).reshape(lengths(shape, order))
    return values.transpose(np.argsort(order))


@cache
def _for_matrices(scheme: Scheme, is_flipped: bool) -> Scheme:
    named = {-3 - axis if is_flipped else axis: n for axis, n in named_axes(scheme, 2).items()}
    return dataclasses.replace(with_axes(scheme, named), batch_dims=1)


def _rotated(x: jax.Array, block: int, is_flipped: bool) -> jax.Array:
    """Zeros fill the last block. Both operands of a product get the same rotation."""
    count, rows, columns = x.shape
    # The signs keep a constant run from ending up in one value. They need not change.
    signs = np.random.RandomState(0).choice([-1, 1], block).astype(np.float32)
    rotation = hadamard_matrix(block) * signs
    if is_flipped:
        runs = jnp.pad(x, [(0, 0), (0, -rows % block), (0, 0)]).reshape(count, -1, block, columns)
        rotations = jnp.broadcast_to(rotation, (*runs.shape[:2], block, block))
        return jnp.matmul(rotations, runs, precision="highest").reshape(count, -1, columns)
    runs = jnp.pad(x, [(0, 0), (0, 0), (0, -columns % block)]).reshape(count, rows, -1, block)
    return jnp.dot(runs, rotation.T, precision="highest").reshape(count, rows, -1)


def _own_key(key: jax.Array, x: jax.Array) -> jax.Array:
    """Another for each shard of `x`, and for each example of an outer `vmap`."""
    names = tuple(sorted(jax.typeof(x).manual_axis_type.varying, key=str))
    return _for_this_example(jax.random.fold_in(key, lax.axis_index(names)) if names else key, x)


@jax.custom_batching.custom_vmap
def _for_this_example(key: jax.Array, x: jax.Array) -> jax.Array:
    return key


@_for_this_example.def_vmap
def _(size: int, is_mapped: list[bool], key: jax.Array, x: jax.Array) -> tuple[jax.Array, bool]:
    if not is_mapped[0]:
        keys = jax.vmap(lambda key: jax.random.split(key, size), out_axes=1)(key.ravel())
        key = keys.reshape(size, *key.shape)
    return _for_this_example(key, x), True
