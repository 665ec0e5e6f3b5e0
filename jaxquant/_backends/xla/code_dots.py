"""Dots that read the weights' codes, whose scales do not change along K and are applied last."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.plans.products import ProductPlan
from jaxquant._backends.xla.dot import dot
from jaxquant._backends.xla.precision import BFLOAT16, headroom, is_lowest, times_in_place
from jaxquant._backends.xla.weights import Decoder, as_matrices
from jaxquant._types.names import FLOAT32
from jaxquant._types.params import full_scale

# A GPU transposes fp8 codes that run down K. That pays only for more rows than these.
_ROWS_WORTH_A_TRANSPOSE = 256


def times_codes(plan: ProductPlan, x: jax.Array, w: Decoder) -> jax.Array:
    """For float inputs, which shrink so that no sum can overflow before its scale applies."""
    if x.dtype == np.float16:
        return _times_codes(plan, x, w)
    room = headroom(w.format, 1 << 31 if jax.export.is_symbolic_dim(x.shape[-1]) else x.shape[-1])
    return times_in_place(_times_codes(plan, x * (1 / room), w), room)


def _times_codes(plan: ProductPlan, x: jax.Array, w: Decoder) -> jax.Array:
    """A GPU's dot converts codes as it reads them, but only if nothing else is done to them."""

    def per_output(parameter: jax.Array) -> jax.Array:
        return w.per_output(parameter.astype(FLOAT32), x.ndim)

    codes, scale = as_matrices(w.weights, w.native_codes().astype(x.dtype)), full_scale(w.params)
    if w.params.zero_point is None and not w.native_zero:
        sums = dot(x, codes, _unscaled_dtype(plan, w), plan.precision)
        return sums.astype(FLOAT32) * per_output(scale)
    # The two sums cancel, so the dot must find nothing to round in the inputs that `total` has.
    has_tf32 = w.target.platform == "gpu" and x.dtype != BFLOAT16
    rounded = lax.reduce_precision(x.astype(FLOAT32), 8, mantissa_bits=10 if has_tf32 else 7)
    x = x if x.dtype == BFLOAT16 else rounded.astype(x.dtype)
    total = rounded.sum(-1, keepdims=True)
    zero = (0 if w.zero_point is None else per_output(w.zero_point)) - w.native_zero
    y = (dot(x, codes, FLOAT32, plan.precision) - total * zero) * per_output(scale)
    return y if w.offset is None else y + total * per_output(w.offset)


def fp8_sums(plan: ProductPlan, x: jax.Array, w: Decoder) -> jax.Array:
    codes = as_matrices(w.weights, w.native_codes())
    is_short = w.has_at_most(_ROWS_WORTH_A_TRANSPOSE, x)
    if w.target.platform == "gpu" and w.weights.sums_rows and is_short:
        x, codes = x.astype(BFLOAT16), codes.astype(BFLOAT16)
    return dot(x, codes, _unscaled_dtype(plan, w), plan.precision)


def integer_sums(x: jax.Array, za: Any, w: Decoder) -> jax.Array:
    """The sums of `(x - za)(w - zb)`, modulo 2^32, around a dot of the bare codes."""
    zb: Any = None if w.zero_point is None else w.per_output(w.zero_point.astype(jnp.int32), x.ndim)
    if w.target.platform == "gpu" and w.has_native_codes:
        codes = w.native_codes().astype(jnp.int8)
        zb = (0 if zb is None else zb) - w.native_zero if w.native_zero else zb
    else:
        codes = w.codes()
    a, b = x, as_matrices(w.weights, codes)
    if a.dtype.itemsize == b.dtype.itemsize == 1:
        (a, za), (b, zb) = _as_int8(a, za), _as_int8(b, zb)
    else:
        a, b = a.astype(jnp.int32), b.astype(jnp.int32)
    sums = dot(a, b, np.dtype(np.int32))
    if zb is not None:
        sums -= zb * (a.sum(-1, jnp.int32, keepdims=True) - (0 if za is None else za * a.shape[-1]))
    if za is not None:
        sums -= za * jnp.expand_dims(b.sum(-2, jnp.int32), range(b.ndim - 2, a.ndim - 1))
    return sums


def scaled_by_both(sums: jax.Array, per_row: jax.Array, w: Decoder, unit: float = 1) -> jax.Array:
    """The smaller scale comes first, so that nothing overflows unless the result does."""
    a, b = per_row, w.per_output(full_scale(w.params) * unit, sums.ndim)
    a_first = jnp.abs(a) <= jnp.abs(b)
    return sums.astype(FLOAT32) * jnp.where(a_first, a, b) * jnp.where(a_first, b, a)


def _unscaled_dtype(plan: ProductPlan, w: Decoder) -> np.dtype:
    """A GPU stores a dot's result before it scales it. That need not be wider than the product."""
    may_round = plan.dtype == BFLOAT16 and is_lowest(plan.precision)
    return BFLOAT16 if may_round and w.target == ("gpu", True) else FLOAT32


def _as_int8(codes: jax.Array, zero_point: Any) -> tuple[jax.Array, Any]:
    if codes.dtype == np.int8:
        return codes, zero_point
    return (codes ^ 128).astype(jnp.int8), (0 if zero_point is None else zero_point) - 128
