"""Parameters from each group's extremes: the step that every calibration ends with.

One plan serves the plain schemes. The others (offsets, signed scales, means, quantized scales) are
computed here from a pair of bounds for each group, which costs little.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from jaxquant._arguments.shardings import whole_along
from jaxquant._backends.dispatch import run
from jaxquant._backends.exact import float32
from jaxquant._backends.plans.calibrate import (
    CalibrateOperands,
    CalibratePlan,
    ExtremesOperands,
    ExtremesPlan,
)
from jaxquant._backends.plans.convert import CastPlan, QuantizePlan, Rounding
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.calibrate import block_scale
from jaxquant._ops.calibrate.custom_rule import bounds_by
from jaxquant._ops.calibrate.scale_search import searched
from jaxquant._ops.convert.decode import plain
from jaxquant._ops.convert.encode import encode_by
from jaxquant._ops.convert.floats import convert, to_float
from jaxquant._types.formats import Trellis, largest_value, level_range
from jaxquant._types.groups import Extents
from jaxquant._types.layout import layout_for
from jaxquant._types.names import CODE_FORMATS, FLOAT32
from jaxquant._types.params import QParams, map_params
from jaxquant._types.qarray import QArray, from_stored
from jaxquant._types.scheme import (
    Scheme,
    as_tuple,
    extents_of,
    named_axes,
    with_axes,
    without_custom_rule,
)

_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def extremes(x: jax.Array, extents: Extents) -> tuple[jax.Array, jax.Array]:
    low, high = run(ExtremesPlan(extents), ExtremesOperands(lax.stop_gradient(x)))
    return low, high


def bounds(x: jax.Array, scheme: Scheme) -> tuple[jax.Array, jax.Array]:
    """What a scheme's rule reads of each group: its extremes, unless it has ends of its own."""
    extents = extents_of(scheme, x.ndim)
    if callable(scheme.scale_rule):
        low, high = bounds_by(scheme.scale_rule, to_float(lax.stop_gradient(x)), extents)
        return low, high
    if scheme.scale_rule != "absmean":
        return extremes(x, extents)
    mean = _absmean(lax.stop_gradient(x), extents)
    return -mean, mean


def check_takes_ranges(scheme: Scheme, user: str) -> None:
    if (rule := scheme.scale_rule) in ("absmean", "search") or callable(rule):
        raise ValueError(f"{user} finds a range, which `scale_rule={rule!r}` has no use for.")


def minmax(
    x: jax.Array,
    scheme: Scheme,
    quantize: QuantizePlan | None = None,
    random: jax.Array | None = None,
    marks_nonfinite: bool = False,
) -> tuple[QParams, Any]:
    """The stored parameters of `x`, and what `quantize` makes of it in the same pass."""
    x = lax.stop_gradient(x)
    if not scheme._has_plain_calibration:
        assert not marks_nonfinite
        params = params_for_bounds(*bounds(x, scheme), scheme)
        if scheme.scale_rule == "search":
            params = searched(x, scheme, params)
        return params, quantize and encode_by(scheme, quantize, x, params, random)
    tensor_scale = _tensor_scale(x, scheme)
    plan = CalibratePlan.for_scheme(scheme, extents_of(scheme, x.ndim), quantize)
    plan = replace(plan, marks_nonfinite=marks_nonfinite)
    scale, zero_point, output = run(plan, CalibrateOperands(x, tensor_scale, random))
    return QParams(scale, zero_point, tensor_scale), output


def params_for_bounds(
    low: jax.Array, high: jax.Array, scheme: Scheme, tensor_scale: jax.Array | None = None
) -> QParams:
    """The stored parameters of groups with these extremes. Non-finite bounds are ignored."""
    scheme = without_custom_rule(scheme)
    # Bounds alone leave nothing to search.
    nearest = replace(scheme, scale_rule="floor") if scheme.scale_rule == "search" else scheme
    if not nearest._has_plain_calibration:
        return _params_by_rule(*lax.stop_gradient((low, high)), scheme, tensor_scale)
    pairs = lax.stop_gradient(jnp.stack([low, high], axis=-1))
    factor = _tensor_scale(pairs, scheme) if tensor_scale is None else tensor_scale[..., None]
    plan = CalibratePlan.for_scheme(nearest, (None,))
    scale, zero_point, _ = run(plan, CalibrateOperands(pairs, factor))
    return jax.tree.map(lambda leaf: leaf.squeeze(-1), QParams(scale, zero_point, factor))


def trainable(params: QParams) -> QParams:
    """Stored parameters as float32 arrays."""
    return jax.tree.map(to_float, map_params(plain, params))


def stored_offset(offset: Any, scheme: Scheme) -> Any:
    if scheme.scale_scheme:
        return quantized_parameter(offset, scheme)
    if offset.dtype == scheme.scale_dtype:
        return offset
    return convert(CastPlan(scheme.scale_dtype, Rounding(), "saturate"), offset, None)


def quantized_parameter(parameter: Any, scheme: Scheme) -> QArray:
    """Scales or offsets under the scheme's `scale_scheme`, unless they are quantized already."""
    if isinstance(parameter, QArray):
        return parameter
    assert scheme.scale_scheme is not None
    axes, blocks = named_axes(scheme, parameter.ndim), as_tuple(scheme.scale_scheme.block_size)
    own = with_axes(scheme.scale_scheme, dict(zip(axes, blocks, strict=True)))
    return _second_level(to_float(parameter), own)


@partial(jax.jit, static_argnums=1)
def _second_level(x: jax.Array, scheme: Scheme) -> QArray:
    params, data = minmax(x, scheme, QuantizePlan.for_scheme(scheme, x.ndim, "codes"))
    return from_stored(data, params, layout_for(scheme, x.shape, FLOAT32))


def _tensor_scale(x: jax.Array, scheme: Scheme) -> jax.Array | None:
    if not scheme._has_two_levels:
        return None
    plan = CalibratePlan.for_scheme(scheme, (None,) * (x.ndim - scheme.batch_dims))
    plan = replace(plan, largest=_tensor_reach(scheme), scale_dtype=FLOAT32, scale_rule="floor")
    return run(plan, CalibrateOperands(x))[0]


def _tensor_reach(scheme: Scheme) -> float:
    """What a tensor scale maps the largest magnitude to. A search needs room for larger scales."""
    reach = largest_value(scheme._code_format) * float(ml_dtypes.finfo(scheme.scale_dtype).max)
    return reach / 2 if scheme.scale_rule == "search" else reach


def _params_by_rule(
    low: jax.Array, high: jax.Array, scheme: Scheme, divisor: jax.Array | None = None
) -> QParams:
    # A group without finite values counts as one of zeros.
    low, high = jnp.where(jnp.isfinite(low), low, 0), jnp.where(jnp.isfinite(high), high, 0)
    if scheme.offset:
        return _with_offset(low, high, scheme)
    under, over = float32.order_key(jnp.abs(low)), float32.order_key(jnp.abs(high))
    absmax = float32.from_order_key(jnp.maximum(under, over))
    if scheme.divide_by_tensor_scale:
        return _with_divisor(absmax, scheme, divisor)
    if scheme.scale_rule == "absmean":
        format = scheme._code_format
        mean = format.mean_magnitude if isinstance(format, Trellis) else 1
        return QParams(_stored(absmax, mean, scheme))
    if scheme.scale_rule != "signed":
        return QParams(_stored(absmax, largest_value(scheme._code_format), scheme))
    lowest, highest = level_range(scheme._code_format)
    # A group of one value has it as both bounds.
    leans_down = (under >= over) & (float32.order_key(low) < -1)
    leans_up = (over >= under) & (float32.order_key(high) > 0)
    if -lowest >= highest:
        return QParams(_stored(absmax, -lowest, scheme, negative=leans_up & ~leans_down))
    return QParams(_stored(absmax, highest, scheme, negative=leans_down & ~leans_up))


def _absmean(x: jax.Array, extents: Extents) -> jax.Array:
    """Each group's mean finite magnitude, summed in one fixed order."""
    blocks = Blocks(x.shape, extents)
    view, inner = blocks.split(to_float(x), fill=np.nan), blocks.inner_axes
    outer = view.ndim - len(inner)
    view = jnp.moveaxis(whole_along(view, inner), inner, range(outer, view.ndim))
    terms = view.reshape(*view.shape[:outer], math.prod(view.shape[outer:]))
    finite = jnp.isfinite(terms)
    # With no subnormal among them and no product before them, XLA's own sums are exact too.
    terms = jnp.where(finite & (jnp.abs(terms) >= _SMALLEST), jnp.abs(terms), 0)
    while (count := terms.shape[-1]) != 1:
        terms = jnp.pad(terms, [(0, 0)] * outer + [(0, count % 2 if count else 2)])
        terms = jnp.add(*jnp.split(terms, 2, axis=-1))
    counts = jnp.maximum(finite.sum(-1, jnp.int32, keepdims=True), 1)
    return blocks.per_group(jnp.nan_to_num(float32.divide(terms, to_float(counts))))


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
    if divisor is None:
        axes = tuple(range(scheme.batch_dims, absmax.ndim))
        peak = float32.order_key(absmax).max(axes, keepdims=True, initial=0)
        divisor = float32.divide(_tensor_reach(scheme), float32.from_order_key(peak))
        divisor = jnp.where(peak == 0, 1, jnp.minimum(divisor, _LARGEST))
    scale = float32.multiply(float32.divide(absmax, largest_value(scheme._code_format)), divisor)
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
