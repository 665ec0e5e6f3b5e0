"""XLA's dot, for the shapes that product plans have."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.xla.precision import after_dot, is_lowest
from jaxquant._types.names import FLOAT32


def dot(x: jax.Array, w: jax.Array, dtype: np.dtype, precision: Any = "default") -> jax.Array:
    """(*batch, *rows, K) times (*batch, K, N). Merging the row axes could gather a sharded one."""
    shared = tuple(axis for axis in range(w.ndim - 2) if w.shape[axis] == 1)
    batch = tuple(axis for axis in range(w.ndim - 2) if axis not in shared)
    numbers = ((x.ndim - 1,), (len(batch),)), (batch, tuple(range(len(batch))))
    # An algorithm would choose the operands' types again.
    precision = "default" if x.dtype != FLOAT32 and is_lowest(precision) else precision
    y = after_dot(lax.dot_general(x, w.squeeze(shared), numbers, precision, dtype), x.dtype)
    return jnp.moveaxis(y, range(len(batch)), batch)
