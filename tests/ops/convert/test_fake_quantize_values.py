"""`fake_quantize` gives `dequantize(quantize(x))`, except that NaN stays NaN."""

from functools import cache

import numpy as np
import pytest
import reference
from bits import assert_same_bits
from value_checks import check, fake_quantize_case
from value_samples import CUSTOM_FLOATS, given_params, near_ties, weights

import jaxquant as jq
from jaxquant import Scheme

pytestmark = pytest.mark.conformance

SHAPE = (21, 135)


@cache
def cases(scheme, dtype, rounding):
    params = given_params(scheme, SHAPE)
    return (
        fake_quantize_case(near_ties(scheme, SHAPE, params, dtype), scheme, params, rounding),
        fake_quantize_case(weights(scheme, SHAPE, dtype), scheme, rounding=rounding),
    )


@pytest.mark.parametrize(
    ("scheme", "dtype", "rounding"),
    [
        (Scheme("int8"), "float32", None),
        (Scheme("uint8", axis=0, convention="fbgemm"), "float16", None),
        (Scheme("int16", axis=1, convention="torch", narrow_range=True), "bfloat16", "ceil"),
        (Scheme("int32", axis=0), "float32", "floor"),
        (Scheme("uint3", axis=0, block_size=8, scale_dtype="float16"), "float32", "stochastic"),
        (Scheme("float8_e4m3fnuz", axis=0), "float32", "to_odd"),
        (Scheme(CUSTOM_FLOATS[0], block_size=(4, 16)), "float32", None),
        (Scheme("mxfp6_e2m3"), "bfloat16", "stochastic"),
        (Scheme("nvfp4"), "float32", None),
        (Scheme("nf4"), "float16", None),
    ],
    ids=str,
)
def test_values(scheme, dtype, rounding, backend):
    check(*cases(scheme, dtype, rounding))


def test_learned_parameters_deploy_as_they_trained(backend):
    scheme = Scheme("uint4", axis=0, scale_dtype="bfloat16")
    rng = np.random.default_rng(0)
    learned = jq.QParams(*np.float32([rng.uniform(0.1, 1, 21), rng.uniform(-2, 18, 21)]))
    x = np.float32(rng.standard_normal(SHAPE))
    trained = jq.fake_quantize(x, scheme, learned)

    scale = reference.stored_scale(learned.scale, "bfloat16")[:, None]
    params = reference.Params(scale, np.clip(np.rint(learned.zero_point), 0, 15)[:, None])
    assert_same_bits(trained, reference.fake_quantize(x, scheme, params))
    assert_same_bits(trained, jq.dequantize(jq.quantize(x, scheme, learned)))
