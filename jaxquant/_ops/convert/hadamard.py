"""The block Hadamard rotation, which is its own inverse."""

import math

import jax
import jax.numpy as jnp
import numpy as np

LONGEST_BLOCK = 64


def block_for(length: int) -> int:
    return math.gcd(length, LONGEST_BLOCK)


def hadamard_matrix(block: int) -> np.ndarray:
    indices = np.arange(block)
    signs = (-1.0) ** np.bitwise_count(indices[:, None] & indices)
    return (signs * block**-0.5).astype(np.float32)


def rotated(x: jax.Array, block: int, axis: int = -1) -> jax.Array:
    """Rotates each run of `block` float32 values along `axis`. `block` is a power of two."""
    x = jnp.moveaxis(x, axis, -1)
    runs = x.reshape(*x.shape[:-1], x.shape[-1] // block, block)
    y = jnp.dot(runs, hadamard_matrix(block), precision="highest")
    return jnp.moveaxis(y.reshape(x.shape), -1, axis)
