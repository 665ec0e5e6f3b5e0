"""Inputs on which an inexact implementation shows."""

import itertools

import numpy as np
import reference

import jaxquant as jq

F32 = np.finfo(np.float32)
VALUE_DTYPES = ("float32", "float16", "bfloat16")
CONVENTIONS = ("onnx", "torch", "fbgemm", "tflite")
SCALE_DTYPES = (*VALUE_DTYPES, "float8_e4m3fn", "float8_e8m0fnu")

CUSTOM_FLOATS = (
    jq.FloatFormat(3, 0, specials="none"),
    jq.FloatFormat(4, 0, bias=4, specials="fn"),
    jq.FloatFormat(1, 1, bias=-3, specials="fnuz"),
    jq.FloatFormat(1, 4, bias=2),  # It has subnormals only.
    jq.FloatFormat(8, 2),
    jq.FloatFormat(2, 13, bias=127, specials="none"),
    jq.FloatFormat(3, 3, bias=-120, specials="fn"),
)
CODEBOOKS = {
    "nf4": jq.Codebook(reference.NF4.values),
    "two": jq.Codebook([-1, 1]),
    "three": jq.Codebook([0.1, 0.2, 7]),
    "subnormal": jq.Codebook([-3e-45, 0, 1e-45, 1e-40, 2e-38]),
    "huge": jq.Codebook([-3.4e38, -3e38, 3e38, 3.4e38]),
    "17": jq.Codebook(np.linspace(-1, 0.3, 17)),
    "33": jq.Codebook(np.linspace(-1, 1, 33) ** 3),
    "256": jq.Codebook(np.sinh(np.linspace(-5, 4, 256))),
}

_NANS = np.uint32([0x7FC00000, 0xFFC00000, 0x7F800001, 0xFFFFFFFF]).view(np.float32)
_MAGNITUDES = np.float32(
    [0, F32.smallest_subnormal, 1e-40, F32.tiny, 0.49999997, 0.5, 1, 3e9, 1e30, F32.max, np.inf]
)
SPECIALS = np.concatenate([_MAGNITUDES, -_MAGNITUDES, _NANS])


@np.errstate(all="ignore")
def narrowed(values, dtype="float32"):
    return np.asarray(values).astype(reference.dtype_of(dtype))


@np.errstate(all="ignore")
def around(values, dtype="float32"):
    """Each value with the floats just under and just over it, in both signs."""
    values = narrowed(values, dtype)
    near = [np.nextafter(values, narrowed(toward, dtype)) for toward in (0, np.inf)]
    return np.concatenate([values, *near, -values, *(-x for x in near)])


def any_bits(dtype, shape, seed=0):
    dtype = reference.dtype_of(dtype)
    count = int(np.prod(shape)) * dtype.itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(count), dtype).reshape(shape)


def degenerate_rows():
    """Rows of 16 that are constant, one-sided, subnormal, huge, masked or not finite."""
    pairs = np.array(list(itertools.product(SPECIALS, repeat=2)))
    peaks = around(np.outer([1, 1.5, 1.75, 1.984375], 2.0 ** np.arange(-149, 128, 4)).ravel())
    sides = narrowed(np.outer(peaks, np.linspace(1, -0.4, 16)))
    return np.concatenate([np.tile(pairs, 8), sides, any_bits("float32", (200, 16))])


def levels(format):
    """The format's magnitudes and two past the last. Of a 32-bit one, some in each binade."""
    if isinstance(format, reference.Table):
        return np.array(format.values)
    if isinstance(format, reference.Float):
        return format.magnitude(
            np.arange(0, format.largest_code + 3, 1 << max(format.bits - 16, 0))
        )
    near_powers = np.abs(2.0 ** np.arange(66)[:, None] + np.arange(-2, 3)).ravel()
    return np.union1d(np.arange(min(2**format.bits, 2**16) + 2), near_powers)


def boundaries(format):
    """float32 on, just under and just over every level and midpoint, and anything else."""
    points = levels(format)
    middles = (points[:-1] + points[1:]) / 2
    return np.concatenate([around(points), around(middles), SPECIALS, any_bits("float32", 4096)])


def every_code(format):
    if isinstance(format, reference.Int):
        return np.arange(format.low, format.high + 1)
    return np.arange(len(format.values) if isinstance(format, reference.Table) else 2**format.bits)


def given_params(scheme, shape, seed=0):
    """Another scale and zero point for each group, exact in the scheme's types."""
    rng, format = np.random.default_rng(seed), reference.format_of(scheme.format)
    groups = reference.group_shape(scheme, shape)
    scale = reference.stored_scale(2 ** rng.uniform(-6, 3, groups), scheme.scale_dtype.name)
    if isinstance(format, reference.Int) and format.bits <= 16:
        low = format.low + scheme.narrow_range
        return reference.Params(scale, rng.integers(low, format.high + 1, groups))
    two_levels = scheme.format == "nvfp4"
    return reference.Params(scale, None, np.float32(0.3) if two_levels else None)


def near_ties(scheme, shape, params, dtype="float32", seed=0):
    """Values that `params` take to a level or a midpoint, give or take rounding, and specials."""
    rng, format = np.random.default_rng(seed), reference.format_of(scheme.format)
    points = levels(format)
    points = points[: max(np.searchsorted(points, 1.25 * format.largest), 3)]
    index = rng.integers(len(points) - 1, size=shape)
    v = (points[index] + points[index + (rng.random(shape) < 0.8)]) / 2
    scale = reference.spread(params.scale * (params.tensor_scale or 1), scheme, shape)
    return _with_specials(v * rng.choice([-1, 1], shape) * scale, dtype, rng)


def weights(scheme, shape, dtype="float32", seed=0):
    """Values whose groups differ in size, with a few that calibration must leave out."""
    rng = np.random.default_rng(seed)
    sizes = 2 ** rng.uniform(-9, 9, reference.group_shape(scheme, shape))
    x = (rng.standard_normal(shape) + 0.5) * reference.spread(sizes, scheme, shape)
    return _with_specials(x, dtype, rng, np.float32([np.inf, -np.inf, np.nan, -np.nan]))


def _with_specials(x, dtype, rng, specials=SPECIALS):
    return narrowed(
        np.where(rng.random(np.shape(x)) < 0.02, rng.choice(specials, np.shape(x)), narrowed(x)),
        dtype,
    )
