"""`add_quantizers` with `activations=`, and from `QArray`s."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models import assert_close, floats

import jaxquant as jq

X, STATIC = floats(6, 64), jq.Scheme("int4", symmetric=False)
PICKS = np.int32([[0, 2], [1, 0]] * 3)


def layers(w, x):
    return lax.scan(lambda x, w: (x[:, ::-1] * 2, x @ w), x, w)[1]


def convolved(w, x):
    return lax.conv_general_dilated(x.reshape(2, 3, 64).mT, w, (1,), "SAME")


MODELS = {
    "stack": (layers, (2, 64, 8)),
    "left": (lambda w, x: w @ x.T, (8, 64)),
    "heads": (lambda w, x: jnp.einsum("bhd,hdo->bo", x.reshape(3, 4, 32), w), (4, 32, 8)),
    "filters": (convolved, (8, 64, 2)),
    "joined": (lambda w, x: x @ jnp.concatenate([w[0], w[1]], 1), (2, 64, 8)),
    "gathered": (
        lambda w, x: jnp.einsum("tki,tkio->to", x.reshape(6, 2, 32), w[PICKS]),
        (3, 32, 8),
    ),
    "ragged": (lambda w, x: lax.ragged_dot(x, w, jnp.array([2, 4])), (2, 64, 8)),
    "tied table": (lambda w, x: (w[PICKS[:, 0]] + x) @ w.T, (8, 64)),
}
ACTIVATIONS = {"int8": "int8", "rows": jq.Scheme("int4", axis=0), "static": STATIC}


@pytest.mark.sampled
@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("model", MODELS)
def test_a_trained_tree_deploys_as_it_trained(model, activations):
    fn, shape = MODELS[model]
    run, options = jq.quantized(fn), {"activations": ACTIVATIONS[activations]}

    @jax.jit
    def outputs(w, x):
        tree = jq.add_quantizers(fn, w, x, **options)
        slopes = jax.grad(lambda tree: run(jq.fake_quantize_tree(tree), x).std())(tree)
        tree = jax.tree.map(lambda leaf, slope: leaf - jnp.sign(slope) / 64, tree, slopes)
        fake, small = jq.fake_quantize_tree(tree), jq.merge_quantizers(tree)
        return run(fake, x), run(small, x), fn(jq.dequantize_tree(fake), x)

    trained, deployed, with_float_inputs = outputs(floats(*shape), X)
    assert_close(deployed, trained)
    assert not np.allclose(trained, with_float_inputs, atol=1e-3)


def bounds(tree):
    spec = jq.merge_quantizers(tree)._input
    return np.stack([spec.low.ravel(), spec.high.ravel()], 1)


def test_running_ranges_follow_each_layer_and_no_optimizer():
    tree = jq.add_quantizers(layers, floats(2, 64, 8), X, activations=STATIC, ranges="running")
    first = np.float32([[1], [2]]) * [X.min(), X.max()]
    np.testing.assert_array_equal(bounds(tree), first)
    update = jax.jit(lambda tree, x: jq.update_ranges(layers, tree, x, decay=0.75))
    tree = jax.tree.map(lambda leaf: 0.9 * leaf, update(update(tree, 5 * X), 0 * X))
    np.testing.assert_allclose(bounds(tree), 2 * first, rtol=1e-6)


def test_a_range_has_the_gradient_of_lsq():
    scheme, x = jq.Scheme("int4", narrow_range=True), np.abs(X)
    tree = jq.add_quantizers(jnp.inner, np.eye(64, dtype="f4"), x / 2, activations=scheme)
    ours = jax.grad(lambda t, x: jq.quantized(jnp.inner)(jq.fake_quantize_tree(t), x).sum(), (0, 1))
    x = np.where(np.abs(x - x.max() / 2) < x.max() / 20, 0, x)  # The two differ within half a step.
    lsq = jax.grad(
        lambda a, x: jq.fake_quantize(x, scheme, a * (np.abs(X).max() / 14)).sum(), (0, 1)
    )
    (slopes, by_x), (by_scale, expected) = jax.jit(ours)(tree, x), jax.jit(lsq)(1.0, x)
    assert_close((by_x, slopes.stretch[1] / 8), (expected, by_scale), 1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize("learn", ["scales", "rounding"])
@pytest.mark.parametrize(
    "weights", ["int8", "q4_k", "nvfp4", "nf4", jq.Scheme("uint4", block_size=32)], ids=str
)
def test_a_quantized_model_is_where_training_starts(weights, learn):
    def fn(params, x):
        return lax.map(lambda w: x @ w, params["w"]) @ params["head"]

    def clipping(w, _, scheme):
        return jq.quantize(w, scheme, jq.calibrate(0.8 * w, scheme))

    @jax.jit
    def both(params):
        options = {"weights": {"w": weights}, "activations": "mxfp8", "method": clipping}
        small = jq.quantize_model(fn, params, x, **options)
        return small, jq.merge_quantizers(jq.add_quantizers(fn, small, x, learn=learn))

    x = floats(2, 256)
    small, again = both({"w": floats(2, 256, 8), "head": floats(8, 8)})
    assert jax.tree.structure(again) == jax.tree.structure(small)
    assert_close(jq.dequantize_tree(again), jq.dequantize_tree(small), 0)


def test_ranges_are_taken_over_saved_and_loaded(tmp_path):
    small = jq.quantize_model(layers, floats(2, 64, 8), X, activations=STATIC, data=[(3 * X,)])
    tree = jq.add_quantizers(layers, small, X)
    jq.save(tmp_path / "tree", tree)
    other = {
        "weights": jq.Scheme("int8", axis=0, narrow_range=True),
        "activations": jq.Scheme("int8"),
    }
    like = jax.eval_shape(lambda w: jq.add_quantizers(layers, w, X, **other), floats(2, 64, 8))
    for stored in jq.load(tmp_path / "tree", like=like), pickle.loads(pickle.dumps(tree)):
        assert_close(jq.merge_quantizers(stored), small, 0)


def test_a_module_of_nnx_trains_with_running_ranges():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def call(model, x):
        return model(x)

    layer = nnx.Linear(64, 8, rngs=nnx.Rngs(0))
    tree = jq.add_quantizers(call, layer, X, activations=STATIC, ranges="running")
    tree = jq.update_ranges(call, tree, 2 * X, decay=0)
    run = nnx.jit(lambda tree: jq.quantized(call)(jq.fake_quantize_tree(tree), X))
    small = jq.merge_quantizers(tree)
    assert_close(run(tree), jq.quantized(call)(small, X))
    assert small.kernel.get_value()._input.high.item() == 2 * X.max()


def test_what_would_lose_the_activations_or_the_codes_is_refused():
    w = floats(64, 64)
    tree = jq.add_quantizers(jnp.inner, w, X, activations="int8", learn=None)
    with pytest.raises(TypeError, match=r"quantized\(fn\)"):
        X @ jq.fake_quantize_tree(tree)
    with pytest.raises(ValueError, match="no static ranges"):
        jq.update_ranges(jnp.inner, tree, X)
    with pytest.raises(ValueError, match="another order"):
        jq.add_quantizers(jnp.inner, jq.quantize(w, "int8").permuted(np.arange(64)[::-1]), X)


def test_an_estimator_that_would_do_nothing_is_refused():
    tree = jq.add_quantizers(jnp.inner, floats(8, 64), X, learn="rounding")
    with pytest.raises(ValueError, match="no `estimator`"):
        jq.fake_quantize_tree(tree, estimator=lambda v, inside: v)
