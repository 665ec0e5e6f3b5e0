"""`quantize_model(recipe=)` computes the forward pass of `fake_quantized`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models import assert_close, floats

import jaxquant as jq

X, KEY = floats(6, 64), jax.random.key(0)
NAMED = jq.Recipe("nf4", "int8")


def convolved(w, x):
    return lax.conv_general_dilated(x[None], w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))


MODELS = {
    "stack": (lambda w, x: lax.map(lambda w: x @ w, w), (2, 64, 32)),
    "left": (lambda w, x: w @ x.T, (32, 64)),
    "heads": (lambda w, x: jnp.einsum("bhd,hdo->bo", x.reshape(3, 4, 32), w), (4, 32, 32)),
    "filters": (convolved, (2, 64, 32)),
    "cast": (lambda w, x: x @ jnp.float32(jnp.bfloat16(w)), (64, 32)),
    "bfloat16": (
        lambda w, x: jnp.dot(jnp.bfloat16(x), jnp.bfloat16(w), preferred_element_type="float32"),
        (64, 32),
    ),
    "split": (lambda w, x: x @ w[:, :32] - x @ w[:, 32:], (64, 64)),
    "experts": (lambda w, x: x.reshape(2, 3, 64) @ w, (2, 64, 32)),
    "ragged": (lambda w, x: lax.ragged_dot(x, w, jnp.array([2, 4])), (2, 64, 32)),
}
REFUSED = {
    ("split", "fp8"): "cut or joined",
    ("split", "nvfp4"): "cut or joined",
    ("experts", "fp8"): "other rows",
    ("ragged", "nvfp4"): "other rows",
}


def assert_deploys(fn, w, recipe, tolerance):
    @jax.jit
    def both(w, x):
        small = jq.quantize_model(fn, w, x, recipe=recipe)
        return jq.quantized(fn)(small, x), jq.fake_quantized(fn, recipe, key=KEY, argnums=0)(w, x)

    assert_close(*both(w, X), tolerance)


@pytest.mark.sampled
@pytest.mark.parametrize("recipe", ["int8", "fp8", "mxfp4", "nvfp4", NAMED], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_the_deployed_model_computes_what_was_trained(model, recipe):
    fn, shape = MODELS[model]
    if why := REFUSED.get((model, recipe)):
        with pytest.raises(ValueError, match=why):
            jq.quantize_model(fn, floats(*shape), X, recipe=recipe)
    else:
        # One of the two decodes a codebook to bfloat16.
        tolerance = 2**-8 if (model, recipe) == ("bfloat16", NAMED) else 1e-5
        assert_deploys(fn, floats(*shape), recipe, tolerance)


def language_model(params, tokens):
    return jnp.tanh(params["embed"][tokens] @ params["up"].T) @ params["head"].T


PARAMS = {name: floats(64, 64, seed=i) / 8 for i, name in enumerate(["embed", "up", "head"])}
TOKENS = np.arange(64)


def test_rules_hold_and_tables_stay_floats(tmp_path):
    recipe = jq.Recipe("q8_0", "int8", rules={"head": None})
    small = jq.quantize_model(language_model, PARAMS, TOKENS, recipe=recipe, target="gguf")
    assert [name for name in PARAMS if small[name] is not PARAMS[name]] == ["up"]
    jq.save(tmp_path / "small", small)
    deployed = jax.jit(jq.quantized(language_model))(jq.load(tmp_path / "small"), TOKENS)
    assert_close(deployed, jax.jit(jq.fake_quantized(language_model, recipe))(PARAMS, TOKENS))


def test_a_method_keeps_the_schemes_and_ranges_stay_dynamic():
    def quantize(**options):
        return jq.quantize_model(language_model, PARAMS, TOKENS, recipe="fp8", **options)

    fitted = quantize(method=lambda w, _, scheme: jq.quantize(w, scheme), data=[(TOKENS,)])
    assert_close(fitted, quantize(), 0)


TIED = PARAMS | {"head": PARAMS["embed"]}


def with_one_table(params, tokens, dtype="float32"):
    table = params["embed"].astype(dtype)
    rows = jnp.take(table, tokens.reshape(2, -1), 0)
    return jnp.einsum("btd,vd->btv", rows, table, preferred_element_type="float32")


TIED_MODELS = {
    "two paths": (language_model, TIED),
    "one path": (with_one_table, {"embed": PARAMS["embed"]}),
    "bfloat16": (partial(with_one_table, dtype="bfloat16"), {"embed": PARAMS["embed"]}),
}


@pytest.mark.sampled
@pytest.mark.parametrize("recipe", ["fp8", "nvfp4"])
@pytest.mark.parametrize("model", TIED_MODELS)
def test_a_tied_embedding_is_looked_up_as_floats(model, recipe, tmp_path):
    fn, params = TIED_MODELS[model]
    jq.save(tmp_path / "small", jq.quantize_model(fn, params, TOKENS, recipe=recipe))
    small = jq.load(tmp_path / "small")
    trained = jax.jit(jq.fake_quantized(fn, recipe, key=KEY))(params, TOKENS)
    assert_close(jax.jit(jq.quantized(fn, strict=True))(small, TOKENS), trained)
    np.testing.assert_array_equal(jq.dequantize_tree(small)["embed"], params["embed"])


def test_a_tied_embedding_with_a_quantizer_deploys_without_floats():
    tree = jq.add_quantizers(language_model, TIED, TOKENS, weights={"embed": "int8"})
    recipe = jq.Recipe.preset("mxfp8", rules={"embed": None, "head": None})
    trained = jax.jit(jq.fake_quantized(language_model, recipe))(
        jq.fake_quantize_tree(tree), TOKENS
    )
    small = jq.quantize_model(language_model, jq.merge_quantizers(tree), TOKENS, recipe="mxfp8")
    assert all(isinstance(w, jq.QArray) for w in small.values())
    assert_close(jax.jit(jq.quantized(language_model))(small, TOKENS), trained)


def test_compare_measures_a_tied_embedding():
    small = jq.quantize_model(language_model, TIED, TOKENS, recipe="nvfp4")
    comparison = jq.compare(language_model, TIED, small, [TOKENS], loss="mse")
    error = jq.quantized(language_model)(small, TOKENS) - language_model(TIED, TOKENS)
    assert comparison.loss == pytest.approx(float(jnp.square(error).mean()), 1e-3)
    assert {record["layer"] for record in comparison.records} == {"embed", "up"}


@pytest.mark.parametrize(
    ("fn", "params", "options", "why"),
    [
        (language_model, TIED, {"recipe": jq.Recipe("q8_0"), "target": "gguf"}, "its lookups"),
        (lambda p, t: jnp.float32(jnp.bfloat16(p["embed"])[t]) @ p["embed"].T, TIED, {}, "16 bits"),
        (lambda w, x: x @ (w / 2), X.T, {}, "arithmetic"),
        (lambda w, x: x @ w + w.sum(), X.T, {}, "`reduce_sum` needs its values"),
        (lambda w, x: x @ w @ w.T, floats(64, 64), {}, "other axes"),
        (jnp.inner, X, {"recipe": jq.Recipe(None, "int8")}, "stays float"),
        (jnp.inner, X, {"recipe": jq.Recipe("int8", hadamard={"forward": 8})}, "rotated"),
        (jnp.inner, X, {"recipe": jq.Recipe("int8", rounding={"weights": "stochastic"})}, "by 'st"),
        (jnp.inner, X, {"weights": "int8"}, "leave out"),
        (jnp.inner, X, {"recipe": jq.Recipe("q4_k"), "target": "gguf"}, "gguf cannot hold"),
    ],
)
def test_what_would_differ_is_refused(fn, params, options, why):
    with pytest.raises(ValueError, match=why):
        jq.quantize_model(
            fn, params, TOKENS if params is TIED else X, **{"recipe": "int8"} | options
        )
