"""How a backend reads a `QArray`."""

from typing import Any, NamedTuple

import jax

from jaxquant._types.formats import CodeFormat, IntFormat, is_packed, storage_bits
from jaxquant._types.groups import Extents, Shape
from jaxquant._types.names import VALUE_DTYPES
from jaxquant._types.params import QParams
from jaxquant._types.qarray import QArray, check_untransformed, checked_shape, stored_params


class Stored(NamedTuple):
    """How to read a `data` operand."""

    format: CodeFormat
    extents: Extents
    padding: int  # How many more codes would fit in the last byte of a packed row.

    def shape(self, data: Any) -> Shape:
        if not is_packed(self.format):
            return data.shape
        return (*data.shape[:-1], data.shape[-1] * 8 // storage_bits(self.format) - self.padding)

    def ends_within_a_byte(self, data: Any) -> bool:
        """Whether its rows do. The rest of that byte may be too small to count as `padding`."""
        return self.shape(data)[-1] * storage_bits(self.format) % 8 != 0


class Runs(NamedTuple):
    """Which of a quantized parameter's codes share a float."""

    axis: int  # -1 or -2.
    length: int


def runs_of(parameter: QArray) -> Runs | None:
    """For quantized scales or offsets, if a kernel can decode them.

    They must be plain integers of an even width, in runs of a power of two from 8 up.
    """
    layout, factors = parameter._layout, parameter.scale
    is_plain = (
        parameter._input.is_plain
        and isinstance(layout.format, IntFormat)
        and storage_bits(layout.format) in (2, 4, 6, 8)
        and not (layout.order or layout.byte_per_code or isinstance(factors, QArray))
        and parameter.zero_point is parameter.tensor_scale is None
    )
    if not (is_plain and parameter.ndim and factors.dtype in VALUE_DTYPES):
        return None
    shape = parameter.shape
    axis, *others = [a for a in range(-len(shape), 0) if factors.shape[a] != shape[a]] or [-1]
    # Any power of two that covers the axis is as good as its length.
    covering = max(8, 1 << (shape[axis] - 1).bit_length())
    length = layout.blocks.get(axis, 1) if factors.shape[axis] > 1 else covering
    fits = axis >= -2 and not others and length >= 8 and length.bit_count() == 1
    return Runs(axis, length) if fits else None


def stored_operands(q: QArray) -> tuple[Stored, jax.Array, QParams]:
    """What a backend needs to read `q`. Codes that keep a byte each gain an axis of length 1."""
    check_untransformed(q)
    layout, shape = q._layout, checked_shape(q)
    data, params, extents = q.data, stored_params(q), layout.extents(len(shape))
    if layout.byte_per_code:
        data, params = jax.tree.map(lambda leaf: leaf[..., None], (data, params))
        shape, extents = (*shape, 1), (*extents, 1)
    capacity = data.shape[-1] * 8 // storage_bits(layout.format) if is_packed(layout.format) else 0
    return Stored(layout.format, extents, capacity and capacity - shape[-1]), data, params
