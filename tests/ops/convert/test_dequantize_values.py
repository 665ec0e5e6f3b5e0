"""The arithmetic of `dequantize`: products, biases and output types."""

from functools import cache

import jax
import numpy as np
import pytest
import reference
from bits import assert_same_bits, every_value
from value_checks import check, dequantize_case
from value_samples import (
    SCALE_DTYPES,
    SPECIALS,
    VALUE_DTYPES,
    any_bits,
    every_code,
    given_params,
    narrowed,
)

import jaxquant as jq

pytestmark = pytest.mark.conformance

SCALES = np.concatenate(
    [SPECIALS, any_bits("float32", 100), np.geomspace(1e-9, 300, 30, dtype="f")]
)


def grid(format):
    """Each code, or some of the many, under each of `SCALES`."""
    scheme, layout = jq.Scheme(format, axis=0), reference.format_of(format)
    if layout.bits > 16:
        codes = np.int64(any_bits("int32", 300) >> np.arange(300, dtype=np.int32) % 12)
    else:
        codes = np.append(every_code(layout)[:: 2**layout.bits // 256 or 1], every_code(layout)[-1])
    zero_point = given_params(scheme, (len(SCALES), 1)).zero_point
    return np.tile(codes, (len(SCALES), 1)), scheme, reference.Params(SCALES[:, None], zero_point)


@pytest.mark.parametrize("format", ["int8", "uint16", "int32", "float8_e5m2"])
def test_scales_of_every_size(format, backend):
    check(*(dequantize_case(*grid(format), dtype) for dtype in VALUE_DTYPES))


@cache
def bias_cases(format):
    codes, scheme, params = grid(format)
    rng, products = np.random.default_rng(0), reference.dequantize(codes, scheme, params)
    # Sums that cancel, that tie and that barely move, where one rounding differs from two.
    factors = rng.choice([-1, -1 - 2**-23, 1, 2**-24, -(2**-25), 2**-60, 2**24, 0.37], codes.shape)
    with np.errstate(all="ignore"):
        bias = narrowed(products * factors)
    bias[:, ::5] = rng.choice(SPECIALS, bias[:, ::5].shape)
    return [dequantize_case(codes, scheme, params, bias=bias, fused=f) for f in (False, True)]


@pytest.mark.parametrize("format", ["uint8", "int32", "float8_e5m2"])
def test_bias_fused_and_unfused(format, backend):
    unfused, fused = bias_cases(format)
    assert unfused.expected.tobytes() != fused.expected.tobytes()
    check(unfused, fused)


@pytest.mark.parametrize(
    ("scheme", "bias_shape", "dtype"),
    [
        (jq.Scheme("int8"), (), "float32"),
        (jq.Scheme("uint8", axis=0), (35,), "bfloat16"),
        (jq.Scheme("int16", axis=-1), (7, 1), "float16"),
        (jq.Scheme("int4", block_size=8), (3, 1, 35), "float32"),
        (jq.Scheme("mxfp6_e2m3", axis=1, block_size=4), (3, 1, 1), "float32"),
    ],
    ids=str,
)
def test_bias_broadcasts(scheme, bias_shape, dtype, backend):
    rng, shape = np.random.default_rng(0), (3, 7, 35)
    codes = rng.choice(every_code(reference.format_of(scheme.format)), shape)
    bias, params = narrowed(rng.standard_normal(bias_shape), dtype), given_params(scheme, shape)
    check(*(dequantize_case(codes, scheme, params, dtype, bias, fused) for fused in (False, True)))


@pytest.mark.parametrize("format", reference.TRELLISES)
def test_trellis_codes(format, backend):
    rng, cases = np.random.default_rng(0), []
    for shape, groups, dtype, has_bias in [
        ((32,), {}, "float32", False),
        ((len(SCALES), 96), {"axis": 0}, "float32", False),
        ((5, 4128), {"block_size": 48}, "bfloat16", True),
        ((300, 224), {"axis": 1}, "float16", False),
    ]:
        scheme = jq.Scheme(format, **groups)
        codes = rng.integers(1 << reference.TRELLISES[format].bits, size=shape)
        params = reference.Params(np.resize(SCALES[::-1], reference.group_shape(scheme, shape)))
        bias = rng.standard_normal(shape[-1], np.float32) if has_bias else None
        cases.append(dequantize_case(codes, scheme, params, dtype, bias))
    check(*cases)


def test_bias_may_be_larger_than_the_codes(backend):
    codes, bias = np.arange(-8, 7), np.float32([[0.1], [7]])
    check(dequantize_case(codes, jq.Scheme("int4"), reference.Params(np.float32(0.3)), bias=bias))


@pytest.mark.parametrize("scale_dtype", SCALE_DTYPES[1:])
def test_every_stored_scale(scale_dtype, backend):
    scale = every_value(reference.dtype_of(scale_dtype))[:, None]
    scheme = jq.Scheme("float8_e4m3fn", block_size=3, scale_dtype=scale_dtype)
    codes = np.tile([0x01, 0x7E, 0xBB], (len(scale), 1))
    check(dequantize_case(codes, scheme, reference.Params(scale)))


def test_neighbouring_operations_are_not_fused_in(backend):
    codes, scale, other = every_value("int8"), np.float32(0.3), np.float32(0.7)
    q = jq.QArray.from_codes(codes, "int8", scale)

    @jax.jit
    def function(q, y):
        return jq.dequantize(q) + y, jq.dequantize(jq.QArray.from_codes(q.data, "int8", 0.3)) * 0.7

    total, product = function(q, other)
    assert_same_bits(total, codes * scale + other)
    assert_same_bits(product, codes * scale * other)
