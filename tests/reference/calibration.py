"""`calibrate`."""

from typing import Any, NamedTuple

import numpy as np

from reference.formats import FLOATS, Int, Table, Trellis, format_of
from reference.groups import group_shape, per_group, spread
from reference.quantization import stored_scale


class Params(NamedTuple):
    scale: Any
    zero_point: Any = None
    tensor_scale: Any = None


@np.errstate(invalid="ignore")
def calibrate(x, scheme):
    x = np.asarray(x).astype(np.float32)
    x = np.where(np.isfinite(x), x, np.float32(0))
    params = params_for_range(
        per_group(np.minimum, x, scheme), per_group(np.maximum, x, scheme), scheme
    )
    if scheme.scale_rule != "search":
        return params
    return params._replace(
        scale=searched(x, scheme, params.scale, lambda unit: unit * params.tensor_scale)
    )


def tensor_reach(scheme):
    return np.float32(1344 if scheme.scale_rule == "search" else 2688)


@np.errstate(all="ignore")
def searched(x, scheme, nearest, with_tensor_scale):
    """The block scales under "search", from the nearest ones."""
    scales = FLOATS["float8_e4m3fn"].decode(np.arange(8, 127))
    unit = np.float32(2 ** (np.floor(np.log2(np.float64(nearest))) - 7))
    x = np.where(np.isfinite(x), np.abs(x), np.float32(0))
    counts = np.rint(x / spread(with_tensor_scale(unit), scheme, x.shape))
    places = np.searchsorted(scales, nearest)
    tried = np.stack([scales[np.maximum(places + step, 0)] for step in (0, -1, 1, 4, 5, 6)])
    errors = []
    for scale in tried:
        levels = spread(scale / unit, scheme, x.shape)[..., None] * [0, 0.5, 1, 1.5, 2, 3, 4, 6]
        errors.append(per_group(np.add, ((counts[..., None] - levels) ** 2).min(-1), scheme))
    return np.float32(np.choose(np.argmin(errors, 0), tried))


def percentile_range(x, scheme, percentile):
    """A symmetric scheme ranks magnitudes, and an asymmetric one ranks each end."""
    shape = group_shape(scheme, x.shape)
    low, high = np.zeros((2, *shape), np.float32)
    group_of = spread(np.arange(low.size).reshape(shape), scheme, x.shape)
    for group in range(low.size):
        values = x[(group_of == group) & np.isfinite(x)]
        if values.size:
            values = np.abs(values) if scheme.symmetric else values
            low.flat[group] = np.percentile(values, 100 - percentile, method="lower")
            high.flat[group] = np.percentile(values, percentile, method="higher")
            if high.flat[group] == 0 and (scheme.symmetric or low.flat[group] == 0):
                low.flat[group], high.flat[group] = values.min(), values.max()
    return low, high


@np.errstate(all="ignore")
def params_for_range(low, high, scheme):
    format = format_of(scheme.format)
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    if not scheme.symmetric:
        return _asymmetric(low, high, format.low + scheme.narrow_range, format.high, scheme)
    absmax, qmax, tensor_scale = np.maximum(-low, high), np.float32(format.largest), None
    if scheme.scale_dtype.name == "float8_e8m0fnu":
        scale = _power_of_two(absmax, qmax, scheme.scale_rule)
    elif scheme.format == "nvfp4":
        overall = absmax.max(tuple(range(scheme.batch_dims, absmax.ndim)), keepdims=True)
        tensor_scale = _usable(overall / tensor_reach(scheme), overall, "float32")
        scale = block_scale(absmax / qmax / tensor_scale, scheme.scale_rule)
    else:
        scale = _usable(absmax / qmax, absmax + lacks_zero(format), scheme.scale_dtype.name)
    unsigned = isinstance(format, Int) and not format.signed
    return Params(scale, np.full_like(scale, qmax + 1) if unsigned else None, tensor_scale)


def block_scale(ratio, rule):
    format, mode = FLOATS["float8_e4m3fn"], "ceil" if rule == "ceil" else "nearest_even"
    codes = format.encode(np.float64(np.clip(ratio, 2**-6, 448)), mode, "saturate")
    return np.float32(format.decode(codes))


def lacks_zero(format):
    return isinstance(format, Table | Trellis) and 0 not in format.values


def _asymmetric(low, high, qmin, qmax, scheme):
    n, span = np.float32(qmax - qmin), high - low
    step = np.where(np.isinf(span), high / n - low / n, span / n)
    if scheme.scale_dtype.name == "float8_e8m0fnu":
        scale = _power_of_two(step, 1, "ceil")
    else:
        scale = _usable(step, span, scheme.scale_dtype.name)
    # Adding zero makes the float32 form of an integer: it has no -0.
    return Params(scale, np.clip(np.rint(np.float32(qmin) - low / scale), qmin, qmax) + 0)


def _usable(scale, size, name):
    format = FLOATS[name]
    scale = np.float64(np.clip(scale, FLOATS["float32"].smallest_normal, format.largest))
    upward = format.decode(format.encode(scale, "ceil", "saturate"))
    scale = np.where(scale < format.smallest_normal, upward, stored_scale(scale, name))
    return np.float32(np.where(size == 0, 1, scale))


def _power_of_two(absmax, qmax, rule):
    absmax = np.float64(absmax)
    exponent = np.frexp(absmax)[1] - np.frexp(qmax)[1]
    if rule == "ceil":
        exponent += absmax > np.ldexp(np.float64(qmax), exponent)
    return np.float32(np.ldexp(1.0, np.where(absmax == 0, -127, np.clip(exponent, -127, 127))))
