"""`quantize` and `dequantize`. NumPy's float32 operators are the contract's own."""

import numpy as np

from reference.casts import cast, dtype_of
from reference.formats import FLOATS, Float, Table, Trellis, format_of
from reference.groups import spread
from reference.rounding import round_to_integer


@np.errstate(all="ignore")
def fma(a, b, c):
    """The product is exact in float64, and a sum rounded to odd is safe to round again."""
    product, c = np.float64(a) * np.float64(b), np.float64(c)
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    moves = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.float32(np.where(moves, np.nextafter(total, error * np.inf), total))


def stored_scale(scale, name):
    """A finite non-zero scale, rounded to the type `name` and kept finite and non-zero."""
    scale = np.float32(scale)
    if name == "float8_e8m0fnu":
        fraction, exponent = np.frexp(np.float64(scale))
        return np.float32(np.ldexp(1.0, np.clip(exponent - (fraction == 0.5), -127, 127)))
    format = FLOATS[name]
    code = format.encode(np.float64(np.abs(scale)), "nearest_even", "saturate")
    return np.float32(np.copysign(format.decode(np.maximum(code, 1)), scale))


def _per_value(params, scheme, shape):
    scale, zero_point, tensor_scale = params
    scale = np.float32(scale) * np.float32(1 if tensor_scale is None else tensor_scale)
    zero_point = np.int64(0 if zero_point is None else zero_point)
    return spread(scale, scheme, shape), spread(zero_point, scheme, shape)


@np.errstate(all="ignore")
def quantize(x, scheme, params, rounding=None, random=None):
    """The codes under `params`, which are as stored: (scale, zero point, tensor scale)."""
    format, x = format_of(scheme.format), np.asarray(x).astype(np.float32)
    s, z = _per_value(params, scheme, x.shape)
    rounding = rounding or ("nearest_away" if scheme.convention == "tflite" else "nearest_even")
    r = np.float32(1) / s
    v = np.float64(x * r if scheme.convention == "torch" else x / s)
    if isinstance(format, Table | Trellis):
        return format.encode(v)
    if isinstance(format, Float):
        return format.encode(v, rounding, "saturate", random)
    if scheme.convention == "fbgemm":
        code = round_to_integer(np.float64(fma(x, r, z)), rounding, random)
    else:
        code = round_to_integer(v, rounding, random) + z
    code = np.where(np.isnan(code), z, code)
    return np.clip(code, format.low + scheme.narrow_range, format.high).astype(np.int64)


@np.errstate(all="ignore")
def dequantize(codes, scheme, params, dtype="float32", bias=None, fused=False):
    s, z = _per_value(params, scheme, np.shape(codes))
    level = np.float32(format_of(scheme.format).decode(codes) - z)
    if bias is None:
        y = level * s
    else:
        y = fma(level, s, np.float32(bias)) if fused else level * s + np.float32(bias)
    return _with_one_nan(y, np.isnan(y), dtype)


@np.errstate(all="ignore")
def fake_quantize(x, scheme, params, rounding=None, random=None):
    y = dequantize(quantize(x, scheme, params, rounding, random), scheme, params)
    return _with_one_nan(y, np.isnan(y) | np.isnan(x), x.dtype.name)


def _with_one_nan(y, is_nan, dtype):
    y = np.where(is_nan, np.float32(np.nan), y)
    return y if dtype_of(dtype) == np.float32 else cast(y, dtype)
