"""Learned quantizers in Flax and Equinox models, trained in each framework's own way."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from bits import assert_same_bits

import jaxquant as jq

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(4, 16)).astype(np.float32)


def call(model, x):
    return model(x)


def assert_deploys(tree):
    deployed = jq.dequantize_tree(jq.merge_quantizers(tree))
    jax.tree.map(assert_same_bits, deployed, jq.fake_quantize_tree(tree))


def test_linen():
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)
    layer = nn.Dense(16, kernel_init=nn.with_partitioning(lambda *_: X.T @ X, (None, None)))
    tree = jq.add_quantizers(layer.apply, layer.init(KEY, X), X)
    gradient = jax.jit(jax.grad(lambda tree: layer.apply(jq.fake_quantize_tree(tree), X).sum()))
    assert np.all(gradient(tree)["params"]["kernel"].value.stretch)
    assert isinstance(
        jax.eval_shape(jq.merge_quantizers, tree)["params"]["kernel"].value, jq.QArray
    )
    with pytest.raises(TypeError, match="fake_quantize_tree"):
        layer.apply(tree, X)


def test_equinox():
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    model = eqx.nn.Sequential([eqx.nn.Linear(16, 16, key=KEY), eqx.nn.Lambda(jnp.tanh)])
    tree = jq.add_quantizers(call, model, X[0], learn=None)
    gradient = eqx.filter_jit(eqx.filter_grad(lambda tree: jq.fake_quantize_tree(tree)(X[0]).sum()))
    trained = eqx.apply_updates(tree, gradient(tree))
    assert np.any(trained[0].weight.weight != tree[0].weight.weight)
    assert_deploys(trained[0])


def test_nnx_keeps_its_ties_and_its_statistics():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    first, second = (nnx.Linear(16, 16, rngs=nnx.Rngs(0)) for _ in range(2))
    second.kernel = first.kernel
    model = nnx.Sequential(first, nnx.BatchNorm(16, rngs=nnx.Rngs(0)), first, second)
    tree = jq.add_quantizers(call, model, X)
    optimizer = nnx.Optimizer(tree, optax.adamw(0.01), wrt=nnx.Param)

    @nnx.jit
    def step(tree, optimizer):
        loss = nnx.value_and_grad(lambda tree: jnp.mean(jq.fake_quantize_tree(tree)(X) ** 2))
        value, gradient = loss(tree)
        with jax.numpy_dtype_promotion("standard"):  # Adam needs it.
            optimizer.update(tree, gradient)
        return value

    losses = [step(tree, optimizer) for _ in range(3)]
    assert losses[2] < losses[0]
    assert np.all(tree.layers[1].mean[...]) and not np.any(model.layers[1].mean[...])
    merged = jq.merge_quantizers(tree)
    assert merged.layers[0] is merged.layers[2]
    assert merged.layers[0].kernel is merged.layers[3].kernel
    assert merged.layers[0].bias is not tree.layers[0].bias
    assert isinstance(merged.layers[0].kernel.get_value(), jq.QArray)
    assert_deploys(tree)
