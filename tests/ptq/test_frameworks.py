"""Models of other libraries run on quantized weights, unchanged."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxquant as jq

RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 32), np.float32)


def assert_same_tree(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a is b or (a.dtype == b.dtype and bool((a == b).all()))


def equinox_mlp(seed=0):
    return eqx.nn.MLP(32, 32, width_size=32, depth=1, key=jax.random.key(seed))


def test_equinox_mlp(backend):
    model = jq.quantize_tree(equinox_mlp(), {"layers/*/weight": jq.Scheme("int4", block_size=32)})
    assert [type(layer.weight) for layer in model.layers] == [jq.QArray] * 2
    run = eqx.filter_jit(lambda model: jax.vmap(model)(X))
    np.testing.assert_allclose(run(model), run(jq.dequantize_tree(model)), atol=1e-5)


def test_equinox_embedding():
    table = jq.quantize_tree(eqx.nn.Embedding(weight=jnp.asarray(X)), jq.Scheme("int8", axis=0))
    rows = jq.dequantize(jax.vmap(table)(jnp.array([2, 0])))
    np.testing.assert_array_equal(rows, np.asarray(jq.dequantize(table.weight))[[2, 0]])


def test_stacked_layers_run_under_scan(backend):
    layers = {
        "w": RNG.standard_normal((3, 32, 32), np.float32) / 6,
        "b": RNG.standard_normal((3, 32), np.float32),
    }
    stack = jq.quantize_tree(layers, jq.Scheme("int4", axis=0, block_size=32, batch_dims=1))
    y, _ = jax.lax.scan(lambda x, layer: (x @ layer["w"] + layer["b"][None], None), X, stack)
    expected = X
    for w, b in zip(np.asarray(jq.dequantize(stack["w"])), layers["b"], strict=True):
        expected = expected @ w + b
    np.testing.assert_allclose(y, expected, atol=1e-5)


def test_a_quantized_model_loads_into_its_float_twin(tmp_path):
    model = jq.quantize_tree(equinox_mlp(0), "int8")
    jq.save(tmp_path / "model", model)
    assert_same_tree(jq.load(tmp_path / "model", like=equinox_mlp(1)), model)


def test_optimizer_state_loads_into_its_shapes(tmp_path):
    params = {"scales": jq.QParams(jnp.ones(3), jnp.ones(3))}
    optimizer = optax.sgd(0.1, momentum=0.9)
    _, state = jax.jit(optimizer.update)(params, optimizer.init(params))
    jq.save(tmp_path / "state", state)
    assert_same_tree(
        jq.load(tmp_path / "state", like=jax.eval_shape(optimizer.init, params)), state
    )


@pytest.fixture(scope="module")
def checkpoint():
    return {
        "ragged": jq.quantize(X[:, :31], jq.Scheme("uint4", block_size=8)).T,
        "mx": jq.quantize(X, "mxfp4"),
        "two_levels": jq.quantize(X, "nvfp4"),
        "table": jq.quantize(X, jq.Codebook([-1, 0, 1])),
    }


def test_qarrays_survive_pickle(checkpoint):
    assert_same_tree(pickle.loads(pickle.dumps(checkpoint)), checkpoint)


def test_qarrays_survive_orbax(checkpoint, tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", checkpoint)
        checkpointer.wait_until_finished()
        blank = jax.tree.map(jnp.ones_like, checkpoint)
        assert_same_tree(checkpointer.restore(tmp_path / "step", blank), checkpoint)
