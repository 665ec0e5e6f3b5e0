"""Where a product will run. XLA fuses differently on each platform, so that decides its form."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._types.names import FLOAT32


class Target(NamedTuple):
    platform: str | None = None  # "cpu" or "gpu". Any other gets the plainest form.
    is_local: bool = False  # Whether the arrays lie on one device, as within `shard_map`.

    @property
    def is_one_cpu(self) -> bool:
        return self == ("cpu", True)

    def isolated(self, product: Callable[[], jax.Array], x: jax.Array, y: Any) -> jax.Array:
        """`product()`, which starts only once `x` is there, and fuses with nothing around it.

        That is a barrier's job, but JAX 0.10 drops barriers too early on a CPU. A branch stays, and
        it makes equal products equal code, which XLA compiles once.
        """
        # Across devices, the condition would send a value.
        if not self.is_one_cpu or not x.size:
            return product()
        first = x[(0,) * x.ndim].astype(FLOAT32)
        return lax.cond(_never(first), lambda: jnp.zeros_like(x, y.dtype, y.shape), product)

    def computed_once(self, x: jax.Array) -> jax.Array:
        """Floats that XLA keeps in memory, where it would compute them again for each output."""
        if not self.is_one_cpu:
            return lax.optimization_barrier(x)
        # XLA repeats no division.
        return divide(x, 1)


def divide(a: jax.Array, b: jax.Array | float) -> jax.Array:
    """A true division. XLA would multiply by the reciprocal of a constant or a broadcast."""
    return a / jnp.where(_never(a), a, b)


def _never(x: jax.Array) -> jax.Array:
    """False, which XLA cannot know without `x`."""
    return (x < 1) & (x > 1)
