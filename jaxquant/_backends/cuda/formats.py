"""Which decoder in ffi/cuda/formats.h serves a format."""

from typing import Any

from jaxquant._backends.backend import NoKernelError
from jaxquant._backends.cuda.launch import template
from jaxquant._types.formats import Codebook, CodeFormat, FloatFormat, IntFormat, storage_bits
from jaxquant._types.names import CODE_FORMATS, DTYPE_FORMATS, VALUE_DTYPES

ABSENT = "Absent"
_FLOATS = {
    "float32": "Float32",
    "bfloat16": "BFloat16",
    "float16": "Float16",
    "float8_e8m0fnu": "PowerOfTwo",
}
_MINIFLOATS = [
    CODE_FORMATS[name]
    for name in ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e4m3fn", "float8_e5m2")
]


def code_type(format: CodeFormat) -> str:
    if storage_bits(format) > 8:
        raise NoKernelError("the kernels take codes of up to 8 bits")
    if isinstance(format, Codebook):
        return template("Table", storage_bits(format))
    return _number_type(format)


def element_type(array: Any) -> str:
    """For values and parameters."""
    if array is None:
        return ABSENT
    if array.dtype.itemsize > 4:
        raise NoKernelError("the kernels have no 64-bit types")
    return _FLOATS.get(array.dtype.name) or _number_type(DTYPE_FORMATS[array.dtype])


def value_type(array: Any) -> str:
    if array.dtype not in VALUE_DTYPES:
        raise NoKernelError(f"the kernels have no values of {array.dtype}")
    return element_type(array)


def _number_type(format: Any) -> str:
    if isinstance(format, IntFormat):
        return template("Integer", storage_bits(format), format.signed)
    if not (isinstance(format, FloatFormat) and format in _MINIFLOATS):
        raise NoKernelError(f"the kernels do not convert {format}")
    specials = f"k{format.specials.title()}"
    return template("Minifloat", format.exponent_bits, format.mantissa_bits, specials)
