"""`quantize_model(spread_outliers=True)`, and the rotated weights that it makes."""

import pickle
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from jax import lax
from models import floats

import jaxquant as jq

STATIC = jq.Scheme("int8", symmetric=False)
# Two inputs are 200 times as large as the rest, and their weights as much smaller.
GAINS = np.float32(np.where(np.arange(64) % 40 == 3, 200, 1))
PARAMS = {
    "table": floats(96, 64),
    "layers": floats(2, 64, 64) / 8 / GAINS[None, :, None],
    "heads": floats(2, 32, 64, seed=1) / 8 / GAINS.reshape(2, 32, 1),
}
TOKENS = np.arange(96, dtype=np.int32)


def network(params, tokens):
    def layer(x, w):
        return x + jnp.tanh((x * GAINS[None]) @ w), None

    x = lax.scan(layer, params["table"][tokens], params["layers"])[0]
    x = jnp.einsum("thw,hwo->to", (x * GAINS[None]).reshape(-1, 2, 32), params["heads"])
    return x @ params["table"].T


def quantize(fn=network, params=PARAMS, x=TOKENS, **options):
    options = {"activations": STATIC, "spread_outliers": True, "data": [(x,)], **options}
    return jq.quantize_model(fn, params, x, **options)


def error(small):
    exact, outputs = network(PARAMS, TOKENS), jq.quantized(network, strict=True)(small, TOKENS)
    return float(jnp.square(outputs - exact).sum() / jnp.square(exact).sum())


@pytest.fixture(scope="module")
def small():
    return quantize()


def test_a_static_range_then_serves_inputs_with_outliers(small):
    assert all("rotated" in repr(q) for q in small.values())
    assert error(small) < 1e-3
    assert error(quantize(spread_outliers=False)) > 5e-2


@pytest.mark.sampled
@pytest.mark.parametrize("method", ["mse", "gptq"])
def test_the_other_methods_work_in_the_rotated_moments_basis(method):
    options = {"weights": {"table": "int8", "*": "int3"}, "activations": "int8"}
    assert error(quantize(method=method, **options)) < 0.8 * error(quantize(**options))


def test_the_values_are_the_stored_ones_rotated_moments_back(small):
    q = small["layers"][1].T
    stored = np.array(q.data) * np.array(q.scale, float)
    hadamard = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6)
    expected = stored @ hadamard / 8 / np.array(q._input.smoothing)
    np.testing.assert_allclose(jq.dequantize(q), expected, atol=1e-6)
    np.testing.assert_allclose(jq.dequantize(q), PARAMS["layers"][1].T, atol=0.02)
    inside = jq.quantized(jnp.matmul)(q, floats(64))
    np.testing.assert_allclose(q @ floats(64), inside, atol=1e-5)
    np.testing.assert_allclose(inside, expected @ floats(64), atol=0.05)


def test_it_survives_a_file_a_pickle_and_an_export(small, tmp_path):
    jq.save(tmp_path / "small", small)
    exported = jax.export.export(jax.jit(lambda tree: tree))(small).serialize()
    called = jax.export.deserialize(exported).call(small)
    for copy in jq.load(tmp_path / "small"), pickle.loads(pickle.dumps(small)), called:
        jax.tree.map(assert_same_bits, copy, small)


@pytest.mark.parametrize(
    "operation",
    [
        lambda q, path: q[:, :32],
        lambda q, path: q.reshape(96, 2, 32),
        lambda q, path: q.codes,
        lambda q, path: q.permuted(np.arange(64)),
        lambda q, path: jq.save_checkpoint(path / "model.gguf", {"w": q}, format="gguf"),
        lambda q, path: jq.save_checkpoint(path, {"a.weight": q}, format="compressed-tensors"),
        lambda q, path: jq.to_matmul_nbits(q.T),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_would_lose_the_rotation_is_refused(small, operation, tmp_path):
    with pytest.raises(ValueError, match=r"and rotated|rotation"):
        operation(small["table"], tmp_path)


def test_weights_whose_inputs_cannot_be_rotated_moments_stay_plain():
    def model(params, x):
        x = lax.conv(x, params["filters"], (1,), "SAME").reshape(-1, 2, 32)
        x = jnp.einsum("tei,eio->teo", x, params["experts"]).reshape(-1, 64)
        return x[:, :32] @ params["cut"][:32] + x[:, 32:] @ params["cut"][32:] + x @ params["plain"]

    shapes = {"filters": (64, 64, 1), "experts": (2, 32, 32), "cut": (64, 8), "plain": (64, 8)}
    params, x = {name: floats(*shape) / 8 for name, shape in shapes.items()}, floats(8, 64, 1)
    with pytest.warns(UserWarning, match="saw no data"):
        small = quantize(model, params, x, activations="int8")
    assert [name for name, q in small.items() if "rotated" in repr(q)] == ["plain"]
    np.testing.assert_allclose(
        jq.quantized(model, strict=True)(small, x), model(params, x), atol=0.15
    )


@pytest.mark.parametrize(("bits", "formats"), [(10.6, ["int4", "int4"]), (10.7, ["int4", "int8"])])
def test_the_budget_counts_smoothing_and_ranges(bits, formats):
    params = {"a": floats(64, 8), "b": floats(64, 8, seed=1)}
    options = {"weights": ["int4", "int8"], "bits": bits}
    small = quantize(lambda p, x: x @ p["a"] * (x @ p["b"]), params, floats(9, 64), **options)
    assert sorted(q.scheme.format for q in small.values()) == formats
    assert 8 * sum(q.nbytes for q in small.values()) <= bits * 1024


def test_dead_inputs_and_zero_weights_stay_finite():
    w, x = floats(64, 8) * (TOKENS[:64, None] > 40), floats(9, 64) * (TOKENS[None, :64] < 50)
    with pytest.warns(UserWarning, match="always zero"):
        small = quantize(lambda w, x: x @ w, w, x)
    np.testing.assert_allclose(jq.dequantize(small), w, atol=0.1)


def times(w, x):
    return x @ w


def relative_error(fn, w, small, x):
    exact = fn(w, x)
    return float(jnp.linalg.norm(jq.quantized(fn)(small, x) - exact) / jnp.linalg.norm(exact))


def test_a_common_mean_does_not_become_an_outlier():
    w, x = floats(64, 8), np.abs(floats(96, 64))
    small = quantize(times, w, x, activations=jq.Scheme("int4", axis=0))
    assert relative_error(times, w, small, x) < 0.15


def test_a_nearly_dead_input_may_come_to_life():
    w, x = floats(64, 8), floats(96, 64)
    small = quantize(times, w, x * np.float32(np.where(TOKENS[:64] < 40, 1e-4, 1)), weights="int4")
    assert jnp.linalg.norm(jq.dequantize(small) - w) < 0.3 * np.linalg.norm(w)


def test_other_products_take_its_values_and_not_its_range():
    def convolve(w, x):
        numbers = "NWC", "WIO", "NWC"
        return lax.conv_general_dilated(x[None], w[None], (1,), "SAME", dimension_numbers=numbers)

    w, x = floats(64, 8), floats(96, 64) * GAINS
    small = quantize(times, w, x)
    assert relative_error(convolve, w, small, x) < 0.02
    np.testing.assert_allclose(
        x.reshape(2, 48, 64) @ small.reshape(1, 64, 8), (x @ small).reshape(2, 48, 8), atol=1e-3
    )


def test_the_letters_of_an_einsum_do_not_choose_the_rotated_axis():
    fn, w, x = partial(jnp.einsum, "hdo,thd->to"), floats(3, 64, 8), floats(9, 3, 64)
    assert quantize(fn, w, x, activations="int8")._input.rotation_block == 64


def test_experts_are_known_by_the_data_though_the_example_has_one_token():
    def model(experts, x):
        return jnp.einsum("ti,tio->to", x, experts[x[:, :2].argmax(-1)])

    x = floats(96, 64)
    small = quantize(model, floats(2, 64, 8), x[:1], data=[(x,)], activations="int8")
    assert "rotated" not in repr(small)


@pytest.mark.parametrize("lack", ["data", "activations"])
def test_it_needs_data_and_activations(lack):
    with pytest.raises(ValueError, match="`spread_outliers` needs"):
        quantize(**{lack: None})


def test_a_shard_map_skips_only_the_weights_whose_inputs_it_splits():
    def on_shard(params, x):
        return lax.psum(jnp.tanh(x @ params["up"]) @ params["down"], "x")

    specs = {"up": jax.P(None, "x"), "down": jax.P("x")}, jax.P()
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    fn = jax.shard_map(on_shard, mesh=mesh, in_specs=specs, out_specs=jax.P())
    params, x = {"up": floats(64, 64) / 8, "down": floats(64, 64, seed=1) / 8}, floats(96, 64)
    with (
        pytest.warns(UserWarning, match="'down' saw no data"),
        pytest.warns(UserWarning, match="skips 'down', as `shard_map` splits"),
    ):
        small = quantize(fn, params, x, activations="int8")
    assert [name for name, q in small.items() if q._input.rotated] == ["up"]
    y = jax.jit(jq.quantized(fn, strict=True))(small, x)
    np.testing.assert_allclose(y, jax.jit(fn)(params, x), atol=0.1)
