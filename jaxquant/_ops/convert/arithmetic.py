"""Exact float32 arithmetic with the usual derivatives, for steps that no plan covers."""

import jax
from jax import lax

from jaxquant._backends.exact import float32
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._ops.convert.custom_tangent import with_tangent


def straight_through(value: jax.Array, source: jax.Array) -> jax.Array:
    """`value`, with the derivatives of `source`."""
    return with_tangent(lambda _, tangents: tangents[1], value, source)


def exact_sum(a: jax.Array, b: jax.Array) -> jax.Array:
    return straight_through(float32.add(*lax.stop_gradient((a, b))), a + b)


def exact_product(a: jax.Array, b: jax.Array) -> jax.Array:
    return straight_through(float32.multiply(*lax.stop_gradient((a, b))), a * b)


def exact_quotient(a: jax.Array, b: jax.Array) -> jax.Array:
    return straight_through(float32.divide(*lax.stop_gradient((a, b))), a / b)


def shifted(blocks: Blocks, x: jax.Array, offset: jax.Array) -> jax.Array:
    """`x` plus the offset of each value's group."""
    return blocks.join(exact_sum(blocks.split(x), blocks.split(offset)))
