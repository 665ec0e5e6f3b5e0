"""The rules beyond those of the calibration plan: offsets, signed scales, means, scales of scales.

They cost little, as all but the mean work on one pair of bounds for each group.
"""

import math

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from jaxquant._backends.dispatch import run
from jaxquant._backends.exact import float32
from jaxquant._backends.plans.calibrate import CalibrateOperands, CalibratePlan
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.calibrate import block_scale
from jaxquant._ops.convert.decode import plain
from jaxquant._ops.convert.floats import to_float
from jaxquant._ops.convert.parameters import quantized_parameter, stored_offset
from jaxquant._types.formats import largest_value, level_range
from jaxquant._types.groups import Extents
from jaxquant._types.names import CODE_FORMATS
from jaxquant._types.params import QParams
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme

_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def params_by_rule(
    low: jax.Array, high: jax.Array, scheme: Scheme, divisor: jax.Array | None = None
) -> QParams:
    low, high = _finite(low, high)
    if scheme.offset:
        return _with_offset(low, high, scheme)
    under, over = float32.order_key(jnp.abs(low)), float32.order_key(jnp.abs(high))
    absmax = float32.from_order_key(jnp.maximum(under, over))
    if scheme.divide_by_tensor_scale:
        return _with_divisor(absmax, scheme, divisor)
    if scheme.scale_rule == "absmean":
        return QParams(_stored(absmax, 1, scheme))
    if scheme.scale_rule != "signed":
        return QParams(_stored(absmax, largest_value(scheme._code_format), scheme))
    lowest, highest = level_range(scheme._code_format)
    # A group of one value has it as both bounds.
    leans_down = (under >= over) & (float32.order_key(low) < -1)
    leans_up = (over >= under) & (float32.order_key(high) > 0)
    if -lowest >= highest:
        return QParams(_stored(absmax, -lowest, scheme, negative=leans_up & ~leans_down))
    return QParams(_stored(absmax, highest, scheme, negative=leans_down & ~leans_up))


def absmean(x: jax.Array, extents: Extents) -> jax.Array:
    """Each group's mean finite magnitude, summed in one fixed order."""
    blocks = Blocks(x.shape, extents)
    view, inner = blocks.split(to_float(x), fill=np.nan), blocks.inner_axes
    outer = view.ndim - len(inner)
    view = jnp.moveaxis(view, inner, range(outer, view.ndim))
    terms = view.reshape(*view.shape[:outer], math.prod(view.shape[outer:]))
    finite = jnp.isfinite(terms)
    # With no subnormal among them and no product before them, XLA's own sums are exact too.
    terms = jnp.where(finite & (jnp.abs(terms) >= _SMALLEST), jnp.abs(terms), 0)
    while (count := terms.shape[-1]) != 1:
        terms = jnp.pad(terms, [(0, 0)] * outer + [(0, count % 2 if count else 2)])
        terms = jnp.add(*jnp.split(terms, 2, axis=-1))
    counts = jnp.maximum(finite.sum(-1, jnp.int32, keepdims=True), 1)
    return blocks.per_group(jnp.nan_to_num(float32.divide(terms, to_float(counts))))


def _finite(low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A group without finite values counts as one of zeros."""
    return jnp.where(jnp.isfinite(low), low, 0), jnp.where(jnp.isfinite(high), high, 0)


def _with_offset(low: jax.Array, high: jax.Array, scheme: Scheme) -> QParams:
    lowest, highest = level_range(scheme._code_format)
    if scheme.scale_scheme:
        # Offsets that share a scale must share a sign, or they would need signed codes.
        low = jnp.where(jnp.signbit(low), low, 0)
    span = jnp.abs(jnp.nan_to_num(float32.subtract(high, low)))
    scale = _stored(span, highest - lowest, scheme)
    if lowest:
        low = jnp.nan_to_num(float32.subtract(low, float32.multiply(plain(scale), lowest)))
    return QParams(scale, stored_offset(low, scheme))


def _with_divisor(absmax: jax.Array, scheme: Scheme, divisor: jax.Array | None) -> QParams:
    largest, limits = largest_value(scheme._code_format), ml_dtypes.finfo(scheme.scale_dtype)
    if divisor is None:
        axes = tuple(range(scheme.batch_dims, absmax.ndim))
        peak = float32.order_key(absmax).max(axes, keepdims=True, initial=0)
        divisor = float32.divide(largest * float(limits.max), float32.from_order_key(peak))
        divisor = jnp.where(peak == 0, 1, jnp.minimum(divisor, _LARGEST))
    scale = float32.multiply(float32.divide(absmax, largest), divisor)
    return QParams(block_scale(scale, scheme.scale_dtype, scheme.scale_rule), None, divisor)


def _stored(
    extent: jax.Array, levels: float, scheme: Scheme, negative: jax.Array | bool = False
) -> jax.Array | QArray:
    """The scale under which that many `levels` reach that far."""
    dtype = scheme.scale_dtype
    plan = CalibratePlan(CODE_FORMATS["int8"], (None,), True, float(levels), dtype, "floor")
    is_blank = float32.order_key(extent) == 0
    if scheme._lacks_zero:
        # Under the usual scale of 1, zeros would come back as the nearest entry.
        extent = jnp.where(is_blank, np.finfo(np.float32).smallest_subnormal, extent)
    scale = run(plan, CalibrateOperands(extent[..., None]))[0].squeeze(-1)
    bits = lax.bitcast_convert_type(scale, np.dtype(f"uint{8 * dtype.itemsize}"))
    signed = jnp.where(negative, bits | bits.dtype.type(1 << (8 * dtype.itemsize - 1)), bits)
    scale = lax.bitcast_convert_type(signed, dtype)
    if not scheme.scale_scheme:
        return scale
    return quantized_parameter(jnp.where(is_blank, 0, scale), scheme)
