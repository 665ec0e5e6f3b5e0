"""`explain`."""

import jax
import jax.numpy as jnp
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


def test_large_arrays_that_stayed_floats_are_named():
    params = {"w": W, "masked": floats(64, 64)}
    text = repr(jq.explain(lambda p, x: x @ p["w"] @ (p["masked"] * 2), params, X))
    assert text.endswith("The largest is 'masked'.")
