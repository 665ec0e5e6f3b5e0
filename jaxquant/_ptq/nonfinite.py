"""NaN and ±inf in weights are a sign of a broken model, which most schemes would cover up."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._ops.calibrate.minmax import extremes
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._types.qarray import QArray


def with_nonfinite(x: Any, q: QArray) -> QArray:
    """`q`, fresh from `quantize(x)`, with the scale NaN wherever it made numbers of NaN or ±inf."""
    return _with_nan_scales(q, _hidden(_finite(x), q))


def hides_nonfinite(x: Any, q: QArray) -> bool:
    """Whether `q` has a finite value where `x` has none. Traced arrays cannot be asked."""
    if isinstance(q.data, jax.core.Tracer) or is_all_finite(x):
        return False
    return bool(jax.device_get(_hidden(_finite(x), q).any()))


def is_all_finite(x: Any) -> bool:
    """True of a traced array, which cannot be asked."""
    if isinstance(x, np.ndarray):
        return bool(_finite(x).all())
    if isinstance(x, jax.core.Tracer):
        return True
    with jax.ensure_compile_time_eval():
        return bool(jax.device_get(_is_all_finite(x)))


def _finite(x: Any) -> Any:
    if not isinstance(x, np.ndarray):
        return jnp.isfinite(x)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.isfinite(np.asarray(x, np.float32 if x.itemsize > 4 else None))


@jax.jit
def _is_all_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()


@jax.jit
def _hidden(finite: jax.Array, q: QArray) -> jax.Array:
    return jnp.isfinite(dequantize(q)) & ~finite


@jax.jit
def _with_nan_scales(q: QArray, where: jax.Array) -> QArray:
    """Quantized scales pass it on to their own."""
    blocks = q._layout.extents(q.ndim)
    extents = tuple(None if n == 1 else b for n, b in zip(q.scale.shape, blocks, strict=True))
    groups = extremes(where.astype(jnp.float32), extents)[1] > 0
    if isinstance(q.scale, QArray):
        return dataclasses.replace(q, scale=_with_nan_scales(q.scale, groups))
    return dataclasses.replace(q, scale=jnp.where(groups, np.array(np.nan, q.scale.dtype), q.scale))
