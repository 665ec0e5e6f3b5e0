"""A product's operands, in the shapes that its plans take."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.plans.products import (
    NO_PARAMS,
    BinaryMatmulPlan,
    IntegerMatmulPlan,
    ProductPlan,
)
from jaxquant._backends.plans.stored import runs_of, stored_operands
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.precision import allows_bfloat16
from jaxquant._backends.xla.weights import steps
from jaxquant._ops.convert.decode import plain_params
from jaxquant._ops.convert.dequantize import source_values
from jaxquant._ops.convert.floats import to_float, to_values
from jaxquant._ops.moves.codes import broadcast_to
from jaxquant._ops.products.contraction import Axes, as_rows, lengths
from jaxquant._types.formats import CodeFormat, IntFormat, storage_bits
from jaxquant._types.groups import Shape
from jaxquant._types.levels import integer_levels
from jaxquant._types.names import DTYPE_FORMATS, FLOAT_NAMES, NATIVE_FP8
from jaxquant._types.params import QParams, has_offset, leaves_of
from jaxquant._types.qarray import QArray
from jaxquant._types.transformed import TransformedQArray


def has_integer_codes(x: Any, bits: int = 32) -> bool:
    """Whether `x` is a `QArray` of integers of up to that many bits."""
    format = x._layout.format if isinstance(x, QArray) else None
    return isinstance(format, IntFormat) and format.bits <= bits


def has_integer_steps(x: Any, bits: int = 32) -> bool:
    """Whether its values are also just scales times such codes, less their zero points."""
    return has_integer_codes(x, bits) and _is_scaled_codes(x)


def _is_scaled_codes(q: QArray) -> bool:
    return not (isinstance(q, TransformedQArray) or has_offset(q.params))


def weight_operands(q: QArray) -> tuple[jax.Array, QParams]:
    """The codes and parameters as product plans take them.

    Any tensor scale multiplies, and a parameter stays quantized only if a kernel can decode it.
    """
    _, data, params = stored_operands(q)
    scale, zero_point, factor = (
        source_values(p) if isinstance(p, QArray) and not runs_of(p) else p
        for p in leaves_of(params)
    )
    if q._layout.scheme.divide_by_tensor_scale and factor is not None:
        factor = 1 / factor
    return data, QParams(scale, zero_point, factor)


def binary_unit(x: Any, axes: Axes) -> float | None:
    """`a`, if `x` is bits that stand for -a and a, packed along K in blocks of whole words."""
    if type(x) is not QArray or storage_bits(x._layout.format) != 1 or has_offset(x.params):
        return None
    table, block = integer_levels(x._layout.format, may_round=False), summed_block(x, axes)
    is_packed_along_k = lengths(x._permutation, axes.contracting) == (x.ndim - 1,)
    fits = is_packed_along_k and not x._layout.byte_per_code and (block or 0) % 32 == 0
    return table.unit if fits and table and table.levels == (-1, 1) else None


def summed_block(q: QArray, axes: Axes) -> int | None:
    """The size of the blocks of K within which no parameter changes. None if none ever does."""
    leaves = [leaf for leaf in leaves_of(q.params) if leaf is not None]
    varying = [axis for axis in axes.contracting if any(leaf.shape[axis] != 1 for leaf in leaves)]
    if not varying:
        return None
    last, place = varying[-1], axes.contracting.index(varying[-1])
    block = _block_sizes(q)[last]
    # Under outer axes, a short last block ends in the middle of K.
    if math.prod(lengths(q.shape, axes.contracting[:place])) > 1:
        block = math.gcd(block, q.shape[last])
    return block * math.prod(lengths(q.shape, axes.contracting[place + 1 :]))


def input_block(x: QArray, axes: Axes) -> int | None:
    """Like `summed_block`, for `input_operands`, which follows blocks along one axis only."""
    block = summed_block(x, axes)
    return block if block is None or len(axes.contracting) == 1 else 1


def input_operands(
    plan: ProductPlan, x: jax.Array | QArray, axes: Axes
) -> tuple[jax.Array, QParams]:
    if isinstance(plan, BinaryMatmulPlan):
        assert isinstance(x, QArray)
        count = -(-x.shape[axes.contracting[0]] // plan.block)
        scale, unit = per_block(x, axes, max(count, 1)).scale, binary_unit(x, axes)
        return as_rows(x.data.transpose(x._permutation), axes), QParams(scale * unit)
    if isinstance(plan, IntegerMatmulPlan):
        if not isinstance(x, QArray):
            return as_rows(to_values(x), axes), NO_PARAMS
        count = -(-math.prod(lengths(x.shape, axes.contracting)) // plan.block)
        params = per_block(x, axes, max(count, 1))
        return as_rows(x.codes, axes), QParams(
            None, params.zero_point
        ) if plan.dtype == np.int32 else params
    if (
        isinstance(x, QArray)
        and is_native_fp8(x._layout.format, plan.weights.stored.format)
        and _is_scaled_codes(x)
        and not summed_block(x, axes)
    ):
        return as_rows(x.codes, axes), per_block(x, axes, 1)
    values = source_values(x)
    return as_rows(
        values if values.dtype.name in FLOAT_NAMES else to_float(values), axes
    ), NO_PARAMS


def steps_of(q: Any) -> jax.Array:
    return steps(Blocks(q.shape, _block_sizes(q)), q.codes, q.params.zero_point)


def broadcast(x: jax.Array | QArray, shape: Shape) -> jax.Array | QArray:
    return broadcast_to(x, shape) if isinstance(x, QArray) else jnp.broadcast_to(x, shape)


def broadcast_batch(
    x: jax.Array | QArray, x_axes: Axes, other: jax.Array | QArray, other_axes: Axes
) -> jax.Array | QArray:
    for axis, other_axis in zip(x_axes.batch, other_axes.batch, strict=True):
        if x.shape[axis] == 1 and (length := other.shape[other_axis]) != 1:
            x = broadcast(x, (*x.shape[:axis], length, *x.shape[axis + 1 :]))
    return x


def multiplies_in_bfloat16(precision: Any, *dtypes: np.dtype) -> bool:
    """Whether a product of floats of these types may."""
    return all(allows_bfloat16(precision, dtype) for dtype in dtypes)


def is_native_fp8(*formats: CodeFormat) -> bool:
    return set(formats) <= {DTYPE_FORMATS[dtype] for dtype in NATIVE_FP8}


def per_block(q: QArray, axes: Axes, count: int) -> QParams:
    """A float32 scale and an int32 zero point, both as (*batch, *free, count)."""
    scale, zero_point, factor = leaves_of(plain_params(q.params, q._layout.scheme))
    scale = to_float(scale) if factor is None else to_float(scale) * factor
    shape = (*lengths(q.shape, axes.batch + axes.free), count)

    def spread(leaf: jax.Array) -> jax.Array:
        for axis in axes.batch + axes.free:
            if leaf.shape[axis] not in (1, q.shape[axis]):
                repeated = jnp.repeat(leaf, _block_sizes(q)[axis], axis)
                leaf = lax.slice_in_dim(repeated, 0, q.shape[axis], axis=axis)
        return jnp.broadcast_to(as_rows(leaf, axes), shape)

    return QParams(
        spread(scale), None if zero_point is None else spread(zero_point.astype(jnp.int32))
    )


def _block_sizes(q: QArray) -> tuple[int, ...]:
    return tuple(q._layout.blocks.get(axis - q.ndim, 1) for axis in q._permutation)
