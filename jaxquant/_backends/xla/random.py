"""The random bits of stochastic rounding."""

import jax
import jax.numpy as jnp

from jaxquant._backends.plans.convert import Rounding


def random_bits(rounding: Rounding, random: jax.Array | None, x: jax.Array) -> jax.Array | None:
    """One uint32 for each element of `x`."""
    return bits_from_keys(random, x) if random is not None and rounding.from_keys else random


def bits_from_keys(keys: jax.Array, x: jax.Array) -> jax.Array:
    """Each Threefry key serves the axes of `x` after the keys' own."""
    if keys.ndim > 1:
        return jax.vmap(bits_from_keys)(keys, x)
    with jax.threefry_partitionable(True):
        return bits_like(jax.random.wrap_key_data(keys, impl="threefry2x32"), x)


def bits_like(key: jax.Array, x: jax.Array) -> jax.Array:
    sharding = jax.typeof(x).sharding
    is_split = any(axis is not None for axis in sharding.spec)
    return jax.random.bits(key, x.shape, jnp.uint32, out_sharding=sharding if is_split else None)
