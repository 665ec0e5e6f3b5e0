"""A trellis in `quantize_model`: after a rotation, under each method and in a budget."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from jax import lax
from models import assert_close, floats

import jaxquant as jq

# Real weights have columns of many sizes, which one scale for a row cannot follow.
SIZES = np.exp2(floats(64, seed=2))
PARAMS = {"table": floats(96, 64), "layers": floats(2, 64, 64) * SIZES[None, :, None] / 16}
TOKENS = np.arange(96, dtype=np.int32)


def network(params, tokens):
    def layer(x, w):
        return x + jnp.tanh(x.cumsum(1) / 4 @ w), None

    return lax.scan(layer, params["table"][tokens], params["layers"])[0]


def quantize(params=PARAMS, **options):
    return jq.quantize_model(network, params, TOKENS, **options)


def relative_error(values, exact):
    return float(jnp.square(values - exact).sum() / jnp.square(exact).sum())


def error(small):
    return relative_error(
        jq.quantized(network, strict=True)(small, TOKENS), network(PARAMS, TOKENS)
    )


@pytest.fixture(scope="module")
def small():
    return quantize(weights="trellis3")


def test_uneven_weights_lose_about_what_gaussian_ones_do(small):
    w = PARAMS["layers"].swapaxes(1, 2)
    unrotated = jq.dequantize(jq.quantize(w, jq.Scheme("trellis3", axis=(0, 1))))
    assert relative_error(unrotated, w) > 0.06
    for name, q in small.items():
        assert "rotated" in repr(q)
        assert relative_error(jq.dequantize(q), PARAMS[name]) < 0.03


@pytest.mark.parametrize(("activations", "tolerance"), [(None, 1e-4), ("int8", 0.05)])
def test_products_and_lookups_stay_packed(small, activations, tolerance):
    run = jq.quantized(network, activations=activations, strict=True)
    assert_close(run(small, TOKENS), network(jq.dequantize_tree(small), TOKENS), tolerance)
    kernels = str(jq.explain(network, small, TOKENS, activations=activations))
    assert ("integer_matmul" in kernels) == bool(activations)


def test_a_rotation_without_activations_is_stored_but_not_exported(small, tmp_path):
    jq.save(path := tmp_path / "small", small)
    for stored in jq.load(path), pickle.loads(pickle.dumps(small)):
        jax.tree.map(assert_same_bits, stored, small)
    table = quantize(weights=["int8", "trellis2"], bits=12)["table"]
    assert table.scheme.format == "int8"
    for format in "gguf", "compressed-tensors":
        with pytest.raises(ValueError, match="rotation"):
            jq.save_checkpoint(tmp_path / format, {"w.weight": table}, format=format)


def test_it_can_be_traced_and_a_traced_nan_is_kept(small):
    traced = jax.jit(lambda params: quantize(params, weights="trellis3"))
    assert jax.tree.structure(traced(PARAMS)) == jax.tree.structure(small)
    broken = traced(PARAMS | {"table": jnp.asarray(PARAMS["table"]).at[5, 7].set(np.nan)})
    assert np.isnan(jq.dequantize(broken["table"])[5, 7])


@pytest.mark.parametrize("method", ["minmax", "gptq"])
def test_weights_beyond_the_reach_of_float16_scales_lose_no_more(method):
    x, options = floats(256, 64, seed=1), {"weights": "trellis3", "method": method}
    for size in 1e-7, 1e8:
        w = floats(64, 64) * np.float32(size)
        q = jq.quantize_model(lambda w, x: x @ w, w, x, data=[x], **options)
        assert relative_error(x @ q, x @ w) < 0.03


def test_experts_that_cannot_be_rotated_keep_their_outliers():
    def model(w, x):
        return lax.ragged_dot(x, w, jnp.array([100, 28], jnp.int32))

    w, x = PARAMS["layers"], floats(128, 64)
    ours, theirs = (jq.quantize_model(model, w, x, weights=s) for s in ("trellis4", "int4"))
    assert "rotated" not in repr(ours)
    assert relative_error(jq.dequantize(ours), w) < relative_error(jq.dequantize(theirs), w)


def test_a_shard_map_that_splits_inputs_is_warned_of():
    mesh, specs = jax.sharding.Mesh(jax.devices()[:2], "d"), (jax.P("d"), jax.P(None, "d"))
    model = jax.shard_map(
        lambda p, x: lax.psum(x @ p["w"], "d"), mesh=mesh, in_specs=specs, out_specs=jax.P()
    )
    params, x = {"w": floats(64, 64)}, floats(128, 64)
    with pytest.warns(UserWarning, match="'w' are not rotated"):
        small = jq.quantize_model(model, params, x, weights="trellis3")
    assert relative_error(jq.quantized(model, strict=True)(small, x), model(params, x)) < 0.03


def test_gptq_passes_errors_from_word_to_word():
    w, x = floats(48, 128), floats(1024, 8) @ floats(8, 128) + floats(1024, 128, seed=1) / 8
    q = jq.gptq(w, jq.Statistics(len(x), x.T @ x), "trellis2")
    errors = [relative_error(x @ own.T, x @ w.T) for own in (q, jq.quantize(w, q.scheme))]
    assert errors[0] < 0.5 * errors[1]
    with pytest.raises(ValueError, match="words of 32"):
        jq.gptq(w[:, :48], jq.Statistics(1, np.eye(48)), "trellis2")


@pytest.mark.sampled
@pytest.mark.parametrize("method", ["minmax", "mse", "gptq"])
def test_each_method_beats_scalar_codes_of_more_bits(method):
    options = {"method": method, "data": [(TOKENS,)] * 2}
    ours = quantize(weights={"layers": "trellis3"}, **options)
    theirs = quantize(weights={"layers": jq.Scheme("int3", axis=0)}, method="mse", data=[(TOKENS,)])
    assert error(ours) < 0.7 * error(theirs)


def test_a_small_budget_takes_a_trellis_and_counts_its_smoothing():
    small = quantize(weights=["trellis2", "trellis3", "q3_k"], bits=3.8)
    assert {q.scheme.format for q in small.values()} == {"trellis3"}
    tight = quantize(weights=["trellis2", "trellis3"], bits=3.6)
    assert 8 * sum(q.nbytes for q in tight.values()) <= 3.6 * sum(w.size for w in PARAMS.values())


def test_filters_are_not_rotated_and_narrow_weights_fall_back():
    def model(params, x):
        x = lax.conv_general_dilated(x, params["filters"], (1,), "SAME", None, None, numbers)
        return x @ params["narrow"]

    numbers, x = ("NWC", "WIO", "NWC"), floats(64, 8, 32)
    params = {"filters": floats(3, 32, 24), "narrow": floats(24, 8)}
    with pytest.warns(UserWarning, match="'narrow': int8"):
        small = jq.quantize_model(model, params, x, weights="trellis4", method="gptq", data=[x])
    assert small["filters"].scheme.format == "trellis4"
    assert relative_error(jq.quantized(model, strict=True)(small, x), model(params, x)) < 0.01
