"""A product's weights, in the few operations that XLA can fuse into a dot.

Products are not exact across backends, so unlike the conversions this uses XLA's own floats.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.dequantize import look_up
from jaxquant._backends.xla.packing import unpack
from jaxquant._plans.products import ProductOperands, Weights
from jaxquant._plans.stored import stored_operands
from jaxquant._types.formats import IntFormat
from jaxquant._types.levels import IntegerLevels, code_values
from jaxquant._types.names import DTYPE_FORMATS, FLOAT32, NATIVE_FP8, VALUE_DTYPES
from jaxquant._types.params import QParams, leaves_of, without_offset
from jaxquant._types.qarray import QArray

_NATIVE_FLOATS = {DTYPE_FORMATS[dtype]: dtype for dtype in (*NATIVE_FP8, *VALUE_DTYPES)}


class Decoder:
    """Its arrays have the stored axes, which `as_matrices` turns into (*batch, K, N)."""

    def __init__(
        self, weights: Weights, data: jax.Array, params: QParams, table: IntegerLevels | None = None
    ) -> None:
        self.codes = unpack(data, weights.stored)
        self._params, self.offset = without_offset(QParams(*map(unquantized, leaves_of(params))))
        self._weights, self._table = weights, table
        self._blocks = Blocks(self.codes.shape, weights.stored.extents)

    def levels(self) -> jax.Array:
        """What the scales multiply: int32, or floats in a type that holds them exactly."""
        format, zero_point = self._weights.stored.format, self._params.zero_point
        if isinstance(format, IntFormat):
            return steps(self._blocks, self.codes, zero_point)
        if self._table:
            return look_up(np.array(self._table.levels, np.float32) * self._table.unit, self.codes)
        if format in _NATIVE_FLOATS:
            return lax.bitcast_convert_type(self.codes, _NATIVE_FLOATS[format])
        return look_up(np.append(code_values(format), np.float32(np.nan)), self.codes)

    def scale(self) -> jax.Array:
        scale, factor = self._params.scale.astype(FLOAT32), self._params.tensor_scale
        return scale if factor is None else scale * factor

    def values(self, scale: jax.Array | None = None) -> jax.Array:
        blocks = self._blocks
        values = scaled(blocks, self.levels(), self.scale() if scale is None else scale)
        if self.offset is None:
            return values
        return blocks.join(blocks.split(values) + blocks.split(self.offset.astype(FLOAT32)))

    def is_constant_along_k(self, parameter: jax.Array | None) -> bool:
        summed, _ = self._weights.summed_and_free(self.codes.ndim)
        return parameter is None or all(parameter.shape[axis] == 1 for axis in summed)

    def per_output(self, parameter: jax.Array) -> jax.Array:
        """A parameter that is constant along K, as (*batch, 1, N)."""
        summed, _ = self._weights.summed_and_free(self.codes.ndim)
        first = self.codes[tuple(slice(1 if i in summed else None) for i in range(parameter.ndim))]
        blocks = Blocks(first.shape, self._weights.stored.extents)
        ones = jnp.ones_like(first, parameter.dtype)
        return as_matrices(self._weights, blocks.join(blocks.split(ones) * blocks.split(parameter)))


def after_input(operands: ProductOperands, is_whole: bool) -> ProductOperands:
    """The same operands, with codes that cannot be decoded before the input is there.

    Otherwise XLA decodes all of a model's weights first, and keeps them for the backward pass.
    """
    x, data = lax.optimization_barrier((operands.x, operands.data))
    if is_whole and x.size:
        # JAX 0.10 drops barriers too early on a CPU. Across devices, this would send a value.
        first = x[(0,) * x.ndim].astype(FLOAT32)
        data = jnp.where((first < 1) & (first > 1), 0, data)
    return operands._replace(x=x, data=data)


def unquantized(parameter: Any) -> Any:
    """A parameter as an array, even if it is a `QArray`."""
    if not isinstance(parameter, QArray):
        return parameter
    stored, data, params = stored_operands(parameter)
    values = Decoder(Weights(stored, 0, 0, data.ndim, sums_rows=False), data, params).values()
    return values.reshape(parameter.shape)


def as_matrices(weights: Weights, array: jax.Array) -> jax.Array:
    batch, (summed, free) = weights.axes(array.ndim).batch, weights.summed_and_free(array.ndim)
    k, n = (math.prod(array.shape[axis] for axis in axes) for axes in (summed, free))
    moved = array.transpose(*batch, *summed, *free)
    return moved.reshape(*moved.shape[: len(batch)], k, n)


def steps(blocks: Blocks, codes: jax.Array, zero_point: jax.Array | None) -> jax.Array:
    """`code - zero_point` in int32."""
    codes = codes.astype(jnp.int32)
    if zero_point is None:
        return codes
    return blocks.join(blocks.split(codes) - blocks.split(zero_point.astype(jnp.int32)))


def scaled(blocks: Blocks, levels: jax.Array, scale: jax.Array) -> jax.Array:
    return blocks.join(blocks.split(levels.astype(FLOAT32)) * blocks.split(scale))
