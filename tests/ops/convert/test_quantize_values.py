"""The arithmetic of `quantize`: conventions, roundings, and scales of every kind."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from bits import assert_same_bits, every_value
from value_checks import Case, check, quantize_case, stored
from value_samples import (
    CONVENTIONS,
    SCALE_DTYPES,
    SPECIALS,
    any_bits,
    around,
    boundaries,
    given_params,
    narrowed,
    near_ties,
)

import jaxquant as jq

pytestmark = pytest.mark.conformance

ROWS = (37, 203)


def rows_case(format, convention="onnx", rounding=None, **options):
    scheme = jq.Scheme(format, axis=0, convention=convention, **options)
    params = given_params(scheme, ROWS)
    return quantize_case(near_ties(scheme, ROWS, params), scheme, params, rounding)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_conventions(convention, backend):
    formats = ["int8", "uint8", "int16", "uint16", "int32"]
    if convention != "fbgemm":
        formats += ["float8_e4m3fn", jq.Codebook(reference.NF4.values)]
    check(
        *(rows_case(format, convention) for format in formats),
        rows_case("int8", convention, narrow_range=True),
    )


def test_the_samples_tell_the_conventions_apart():
    results = {rows_case("int8", convention).expected[0].tobytes() for convention in CONVENTIONS}
    assert len(results) == len(CONVENTIONS)


@pytest.mark.parametrize(("format", "convention"), [("int8", "onnx"), ("uint16", "fbgemm")])
def test_every_rounding(format, convention, backend):
    check(*(rows_case(format, convention, rounding) for rounding in reference.ROUNDINGS))


@cache
def extreme_scale_cases(convention):
    """Quotients of every size, from operands of every size: subnormal, negative, 0, inf, NaN."""
    scale = np.concatenate([SPECIALS, any_bits("float32", 230, seed=1)])[:, None]
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        ties = narrowed(scale * (rng.integers(-300, 300, (len(scale), 100)) / 2))
    specials = np.broadcast_to(SPECIALS, (len(scale), len(SPECIALS)))
    x = np.concatenate([ties, specials, any_bits("float32", ties.shape)], axis=1)
    zero_point = rng.integers(-128, 128, scale.shape)
    cases = [("int8", zero_point, None), ("int8", zero_point, "ceil"), ("int32", None, "floor")]
    if convention != "fbgemm":
        cases.append(("bfloat16", None, "to_odd"))
    return [
        quantize_case(
            x, jq.Scheme(format, axis=0, convention=convention), reference.Params(scale, z), mode
        )
        for format, z, mode in cases
    ]


@pytest.mark.parametrize("convention", ["onnx", "torch", "fbgemm"])
def test_traced_scales_follow_the_formula(convention, backend):
    check(*extreme_scale_cases(convention))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int16", "float8_e5m2"])
def test_every_narrow_input(dtype, backend):
    x = every_value(reference.dtype_of(dtype))
    params = reference.Params(np.float32(0.3), np.array(-3))
    check(*(quantize_case(x, jq.Scheme(format), params) for format in ("int8", "int16")))


def test_integers_and_bools_become_float32_first(backend):
    params = reference.Params(np.float32(0.75))
    inputs = any_bits("int32", 300), any_bits("uint32", 300) >> 3, np.arange(300) % 3 == 0
    check(*(quantize_case(x, jq.Scheme("int32"), params) for x in inputs))


def test_qarray_to_qarray(backend):
    codes, scheme = every_value("uint8"), jq.Scheme("int8")
    q = jq.QArray.from_codes(codes, "uint8", 0.1, 100, dtype="bfloat16")
    x = reference.dequantize(codes, jq.Scheme("uint8"), reference.Params(0.1, 100))
    expected = stored(reference.quantize(x, scheme, reference.Params(0.2, -7)), scheme)
    check(Case("", lambda q: jq.quantize(q, scheme, 0.2, -7).data, (q,), expected))


@pytest.mark.parametrize("scale_dtype", SCALE_DTYPES[1:])
def test_a_scale_is_rounded_before_codes_are_computed(scale_dtype, backend):
    scale = np.concatenate([boundaries(reference.FLOATS["float8_e4m3"]), around([65504, 2**-127])])
    scale = scale[np.isfinite(scale) & (scale != 0)][:, None]
    scale = np.abs(scale) if scale_dtype == "float8_e8m0fnu" else scale
    scheme = jq.Scheme("int16", axis=0, scale_dtype=scale_dtype)
    x = narrowed(np.float64(scale) * [-3000.5, 0.5, 1001])
    rounded = reference.stored_scale(scale, scale_dtype)

    q = jq.quantize(x, scheme, scale)
    assert_same_bits(q.scale, narrowed(rounded, scale_dtype), inputs=scale)
    assert_same_bits(q.data, stored(reference.quantize(x, scheme, (rounded, None, None)), scheme))


@pytest.mark.parametrize("place", [np.float32, jnp.float32], ids=["host", "device"])
def test_a_floating_zero_point_is_rounded_and_clamped(place, backend):
    zero_point = place([0.5, 1.5, -2.5, 2.7, 1e9, -np.inf, np.nan])
    scheme = jq.Scheme("int8", axis=0, narrow_range=True)
    q = jq.quantize(np.zeros(7, np.float32), scheme, 1.0, zero_point, rounding="floor")
    assert_same_bits(q.zero_point, np.int8([0, 2, -2, 3, 127, -127, 0]))
    assert_same_bits(q.data, q.zero_point)


def test_a_given_scale_has_no_zero_point_unless_one_is_given(backend):
    scheme = jq.Scheme("uint8", symmetric=True)
    assert jq.quantize([-1.0, 0.0, 3.0], scheme, 1.0).data.tolist() == [0, 0, 3]


@pytest.mark.parametrize("constant", ["scale", "both"])
def test_constants_are_not_folded_differently(constant, backend):
    scheme, params = jq.Scheme("int8"), reference.Params(np.float32(0.3))
    x = near_ties(scheme, (999,), params)
    expected = stored(reference.quantize(x, scheme, params, "ceil"), scheme)

    def function(traced):
        return jq.quantize(x if constant == "both" else traced, scheme, 0.3, rounding="ceil").data

    assert_same_bits(jax.jit(function)(x), expected, inputs=x)


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("format", ["int8", "uint8", "int4"])
def test_a_lone_value_beside_a_tie(format, convention, kernel):
    """The kernels estimate a strip unless it has a value near a tie, so each gets only one."""
    rng, rows = np.random.default_rng(0), 20_000
    scheme, codes = jq.Scheme(format, axis=0, convention=convention), reference.format_of(format)
    scale = np.float32(2 ** rng.uniform(-110, 110, (rows, 1)))
    zero_point = rng.integers(codes.low, codes.high + 1, (rows, 1))
    steps = np.float64(rng.integers(codes.low - 2, codes.high + 2, (rows, 64)) - zero_point)
    offsets = rng.uniform(-1, 1, rows) * 2 ** rng.uniform(-20, -12, rows)
    steps[range(rows), rng.integers(64, size=rows)] += 0.5 + offsets
    x = np.float32(steps * scale)
    expected = reference.quantize(x, scheme, reference.Params(scale, zero_point))
    np.testing.assert_array_equal(jq.quantize(x, scheme, scale, zero_point).codes, expected)
