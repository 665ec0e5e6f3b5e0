"""The cuda backend's conversions have the reference's bits."""

import jax
import numpy as np
import pytest
import reference
from bits import assert_same_bits
from value_checks import (
    calibrated_case,
    check,
    dequantize_case,
    fake_quantize_case,
    quantize_case,
    round_trip_cases,
)
from value_samples import CODEBOOKS, VALUE_DTYPES, degenerate_rows, given_params, narrowed, weights

import jaxquant as jq
from jaxquant import Scheme
from jaxquant._backends.choice import current_choice, use_kernels

pytestmark = pytest.mark.conformance

SCHEMES = [
    Scheme("int8", axis=0),
    Scheme("int8", block_size=16, convention="torch"),
    Scheme("uint8", axis=0),
    Scheme("uint8", axis=0, scale_dtype="float16"),
    Scheme("int8", axis=0, scale_dtype="float8_e4m3fn"),
    Scheme("uint8", block_size=16, scale_dtype="float8_e8m0fnu"),
    Scheme("uint4", axis=0, symmetric=True, scale_dtype="float16"),
    Scheme("int4", block_size=8, symmetric=False, narrow_range=True, scale_dtype="bfloat16"),
    Scheme("int2", block_size=16),
    Scheme("int3", block_size=16),
    Scheme("int6", axis=0),
    Scheme("float8_e4m3fn", axis=0),
    Scheme("mxfp8_e5m2"),
    Scheme("mxfp6_e2m3"),
    Scheme("mxfp6_e3m2"),
    Scheme("mxfp4"),
    Scheme("mxfp4", scale_rule="ceil"),
    Scheme("nf4"),
    *(Scheme(CODEBOOKS[name], axis=0) for name in ("subnormal", "33")),
]
# XLA calibrates these, or helps to.
OTHERS = [Scheme("int8"), Scheme("nvfp4"), Scheme(CODEBOOKS["three"]), Scheme(CODEBOOKS["256"])]


@pytest.fixture
def with_xla_reductions(cuda):
    """XLA finds the extremes of whole tensors, and those that a rule of its own reads."""
    choice = current_choice()
    with use_kernels(choice.name, *choice.backends):
        yield


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_degenerate_groups(scheme, cuda):
    x = degenerate_rows()[:: 1 if cuda == "cuda" else 3]
    check(quantize_case(x, scheme), fake_quantize_case(x, scheme))


@pytest.mark.parametrize("dtype", VALUE_DTYPES)
@pytest.mark.parametrize("scheme", [*SCHEMES, *OTHERS], ids=str)
def test_values_near_ties(scheme, dtype, cuda):
    check(*round_trip_cases(scheme, (37, 320), dtype))


@pytest.mark.parametrize("length", [8, 24, 96, 576, 2048, 4104, 14336, 32768])
def test_a_scale_for_rows_of_any_length(length, cuda):
    check(calibrated_case(Scheme("uint8", axis=0), (3, length), "bfloat16"))


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme("int8"),
        Scheme("nvfp4"),
        Scheme("nvfp4", scale_rule="ceil"),
        Scheme("nvfp4", batch_dims=1),
    ],
    ids=str,
)
def test_a_scale_for_the_tensor(scheme, with_xla_reductions):
    check(calibrated_case(scheme, (3, 40, 320)), quantize_case(degenerate_rows(), scheme))


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q3_k", "q4_k", "iq4_xs", "binary"])
def test_the_types_of_gguf(name, with_xla_reductions):
    def there_and_back(x):
        return (q := jq.quantize(x, name)), jq.dequantize(q)

    x = weights(Scheme("int8", block_size=32), (5, 512))
    actual = jax.jit(there_and_back)(x)
    with jq.use_backend("jax"):
        jax.tree.map(assert_same_bits, actual, jax.jit(there_and_back)(x))


@pytest.mark.parametrize("fused", [False, True])
def test_a_bias(fused, cuda):
    scheme, rng = Scheme("int8", axis=0), np.random.default_rng(0)
    codes, bias = rng.integers(-128, 128, (9, 256)), narrowed(rng.normal(size=(9, 1)))
    check(dequantize_case(codes, scheme, given_params(scheme, codes.shape), "float32", bias, fused))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float6_e2m3fn", "uint8"])
def test_every_code(name, cuda):
    scheme, codes = Scheme(name), np.arange(1 << reference.format_of(name).bits)
    check(dequantize_case(codes, scheme, reference.Params(np.float32([0.3])), "bfloat16"))


@pytest.mark.parametrize(
    ("scheme", "shape", "reason"),
    [
        (Scheme("int8", block_size=4), (16, 16), "no runs of a multiple of 8"),
        (Scheme("int8", block_size=32), (4, 40), "no equal runs"),
        (Scheme("int8", block_size=32), (40,), "last group is short"),
        (Scheme("int4"), (8, 3), "whole bytes"),
        (Scheme("int16"), (8, 8), "up to 8 bits"),
        (Scheme("int8", convention="tflite"), (8, 8), "nearest even"),
    ],
    ids=str,
)
@pytest.mark.every_case
def test_what_it_leaves_to_xla(scheme, shape, reason, cuda):
    with pytest.raises(NotImplementedError, match=reason):
        jq.quantize(np.ones(shape, np.float32), scheme)
