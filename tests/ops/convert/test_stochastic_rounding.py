"""Stochastic rounding is exact given `jax.random.bits`, and unbiased."""

import jax
import numpy as np
import pytest
import reference
from bits import assert_same_bits
from value_checks import Case, check, stored
from value_samples import weights

import jaxquant as jq

pytestmark = pytest.mark.conformance


@pytest.mark.parametrize(
    ("make_key", "partitionable"),
    [
        (jax.random.key, True),
        (jax.random.PRNGKey, True),
        (jax.random.key, False),
        (lambda seed: jax.random.key(seed, impl="rbg"), True),
    ],
    ids=["typed", "legacy", "not partitionable", "rbg"],
)
@pytest.mark.sampled
def test_the_bits_are_those_of_jax_random(make_key, partitionable, backend):
    scheme = jq.Scheme("int4", axis=1, block_size=4)
    x = weights(scheme, (3, 10, 37))

    def function(x, key):
        options = {"rounding": "stochastic", "key": key}
        return jq.cast(x, "bfloat16", **options), jq.quantize(x, scheme, **options).data

    with jax.threefry_partitionable(partitionable):
        key = jax.random.fold_in(make_key(3), 1)
        random = np.asarray(jax.random.bits(key, x.shape, np.uint32))
        codes = reference.quantize(x, scheme, reference.calibrate(x, scheme), "stochastic", random)
        expected = reference.cast(x, "bfloat16", "stochastic", None, random), stored(codes, scheme)
        check(Case("", function, (x, key), expected))


@pytest.mark.parametrize(("target", "step"), [("int8", 1), ("float8_e4m3fn", 2**-9)])
def test_all_32_bits_decide(target, step, backend):
    """Under the first step, float32 can hit a threshold exactly, or miss it in the last bit."""
    key = jax.random.key(0)
    threshold = 2**32 - np.int64(jax.random.bits(key, (2**16,), np.uint32))
    exact = threshold < 2**24
    assert exact.sum() > 100
    for shortfall, expected in (0, step), (1, 0):
        x = np.float32((threshold - shortfall) * 2.0**-32 * step)
        y = np.asarray(jq.cast(x, target, rounding="stochastic", key=key))
        assert np.all(y[exact].astype(np.float64) == expected)


@pytest.mark.parametrize(
    ("target", "below", "above"),
    [("int8", -3, -2), ("bfloat16", 1, 1 + 2**-7), ("float4_e2m1fn", 0, 0.5)],
)
def test_it_is_unbiased(target, below, above, backend):
    count, shares = 2**15, np.array([0, 1 / 256, 0.125, 0.5, 0.8125, 1])
    x = np.repeat(np.float32(below + shares * (above - below))[:, None], count, axis=1)
    y = np.float64(np.asarray(jq.cast(x, target, rounding="stochastic", key=jax.random.key(1))))
    assert np.isin(y, [below, above]).all()
    deviation = np.sqrt(shares * (1 - shares) / count)
    assert np.all(np.abs((y == above).mean(axis=1) - shares) <= 4 * deviation)


def test_a_0d_array_takes_the_first_bits(backend):
    for seed in range(8):
        key = jax.random.key(seed)
        up = int(jax.random.bits(key, (), np.uint32)) >= 2**31
        q = jq.quantize(2.5, "int4", 1.0, rounding="stochastic", key=key)
        assert_same_bits(q.data, np.uint8(2 + up))
