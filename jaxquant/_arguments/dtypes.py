"""Dtypes as users name them."""

from collections.abc import Collection
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxquant._types.checks import check_choice
from jaxquant._types.names import DTYPE_FORMATS, DTYPES, dtype_name


def as_dtype(name: str, value: Any, choices: Collection[str]) -> np.dtype:
    if value is int or value is float:
        value = jax.dtypes.canonicalize_dtype(value)
    dtype = DTYPES[check_choice(name, dtype_name(value) or value, choices)]
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"`{name}` is {dtype}, which needs `jax_enable_x64`.")
    check_has_arrays(name, dtype)
    return dtype


def check_has_arrays(name: str, dtype: np.dtype) -> None:
    if DTYPE_FORMATS[dtype].bits == 6 and not _jax_has_float6():
        raise no_arrays(name, dtype.name)


def no_arrays(name: str, format: Any) -> ValueError:
    return ValueError(
        f"`{name}` is {format}, of which this JAX has no arrays. `quantize` stores such values, "
        f"`fake_quantize` rounds to them, and `QArray.from_codes` takes their codes."
    )


@cache
def _jax_has_float6() -> bool:
    try:
        with jax.ensure_compile_time_eval():
            jax.device_put(np.zeros(1, DTYPES["float6_e2m3fn"]))
    except (jax.errors.JaxRuntimeError, TypeError):
        return False
    return True
