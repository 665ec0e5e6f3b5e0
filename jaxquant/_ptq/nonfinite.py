"""NaN and ±inf in weights are a sign of a broken model, which most schemes would cover up."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._convert.dequantize import dequantize
from jaxquant._types.qarray import QArray


def hides_nonfinite(x: Any, q: QArray) -> bool:
    """Whether `q` has a finite value where `x` has none. Traced arrays cannot be asked."""
    if isinstance(q.data, jax.core.Tracer) or is_all_finite(x):
        return False
    finite = _finite_on_host(x) if isinstance(x, np.ndarray) else jnp.isfinite(x)
    return bool(jax.device_get(_is_finite_outside(finite, q)))


def is_all_finite(x: Any) -> bool:
    """True of a traced array, which cannot be asked."""
    if isinstance(x, np.ndarray):
        return bool(_finite_on_host(x).all())
    finite = _is_all_finite(x)
    return isinstance(finite, jax.core.Tracer) or bool(jax.device_get(finite))


def _finite_on_host(x: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.isfinite(np.asarray(x, np.float32 if x.itemsize > 4 else None))


@jax.jit
def _is_all_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()


@jax.jit
def _is_finite_outside(mask: jax.Array, q: QArray) -> jax.Array:
    return (jnp.isfinite(dequantize(q)) & ~mask).any()
