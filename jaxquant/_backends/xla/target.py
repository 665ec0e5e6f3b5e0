"""Where a product will run. XLA fuses differently on each platform, so that decides its form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxquant._types.names import FLOAT32


class Target(NamedTuple):
    platform: str | None = None  # "cpu" or "gpu". Any other gets the plainest form.
    is_local: bool = False  # Whether the arrays lie on one device, as within `shard_map`.

    def after(self, x: jax.Array, codes: jax.Array) -> jax.Array:
        """`codes`, which cannot be decoded before `x` is there.

        That is a barrier's job, but JAX 0.10 drops barriers too early on a CPU.
        """
        # Across devices, this would send a value.
        if self != ("cpu", True) or not x.size:
            return codes
        return jnp.where(_never(x), jnp.zeros((), codes.dtype), codes)

    def computed_once(self, x: jax.Array) -> jax.Array:
        """Floats that XLA keeps in memory, where it would compute them again for each output."""
        if self != ("cpu", True):
            return jax.lax.optimization_barrier(x)
        # XLA repeats no division.
        return x / jnp.where(_never(x), 2, 1).astype(x.dtype)


def _never(x: jax.Array) -> jax.Array:
    """False, which XLA cannot know without `x`."""
    first = x[(0,) * x.ndim].astype(FLOAT32)
    return (first < 1) & (first > 1)
