"""Rules that name one layer of a stack."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models import assert_close, assert_runs_as_on_floats, floats

import jaxquant as jq

PARAMS, X = {"up": floats(3, 32, 32) / 6}, floats(48, 32)


def scanned(params, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["up"])[0]


def sharded(params, x):
    mesh, specs = jax.sharding.Mesh(jax.devices()[:2], "d"), (jax.P(), jax.P("d"))
    return jax.shard_map(scanned, mesh=mesh, in_specs=specs, out_specs=jax.P("d"))(params, x)


def convolved(params, x):
    def layer(w):
        return lax.conv_general_dilated(x.T[None], w[..., None], (1,), "SAME")

    return lax.map(layer, params["up"])


MODELS = {
    "scanned": scanned,
    "sharded": sharded,
    "siblings": lambda p, x: p["up"][0].T @ x.T + p["up"][1].T @ x.T,
    "convolved": convolved,
    "gathered": lambda p, x: jnp.einsum("ti,tio->to", x, p["up"][np.arange(48) % 3]),
    "ragged": lambda p, x: lax.ragged_dot(x, p["up"], jnp.array([8, 30, 10])),
}
CASES = [(model, "int4") for model in MODELS]
CASES += [("scanned", scheme) for scheme in ("mxfp4", "nvfp4", "q4_k", "iq4_nl", "uint4")]


def quantize(fn=scanned, scheme="int4", rule="up[1]", **options):
    return jq.quantize_model(fn, PARAMS, X, weights={rule: None, "*": scheme}, **options)


@pytest.mark.sampled
@pytest.mark.parametrize(("model", "scheme"), CASES)
def test_only_that_layer_stays_float(model, scheme):
    fn = MODELS[model]
    small, whole = quantize(fn, scheme), jq.quantize_model(fn, PARAMS, X, weights=scheme)
    expected = jq.dequantize(whole["up"]).at[1].set(PARAMS["up"][1])
    assert_close(jq.dequantize_tree(small)["up"], expected, 0)
    assert_runs_as_on_floats(fn, small, X)


def test_compare_and_files_know_of_it(tmp_path):
    small = quantize(rule="u*[2]", activations="int8")
    records = jq.compare(scanned, PARAMS, small, [X]).records
    assert [(r["layer"], r["bits_per_value"], r["loss"] == 0) for r in records] == [
        ("up[0]", 4.5, False),
        ("up[1]", 4.5, False),
        ("up[2]", 36.5, True),
    ]
    jq.save(path := tmp_path / "small", small)
    for stored in jq.load(path), jq.load(path, like=PARAMS), pickle.loads(pickle.dumps(small)):
        assert_close(stored, small, 0)


def test_a_method_sees_the_float_layer_and_a_budget_counts_it():
    drifts = []

    def nearest(weight, statistics, scheme):
        drifts.append(bool(statistics.drift.any()))
        return jq.quantize(weight, scheme)

    quantize(rule="up[0]", method=nearest, data=[X])
    assert drifts == [False, False, True]
    least = 8 * quantize()["up"].nbytes / PARAMS["up"].size
    with pytest.raises(ValueError, match=f"take {np.ceil(100 * least) / 100} bits"):
        quantize(scheme=["int4", "int8"], bits=8)


def test_a_glob_keeps_its_meaning_and_wrong_rules_are_refused():
    params = {"w": PARAMS["up"], "w1": PARAMS["up"][0]}
    rules = {"w[1]": None, "*": "int8"}
    small = jq.quantize_model(lambda p, x: x @ p["w1"] @ p["w"], params, X, weights=rules)
    assert (type(small["w"]), small["w1"] is params["w1"]) == (jq.QArray, True)
    with pytest.raises(ValueError, match=r"no layer of 'up'.*\(3,\)"):
        quantize(rule="up[3]")
    with pytest.raises(ValueError, match="only be None"):
        jq.quantize_model(scanned, PARAMS, X, weights={"up[1]": "int8", "*": "int4"})
    with pytest.raises(ValueError, match="float layers"):
        options = {"weights": {"up[1]": None, "*": "q8_0"}, "target": "gguf"}
        jq.quantize_model(lambda p, x: lax.map(lambda w: x @ w.T, p["up"]), PARAMS, X, **options)
    with pytest.raises(ValueError, match="float layers"):
        jq.add_adapters(quantize(), 2, jax.random.key(0))
    with pytest.raises(ValueError, match="cannot take a quantizer"):
        jq.add_quantizers(scanned, quantize(), X)
    with pytest.raises(ValueError, match="Only `weights` of `quantize_model`"):
        jq.add_quantizers(scanned, PARAMS, X, weights={"up[1]": None, "*": "int4"})


def test_explain_counts_the_float_layers():
    (record,) = jq.explain(scanned, quantize(), X).records
    assert record["bits_per_value"] == pytest.approx(4.5 + 32 / 3, 1e-3)
