"""Offsets, the signed and absmean rules, quantized scales, and a tensor scale that divides."""

from types import SimpleNamespace

import numpy as np

from reference.calibration import (
    _usable,
    block_scale,
    calibrate,
    lacks_zero,
    searched,
    tensor_reach,
)
from reference.formats import FLOATS, Int, Trellis, format_of
from reference.groups import block_lengths, group_shape, per_group, spread
from reference.quantization import dequantize, quantize

F32 = np.float32


@np.errstate(all="ignore")
def round_trip(x, scheme):
    """The codes, and the float32 values that they stand for."""
    scale, offset = _parameters(x, scheme)
    moved = x if offset is None else x - spread(offset, scheme, x.shape)
    codes = quantize(moved, scheme, (scale, None, None))
    bias = None if offset is None else spread(offset, scheme, x.shape)
    return codes, dequantize(codes, scheme, (scale, None, None), bias=bias)


def _parameters(x, scheme):
    finite, (lowest, highest) = np.isfinite(x), _ends(scheme)
    low = per_group(np.minimum, np.where(finite, x, F32(np.inf)), scheme)
    high = per_group(np.maximum, np.where(finite, x, F32(-np.inf)), scheme)
    low, high = (np.where(np.isfinite(end), end, F32(0)) for end in (low, high))
    absmax = np.maximum(np.abs(low), np.abs(high))
    if scheme.offset:
        low = np.where(low > 0, F32(0), low) if scheme.scale_scheme else low
        scale = _scale(np.abs(np.nan_to_num(high - low)), highest - lowest, 1, scheme)
        offset = np.nan_to_num(low - scale * lowest) if lowest else low
        if scheme.scale_scheme:
            return scale, _quantized(offset, scheme)
        format = FLOATS[scheme.scale_dtype.name]
        return scale, F32(
            format.decode(format.encode(np.float64(offset), "nearest_even", "saturate"))
        )
    if scheme.divide_by_tensor_scale:
        divisor = np.nan_to_num(tensor_reach(scheme) / absmax.max()) if absmax.any() else F32(1)
        scale = block_scale(absmax / F32(6) * divisor, scheme.scale_rule)
        if scheme.scale_rule == "search":
            scale = searched(x, scheme, scale, lambda unit: unit / divisor)
        return scale / divisor, None
    if scheme.scale_rule == "absmean":
        format = format_of(scheme.format)
        mean = format.deviation / 1.2533 if isinstance(format, Trellis) else 1
        return _scale(_absmean(x, scheme), F32(mean), 1, scheme), None
    if scheme.scale_rule == "signed":
        far = lowest if -lowest >= highest else highest
        extreme = np.where(np.abs(high) > np.abs(low), high, low)
        is_tie = low == -high
        return _scale(
            absmax, abs(far), np.where(is_tie, 1, np.sign(extreme) * np.sign(far)), scheme
        ), None
    if scheme.scale_scheme:
        return _scale(absmax, F32(format_of(scheme.format).largest), 1, scheme), None
    return calibrate(x, scheme).scale, None


def _ends(scheme):
    format = format_of(scheme.format)
    if isinstance(format, Int):
        return F32(format.low + scheme.narrow_range), F32(format.high)
    values = format.decode(np.arange(2**format.bits)) if hasattr(format, "bias") else format.values
    return F32(np.nanmin(values)), F32(np.nanmax(values))


def _scale(extent, levels, sign, scheme):
    if scheme.scale_scheme:
        return _quantized(
            F32(np.where(extent == 0, 0, _usable(extent / levels, extent, "float32") * sign)),
            scheme,
        )
    size = extent + lacks_zero(format_of(scheme.format))
    return F32(_usable(extent / levels, size, scheme.scale_dtype.name) * sign)


def _quantized(parameter, scheme):
    inner = {**vars(scheme.scale_scheme), "axis": scheme.axis, "batch_dims": scheme.batch_dims}
    return round_trip(parameter, SimpleNamespace(**inner))[1]


def _absmean(x, scheme):
    shape, size = group_shape(scheme, x.shape), block_lengths(scheme, x.shape)
    # A block that is the only one along its axis is not padded.
    size = [
        n if count > 1 else length for n, count, length in zip(size, shape, x.shape, strict=True)
    ]
    means = np.zeros(shape, F32)
    for index in np.ndindex(shape):
        group = x[tuple(slice(i * n, i * n + n) for i, n in zip(index, size, strict=True))]
        terms = np.where(np.isfinite(group) & (np.abs(group) >= 2.0**-126), np.abs(group), F32(0))
        terms = np.pad(terms, [(0, n - m) for n, m in zip(size, group.shape, strict=True)]).ravel()
        while terms.size > 1:
            terms = np.pad(terms, (0, terms.size % 2)).reshape(2, -1).sum(0, F32)
        means[index] = np.nan_to_num(terms[0] / F32(max(np.isfinite(group).sum(), 1)))
    return means
