"""IEEE float32 arithmetic that no compiler can change: one rounding each, subnormals included.

Operands may have any dtype whose values float32 holds exactly.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.exact import wide
from jaxquant._backends.exact.number import Number, from_array, normalize, to_float_array
from jaxquant._backends.exact.wide import Wide

Operand = jax.Array | Number | float


def rounded(number: Number) -> jax.Array:
    return to_float_array(number, np.dtype(np.float32))


def multiply(x: Operand, y: Operand) -> jax.Array:
    a, b = _number(x), _number(y)
    high, low = wide.product(a.significand, b.significand)
    negative, infinite, nan = _product_flags(a, b)
    exponent = a.exponent + b.exponent - 30
    return rounded(normalize(negative, _sticky(high, low), exponent, infinite, nan))


def divide(x: Operand, y: Operand) -> jax.Array:
    a, b = _number(x), _number(y)
    dividend = (a.significand >> 8).astype(jnp.int32)
    divisor = ((b.significand >> 8) | (1 << 23)).astype(jnp.int32)

    # Floats only estimate the quotient, to within a few dozen units even where division is
    # approximate. The remainder is exact, since it is small enough to survive the wrapping.
    inverse = 1 / divisor.astype(jnp.float32)
    quotient = (dividend.astype(jnp.float32) * (inverse * 2.0**25)).astype(jnp.int32)
    remainder = (dividend << 25) - quotient * divisor
    # To the nearest, which leaves the floor either here or one below.
    correction = (remainder.astype(jnp.float32) * inverse + 256.5).astype(jnp.int32) - 256
    remainder -= correction * divisor
    quotient += correction - (remainder < 0).astype(jnp.int32)

    magnitude = _sticky(quotient.astype(jnp.uint32) << 1, remainder)
    nan = a.nan | b.nan | (a.zero & b.zero) | (a.infinite & b.infinite)
    return rounded(
        normalize(
            a.negative ^ b.negative,
            jnp.where(b.infinite, 0, magnitude),
            a.exponent - b.exponent - 26,
            a.infinite | b.zero,
            nan,
        )
    )


def add(x: Operand, y: Operand) -> jax.Array:
    """XLA's own sum is exact for floats near 1 that it sees only as bits, and is far shorter."""
    a, b = _number(x), _number(y)
    exponent = jnp.maximum(a.exponent, b.exponent)
    total = from_array(_over_power_of_two(a, exponent) + _over_power_of_two(b, exponent))
    # XLA would take `x + 0` for `x`, even if that is -0.
    negative = jnp.where(total.zero, a.negative & b.negative, total.negative)
    return rounded(total._replace(negative=negative, exponent=total.exponent + exponent))


def subtract(x: Operand, y: Operand) -> jax.Array:
    b = _number(y)
    return add(x, b._replace(negative=~b.negative))


def fused_multiply_add(x: Operand, y: Operand, z: Operand) -> jax.Array:
    a, b = _number(x), _number(y)
    negative, infinite, nan = _product_flags(a, b)
    term = Number(negative, a.significand, a.exponent + b.exponent, infinite, nan)
    return _sum(term, wide.product(a.significand >> 1, b.significand >> 1), _number(z))


def order_key(x: jax.Array) -> jax.Array:
    """int32s that sort as the float32s do, with -0 under +0. XLA takes subnormals for zero."""
    return flip_negatives(lax.bitcast_convert_type(x, jnp.int32))


def from_order_key(key: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(flip_negatives(key), jnp.float32)


def flip_negatives(bits: jax.Array) -> jax.Array:
    """Between the bits of floats of any width and their order keys, either way."""
    return bits ^ ((bits >> (8 * bits.dtype.itemsize - 1)) & np.iinfo(bits.dtype).max)


def _number(x: Operand) -> Number:
    if isinstance(x, Number):
        return x
    return from_array(jnp.asarray(np.float32(x)) if isinstance(x, int | float) else x)


def _sticky(kept: jax.Array, dropped: jax.Array) -> jax.Array:
    return kept | (dropped != 0).astype(jnp.uint32)


def _product_flags(a: Number, b: Number) -> tuple[jax.Array, jax.Array, jax.Array]:
    infinite = a.infinite | b.infinite
    return a.negative ^ b.negative, infinite, a.nan | b.nan | (infinite & (a.zero | b.zero))


def _over_power_of_two(a: Number, exponent: jax.Array) -> jax.Array:
    """`a / 2^exponent`. What is too small to change a sum with 1 stops short of the subnormals."""
    field = (127 + jnp.maximum(a.exponent - exponent, -64)).astype(jnp.uint32)
    bits = jnp.where(a.significand == 0, 0, field << 23 | a.significand << 1 >> 9)
    bits = jnp.where(a.nan, 0x7FC00000, jnp.where(a.infinite, 0x7F800000, bits))
    return lax.bitcast_convert_type(bits | a.negative.astype(jnp.uint32) << 31, jnp.float32)


def _widened(a: Number) -> Wide:
    return Wide(a.significand >> 3, jnp.zeros((), jnp.uint32))


def _sum(a: Number, a_magnitude: Wide, b: Number) -> jax.Array:
    """Adds `b` to the term `a`, whose magnitude is `a_magnitude * 2^(a.exponent - 60)`."""
    exponent = jnp.maximum(a.exponent, b.exponent)

    def aligned(term: Number, magnitude: Wide) -> Wide:
        shift = (exponent - term.exponent).astype(jnp.uint32)
        return wide.negate_where(term.negative, wide.shift_right_sticky(magnitude, shift))

    total = wide.add(aligned(a, a_magnitude), aligned(b, _widened(b)))
    below_zero = (total.high >> 31) != 0
    total = wide.negate_where(below_zero, total)
    zeros = lax.clz(total.high)
    infinite = a.infinite | b.infinite
    negative = jnp.where(
        infinite,
        (a.infinite & a.negative) | (b.infinite & b.negative),
        below_zero | (a.negative & b.negative),
    )
    nan = a.nan | b.nan | (a.infinite & b.infinite & (a.negative != b.negative))
    magnitude = _sticky(*wide.shift_left(total, zeros))
    exponent = exponent - 28 - zeros.astype(jnp.int32)
    return rounded(normalize(negative, magnitude, exponent, infinite, nan))
