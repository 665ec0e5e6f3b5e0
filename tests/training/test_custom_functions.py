"""A scale rule and a gradient estimator as functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models import assert_close, floats

import jaxquant as jq

W, X = floats(2, 32, 8), floats(4, 32)


def half(group):
    return jnp.abs(group).max() / 2


def halves(group):
    return group.min() / 2, group.max() / 2


def model(w, x):
    return lax.map(lambda w: x @ w, w)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("format", "options", "rule"),
    [
        ("int8", {}, half),
        ("int4", {"axis": 0, "batch_dims": 1}, half),
        ("uint4", {"block_size": (5, 3)}, halves),
        ("nvfp4", {}, half),
        ("mxfp4", {"axis": 1}, half),
        ("q4_k", {}, halves),
    ],
)
def test_half_the_range_is_that_of_half_the_values(format, options, rule):
    @jax.jit
    def both(w):
        scheme, custom = (jq.Scheme(format, **options, **x) for x in ({}, {"scale_rule": rule}))
        expected = jq.quantize(w, scheme, jq.calibrate(w / 2, scheme))
        return (jq.quantize(w, custom), jq.fake_quantize(w, custom)), (
            expected,
            jq.dequantize(expected),
        )

    assert_close(*both(W), 0)


def test_a_rule_sees_short_blocks_without_padding_or_infinities():
    scheme = jq.Scheme("int8", block_size=2, scale_rule=lambda group: 127 * group.mean())
    assert jq.calibrate([1, 3, np.inf, 8, 5], scheme).scale.tolist() == [2, 4, 5]
    with pytest.raises(ValueError, match="magnitude or a pair"):
        jq.quantize(X, jq.Scheme("int8", scale_rule=jnp.abs))


def test_a_rule_serves_a_whole_model_in_training_and_deployed(tmp_path):
    scheme = jq.Scheme("int4", block_size=16, scale_rule=half)

    @jax.jit
    def outputs(w, x):
        options, run = {"weights": scheme, "activations": scheme}, jq.quantized(model)
        return (
            jq.fake_quantize(x, scheme) @ jq.fake_quantize(w.mT, scheme).mT,
            run(jq.quantize_model(model, w, x, **options), x),
            run(jq.fake_quantize_tree(jq.add_quantizers(model, w, x, **options)), x),
            jq.fake_quantized(model, jq.Recipe(**options))(w, x),
        )

    expected, *others = outputs(W, X)
    assert_close(others, [expected] * 3)
    jq.save(tmp_path / "small", small := jq.quantize_model(model, W, X, weights=scheme))
    assert_close(jq.load(tmp_path / "small"), small, 0)
    with pytest.raises(TypeError, match="scale_rule=half"):
        jq.save(tmp_path / "small", jq.add_quantizers(model, W, X, weights=scheme, learn=None))
    with pytest.raises(TypeError, match="`resume` cannot tell"):
        jq.quantize_model(model, W, X, weights=scheme, resume=tmp_path / "progress")


@pytest.mark.sampled
@pytest.mark.parametrize("learn", ["scales", "codebook", None])
def test_an_estimator_gives_the_derivative_by_each_weight(learn):
    @jax.jit
    def slopes(w, factor):
        def total(tree):
            return jq.fake_quantize_tree(tree, estimator=lambda v, inside: factor * v).sum()

        scheme = jq.Scheme(jq.Codebook([-1, 0, 1]), axis=0)
        return jax.grad(total)(jq.add_quantizers(model, w, X, weights=scheme, learn=learn)).weight

    assert_close(slopes(W, 3.0), 3 * W / np.abs(W).max(1, keepdims=True))
