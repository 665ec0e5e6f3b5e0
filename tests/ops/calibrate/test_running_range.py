"""`RunningRange`."""

import jax
import numpy as np
import pytest
from operations import X, assert_same_tree

import jaxquant as jq


@pytest.mark.parametrize("scheme", [jq.Scheme("uint8"), jq.Scheme("int4", axis=1)], ids=str)
def test_the_extremes_of_batches_equal_those_of_all_data(scheme):
    start = jq.RunningRange.start(scheme, (1, 64))
    seen, _ = jax.lax.scan(lambda seen, x: (seen.update(x), None), start, X)
    assert_same_tree(seen.params, jq.calibrate(X.reshape(-1, 64), scheme))


def test_a_moving_average_starts_at_the_first_finite_batch():
    seen = jq.RunningRange.start("int8", (2,), decay=0.75)
    assert seen.params.scale.tolist() == [1]
    for batch in [-np.inf, np.nan], [-4.0, 8.0], [np.inf, np.nan], [0.0, 16.0]:
        seen = seen.update(batch)
    assert (seen.low.tolist(), seen.high.tolist()) == ([-3], [10])


def test_subnormal_extremes_are_kept():
    seen = jq.RunningRange.start("int8", (1,)).update([1e-40]).update([2e-40]).update([1e-41])
    assert_same_tree((seen.low, seen.high), (np.float32([1e-41]), np.float32([2e-40])))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("decay", [0.9, 1 / 3])
def test_a_moving_average_rounds_each_step(decay, transform):
    rng, largest = np.random.default_rng(0), np.finfo(np.float32).max
    batches = np.float32(rng.standard_normal((3, 512)) * 2 ** rng.uniform(-140, 20, 512))
    batches[:, :2] = largest, -largest

    def average(batches):
        seen = jq.RunningRange.start(jq.Scheme("int8", axis=0), (512,), decay=decay)
        for batch in batches:
            seen = seen.update(batch)
        return seen.low, seen.high

    expected = batches[0]
    for batch in batches[1:]:
        with np.errstate(over="ignore"):
            expected = np.float32(decay) * expected + np.float32(1 - decay) * batch
        expected = np.clip(expected, -largest, largest)
    assert_same_tree(transform(average)(batches), (expected, expected))
