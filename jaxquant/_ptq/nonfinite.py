"""NaN and ±inf in weights are a sign of a broken model, which most schemes would cover up."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.dequantize import dequantize
from jaxquant._types.qarray import QArray


def hides_nonfinite(x: Any, q: QArray) -> bool:
    """Whether `q` has a finite value where `x` has none. Traced arrays cannot be asked."""
    if isinstance(x, jax.core.Tracer) or isinstance(q.data, jax.core.Tracer):
        return False
    if isinstance(x, np.ndarray):
        with np.errstate(invalid="ignore", over="ignore"):
            finite = np.isfinite(np.asarray(x, np.float32 if x.itemsize > 4 else None))
        return not finite.all() and bool(jax.device_get(_is_finite_outside(finite, q)))
    if jax.device_get(_is_all_finite(x)):
        return False
    return bool(jax.device_get(_is_finite_outside(jnp.isfinite(x), q)))


@jax.jit
def _is_all_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()


@jax.jit
def _is_finite_outside(mask: jax.Array, q: QArray) -> jax.Array:
    return (jnp.isfinite(dequantize(q)) & ~mask).any()
