"""`compare` with a loss of one's own, and on trees that are being trained."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models import floats

import jaxquant as jq

PARAMS = {"embed": floats(16, 16), "layers": floats(2, 16, 16) / 4, "gain": 1 + floats(16) / 9}
PARAMS["head"] = PARAMS["embed"]
TOKENS, INT4 = np.arange(16), jq.Scheme("int4", block_size=16)


def model(params, tokens):
    x = lax.scan(lambda x, w: (x + x @ w, None), params["embed"][tokens], params["layers"])[0]
    return {"logits": (x * params["gain"][None]) @ params["head"].T, "tokens": tokens}


def absolute(exact, outputs):
    return jnp.abs(outputs["logits"] - exact["logits"]).mean()


def adapted():
    small = jq.quantize_model(model, PARAMS, TOKENS, weights=INT4)
    tree = jq.add_adapters(small, 2, jax.random.key(0), freeze_rest=True)
    tree = jax.tree.map(lambda factor: factor + 0.05, tree)
    return tree, tree


def with_quantizers():
    tree = jq.add_quantizers(model, PARAMS, TOKENS, weights=INT4, activations="int4", learn=None)
    return tree, jq.fake_quantize_tree(tree)


@pytest.mark.parametrize("make", [adapted, with_quantizers])
def test_a_tree_in_training_is_measured_by_any_loss(make):
    tree, to_run = make()
    found = jq.compare(model, PARAMS, tree, [(TOKENS,)], loss=absolute)
    expected = absolute(model(PARAMS, TOKENS), jax.jit(jq.quantized(model))(to_run, TOKENS))
    assert found.loss == pytest.approx(float(expected), 1e-4)
    assert abs(found.unexplained) < found.loss / 100
    assert (found.from_activations != 0) == (make is with_quantizers)
    bits = {record["layer"]: record["bits_per_value"] for record in found.records}
    assert bits["layers[1]"] == (14 if make is adapted else 6)
    assert "gain" not in bits


def test_a_function_must_give_a_scalar_and_serves_no_budget():
    with pytest.raises(TypeError, match="'kl', 'mse'"):
        jq.quantize_model(model, PARAMS, TOKENS, bits=5, loss=lambda exact, outputs: 0)
    plain = jq.quantize_model(model, PARAMS, TOKENS, weights={"layers": INT4})
    with pytest.raises(ValueError, match="must return a scalar"):
        jq.compare(model, PARAMS, plain, [TOKENS], loss=lambda exact, _: exact["logits"])
