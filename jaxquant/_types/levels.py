"""The values of a small format's codes, as floats and as multiples of one unit."""

import math
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from jaxquant._types.formats import Codebook, CodeFormat, FloatFormat, Trellis, special_codes

_LARGEST_LEVEL = 127
_MOST_LEVELS = 16  # What one byte shuffle can look up.


class IntegerLevels(NamedTuple):
    """Code `i` stands for `levels[i] * unit`."""

    levels: tuple[int, ...]
    unit: float


@cache
def code_values(format: FloatFormat | Codebook | Trellis) -> np.ndarray:
    """The float32 value of each code. For a trellis, every level that a code may have."""
    if isinstance(format, Codebook | Trellis):
        return np.array(format.values, np.float32)
    specials, fields = special_codes(format), np.arange(1 << (format.bits - 1))
    exponent, mantissa = np.divmod(fields, 1 << format.mantissa_bits)
    significand = mantissa + ((exponent > 0) << format.mantissa_bits)
    magnitudes = np.ldexp(
        significand * 1.0, np.maximum(exponent, 1) - format.bias - format.mantissa_bits
    )
    magnitudes[specials.largest + 1 :] = np.nan
    if specials.infinity is not None:
        magnitudes[specials.infinity] = np.inf
    values = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    if specials.nan is not None:
        values[specials.nan] = np.nan
    return values


@cache
def integer_levels(format: CodeFormat, *, may_round: bool) -> IntegerLevels | None:
    """int8 levels for a float format or a codebook of up to 16 finite values, if it has any.

    They are exact, unless `may_round` lets a codebook be rounded to 127ths of its largest entry.
    For a trellis they are its table, which a code does not index by itself.
    """
    if isinstance(format, Trellis):
        return IntegerLevels(format.table, 1.0)
    if not isinstance(format, FloatFormat | Codebook) or 1 << format.bits > _MOST_LEVELS:
        return None
    if not np.isfinite(code_values(format)).all():
        return None
    values = [Fraction(value) for value in code_values(format).tolist()]
    largest, denominator = max(map(abs, values)), max(value.denominator for value in values)
    unit = Fraction(math.gcd(*(int(value * denominator) for value in values)), denominator)
    if largest > _LARGEST_LEVEL * unit:
        if not (may_round and isinstance(format, Codebook)):
            return None
        unit = largest / _LARGEST_LEVEL
    return IntegerLevels(tuple(round(value / unit) for value in values), float(np.float32(unit)))
