"""Number formats as data. Every limit is derived from a format's layout."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable
from fractions import Fraction
from functools import cache
from typing import NamedTuple, SupportsFloat

import numpy as np

from jaxquant._types.checks import check_choice, check_integer

SPECIALS = ("ieee", "fn", "fnuz", "none")
_LARGEST_CODEBOOK = 256
_LONGEST_REPR = 48  # It labels tables and plots.


@dataclasses.dataclass(frozen=True)
class IntFormat:
    bits: int
    signed: bool
    narrow: bool = False
    dense: bool = False  # Whether codes of an odd width are stored without padding.

    @property
    def low(self) -> int:
        return (-(1 << (self.bits - 1)) if self.signed else 0) + self.narrow

    @property
    def high(self) -> int:
        return (1 << (self.bits - self.signed)) - 1


@dataclasses.dataclass(frozen=True)
class BoolFormat:
    bits: int = 8


@dataclasses.dataclass(frozen=True)
class PowerOfTwoFormat:
    """e8m0: code `c` stands for 2^(c - 127), and 255 for NaN."""

    bits: int = 8


@dataclasses.dataclass(frozen=True, init=False)
class FloatFormat:
    """Describes a binary float layout of up to 16 bits: a sign, an exponent and a mantissa.

    Every layout has subnormals. Its normal numbers must lie within those of float32.

    Args:
      exponent_bits, mantissa_bits: The widths of the two fields.
      bias: The default is `2**(exponent_bits - 1) - 1`, or one more for `"fnuz"`.
      specials: Which codes are not finite numbers. `"ieee"` has ±inf and NaNs under the top
        exponent, `"fn"` has NaN at all ones and no inf, `"fnuz"` has NaN in place of -0 and no inf,
        and `"none"` has neither.

    Example:
      >>> e3m3 = jq.FloatFormat(3, 3, specials="none")
      >>> jq.fake_quantize([0.3, 1e9], e3m3, scale=1.0).tolist()
      [0.3125, 30.0]
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: str

    def __init__(
        self,
        exponent_bits: int,
        mantissa_bits: int,
        *,
        bias: int | None = None,
        specials: str = "ieee",
    ) -> None:
        check_choice("specials", specials, SPECIALS)
        exponent_bits = check_integer("exponent_bits", exponent_bits, minimum=1)
        # Without a mantissa bit, IEEE's NaN could not be told from its infinity.
        mantissa_bits = check_integer(
            "mantissa_bits", mantissa_bits, minimum=int(specials == "ieee")
        )
        vars(self).update(
            exponent_bits=exponent_bits, mantissa_bits=mantissa_bits, specials=specials
        )
        self._check_width()
        if bias is None:
            bias = (1 << (exponent_bits - 1)) - (specials != "fnuz")
        vars(self).update(bias=check_integer("bias", bias))
        self._check_range()

    @property
    def bits(self) -> int:
        """The width of a code, sign included."""
        return 1 + self.exponent_bits + self.mantissa_bits

    def _check_width(self) -> None:
        if self.bits > 16:
            raise ValueError(
                f"A FloatFormat has at most 16 bits, but a sign, `exponent_bits`="
                f"{self.exponent_bits} and `mantissa_bits`={self.mantissa_bits} make {self.bits}."
            )

    def _check_range(self) -> None:
        top_code = special_codes(self).largest
        if top_code == 0:
            raise ValueError(f"{self} has no finite value but zero. Give it more bits.")
        lowest, highest = 1 - self.bias, max(top_code >> self.mantissa_bits, 1) - self.bias
        if lowest < -126 or highest > 127:
            raise ValueError(
                f"A FloatFormat must lie within float32's exponents, -126 to 127, but "
                f"`exponent_bits`={self.exponent_bits} and `bias`={self.bias} give {lowest} to "
                f"{highest}."
            )


class WideFloat(FloatFormat):
    """float32 and float64, which are cast to and from but hold no codes."""

    def _check_width(self) -> None:
        pass

    def _check_range(self) -> None:
        pass


@dataclasses.dataclass(frozen=True, init=False)
class Codebook:
    """Describes a format whose codes are indices into a table.

    A value takes the nearest entry, the lower one on a tie. ±inf take the ends, and NaN takes the
    entry nearest 0.

    Args:
      values: 2 to 256 finite, increasing numbers. They are rounded to float32.

    Example:
      >>> ternary = jq.Codebook([-1, 0, 1])
      >>> jq.quantize([-0.7, 0.5, 0.6], ternary, scale=1.0).codes.tolist()
      [0, 1, 2]
    """

    values: tuple[float, ...]

    def __init__(self, values: Iterable[SupportsFloat]) -> None:
        try:
            with np.errstate(over="ignore"):
                table = np.asarray(values if hasattr(values, "shape") else list(values), np.float32)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"`values` must be a sequence of numbers, but is {values!r}."
            ) from error
        if table.ndim != 1 or not 2 <= table.size <= _LARGEST_CODEBOOK:
            raise ValueError(
                f"`values` must be a vector of 2 to {_LARGEST_CODEBOOK} numbers, but has shape "
                f"{table.shape}."
            )
        if not np.isfinite(table).all() or (table[1:] <= table[:-1]).any():
            raise ValueError(
                f"`values` must be finite and strictly increasing in float32, but is "
                f"{table.tolist()}. `numpy.unique` sorts a table and drops repeats."
            )
        # Adding zero turns -0 into +0. Tables that compare equal must also give equal bits.
        vars(self).update(values=tuple(value + 0.0 for value in table.tolist()))

    @property
    def bits(self) -> int:
        """The width of an index."""
        return (len(self.values) - 1).bit_length()

    def __repr__(self) -> str:
        if len(whole := f"Codebook({list(self.values)})") <= _LONGEST_REPR:
            return whole
        return f"Codebook(<{len(self.values)} from {self.values[0]:.3g} to {self.values[-1]:.3g}>)"


class DenseCodebook(Codebook):
    """One whose indices are stored without padding."""


WORD = 32
# For each width: a trellis's table, and the deviation of the Gaussian values that it suits best.
_TRELLISES = {
    2: ((-127, -42, 14, 74), 68.3),
    3: ((-127, -68, -39, -15, 6, 28, 53, 91), 51.25),
    4: ((-127, -85, -63, -48, -36, -26, -16, -7, 2, 12, 21, 31, 42, 55, 73, 102), 41.64),
}


@dataclasses.dataclass(frozen=True)
class Trellis:
    """Trellis-coded quantization (Marcellin and Fischer, 1990), on four states.

    A code means nothing without its neighbours. In each `WORD` of codes `c` along the last stored
    axis, with `u = c & 1` and indices that wrap around, the level at `i` is
    `(-1)**u[i-1] * table[c[i] ^ u[i-2]]`.
    """

    bits: int

    @property
    def table(self) -> tuple[int, ...]:
        return _TRELLISES[self.bits][0]

    @property
    def values(self) -> tuple[int, ...]:
        """Every level, in increasing order."""
        return tuple(sorted(sign * entry for entry in self.table for sign in (1, -1)))

    @property
    def deviation(self) -> float:
        """Of the Gaussian values that it suits best, in levels."""
        return _TRELLISES[self.bits][1]

    @property
    def mean_magnitude(self) -> float:
        return self.deviation / 1.2533


CodeFormat = IntFormat | FloatFormat | Codebook | Trellis
Format = CodeFormat | BoolFormat | PowerOfTwoFormat


class SpecialCodes(NamedTuple):
    largest: int
    infinity: int | None
    nan: int | None  # The one that is stored. A format may have others.


def special_codes(format: FloatFormat) -> SpecialCodes:
    all_ones = (1 << (format.bits - 1)) - 1
    match format.specials:
        case "ieee":
            infinity = all_ones >> format.mantissa_bits << format.mantissa_bits
            return SpecialCodes(infinity - 1, infinity, infinity | 1 << (format.mantissa_bits - 1))
        case "fn":
            return SpecialCodes(all_ones - 1, None, all_ones)
        case "fnuz":
            return SpecialCodes(all_ones, None, all_ones + 1)
    return SpecialCodes(all_ones, None, None)


def largest_value(format: CodeFormat) -> float:
    """The magnitude to which symmetric calibration maps a group's largest value."""
    match format:
        case IntFormat():
            return float((1 << (format.bits - 1)) - 1)
        case Codebook() | Trellis():
            return max(-format.values[0], format.values[-1])
    exponent, mantissa = divmod(special_codes(format).largest, 1 << format.mantissa_bits)
    significand = mantissa + (bool(exponent) << format.mantissa_bits)
    return math.ldexp(significand, max(exponent, 1) - format.bias - format.mantissa_bits)


def level_range(format: CodeFormat) -> tuple[float, float]:
    """The lowest and the highest finite value that a code stands for."""
    match format:
        case IntFormat():
            return format.low, format.high
        case Codebook() | Trellis():
            return format.values[0], format.values[-1]
    return -largest_value(format), largest_value(format)


@cache
def codebook_edges(codebook: Codebook) -> np.ndarray:
    """The float32 edges of the entries' cells: entry `i` takes `edges[i] < v <= edges[i + 1]`.

    The outer two lie half a gap beyond the ends. They only say which values count as clipped.
    """
    values = [Fraction(value) for value in codebook.values]
    extended = [2 * values[0] - values[1], *values, 2 * values[-1] - values[-2]]
    middles = [(lower + upper) / 2 for lower, upper in itertools.pairwise(extended)]
    # The lowest edge is itself inside, so the float32 just under it is the last one outside.
    middles[0] -= Fraction(1, 2**200)
    return np.array([_floor_to_float32(middle) for middle in middles], np.float32)


def _floor_to_float32(value: Fraction) -> np.float32:
    limit = float(np.finfo(np.float32).max)
    nearest = np.float32(min(max(float(value), -limit), limit))
    with np.errstate(over="ignore"):
        below = np.nextafter(nearest, np.float32(-np.inf))
    return below if Fraction(float(nearest)) > value else nearest


def storage_bits(format: Format) -> int:
    if isinstance(format, DenseCodebook | Trellis) or (
        isinstance(format, IntFormat) and format.dense
    ):
        return format.bits
    return next(bits for bits in (2, 4, 6, 8, 16, 32, 64) if bits >= format.bits)


def word_length(format: Format) -> int:
    """How many neighbours along the last stored axis can only be decoded together."""
    return WORD if isinstance(format, Trellis) else 1


def is_packed(format: Format) -> bool:
    return storage_bits(format) < 8


def integer_dtype(format: Format) -> np.dtype:
    """The integer type that holds one unpacked code."""
    signed = isinstance(format, IntFormat) and format.signed
    return np.dtype(f"{'' if signed else 'u'}int{max(storage_bits(format), 8)}")


def data_dtype(format: Format) -> np.dtype:
    return np.dtype(np.uint8) if is_packed(format) else integer_dtype(format)


def data_shape(format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the stored codes: packed rows are padded to whole bytes."""
    if not shape or not is_packed(format):
        return shape
    return (*shape[:-1], (shape[-1] * storage_bits(format) + 7) // 8)
