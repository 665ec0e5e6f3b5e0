"""A product's operands, in the shapes that its plans take."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.plans.products import (
    NO_PARAMS,
    BinaryMatmulPlan,
    ProductPlan,
)
from jaxquant._backends.plans.stored import runs_of, stored_operands
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.precision import allows_bfloat16
from jaxquant._backends.xla.weights import integer_values
from jaxquant._ops.convert.decode import plain_params
from jaxquant._ops.convert.dequantize import source_values
from jaxquant._ops.convert.floats import to_float, to_values
from jaxquant._ops.moves.codes import broadcast_to
from jaxquant._ops.products.contraction import Axes, Operand, as_rows, lengths
from jaxquant._types.formats import CodeFormat, IntFormat, storage_bits
from jaxquant._types.groups import Shape
from jaxquant._types.levels import integer_levels
from jaxquant._types.names import DTYPE_FORMATS, FLOAT_NAMES, NATIVE_FP8
from jaxquant._types.params import QParams, full_scale, has_offset, map_params, present
from jaxquant._types.qarray import QArray


def has_integer_codes(x: Any, bits: int = 32) -> bool:
    """Whether `x` is a `QArray` of integers of up to that many bits."""
    format = x._layout.format if isinstance(x, QArray) else None
    return isinstance(format, IntFormat) and format.bits <= bits


def has_integer_steps(x: Any, bits: int = 32) -> bool:
    """Whether its values are also just scales times such codes, less their zero points."""
    return has_integer_codes(x, bits) and _is_scaled_codes(x)


def _is_scaled_codes(q: QArray) -> bool:
    return not (q._input.transform or has_offset(q.params))


def weight_operands(q: QArray) -> tuple[jax.Array, QParams]:
    """The codes and parameters as product plans take them.

    Any tensor scale multiplies, and a parameter stays quantized only if a kernel can decode it.
    """
    _, data, params = stored_operands(q)
    params = map_params(
        lambda p: source_values(p) if isinstance(p, QArray) and not runs_of(p) else p, params
    )
    if q._layout.scheme.divide_by_tensor_scale and params.tensor_scale is not None:
        return data, replace(params, tensor_scale=1 / params.tensor_scale)
    return data, params


def binary_unit(x: Any, axes: Axes) -> float | None:
    """`a`, if `x` is bits that stand for -a and a, packed along K in blocks of whole words."""
    if not (isinstance(x, QArray) and storage_bits(x._layout.format) == 1 and _is_scaled_codes(x)):
        return None
    table, block = integer_levels(x._layout.format, may_round=False), contracting_block(x, axes)
    is_packed_along_k = lengths(x._permutation, axes.contracting) == (x.ndim - 1,)
    fits = is_packed_along_k and not x._layout.byte_per_code and (block or 0) % 32 == 0
    return table.unit if fits and table and table.levels == (-1, 1) else None


def contracting_block(q: Any, axes: Axes) -> int | None:
    """The size of the blocks of K within which no parameter changes. None if none ever does."""
    leaves = present(q.params)
    varying = [axis for axis in axes.contracting if any(leaf.shape[axis] != 1 for leaf in leaves)]
    if not varying:
        return None
    last, place = varying[-1], axes.contracting.index(varying[-1])
    block = _block_sizes(q)[last]
    # Under outer axes, a short last block ends in the middle of K.
    if math.prod(lengths(q.shape, axes.contracting[:place])) > 1:
        block = math.gcd(block, q.shape[last])
    return block * math.prod(lengths(q.shape, axes.contracting[place + 1 :]))


def input_operands(plan: ProductPlan, x: Operand, axes: Axes) -> tuple[jax.Array, QParams]:
    """`x` as (*batch, *rows, K): its codes and their parameters if the plan takes codes."""
    if not isinstance(x, QArray):
        return as_rows(to_values(x) if plan.block else float_values(x), axes), NO_PARAMS
    are_fp8 = is_native_fp8(x._layout.format, plan.weights.stored.format) and _is_scaled_codes(x)
    if not (plan.block or (are_fp8 and not contracting_block(x, axes))):
        return as_rows(float_values(x), axes), NO_PARAMS
    k = max(math.prod(lengths(x.shape, axes.contracting)), 1) if plan.block else 1
    params = per_block(x, axes, -(-k // (plan.block or 1)))
    if isinstance(plan, BinaryMatmulPlan):
        bits = as_rows(x.data.transpose(x._permutation), axes)
        return bits, QParams(params.scale * binary_unit(x, axes))
    return as_rows(x.codes, axes), replace(params, scale=None) if plan.dtype == np.int32 else params


def float_values(x: Operand) -> jax.Array:
    values = source_values(x)
    return values if values.dtype.name in FLOAT_NAMES else to_float(values)


def steps_of(q: Any) -> jax.Array:
    blocks = Blocks(q.shape, _block_sizes(q))
    zero_point = blocks.split(q.params.zero_point)
    return blocks.join(integer_values(blocks.split(q.codes), QParams(None, zero_point)))


def broadcast(x: Operand, shape: Shape) -> Operand:
    return broadcast_to(x, shape) if isinstance(x, QArray) else jnp.broadcast_to(x, shape)


def broadcast_batch(x: Operand, x_axes: Axes, other: Operand, other_axes: Axes) -> Operand:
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
    params = plain_params(q.params, q._layout.scheme)
    zero_point = None if params.zero_point is None else params.zero_point.astype(jnp.int32)
    params = QParams(full_scale(replace(params, scale=to_float(params.scale))), zero_point)
    shape = (*lengths(q.shape, axes.batch + axes.free), count)

    def spread(leaf: jax.Array) -> jax.Array:
        for axis in axes.batch + axes.free:
            if leaf.shape[axis] not in (1, q.shape[axis]):
                repeated = jnp.repeat(leaf, _block_sizes(q)[axis], axis)
                leaf = lax.slice_in_dim(repeated, 0, q.shape[axis], axis=axis)
        return jnp.broadcast_to(as_rows(leaf, axes), shape)

    return map_params(spread, params)


def _block_sizes(q: QArray) -> tuple[int, ...]:
    return tuple(q._layout.blocks.get(axis - q.ndim, 1) for axis in q._permutation)
