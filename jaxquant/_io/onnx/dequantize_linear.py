"""A `DequantizeLinear` of constants, as a `QArray`."""

from typing import Any

import numpy as np

from jaxquant._io.deferred import computed
from jaxquant._io.onnx.tensors import Constant
from jaxquant._io.streams import pack
from jaxquant._io.text import shown
from jaxquant._types.formats import data_dtype, data_shape, integer_dtype
from jaxquant._types.groups import group_shape
from jaxquant._types.layout import layout_for
from jaxquant._types.names import CODE_FORMATS, DTYPES, FLOAT32, VALUE_DTYPES
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, extents_of

# By ONNX's numbers for them.
_OUTPUT_DTYPES = {1: FLOAT32, 10: DTYPES["float16"], 16: DTYPES["bfloat16"]}


def read_dequantize_linear(
    attributes: dict[str, int], x: Constant, scale: Constant, zero_point: Constant | None = None
) -> QArray:
    if x.dtype.name not in CODE_FORMATS:
        raise ValueError(f"Its codes are {x.dtype}.")
    if zero_point and (zero_point.dtype, zero_point.size) != (x.dtype, scale.size):
        raise ValueError("Its zero points must have the type of its codes, and be one a scale.")
    axis, block_size = attributes.get("axis", 1), attributes.get("block_size") or None
    if (output := attributes.get("output_dtype", 0)) not in (0, *_OUTPUT_DTYPES):
        raise ValueError(f"Its `output_dtype` is {output}: not float32, float16 or bfloat16.")
    has_zero_point = zero_point is not None and Scheme(x.dtype)._takes_zero_point
    scheme = Scheme(
        x.dtype,
        axis=None if scale.size == 1 else axis,
        block_size=None if scale.size == 1 else block_size,
        symmetric=False if has_zero_point else None,
        scale_dtype=scale.dtype,
    )
    groups, format = group_shape(x.shape, extents_of(scheme, len(x.shape))), scheme._code_format
    expected = groups if block_size else (int(np.prod(groups)),)
    if scale.size != 1 and scale.shape != expected:
        raise ValueError(f"Its scales have the shape {scale.shape}, but must have {expected}.")
    own_dtype = scale.dtype if scale.dtype in VALUE_DTYPES else FLOAT32

    def data() -> np.ndarray:
        if zero_point and not has_zero_point and zero_point.values().astype(np.float32).any():
            raise ValueError(
                f"{shown(zero_point.name)} is not 0, as zero points of {x.dtype} must be."
            )
        if x.shape and x.shape[-1] * x.bits % 8:
            return pack(x.values().view(np.uint8).reshape(-1, x.shape[-1]), x.bits)
        return x.read_bytes().view(data_dtype(format))

    codes: Any = computed(data_shape(format, x.shape), data_dtype(format), data)
    scales: Any = computed(groups, scale.dtype, scale.values)
    zero_points: Any = None
    if zero_point and has_zero_point:
        integers = integer_dtype(format)
        zero_points = computed(groups, integers, lambda: zero_point.values().astype(integers))
    dtype = _OUTPUT_DTYPES.get(output, own_dtype)
    return QArray(codes, scales, zero_points, None, layout_for(scheme, x.shape, dtype))
