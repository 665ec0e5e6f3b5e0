"""The random bits of stochastic rounding."""

import jax
import jax.numpy as jnp

from jaxquant._types.plans import Rounding


def random_bits(rounding: Rounding, random: jax.Array | None, x: jax.Array) -> jax.Array | None:
    """One uint32 for each element of `x`. Each key serves the axes of `x` after the keys' own."""
    if random is None or not rounding.from_keys:
        return random
    if random.ndim > 1:
        return jax.vmap(lambda key, row: random_bits(rounding, key, row))(random, x)
    key = jax.random.wrap_key_data(random, impl="threefry2x32")
    with jax.threefry_partitionable(True):
        return bits_like(key, x)


def bits_like(key: jax.Array, x: jax.Array) -> jax.Array:
    sharding = jax.typeof(x).sharding
    is_split = any(axis is not None for axis in sharding.spec)
    return jax.random.bits(key, x.shape, jnp.uint32, out_sharding=sharding if is_split else None)
