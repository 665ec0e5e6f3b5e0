"""The parameters that `calibrate` and `RunningRange` choose."""

from functools import cache

import jax
import numpy as np
import pytest
import reference
from bits import assert_same_bits
from value_checks import Case, check, quantize_case
from value_samples import F32, degenerate_rows, weights

import jaxquant as jq
from jaxquant import Scheme

pytestmark = pytest.mark.conformance

SCHEMES = [
    Scheme("int8", axis=0),
    Scheme("uint8", axis=0),
    Scheme("uint4", axis=0, symmetric=True, scale_dtype="float16"),
    Scheme("int4", axis=0, symmetric=False, narrow_range=True, scale_dtype="bfloat16"),
    Scheme("uint16", axis=0, scale_dtype="float8_e4m3fn"),
    Scheme("int8", axis=0, scale_dtype="float8_e4m3fn"),
    Scheme("uint8", axis=0, scale_dtype="float16"),
    Scheme("int32", axis=0),
    Scheme("int8", block_size=16, scale_dtype="float8_e8m0fnu"),
    Scheme("uint8", block_size=16, scale_dtype="float8_e8m0fnu"),
    Scheme("float8_e4m3fn", axis=0),
    Scheme("mxfp8_e5m2"),
    Scheme("mxfp4", scale_rule="ceil"),
    Scheme("nvfp4"),
    Scheme("nvfp4", scale_rule="ceil"),
    Scheme("nvfp4", batch_dims=1),
    Scheme("nvfp4", scale_rule="search", batch_dims=1),
    Scheme("nf4"),
]


def calibrate_case(x, scheme, expected, *method, **options):
    def function(x):
        return jq.calibrate(x, scheme, *method, **options)

    return Case(f"{scheme} {options}", function, (x,), jq.QParams(*expected))


@cache
def degenerate_cases(scheme):
    x = degenerate_rows()
    return calibrate_case(x, scheme, reference.calibrate(x, scheme)), quantize_case(x, scheme)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_minmax_on_degenerate_groups(scheme, backend):
    check(*degenerate_cases(scheme))


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_the_contract_keeps_finite_values_finite(scheme):
    x = degenerate_rows()
    params = reference.calibrate(x, scheme)
    y = reference.fake_quantize(x, scheme, params)
    assert np.all(np.isfinite(params.scale) & (params.scale > 0))
    assert not np.isnan(y[np.isfinite(x)]).any()
    assert np.isfinite(y[np.abs(x) < F32.max / 2]).all()


@pytest.mark.parametrize(
    ("scheme", "peak", "scale"),
    [
        (Scheme("int8", scale_dtype="float16"), 3e-5, 4 * 2**-24),
        (Scheme("int8", scale_dtype="float16"), 1e-30, 2**-24),
        (Scheme("uint8", scale_dtype="float16"), 255 * 2**-23, 2**-23),
        (Scheme("int8", scale_dtype="float8_e4m3fn"), 127 * 1.1 * 2**-9, 2**-8),
        (Scheme("int8", scale_dtype="float8_e4m3fn"), 127 * 1.01 * 2**-6, 2**-6),
        (Scheme("int8", scale_dtype="bfloat16"), 1e-38, 2**-126),
        (Scheme("int8"), 1e-38, 2**-126),
    ],
    ids=str,
)
def test_a_subnormal_scale_rounds_up_if_it_is_normal_in_float32(scheme, peak, scale, backend):
    assert_same_bits(jq.calibrate([peak], scheme).scale, np.float32([scale]))


def test_nothing_clips_under_the_ceil_rule(backend):
    x = weights(Scheme("mxfp4"), (200, 32))
    x = np.where(np.isfinite(x), x, 0)
    reach = 6 * np.asarray(jq.calibrate(x, Scheme("mxfp4", scale_rule="ceil")).scale)
    peak = np.abs(x).max(axis=1, keepdims=True)
    assert np.all((reach / 2 < peak) & (peak <= reach))


def test_nvfp4_scales_that_round_up_leave_stochastic_rounding_unbiased(backend):
    # Under the tensor scale 1, the second block asks for 1.05, between the scales 1 and 1.125.
    x = np.float32([2688] + [0] * 15 + [6.3] * 16)
    keys = jax.random.split(jax.random.key(0), 256)

    def mean(rule):
        scheme = Scheme("nvfp4", scale_rule=rule)
        draw = jax.vmap(lambda key: jq.fake_quantize(x, scheme, rounding="stochastic", key=key))
        return float(draw(keys)[:, 16:].mean())

    assert mean("floor") == 6
    assert mean("ceil") == pytest.approx(6.3, abs=0.05)


@pytest.mark.parametrize(
    ("scheme", "shape", "percentile"),
    [
        (Scheme("int8"), (30011,), 99.99),
        (Scheme("uint8", axis=0), (40, 1020), 99.9),
        (Scheme("uint4", axis=0, block_size=32), (70, 9), 90),
        (Scheme("nvfp4"), (5, 41), 50),
        (Scheme("uint8", axis=1), (50, 3), 100),
    ],
    ids=str,
)
def test_percentiles_are_numpys(scheme, shape, percentile, backend):
    x = weights(scheme, shape)
    if x.ndim > 1:
        x[0], x[1] = np.nan, x[1] * np.float32(1e-41)
    expected = reference.params_for_range(
        *reference.percentile_range(x, scheme, percentile), scheme
    )
    check(calibrate_case(x, scheme, expected, "percentile", percentile=percentile))


@pytest.mark.parametrize("scheme", ["int8", "uint8"])
def test_a_percentile_that_falls_on_zero_keeps_the_extremes(scheme):
    sparse = np.zeros(200, np.float32)
    sparse[:2] = -0.01, 0.02
    found, wanted = (
        jq.calibrate(sparse, scheme, "percentile", percentile=90),
        jq.calibrate(sparse, scheme),
    )
    assert found.scale == wanted.scale < 1e-3


@pytest.mark.parametrize(
    "scheme", [Scheme("int4", axis=0), Scheme("uint3", block_size=32), Scheme("nvfp4")], ids=str
)
def test_mse_is_never_worse_than_minmax(scheme, backend):
    x = weights(scheme, (60, 100))
    x[0], x[1], x[2] = 0, 7, x[2] * np.float32(1e-30)

    def error(params):
        y = reference.fake_quantize(x, scheme, params)
        difference = np.subtract(y, x, where=np.isfinite(x), out=np.zeros_like(x))
        return reference.per_group(np.add, np.float64(difference) ** 2, scheme)

    found = jax.tree.map(np.asarray, jax.jit(lambda x: jq.calibrate(x, scheme, "mse"))(x))
    searched, plain = error(reference.Params(**vars(found))), error(reference.calibrate(x, scheme))
    assert np.all(searched <= plain)
    assert searched.sum() < 0.95 * plain.sum()


def test_running_extremes_equal_one_calibration_of_all_batches(backend):
    scheme = Scheme("uint8", axis=-1)
    batches = [weights(scheme, (4, 19), seed=seed) for seed in range(3)]
    for batch in batches:
        batch[:, 0], batch[:, 1] = np.nan, batch[:, 1] * np.float32(1e-40)
    batches[0][:, 2] = -np.inf

    seen = jq.RunningRange.start(scheme, (4, 19))
    assert_same_bits(seen.params.scale, np.ones((1, 19), np.float32))
    for batch in batches:
        seen = seen.update(batch)
    expected = reference.calibrate(np.concatenate(batches), scheme)
    assert_same_bits(seen.params.scale, expected.scale)
    assert_same_bits(seen.params.zero_point, expected.zero_point)


def test_the_moving_average_starts_at_the_first_finite_batch(backend):
    seen = jq.RunningRange.start("uint8", (2,), decay=0.75)
    for batch in [np.nan, np.inf], [-4, 8], [np.nan, np.nan], [-12, 4]:
        seen = seen.update(np.float32(batch))
    assert (seen.low.item(), seen.high.item()) == (-6, 7)
    assert_same_bits(seen.params.scale, np.float32([13]) / np.float32(255))
