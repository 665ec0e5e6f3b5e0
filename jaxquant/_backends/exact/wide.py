"""64-bit integers as pairs of uint32, for platforms and programs without 64-bit types."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Wide(NamedTuple):
    high: jax.Array
    low: jax.Array


def product(a: jax.Array, b: jax.Array) -> Wide:
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a_high * b_low + (a_low * b_low >> 16)
    carried = a_low * b_high + (middle & 0xFFFF)
    return Wide(a_high * b_high + (middle >> 16) + (carried >> 16), a * b)


def add(a: Wide, b: Wide) -> Wide:
    low = a.low + b.low
    return Wide(a.high + b.high + (low < a.low).astype(jnp.uint32), low)


def negate_where(condition: jax.Array, a: Wide) -> Wide:
    high = ~a.high + (a.low == 0).astype(jnp.uint32)
    return Wide(jnp.where(condition, high, a.high), jnp.where(condition, -a.low, a.low))


# A negative count wraps to a huge one, and XLA defines a shift by 32 or more as 0.
def shift_left(a: Wide, count: jax.Array) -> Wide:
    high = (a.high << count) | (a.low >> (32 - count)) | (a.low << (count - 32))
    return Wide(high, a.low << count)


def shift_right(a: Wide, count: jax.Array) -> Wide:
    low = (a.low >> count) | (a.high << (32 - count)) | (a.high >> (count - 32))
    return Wide(a.high >> count, low)


def shift_right_sticky(a: Wide, count: jax.Array) -> Wide:
    """Shifts right, and sets the last bit if any set bit fell off."""
    shifted = shift_right(a, count)
    restored = shift_left(shifted, count)
    lost = (restored.high != a.high) | (restored.low != a.low)
    return Wide(shifted.high, shifted.low | lost.astype(jnp.uint32))
