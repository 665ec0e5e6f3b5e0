"""Flax NNX models run on quantized weights."""

import jax
import numpy as np
import pytest
from test_frameworks import X, assert_same_tree

import jaxquant as jq

# Flax uses private parts of JAX, and so may not import beside the newest one.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


def nnx_mlp(seed=0):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(
        nnx.Linear(32, 32, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.5, deterministic=True, rngs=rngs),
        nnx.Linear(32, 32, rngs=rngs),
    )


def test_nnx_mlp(backend):
    model = jq.quantize_tree(nnx_mlp(), {"*/kernel": jq.Scheme("int4", axis=0, block_size=32)})
    expected = jq.dequantize_tree(model)(X)
    for _, layer in nnx.iter_graph(model):
        if isinstance(layer, nnx.Linear):
            assert isinstance(layer.kernel.get_value(), jq.QArray)
            layer.promote_dtype = lambda arrays, **_: arrays
            layer.dot_general = jq.dot_general
    np.testing.assert_allclose(nnx.jit(lambda model: model(X))(model), expected, atol=1e-5)


def test_nnx_state_has_the_paths_of_its_module():
    model, rules = nnx_mlp(), {"layers/3/kernel": "int8"}
    graph, state = nnx.split(model)
    merged = nnx.merge(graph, jq.quantize_tree(state, rules))
    assert_same_tree(nnx.state(merged), nnx.state(jq.quantize_tree(model, rules)))
    assert isinstance(merged.layers[3].kernel.get_value(), jq.QArray)
    assert isinstance(model.layers[3].kernel.get_value(), jax.Array)


@pytest.mark.parametrize("part", [lambda model: model, nnx.state], ids=["module", "state"])
def test_a_quantized_model_loads_into_its_float_twin(part, tmp_path):
    model = jq.quantize_tree(part(nnx_mlp(0)), "int8")
    jq.save(tmp_path / "model", model)
    loaded = jq.load(tmp_path / "model", like=part(nnx_mlp(1)))
    # Each layer has initializers of its own in its static half.
    assert_same_tree(nnx.state(loaded), nnx.state(model))


def twice(seed=0):
    layer = nnx.Linear(32, 32, rngs=nnx.Rngs(seed))
    return nnx.Sequential(layer, nnx.relu, layer)


def test_a_layer_used_twice_stays_one_layer(tmp_path):
    model = twice()
    small = jq.quantize_tree(model, "int8")
    jq.save(tmp_path / "model", small)
    loaded = jq.load(tmp_path / "model", like=nnx.eval_shape(twice))
    for result in small, loaded, jq.dequantize_tree(loaded):
        assert result.layers[0] is result.layers[2] is not model.layers[0]
    assert_same_tree(nnx.state(loaded), nnx.state(small))


def test_a_parameter_of_two_layers_stays_one_parameter():
    model = nnx_mlp()
    model.layers[3].kernel = model.layers[0].kernel
    first, *_, last = jq.quantize_tree(model, "int8").layers
    assert first.kernel is last.kernel
    assert first.bias is not last.bias


def test_equal_copies_in_a_file_fill_one_layer(tmp_path):
    # As release 0.1.0 saved it.
    jq.save(tmp_path / "model", jax.tree.map(np.array, jq.quantize_tree(twice(), "int8")))
    loaded = jq.load(tmp_path / "model", like=twice(1))
    assert loaded.layers[0] is loaded.layers[2]


def test_different_values_untie_a_layer_with_a_warning(tmp_path):
    message = "'layers/0/kernel' and 'layers/2/kernel' were tied"
    with pytest.warns(UserWarning, match=message):
        small = jq.quantize_tree(twice(), {"layers/0/kernel": "int8"})
    jq.save(tmp_path / "model", small)
    with pytest.warns(UserWarning, match=message):
        loaded = jq.load(tmp_path / "model", like=twice(1))
    assert isinstance(loaded.layers[0].kernel.get_value(), jq.QArray)
    assert isinstance(loaded.layers[2].kernel.get_value(), jax.Array)
