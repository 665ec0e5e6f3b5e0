"""A product's weights, in the few operations that XLA can fuse into a dot.

Products are not exact across backends, so unlike the conversions this uses XLA's own floats.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.plans.products import Weights
from jaxquant._backends.plans.stored import stored_operands
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.dequantize import separate_codes
from jaxquant._backends.xla.levels import NATIVE_FLOATS, code_levels
from jaxquant._backends.xla.packing import as_words, field, in_runs, joined, lane_count
from jaxquant._backends.xla.target import Target
from jaxquant._types.formats import (
    Codebook,
    CodeFormat,
    FloatFormat,
    IntFormat,
    Trellis,
    is_packed,
    storage_bits,
    word_length,
)
from jaxquant._types.groups import Extents, Shape, align_extents
from jaxquant._types.levels import IntegerLevels, code_values
from jaxquant._types.names import FLOAT32, NATIVE_FP8
from jaxquant._types.params import (
    QParams,
    full_scale,
    has_offset,
    map_params,
    present,
    without_offset,
)
from jaxquant._types.qarray import QArray

# Fewer weights take less time to multiply than anything but the plainest form takes to compile.
LARGE = 1 << 16


@dataclass(frozen=True)
class Decoder:
    """Its arrays have the stored axes, which `as_matrices` turns into (*batch, K, N)."""

    weights: Weights
    data: jax.Array
    params: QParams  # Of arrays.
    table: IntegerLevels | None = None
    target: Target = Target()  # noqa: RUF009
    had_coded_params: bool = False

    @staticmethod
    def of(
        weights: Weights,
        data: jax.Array,
        params: QParams,
        table: IntegerLevels | None = None,
        target: Target = Target(),  # noqa: B008
    ) -> "Decoder":
        """For parameters that may be quantized themselves."""
        are_coded = any(isinstance(parameter, QArray) for parameter in present(params))
        params = map_params(unquantized, params)
        return Decoder(weights, data, params, table, target, are_coded)

    @property
    def format(self) -> CodeFormat:
        return self.weights.stored.format

    @property
    def shape(self) -> Shape:
        return self.weights.stored.shape(self.data)

    @property
    def is_large(self) -> bool:
        size = math.prod(self.shape)
        return not jax.export.is_symbolic_dim(size) and size >= LARGE

    def has_at_most(self, rows: int, x: jax.Array) -> bool:
        """Whether no more rows of `x` than these multiply each matrix."""
        if any(map(jax.export.is_symbolic_dim, (*x.shape, *self.shape))):
            return False
        return self.rows_of(x) <= rows

    def rows_of(self, x: jax.Array) -> int:
        matrices = math.prod(self.shape[axis] for axis in self.batch)
        return math.prod(x.shape[:-1]) // max(matrices, 1)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.weights.axes(self.data.ndim).batch

    @property
    def contracting(self) -> tuple[int, ...]:
        return self.weights.contracting_and_free(self.data.ndim)[0]

    @property
    def free(self) -> tuple[int, ...]:
        return self.weights.contracting_and_free(self.data.ndim)[1]

    @property
    def zero_point(self) -> jax.Array | None:
        return None if has_offset(self.params) else self.params.zero_point

    @property
    def offset(self) -> jax.Array | None:
        return self.params.zero_point if has_offset(self.params) else None

    def codes(self) -> jax.Array:
        return separate_codes(self.data, self.weights.stored)

    def decode(self, codes: jax.Array, params: QParams) -> jax.Array:
        """The float32 values of any of the codes, under parameters that broadcast against them."""
        params, offset = without_offset(params)
        if isinstance(self.format, IntFormat | Trellis):
            values = integer_values(codes, params)
        else:
            values = code_levels(codes, self.format, self.table, self.target) * full_scale(params)
        return values if offset is None else values + offset.astype(FLOAT32)

    def values(self) -> jax.Array:
        return self._values(self.codes(), self.weights.stored.extents)

    @property
    def has_lanes(self) -> bool:
        """Whether the codes are packed, can be decoded apart, and no block ends within a run."""
        lanes, block = lane_count(self.format), self.block_along(-1)
        return lanes > 1 and word_length(self.format) == 1 and (block == 1 or block % lanes == 0)

    def lane(self, index: int) -> jax.Array:
        """The values at one place in each run. Unlike all of them, that takes no shuffles."""
        format, block = self.format, self.block_along(-1)
        lanes, extents = (
            lane_count(format),
            align_extents(self.weights.stored.extents, self.data.ndim),
        )
        codes = field(as_words(self.data, lanes, format), index, format)
        if block > 1:
            return self._values(codes, (*extents[:-1], block // lanes))

        def own(leaf: jax.Array) -> jax.Array:
            return leaf if leaf.shape[-1] == 1 else in_runs(leaf, leaf.ndim - 1, lanes)[..., index]

        return replace(self, params=jax.tree.map(own, self.params))._values(codes, extents)

    def _values(self, codes: jax.Array, extents: Extents) -> jax.Array:
        blocks = Blocks(codes.shape, extents)
        return blocks.join(self.decode(blocks.split(codes), map_params(blocks.split, self.params)))

    @property
    def has_native_codes(self) -> bool:
        """Whether a dot has a dtype of up to 8 bits for the codes, on a GPU even in a copy."""
        format = self.format
        return _is_native(format) or (self.target.platform == "gpu" and _fits_a_byte(format))

    @property
    def copies_native_codes(self) -> bool:
        return bool(self.native_zero) or not _is_native(self.format)

    def native_codes(self) -> jax.Array:
        """The codes less `native_zero`, since a GPU's dot reads no unsigned ones."""
        format, data = self.format, self.data
        if not _is_native(format):
            if isinstance(format, IntFormat):
                copy = self.codes().astype(jnp.int8) - np.int8(self.native_zero)
            else:
                assert isinstance(format, FloatFormat)
                copy = code_levels(self.codes(), format, None, self.target).astype(
                    jnp.float8_e4m3fn
                )
            # Or XLA would store the floats.
            return lax.optimization_barrier(copy)
        if not isinstance(format, IntFormat):
            return lax.bitcast_convert_type(data, NATIVE_FLOATS[format])
        if not format.signed:
            data ^= np.uint8(0x88 if is_packed(format) else 0x80)
        if not is_packed(format):
            return lax.bitcast_convert_type(data, jnp.int8)
        return joined(lax.bitcast_convert_type(data, jnp.int4), self.shape[-1])

    @property
    def native_zero(self) -> int:
        format = self.format
        is_unsigned = isinstance(format, IntFormat) and not format.signed
        return is_unsigned << (storage_bits(format) - 1)

    @property
    def has_blocks_along_k(self) -> bool:
        leaves = jax.tree.leaves(self.params)
        return any(leaf.shape[axis] != 1 for leaf in leaves for axis in self.contracting)

    def per_output(self, parameter: jax.Array, ndim: int) -> jax.Array:
        """A parameter that is constant along K, as (*batch, 1, ..., N) with so many axes."""
        first = self.codes()[
            tuple(slice(1 if i in self.contracting else None) for i in range(self.data.ndim))
        ]
        blocks = Blocks(first.shape, self.weights.stored.extents)
        ones = jnp.ones_like(first, parameter.dtype)
        row = as_matrices(self.weights, blocks.join(blocks.split(ones) * blocks.split(parameter)))
        return row.reshape(*row.shape[:-2], *(1,) * (ndim + 1 - row.ndim), row.shape[-1])

    def block_along(self, axis: int) -> int:
        """How many values share their parameters. 1 if all do."""
        return align_extents(self.weights.stored.extents, self.data.ndim)[axis] or 1

    def part(self, axis: int, start: jax.Array | int, count: int) -> "Decoder":
        """Some of the weights along an axis, from the start of a block and of a byte."""
        stored = self.weights.stored

        def cut(array: jax.Array, entries: int, values: int) -> jax.Array:
            """Of an array that has so many entries for so many values."""
            if array.shape[axis] == 1:
                return array
            size = -(-count * entries // values)
            return lax.dynamic_slice_in_dim(array, start // values * entries, size, axis)

        if axis == self.data.ndim - 1 and is_packed(stored.format):
            data = cut(self.data, storage_bits(stored.format), 8)
            stored = stored._replace(padding=stored._replace(padding=0).shape(data)[-1] - count)
        else:
            data = cut(self.data, 1, 1)
        params = jax.tree.map(lambda leaf: cut(leaf, 1, self.block_along(axis)), self.params)
        return replace(self, weights=self.weights._replace(stored=stored), data=data, params=params)


def unquantized(parameter: Any) -> Any:
    """A parameter as an array, even if it is a `QArray`."""
    if not isinstance(parameter, QArray):
        return parameter
    stored, data, params = stored_operands(parameter)
    values = Decoder.of(Weights(stored, 0, 0, data.ndim, sums_rows=False), data, params).values()
    return values.reshape(parameter.shape)


def _is_native(format: CodeFormat) -> bool:
    if isinstance(format, IntFormat):
        return storage_bits(format) in (4, 8)
    return NATIVE_FLOATS.get(format) in NATIVE_FP8


def _fits_a_byte(format: CodeFormat) -> bool:
    """Whether int8 or e4m3fn holds every value of a narrower format."""
    if isinstance(format, Codebook | Trellis) or storage_bits(format) >= 8:
        return False
    if isinstance(format, IntFormat):
        return True
    values = code_values(format)
    return np.array_equal(values, values.astype(jnp.float8_e4m3fn).astype(FLOAT32))


def as_matrices(weights: Weights, array: jax.Array) -> jax.Array:
    batch, (contracting, free) = (
        weights.axes(array.ndim).batch,
        weights.contracting_and_free(array.ndim),
    )
    k, n = (math.prod(array.shape[axis] for axis in axes) for axes in (contracting, free))
    moved = array.transpose(*batch, *contracting, *free)
    return moved.reshape(*moved.shape[: len(batch)], k, n)


def integer_values(codes: jax.Array, params: QParams) -> jax.Array:
    """`(code - zero_point) * scale` in float32, or without a scale `code - zero_point` in int32."""
    steps = codes.astype(jnp.int32)
    if params.zero_point is not None:
        steps -= params.zero_point.astype(jnp.int32)
    return steps if params.scale is None else steps.astype(FLOAT32) * full_scale(params)
