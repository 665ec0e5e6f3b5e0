"""Cases that other implementations get wrong, with the answers written out."""

import jax
import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits, every_value
from value_checks import Case, check
from value_samples import CONVENTIONS, narrowed

import jaxquant as jq

pytestmark = pytest.mark.conformance


def codes(x, scale, zero_point=None, convention="onnx"):
    scheme = jq.Scheme("int8", convention=convention)
    return jq.quantize(np.float32(x), scheme, scale, zero_point).data.tolist()


def round_trip(x, scheme):
    return np.asarray(jq.dequantize(jq.quantize(np.float32(x), scheme)))


@pytest.mark.parametrize(
    ("x", "scale", "quotient", "product"), [(2.25, 0.3, 7, 8), (1.55, 0.1, 15, 16)]
)
def test_a_division_is_no_product_with_the_reciprocal(x, scale, quotient, product, backend):
    assert codes(x, scale) == quotient
    assert codes([x] * 64, scale) == [quotient] * 64
    assert codes([x] * 80, scale) == [quotient] * 80
    assert codes([x] * 80, scale, convention="torch") == [product] * 80


@pytest.mark.parametrize(
    ("convention", "ties"),
    list(zip(CONVENTIONS, [[1, 3, 3], [1, 3, 3], [2, 2, 4], [2, 3, 4]], strict=True)),
)
def test_ties_and_values_beyond_int32(convention, ties, backend):
    assert codes([0.5, 1.5, 2.5], 1.0, 1, convention) == ties
    assert codes([np.inf, 3e9, np.nan], 1.0, 10, convention) == [127, 127, 10]


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("nearest_even", [2, -2, 3, 0, 0]),
        ("nearest_away", [3, -3, 3, 0, 0]),
        ("toward_zero", [2, -2, 2, 0, 0]),
        ("floor", [2, -3, 2, 0, 0]),
        ("ceil", [3, -2, 3, 1, 1]),
        ("to_odd", [3, -3, 3, 1, 1]),
    ],
)
def test_the_table_of_roundings(rounding, expected, backend):
    x = np.float32([2.5, -2.5, 2.7, 0.49999997, 1e-40])
    assert jq.cast(x, "int8", rounding=rounding).tolist() == expected


def test_bfloat16_weights_get_the_nearest_code(backend):
    x, scale = (
        narrowed(np.random.default_rng(0).uniform(-1, 1, 4096), "bfloat16"),
        np.float32(0.0079),
    )
    nearest = np.rint(np.float64(x) / scale)
    assert_same_bits(jq.quantize(x, "int8", scale).data, np.int8(nearest), inputs=x)


def cast_is(x, dtype, expected):
    return Case(dtype, lambda x: jq.cast(x, dtype), (x,), narrowed(expected, dtype))


def test_casts(backend):
    check(
        *(cast_is(np.int32([300, -1] * n), "uint8", [255, 0] * n) for n in (1, 8, 9, 33)),
        cast_is(np.uint32(4294967295), "int32", 2147483647),
        cast_is(np.float32(465), "float8_e4m3fn", 448),
        cast_is(np.int32(16842753), "bfloat16", 16908288),
        *(
            cast_is(np.arange(16, dtype=source), target, np.arange(16))
            for source in ("uint8", "float32")
            for target in ("uint4", "int8", "int16", "int32", "float16", "float8_e4m3fn")
        ),
    )


def test_the_lowest_int4_code_is_negative(backend):
    assert jq.dequantize(jq.QArray.from_codes([-8], "int4", 1.0)).tolist() == [-8]


def test_the_smallest_e8m0_scale_is_not_zero(backend):
    scale = every_value(ml_dtypes.float8_e8m0fnu)[:1]
    q = jq.QArray.from_codes(narrowed([448], "float8_e4m3fn"), "mxfp8", scale)
    assert jq.dequantize(q).tolist() == [448 * 2.0**-127]


def test_an_mx_exponent_comes_from_the_bits(backend):
    exponents = np.arange(-119, 128)
    peaks = np.float32(2.0**exponents)
    x = np.stack([peaks, np.nextafter(peaks, 0)])[..., None]
    scale = np.asarray(jq.quantize(x, "mxfp4").scale).view(np.uint8)[..., 0]
    assert_same_bits(scale, np.uint8([exponents - 2 + 127, exponents - 3 + 127]))


@pytest.mark.parametrize("value", [0.004, 10000])
def test_nvfp4_keeps_small_and_large_tensors(value, backend):
    x = np.full(16, value, np.float32)
    steps_apart = round_trip(x, "nvfp4").view(np.int32) - x.view(np.int32)
    assert np.abs(steps_apart).max() <= 2


def test_zeros_come_back_from_fp8(backend):
    assert_same_bits(round_trip(np.zeros(16), "float8_e4m3fn"), np.zeros(16, np.float32))


def test_a_transposed_view_with_a_short_last_block(backend):
    view = narrowed(np.random.default_rng(0).standard_normal((33, 5))).T
    scheme = jq.Scheme("int4", block_size=32)
    q = jq.quantize(view, scheme)
    assert_same_bits(q.data, jq.quantize(view.copy(), scheme).data)
    assert_same_bits(q.scale[:, 1], np.abs(view[:, 32]) / np.float32(7))
    assert_same_bits(jq.dequantize(q.T), np.asarray(jq.dequantize(q)).T)


def test_fake_quantize_at_the_end_of_the_range(backend):
    y, pullback = jax.vjp(
        lambda x: jq.fake_quantize(x, "int8", 1.0), np.float32([127, 127.4, 127.6, 1e10])
    )
    assert y.tolist() == [127] * 4
    assert pullback(np.ones(4, np.float32))[0].tolist() == [1, 1, 0, 0]
