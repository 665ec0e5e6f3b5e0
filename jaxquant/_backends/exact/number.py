"""Numbers taken apart into integers, and put together again in any format.

XLA rewrites float arithmetic and flushes subnormals, but it leaves integer arithmetic alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.exact.rounding import overflows_to_infinity, round_shifted, word_bits
from jaxquant._types.formats import FloatFormat, Format, IntFormat, PowerOfTwoFormat, special_codes
from jaxquant._types.names import DTYPE_FORMATS

# So low that zero needs no special case in alignment or rounding, even after a division.
_EXPONENT_OF_ZERO = -(1 << 20)


class Number(NamedTuple):
    """±1.fraction * 2^exponent. A producer that drops set bits sets the last one in their place."""

    negative: jax.Array
    significand: jax.Array  # Unsigned, with the leading 1 in the top bit, or zero.
    exponent: jax.Array
    infinite: jax.Array
    nan: jax.Array

    @property
    def zero(self) -> jax.Array:
        return (self.significand == 0) & ~(self.infinite | self.nan)


def normalize(
    negative: jax.Array,
    magnitude: jax.Array,
    exponent: jax.Array | int,
    infinite: jax.Array | None = None,
    nan: jax.Array | None = None,
) -> Number:
    """The number ±magnitude * 2^exponent."""
    zeros = lax.clz(magnitude)
    leading = exponent + (word_bits(magnitude) - 1 - zeros.astype(jnp.int32))
    never = jnp.zeros((), bool)
    return Number(
        negative,
        magnitude << zeros,
        jnp.where(magnitude == 0, _EXPONENT_OF_ZERO, leading),
        never if infinite is None else infinite,
        never if nan is None else nan,
    )


def from_integers(values: jax.Array, word: type = np.uint32) -> Number:
    negative = values < 0
    unsigned = values.astype(word)
    return normalize(negative, jnp.where(negative, -unsigned, unsigned), 0)


def from_float_codes(codes: jax.Array, format: FloatFormat) -> Number:
    word = codes.dtype.type
    specials, mantissa_bits = special_codes(format), format.mantissa_bits
    negative = (codes & word(1 << (format.bits - 1))) != 0
    magnitude = codes & word((1 << (format.bits - 1)) - 1)
    # Subnormals share the first normal binade's exponent. Above it, the leading 1 is left over.
    binade = jnp.maximum(magnitude >> mantissa_bits, 1) - 1
    significand = magnitude - (binade << mantissa_bits)
    exponent = binade.astype(jnp.int32) + (1 - format.bias - mantissa_bits)

    infinite = None if specials.infinity is None else magnitude == word(specials.infinity)
    if format.specials == "fnuz":
        nan = negative & (magnitude == 0)
    else:
        nan = magnitude > word(specials.infinity or specials.largest)
    return normalize(negative, significand, exponent, infinite, nan)


def from_array(x: jax.Array, word: type = np.uint32) -> Number:
    """The exact values of an array of any supported dtype. 64-bit ones need a 64-bit `word`."""
    match format := DTYPE_FORMATS[x.dtype]:
        case FloatFormat():
            return from_float_codes(bits_of(x, format).astype(word), format)
        case PowerOfTwoFormat():
            codes = bits_of(x, format).astype(jnp.int32)
            one = jnp.ones((), word)
            return normalize(jnp.zeros((), bool), one, codes - 127, nan=codes == 255)
        case IntFormat() if format.bits < 8:
            return from_integers(x.astype(jnp.int8), word)
        case IntFormat():
            return from_integers(x, word)
    # A bool that came from the host may be any non-zero byte.
    return from_integers(jnp.minimum(x.astype(jnp.uint8), 1), word)


def bits_of(x: jax.Array, format: Format) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{format.bits}"))


def to_float_codes(
    number: Number,
    format: FloatFormat,
    rounding: str = "nearest_even",
    overflow: str = "nonfinite",
    random: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The codes, rounded once, and whether each was in range before `overflow` applied."""
    word = number.significand.dtype.type
    specials, mantissa_bits = special_codes(format), format.mantissa_bits
    above_subnormals = number.exponent - (1 - format.bias)
    # The leading 1 of a normal number carries into the exponent field, so it counts from 0.
    binade = jnp.clip(above_subnormals, 0, (specials.largest >> mantissa_bits) + 1).astype(word)
    dropped = word_bits(number.significand) - 1 - mantissa_bits - jnp.minimum(above_subnormals, 0)
    magnitude = round_shifted(
        number.significand, dropped, number.negative, rounding, random, binade << mantissa_bits
    )

    outside = (magnitude > word(specials.largest)) | number.infinite
    magnitude = jnp.where(outside, word(specials.largest), magnitude)
    nan, negative = number.nan, number.negative
    if overflow == "nonfinite":
        nonfinite = number.infinite | (outside & overflows_to_infinity(rounding, negative))
        if specials.infinity is None:
            nan |= nonfinite
        else:
            magnitude = jnp.where(nonfinite, word(specials.infinity), magnitude)
    if format.specials == "fnuz":
        negative &= magnitude != 0
    codes = magnitude | (negative.astype(word) << (format.bits - 1))
    return jnp.where(nan, word(specials.nan or 0), codes), ~(outside | number.nan)


def to_float_array(
    number: Number,
    dtype: np.dtype,
    rounding: str = "nearest_even",
    overflow: str = "nonfinite",
    random: jax.Array | None = None,
) -> jax.Array:
    format = DTYPE_FORMATS[dtype]
    assert isinstance(format, FloatFormat)
    codes, _ = to_float_codes(number, format, rounding, overflow, random)
    return lax.bitcast_convert_type(codes.astype(f"uint{format.bits}"), dtype)


def to_magnitude(
    number: Number, rounding: str, random: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The rounded magnitude modulo the word size (0 unless finite), and whether it overflowed."""
    significand = number.significand
    dropped = word_bits(significand) - 1 - number.exponent
    rounded = round_shifted(significand, jnp.maximum(dropped, 0), number.negative, rounding, random)
    magnitude = rounded << jnp.maximum(-dropped, 0).astype(significand.dtype)
    huge = ((dropped < 0) | number.infinite) & ~number.nan
    return jnp.where(number.infinite | number.nan, 0, magnitude), huge
