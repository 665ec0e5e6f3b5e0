"""Padding does not count, whatever it holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models import assert_close, floats

import jaxquant as jq

PARAMS = {"layers": floats(2, 16, 16) / 4, "filter": floats(1, 16, 16) / 4, "head": floats(16, 16)}
X, MASK = floats(2, 24, 16), np.arange(24) < np.array([[24], [10]])
INT4 = jq.Scheme("int4", block_size=16)


def model(params, x):
    x = lax.scan(lambda x, w: (x + x @ w, None), x, params["layers"])[0]
    x = lax.conv_general_dilated(
        x, params["filter"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC")
    )
    return x.reshape(-1, 16) @ params["head"]


def padded(fill, mask=MASK):
    return jq.Masked((np.where(MASK[..., None], X, np.float32(fill)),), mask)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        {"method": "mse"},
        {"method": "distill"},
        {"activations": jq.Scheme("int8")},
        {"weights": [INT4, "int8"], "bits": 8.5},
    ],
    ids=["mse", "distill", "ranges", "bits"],
)
def test_padding_changes_no_result(options):
    def quantize(fill):
        data = [padded(fill)] * 2
        return jq.quantize_model(model, PARAMS, X, data=data, **{"weights": INT4} | options)

    assert_close(quantize(1e4 * np.eye(16)[3]), quantize(0), 0)


@pytest.mark.parametrize("loss", ["kl", "mse"])
def test_a_comparison_is_that_of_the_real_tokens(loss):
    small = jax.jit(lambda params: jq.quantize_model(model, params, X, weights=INT4))(PARAMS)
    masked, real = (
        jq.compare(model, PARAMS, small, [batch], loss=loss)
        for batch in (padded(99), X[MASK][None])
    )
    assert masked.loss == pytest.approx(real.loss, 1e-4)
    assert masked.agreement == pytest.approx(real.agreement)
    for ours, expected in zip(masked.records, real.records, strict=True):
        for name in "loss", "input_peak":
            assert ours[name] == pytest.approx(expected[name], 1e-3)


def test_a_mask_that_cannot_serve_is_not_ignored():
    w, x = PARAMS["head"], X[0]
    with pytest.warns(UserWarning, match="padding counts"):
        jq.compare(lambda w, x: x @ w, w, 2 * w, [jq.Masked(x, MASK[0, :5])])
    with pytest.raises(ValueError, match="nothing but padding"):
        jq.compare(lambda w, x: x @ w, w, 2 * w, [jq.Masked(x, ~MASK[0])])
    with pytest.raises(TypeError, match="booleans or integers"):
        jq.Masked(x, jnp.ones(24))
