"""The static half of a `QArray`: what its leaves cannot say about themselves."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxquant._types.declined import DeclinedError
from jaxquant._types.formats import CodeFormat, data_shape, is_packed, storage_bits, word_length
from jaxquant._types.groups import Shape
from jaxquant._types.scheme import Scheme, as_tuple, named_axes, with_axes, without_custom_rule


class Layout(NamedTuple):
    """Axes count from the right, so leaves may gain and lose leading axes."""

    scheme: Scheme  # Over the stored axes.
    dtype: np.dtype
    # (axis, length) where an axis ends within a block or a byte. Such an axis cannot be cut.
    ragged: tuple[tuple[int, int], ...] = ()
    # The stored axis behind each of the array's last axes. Empty unless transposed.
    order: tuple[int, ...] = ()
    # Packed codes of a 0-d array have no axis to be packed along: each keeps a byte to itself.
    byte_per_code: bool = False
    # The lengths of a weight's output axes and of its input axes, where its shape would mislead.
    sides: tuple[Shape, ...] = ()

    @property
    def format(self) -> CodeFormat:
        return self.scheme._code_format

    @property
    def blocks(self) -> dict[int, int]:
        """The block size along each named axis."""
        axes = as_tuple(self.scheme.axis)
        return dict(zip(axes, as_tuple(self.scheme.block_size) or (1,) * len(axes), strict=True))

    @property
    def packs_last_axis(self) -> bool:
        return is_packed(self.format) and not self.byte_per_code

    def extents(self, ndim: int) -> Shape:
        """Block sizes alone. The parameters' own shapes say which other axes share them."""
        return tuple(self.blocks.get(axis, 1) for axis in range(-ndim, 0))

    def permutation(self, ndim: int) -> tuple[int, ...]:
        """The stored axis behind each axis of the array."""
        if len(self.order) > ndim:
            raise ValueError(
                "The leaves of this QArray lost an axis that a transpose had moved. Transpose it "
                "after it is mapped or scanned over."
            )
        return (*range(ndim - len(self.order)), *(axis + ndim for axis in self.order))

    def stored_shape(self, data: Shape) -> Shape:
        """The shape of the codes that `data` holds. Refuses data that was cut in a bad place."""
        shape = data
        ragged = dict(self.ragged)
        if self.packs_last_axis:
            if data:
                shape = (*data[:-1], ragged.get(-1, data[-1] * 8 // storage_bits(self.format)))
            if not data or data_shape(self.format, shape) != data or self._splits_a_code(data):
                units = "words" if self.scheme._is_trellis else "bytes"
                raise ValueError(
                    f"The data of this QArray has shape {data}, which cuts the {units} of its "
                    f"packed {self.scheme.format} codes. Slice or shard it along another axis."
                )
        for axis, block in self.blocks.items():
            length = shape[axis] if -axis <= len(shape) else 1
            is_even = length % block == 0 or (-axis <= len(shape) and block % length == 0)
            if length != ragged[axis] if axis in ragged else not is_even:
                raise ValueError(
                    f"The codes of this QArray have shape {shape}, which cuts its blocks of "
                    f"{block} along axis {axis}. A shard must hold whole blocks, or an equal "
                    f"part of one."
                )
        return shape

    def resized(self, shape: Shape) -> Layout:
        """This layout for stored codes of another shape."""
        check_whole_words(self.format, shape)
        ragged = tuple(
            (axis, length)
            for axis, length in enumerate(shape, -len(shape))
            if length % self.unit(axis)
        )
        return self._replace(ragged=ragged)

    def unit(self, axis: int) -> int:
        """The fewest codes along a stored axis that make whole blocks and whole bytes."""
        return math.lcm(self.blocks.get(axis, 1), self.byte_unit(axis))

    def byte_unit(self, axis: int) -> int:
        """The fewest codes along a stored axis that make whole bytes, and a trellis's words."""
        if axis != -1 or not self.packs_last_axis:
            return 1
        return math.lcm(8 // math.gcd(storage_bits(self.format), 8), word_length(self.format))

    def _splits_a_code(self, data: Shape) -> bool:
        bits = storage_bits(self.format)
        if (word := word_length(self.format)) > 1:
            return data[-1] * 8 % (word * bits) != 0
        return -1 not in dict(self.ragged) and data[-1] * 8 % bits != 0


def check_whole_words(format: CodeFormat, shape: Shape) -> None:
    if (word := word_length(format)) > 1 and math.prod(shape[-1:]) % word:
        raise DeclinedError(
            f"Trellis codes come in words of {word} along the last axis, whose length must be a "
            f"multiple of that, but the shape is {shape}."
        )


def order_of(permutation: Sequence[int]) -> tuple[int, ...]:
    """Leading axes that stay in place are left out, so that they can be mapped over."""
    order = [axis - len(permutation) for axis in permutation]
    while order and order[0] == -len(order):
        del order[0]
    return tuple(order)


def layout_for(scheme: Scheme, shape: Shape, dtype: np.dtype) -> Layout:
    # Scales that are quantized have a layout of their own.
    stored = with_axes(
        dataclasses.replace(without_custom_rule(scheme), scale_scheme=None),
        named_axes(scheme, len(shape)),
    )
    byte_per_code = is_packed(scheme._code_format) and not shape
    return Layout(stored, dtype, byte_per_code=byte_per_code).resized(shape)
