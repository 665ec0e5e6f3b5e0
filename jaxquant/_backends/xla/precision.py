"""What a product's `precision` allows."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._types.formats import CodeFormat, IntFormat
from jaxquant._types.levels import code_values
from jaxquant._types.names import DTYPES, FLOAT32

BFLOAT16 = DTYPES["bfloat16"]
_LOWEST = "default", "bfloat16", "fastest", lax.Precision.DEFAULT
# These allow bfloat16 whatever the inputs are.
_IN_BFLOAT16 = "BF16_BF16_F32", lax.DotAlgorithmPreset.BF16_BF16_F32


def is_lowest(precision: Any) -> bool:
    """Whether the caller settles for what the platform does fastest."""
    both = precision if type(precision) is tuple else (precision,)
    return all(each in _LOWEST + _IN_BFLOAT16 for each in both)


def allows_bfloat16(precision: Any, inputs: np.dtype) -> bool:
    """Whether the weights may be rounded to bfloat16, as a float model's would be."""
    return precision in _IN_BFLOAT16 or (inputs == BFLOAT16 and is_lowest(precision))


def operand_dtype(precision: Any, inputs: np.dtype, result: np.dtype) -> np.dtype:
    """The floats in which both sides of a product reach the dot."""
    if np.float64 in (inputs, result):
        return np.dtype(np.float64)
    return BFLOAT16 if allows_bfloat16(precision, inputs) else FLOAT32


def after_dot(sums: jax.Array, operands: np.dtype) -> jax.Array:
    """A dot's result, for whatever follows it.

    XLA would fold a transpose into the dot, which a CPU then cannot run from bfloat16 to float32.
    """
    if (operands, sums.dtype) != (BFLOAT16, FLOAT32):
        return sums
    return lax.platform_dependent(sums, cpu=lax.optimization_barrier, default=lambda sums: sums)


def convolution_dtype(precision: Any, inputs: np.dtype, result: np.dtype) -> np.dtype:
    """Of a convolution's operands and result alike. XLA would widen narrower operands."""
    dtype = operand_dtype(precision, inputs, result)
    return dtype if dtype == result else sum_dtype(dtype)


def sum_dtype(operands: np.dtype) -> np.dtype:
    return operands if operands == np.float64 else FLOAT32


def headroom(format: CodeFormat, terms: int) -> float:
    """A power of two beyond any sum of so many unscaled codes, less their zero points."""
    if isinstance(format, IntFormat):
        largest = 2.0**format.bits
    else:
        values = np.abs(code_values(format))
        largest = float(values[np.isfinite(values)].max(initial=1))
    return 2.0 ** math.ceil(math.log2(2 * largest * max(terms, 1)))


def times_in_place(y: jax.Array, factor: float) -> jax.Array:
    """`y * factor`. XLA would move a constant out of a sum or onto a scale, and so overflow."""
    return jnp.where(jnp.isnan(y), y, y * factor)
