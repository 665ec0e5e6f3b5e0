"""`scale_rule="search"`."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import reference
from bits import assert_same_bits
from models import assert_close, floats

import jaxquant as jq

SEARCH = jq.Scheme("nvfp4", scale_rule="search")


def block_errors(x, scheme, method="minmax"):
    rounded = jax.jit(lambda x: jq.fake_quantize(x, scheme, jq.calibrate(x, scheme, method)))(x)
    return (np.float64(rounded - x) ** 2).reshape(-1, 16).sum(1)


@pytest.mark.conformance
@pytest.mark.parametrize(
    ("groups", "dtype"),
    [
        ({}, "float32"),
        ({"axis": 0}, "bfloat16"),
        ({"axis": (0, 1), "block_size": (128, 128)}, "float32"),
    ],
    ids=str,
)
def test_the_scales_are_those_of_the_reference(groups, dtype, either_backend):
    # The last blocks are short, and the smallest lie under the range of e4m3.
    x = (floats(130, 150) * np.exp2(np.linspace(-18, 0, 150))).astype(dtype)
    x[-1, -3:] = np.inf, -np.inf, np.nan
    scheme = replace(SEARCH, **groups)
    expected, q = reference.calibrate(x, scheme), jq.quantize(x, scheme)
    assert_same_bits(np.float32(q.scale), expected.scale)
    assert_same_bits(q.tensor_scale, expected.tensor_scale)


def test_even_the_largest_block_may_be_scaled_to_four():
    x = np.float32([1344] + [0] * 15 + [1280, 960, 640, 480] * 4)
    assert jq.quantize(x, SEARCH).scale.tolist() == [224, 320]
    assert jq.fake_quantize(x, SEARCH).tolist() == x.tolist()


def test_it_lies_between_the_default_rule_and_the_mse_method():
    x = floats(128, 128)
    usual, own, best = (block_errors(x, *way) for way in (["nvfp4"], [SEARCH], [SEARCH, "mse"]))
    assert own.sum() < 0.75 * usual.sum()
    assert np.all(own < 1.02 * usual) and np.all(best < 1.001 * own)


def test_it_is_saved_for_weights_and_for_their_inputs(tmp_path):
    w, x = floats(16, 64), floats(4, 64)
    jq.save(tmp_path / "w", {"w": jq.quantize_model(jax.numpy.inner, w, x, recipe="nvfp4")})
    loaded = jq.load(tmp_path / "w")["w"]
    assert loaded.scheme.scale_rule == "search"
    w, rounded = (
        reference.fake_quantize(a, SEARCH, reference.calibrate(a, SEARCH)) for a in (w, x)
    )
    assert_same_bits(jq.dequantize(loaded), w)
    assert_close(x @ loaded.T, rounded @ w.T)


def test_a_row_that_is_not_finite_gives_nan():
    x = floats(3, 32)
    x[1, 20] = np.inf
    y = jq.matmul(x, jq.quantize(floats(32, 8), replace(SEARCH, axis=0)), activations=SEARCH)
    assert np.isnan(y).tolist() == [[False] * 8, [True] * 8, [False] * 8]


def test_what_it_cannot_search_is_refused():
    with pytest.raises(ValueError, match="up to 16384 values"):
        jq.quantize(floats(4, 4), replace(SEARCH, axis=(0, 1), block_size=(128, 256)))
    with pytest.raises(ValueError, match="has no use"):
        jq.RunningRange.start(SEARCH, (4, 32))
