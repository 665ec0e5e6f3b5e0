"""The formats that have names, and their dtypes. A new format is one more row here."""

import re
from typing import Any

import ml_dtypes
import numpy as np

from jaxquant._types.formats import (
    BoolFormat,
    CodeFormat,
    FloatFormat,
    Format,
    IntFormat,
    PowerOfTwoFormat,
    Trellis,
    WideFloat,
)
from jaxquant._types.suspect import warn

CODE_FORMATS: dict[str, CodeFormat] = {
    **{f"int{bits}": IntFormat(bits, signed=True) for bits in (*range(2, 17), 32)},
    **{f"uint{bits}": IntFormat(bits, signed=False) for bits in range(2, 17)},
    "float4_e2m1fn": FloatFormat(2, 1, specials="none"),
    "float6_e2m3fn": FloatFormat(2, 3, specials="none"),
    "float6_e3m2fn": FloatFormat(3, 2, specials="none"),
    "float8_e3m4": FloatFormat(3, 4),
    "float8_e4m3": FloatFormat(4, 3),
    "float8_e4m3b11fnuz": FloatFormat(4, 3, bias=11, specials="fnuz"),
    "float8_e4m3fn": FloatFormat(4, 3, specials="fn"),
    "float8_e4m3fnuz": FloatFormat(4, 3, specials="fnuz"),
    "float8_e5m2": FloatFormat(5, 2),
    "float8_e5m2fnuz": FloatFormat(5, 2, specials="fnuz"),
    "float16": FloatFormat(5, 10),
    "bfloat16": FloatFormat(8, 7),
    **{f"trellis{bits}": Trellis(bits) for bits in (2, 3, 4)},
}

FORMATS: dict[str, Format] = {
    **CODE_FORMATS,
    "bool": BoolFormat(),
    "uint32": IntFormat(32, signed=False),
    "int64": IntFormat(64, signed=True),
    "uint64": IntFormat(64, signed=False),
    "float8_e8m0fnu": PowerOfTwoFormat(),
    "float32": WideFloat(8, 23),
    "float64": WideFloat(11, 52),
}

DTYPES: dict[str, np.dtype] = {
    name: np.dtype(getattr(ml_dtypes, name, name))
    for name in FORMATS
    if hasattr(ml_dtypes, name) or hasattr(np, name)
}
DTYPE_FORMATS: dict[np.dtype, Format] = {dtype: FORMATS[name] for name, dtype in DTYPES.items()}
FORMAT_NAMES: dict[Format, str] = {format: name for name, format in FORMATS.items()}

FLOAT32 = DTYPES["float32"]
# What the backends read and write as values. Everything else passes through float32.
VALUE_DTYPES = (FLOAT32, DTYPES["float16"], DTYPES["bfloat16"])
# The fp8 types that accelerators multiply natively.
NATIVE_FP8 = (DTYPES["float8_e4m3fn"], DTYPES["float8_e5m2"])
FLOAT_NAMES = ("float32", "float16", "bfloat16", "float64")


def dtype_name(value: Any) -> str | None:
    """The name of whatever stands for a dtype or a named format, or None."""
    if isinstance(value, str) and value in FORMATS:
        return value
    # NumPy reads None as float64, and an array or scalar as its own dtype.
    if not isinstance(value, str | type | np.dtype):
        return None
    try:
        name = np.dtype(value).name
    except (TypeError, ValueError, SyntaxError):
        return None
    if isinstance(value, str) and re.fullmatch(r"[iuf]\d+", value):
        warn(f"{value!r} is NumPy's code for {name}, as it counts bytes. Spell the name out.")
    return name


def is_float(dtype: np.dtype) -> bool:
    return isinstance(DTYPE_FORMATS.get(dtype), FloatFormat | PowerOfTwoFormat)
