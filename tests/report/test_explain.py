"""`explain`."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from models import floats

import jaxquant as jq

W, X = jq.quantize(floats(64, 64), "mxfp4"), floats(2, 64)


def layers(params, x):
    for layer in params["layers"]:
        x = x @ layer["w"].T
    return x + params["table"][jnp.arange(2)], params["table"].sum()


PARAMS = {"layers": [{"w": W}] * 3, "table": jq.quantize(floats(4, 64), "int8")}


def test_each_use_has_a_record(either_backend):
    *products, lookup, total = jq.explain(layers, PARAMS, X, activations="int8").records
    assert [record["path"] for record in products] == [f"layers/{i}/w" for i in range(3)]
    # A build such as "avx512+vnni" adds its extension to the backend's name.
    assert products[0].pop("kernel").partition("+")[0] == f"integer_matmul on {either_backend}"
    assert products[0] == {
        "path": "layers/0/w",
        "shape": (64, 64),
        "bits_per_value": 4.25,
        "operation": "dot_general",
        "dequantized": False,
        "reason": None,
    }
    assert (lookup["operation"], lookup["kernel"], lookup["dequantized"]) == ("gather", None, False)
    assert (total["dequantized"], total["reason"]) == (True, "`reduce_sum` needs its values")


def test_the_table_has_one_row_for_like_layers():
    shapes = jax.eval_shape(lambda: (PARAMS, X))
    _, first, *others, note = repr(jq.explain(layers, *shapes)).splitlines()
    assert first.startswith("layers/*/w (3)  (64, 64)  dot_general  matmul on ")
    assert (len(others), note) == (2, "1 of 5 uses is dequantized.")


def test_paths_start_with_the_argument_if_several_hold_qarrays():
    records = jq.explain(lambda a, x, b: x @ a["w"] @ b, {"w": W}, X, W).records
    assert [record["path"] for record in records] == ["0/w", "2"]


def test_a_name_stays_text():
    explanation = jq.explain(lambda p: X @ p["<b>\x1b"], {"<b>\x1b": W})
    assert "&lt;b&gt;" in explanation._repr_html_()
    assert "\x1b" not in repr(explanation)


def test_a_float_model_has_nothing_to_explain():
    assert repr(jq.explain(jnp.dot, X, X.T)).endswith(
        "The function uses no QArray of its arguments."
    )


def test_each_float_matrix_has_its_reason():
    def model(x, p):
        x = (x + p["places"][:2]) @ p["w"] @ (p["scaled"] * 2) @ p["left"] + p["gain"][None]
        return x, p["cache"].at[0].set(1.0)

    names = "places", "scaled", "left", "cache", "unused"
    params = {name: floats(64, 64, seed=i) for i, name in enumerate(names)}
    params |= {"w": W, "gain": floats(64)}
    explanation = jq.explain(model, *jax.eval_shape(lambda: (X, params)))
    assert explanation.floats == {
        "cache": "it is written into, as a cache is",
        "left": "it is a weight, but was not quantized",
        "places": "no product or lookup takes it as a matrix",
        "scaled": "`mul` needs its values",
        "unused": "`fn` computes nothing with it on these arguments",
    }
    assert "floats: `mul` needs its values" in repr(explanation)


def test_the_float_matrices_of_a_partial_application_are_listed_too():
    fn = jax.tree_util.Partial(lambda p, x: x @ p["w"] @ p["v"], {"w": W, "v": floats(64, 8)})
    assert list(jq.explain(fn, X).floats.values()) == ["it is a weight, but was not quantized"]


def test_adapters_show_their_rank():
    params = {"a": W, "b": jq.quantize(floats(64, 64), "int8")}
    adapted = jq.add_adapters(params, {"a": 4}, jax.random.key(0))
    explanation = jq.explain(lambda p, x: x @ p["a"] @ p["b"], adapted, X)
    assert explanation.adapters == {"a": 4}
    assert repr(explanation).count("with an adapter of rank 4") == 1


def test_a_recipe_shows_its_formats_and_what_it_skips():
    def loss(p, x, noise):
        return (jnp.tanh(x @ p["a"]) @ p["b"] @ (p["c"] + noise) + p["d"]).sum()

    params = {name: floats(64, 64) for name in "abc"} | {"d": X}
    recipe = {"b": None, "*": jq.Recipe(weights="nvfp4", gradients="mxfp8_e5m2")}
    explanation = jq.explain(loss, params, X, floats(64, 64), recipe=recipe, argnums=0)
    (record,) = explanation.records
    assert record["path"] == "a"
    assert re.fullmatch(
        "weights .*nvfp4.*; activations floats; gradients .*e5m2.*", record["kernel"]
    )
    assert explanation.floats["b"] == "its rule asks for floats"
    assert explanation.floats["c"].startswith("at `dot_general`, since it is added to")
    assert explanation.floats["d"] == "no product takes it as a matrix"


@pytest.mark.parametrize("options", [{"recipe": "fp8", "activations": "int8"}, {"argnums": 0}])
def test_options_that_do_not_go_together_are_refused(options):
    with pytest.raises(ValueError, match="`recipe`"):
        jq.explain(jnp.dot, X, W, **options)


def test_qarrays_that_tracing_cannot_see_are_pointed_out():
    def closing_over(w):
        return lambda x: x @ w

    assert "closes over some" in repr(jq.explain(closing_over(W), X))
    held = jq.explain(lambda model, x: x @ model.w, SimpleNamespace(w=W), X)
    assert "A SimpleNamespace holds some, but is no pytree" in repr(held)


@pytest.mark.parametrize(
    ("module", "name", "advice"),
    [("keras.src.layers.layer", "Layer", "keras.quantize"), ("torch.nn", "Module", "torchax")],
)
def test_a_model_of_another_framework_is_told_what_to_do(module, name, advice):
    model = type("Net", (type(name, (), {"__module__": module, "__call__": abs}),), {})()
    with pytest.raises(TypeError, match=f"A Net is no pytree.*{advice}"):
        jq.explain(model, X)
    with pytest.raises(TypeError, match=advice):
        jq.quantize_model(model, X)
    with pytest.raises(TypeError, match=advice):
        jq.quantize_tree(model, "int8")
    with pytest.raises(TypeError, match=advice):
        jq.quantize_model(lambda model, x: model(x), model, X)
