"""The operand that carries stochastic rounding's randomness to a backend."""

from typing import Any

import jax

from jaxquant._backends.plans.convert import Rounding
from jaxquant._backends.xla.random import bits_like


def random_operand(mode: str, key: Any, x: jax.Array) -> tuple[Rounding, jax.Array | None]:
    """What the backends need to reproduce `jax.random.bits(key, x.shape)`."""
    if key is None:
        return Rounding(mode), None
    # The kernels run JAX's default generator themselves, which saves a pass over memory.
    is_default = jax.random.key_impl(key) == "threefry2x32"
    if is_default and jax.threefry_partitionable.value:
        consume(key)
        return Rounding(mode, from_keys=True), jax.random.key_data(key)
    return Rounding(mode), bits_like(key, x)


def consume(key: Any) -> None:
    """Tells `jax.debug_key_reuse` that `key` has been used. The draw is dropped before it runs."""
    jax.random.bits(key, ())
