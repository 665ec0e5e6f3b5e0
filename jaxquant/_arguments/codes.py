"""Codes as users bring them, unpacked or packed."""

import math
from typing import Any

import numpy as np

from jaxquant._arguments.arrays import AnyArray, as_given, in_range
from jaxquant._arguments.parameters import given_params
from jaxquant._types.formats import (
    Codebook,
    CodeFormat,
    IntFormat,
    data_dtype,
    data_shape,
    integer_dtype,
)
from jaxquant._types.groups import Shape
from jaxquant._types.names import DTYPE_FORMATS, is_float
from jaxquant._types.params import QParams
from jaxquant._types.scheme import Scheme


def required_params(scheme: Scheme, scale: Any, zero_point: Any) -> QParams:
    params = given_params(scheme, scale, zero_point, of_codes=True)
    if params is None:
        raise TypeError("`scale` is None, but codes have no values without one.")
    return params


def check_codes(codes: AnyArray, scheme: Scheme) -> AnyArray:
    format = scheme._code_format
    on_host = isinstance(codes, np.ndarray)
    if is_float(codes.dtype) and DTYPE_FORMATS[codes.dtype] == format:
        if on_host:
            return codes.view(integer_dtype(format)) & ((1 << format.bits) - 1)
        # JAX cannot show the bits of a 6-bit array, and reading it back would stop a trace.
        if format.bits != 6:
            return codes
    if not isinstance(DTYPE_FORMATS[codes.dtype], IntFormat) and not (on_host and codes.size == 0):
        raise TypeError(
            f"`codes` must hold integers, or be a NumPy array of the format {scheme.format!r} "
            f"itself, but holds {codes.dtype}. `quantize` makes codes from values."
        )
    return in_range("codes", codes, *code_range(format), integer_dtype(format), f" for {scheme}")


def code_range(format: CodeFormat) -> tuple[int, int]:
    if isinstance(format, IntFormat):
        return format.low, format.high
    return 0, (len(format.values) if isinstance(format, Codebook) else 1 << format.bits) - 1


def check_data(data: Any, shape: Shape, scheme: Scheme) -> AnyArray:
    dtype, expected = data_dtype(scheme._code_format), data_shape(scheme._code_format, shape)
    if isinstance(data, bytes | bytearray | memoryview):
        data = np.frombuffer(data, np.uint8)
    has_dtype, data = hasattr(data, "dtype"), as_given("data", data)
    if not has_dtype and (data.dtype.kind == "i" or not data.size):
        data = in_range("data", data, np.iinfo(dtype).min, np.iinfo(dtype).max, dtype)
    if data.dtype not in (dtype, np.uint8):
        raise TypeError(
            f"`data` must be bytes or hold {dtype} for {scheme}, but holds {data.dtype}. "
            f"`from_codes` takes unpacked codes."
        )
    size = math.prod(expected) * dtype.itemsize
    if data.nbytes != size or (data.ndim > 1 and data.shape[:-1] != expected[:-1]):
        raise ValueError(
            f"`data` has shape {data.shape}, but {shape} codes of {scheme} are stored in the shape "
            f"{expected}, or as {size} bytes in a row."
        )
    # Flattening a sharded array would gather it.
    return (data if data.dtype == dtype else data.ravel().view(dtype)).reshape(expected)
