"""`quantize_model` finds weights and their axes by use."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from jax import lax
from models import assert_close, assert_runs_as_on_floats, floats

import jaxquant as jq

TOKENS, X = np.int32([3, 0, 7]), floats(3, 64)
BLOCKS = jq.Scheme("int4", block_size=32)
STATIC = jq.Scheme("int8", symmetric=False)
NO_SHIFT = {"layers/shift": None}


def language_model(params, tokens):
    def layer(x, p):
        heads = jnp.einsum("td,dhk->thk", x * p["gain"][None], p["query"])
        heads += p["bias"][None]
        chosen = heads[:, :3, 0].argmax(-1)
        x += jnp.einsum("thk,hkd->td", jnp.tanh(heads), p["out"])
        return x + jnp.einsum("td,tdf->tf", x, p["experts"][chosen]) + p["shift"][chosen], None

    x = params["embed"][tokens] + params["places"][: len(tokens)]
    x = lax.scan(layer, x, params["layers"])[0]
    return x @ params["embed"].T * params["mask"] + (x @ params["probe"])


def language_params():
    layers = {
        "gain": (64,),
        "query": (64, 4, 32),
        "bias": (4, 32),
        "out": (4, 32, 64),
        "experts": (3, 64, 64),
        "shift": (3, 64),
    }
    others = {"embed": (10, 64), "places": (8, 64), "mask": (3, 10), "probe": (64, 1)}
    return {
        "layers": {name: floats(2, *shape) / 8 for name, shape in layers.items()},
        **{name: floats(*shape) for name, shape in others.items()},
    }


def paths_of_qarrays(fn, small, *args):
    return {record["path"] for record in jq.explain(fn, small, *args).records}


def linear(params, x):
    return x @ params["w"] + params.get("b", 0)


def test_each_matrix_is_quantized_as_if_it_were_out_by_in():
    params = language_params()
    small = jq.quantize_model(language_model, params, TOKENS, weights=NO_SHIFT | {"*": BLOCKS})
    matrices = {
        "embed": lambda tree: tree["embed"],
        "layers/query": lambda tree: tree["layers"]["query"][1].reshape(64, 128).T,
        "layers/out": lambda tree: tree["layers"]["out"][1].reshape(128, 64).T,
        "layers/experts": lambda tree: tree["layers"]["experts"][1, 2].T,
    }
    assert paths_of_qarrays(language_model, small, TOKENS) == set(matrices)
    for matrix in matrices.values():
        expected = jq.dequantize(jq.quantize(matrix(params), BLOCKS))
        assert_same_bits(matrix(jq.dequantize_tree(small)), expected)
    assert small["mask"] is params["mask"]
    assert_runs_as_on_floats(language_model, small, TOKENS)


@pytest.mark.parametrize(
    ("weights", "scheme"),
    [
        (None, jq.Scheme("int8", axis=0)),
        ("float8_e4m3fn", jq.Scheme("float8_e4m3fn", axis=0)),
        ("int4", jq.Scheme("int4", block_size=32, scale_dtype="float16")),
        ("nf4", "nf4"),
        ("nvfp4", "nvfp4"),
        (jq.Scheme("int8"), "int8"),
        (jq.Scheme("int8", axis=(0, 1), block_size=(4, 16)),) * 2,
    ],
)
def test_each_layer_of_a_stack_is_quantized_alone(weights, scheme):
    stack = floats(2, 64, 8) * np.float32([1, 100])[:, None, None]
    small = jq.quantize_model(lambda w, x: x @ w[0] + x @ w[1], stack, X, weights=weights)
    for layer, values in zip(stack, jq.dequantize(small), strict=True):
        assert_same_bits(values, jq.dequantize(jq.quantize(layer.T, scheme)).T)


@pytest.mark.parametrize(
    ("weights", "bits"),
    [(None, 8.5), (jq.Scheme("nf4"), 4.5), ({"embed": "int4", "*": "int8"}, 4.5)],
)
def test_a_tied_embedding_keeps_8_bits_in_blocks_unless_told_otherwise(weights, bits):
    def fn(params, tokens):
        return params["embed"][tokens] @ params["embed"].T

    small = jq.quantize_model(fn, {"embed": floats(10, 64)}, TOKENS, weights=weights)
    assert 8 * small["embed"].nbytes / 640 == bits


def test_the_method_is_that_of_calibrate():
    w = floats(64, 8)
    small = jq.quantize_model(linear, {"w": w}, X, weights=BLOCKS, method="mse")
    assert_same_bits(small["w"].T.params.scale, jq.calibrate(w.T, BLOCKS, "mse").scale)


def test_rules_go_by_path_and_ties_are_kept():
    def fn(params, x):
        return x @ params["a"] @ params["b"] @ params["c"] @ params["d"]

    tied = floats(64, 64)
    params = {"a": tied, "b": tied, "c": tied + 1, "d": tied + 2}
    small = jq.quantize_model(fn, params, X, weights={"b": "nf4", "c": None, "*": "int8"})
    assert small["a"] is small["b"]
    assert (small["a"].scheme.format, small["d"].scheme.format) == ("nf4", "int8")
    assert small["c"] is params["c"]


def test_torch_weights_with_any_strides():
    torch = pytest.importorskip("torch")
    w = torch.tensor(floats(8, 64)).bfloat16()
    small = jq.quantize_model(lambda w, x: jnp.float32(w.T) @ x.T, w.T, X)
    expected = jq.quantize(w, jq.Scheme("int8", axis=0))
    assert_same_bits(jq.dequantize(small).T, jq.dequantize(expected))


def test_a_cache_among_the_parameters_stays_float():
    def fn(params, x):
        return linear(params, x) @ params["cache"].T, params["cache"].at[0].set(1.0)

    small = jq.quantize_model(fn, {"w": floats(64, 8), "cache": floats(5, 8)}, X)
    assert paths_of_qarrays(fn, small, X) == {"w"}


def test_weights_that_a_branch_chooses_between_are_all_found():
    def fn(params, x):
        return x @ lax.cond(x[0, 0] > 0, lambda: params["a"], lambda: params["b"])

    small = jq.quantize_model(fn, {"a": floats(64, 8), "b": floats(64, 8, seed=1)}, X)
    assert_runs_as_on_floats(fn, small, X)
    assert paths_of_qarrays(fn, small, X) == {"a", "b"}


def test_shapes_alone_give_a_template():
    def make(params):
        weights = NO_SHIFT | {"embed": "int8", "*": "nf4"}
        return jq.quantize_model(language_model, params, TOKENS, weights=weights)

    template, small = jax.eval_shape(make, language_params()), make(language_params())
    assert jax.tree.structure(template) == jax.tree.structure(small)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": {"b": "int8"}}, ValueError, "'b' of `weights` matches no weight.*are 'w'"),
        ({"weights": jq.Scheme("int8", axis=2)}, ValueError, r"written for an \(out, in\) matrix"),
        ({"weights": jq.Scheme("int8", batch_dims=1)}, ValueError, "leave `batch_dims` out"),
        ({"activations": "int"}, ValueError, "`activations` must be"),
        ({"activations": STATIC, "data": X}, TypeError, "`data` must be an iterable of tuples"),
        ({"activations": STATIC, "data": []}, ValueError, "`data` is empty"),
        ({"activations": STATIC, "data": [[X, X]]}, ValueError, "which is 1, but one holds 2"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        jq.quantize_model(linear, {"w": floats(64, 8), "b": floats(3, 8)}, X, **options)


def test_bad_models():
    with pytest.raises(ValueError, match="uses no float array of `params` as a weight"):
        jq.quantize_model(lambda w, x: x @ (2 * w), floats(64, 8), X)
    for bad in np.nan, -np.inf:
        with pytest.raises(ValueError, match="The weights at 'w' hold NaN or ±inf"):
            jq.quantize_model(linear, {"w": jnp.ones((64, 8)).at[1, 2].set(bad)}, X)


def test_nan_in_a_traced_weight_reaches_its_output():
    def make(params):
        return jq.quantize_model(linear, params, X, weights="int4")

    params = {"w": jnp.ones((64, 3)).at[1, 2].set(np.nan)}
    y = jq.quantized(linear)(jax.jit(make)(params), X)
    assert np.isnan(y).tolist() == [[False, False, True]] * 3
    with pytest.raises(ValueError, match="The weights at 'w' hold NaN"):
        jax.eval_shape(lambda: make(params))


def test_activations_travel_with_the_weights():
    small = jq.quantize_model(linear, {"w": floats(64, 8)}, X, activations="int8")
    assert_same_bits(jq.quantized(linear)(small, X), jq.matmul(X, small["w"], activations="int8"))


def two_layers(stack, x):
    return lax.scan(lambda x, w: (jnp.exp2(x @ w), None), x, stack)[0]


def test_each_layer_gets_the_range_of_all_the_data():
    batches = [(X,), (floats(5, 64) * 2,), floats(3, 64).clip(-9, 0) * 3]
    small = jq.quantize_model(
        two_layers, floats(2, 64, 64) / 20, X, activations=STATIC, data=iter(batches)
    )
    scheme, seen, x = STATIC, np.vstack(jax.tree.leaves(batches)), X
    for w in jq.dequantize(small):
        x = jnp.exp2(jq.dequantize(jq.quantize(x, scheme, jq.calibrate(seen, scheme))) @ w)
        seen = jnp.exp2(seen @ w)
    assert_close(jq.quantized(two_layers, strict=True)(small, X), x)


def test_a_channel_of_tiny_weights_keeps_its_bias():
    params = {"w": floats(64, 2) * np.float32([[1, 1e-8]]), "b": np.float32([[0, 2]])}
    small = jq.quantize_model(linear, params, X, activations=STATIC, data=[(X,)])
    np.testing.assert_allclose(jq.quantized(linear)(small, X)[:, 1], 2, rtol=1e-6)


def test_weights_that_the_data_never_reaches_still_get_a_range():
    def fn(params, x, i):
        return lax.cond(i < 2, lambda: x @ params["stack"][i], lambda: x @ params["w"])

    params, first = {"stack": floats(2, 64, 8), "w": floats(64, 8)}, jnp.int32(0)
    small = jq.quantize_model(fn, params, X, first, activations=STATIC, data=[(X, first)])
    for i in jnp.arange(3):
        assert_close(jq.quantized(fn)(small, X, i), jax.jit(fn)(params, X, i), 0.03)


def depthwise(w, x):
    return lax.conv_general_dilated(x[None].mT, w[:, None], [1], "SAME", feature_group_count=64)


@pytest.mark.parametrize("layer", [lambda w, x: x @ w, depthwise])
def test_a_static_range_does_not_round_cotangents(layer):
    def loss(w, x):
        return 1e-4 * jnp.sin(layer(w, x)).sum()

    small = jq.quantize_model(loss, floats(64, 3) / 8, X, activations=STATIC, data=[[X]])
    inside = jq.quantized(jax.grad(loss, 1))(small, X)
    assert_close(inside, jax.grad(jq.quantized(loss), 1)(small, X))


def test_data_of_zeros_sets_no_range():
    params = {"w": floats(64, 8)}
    small = jq.quantize_model(linear, params, X, activations=STATIC, data=[(0 * X,)])
    assert_close(jq.quantized(linear)(small, X), jnp.dot(X, params["w"]), 0.03)


def test_data_cannot_be_traced():
    def make(params):
        return jq.quantize_model(linear, params, X, activations=STATIC, data=[(X,)])

    with pytest.raises(TypeError, match="cannot be used under `jit`"):
        jax.eval_shape(make, {"w": floats(64, 8)})


@pytest.mark.parametrize("name", ["int8", "float8_e4m3fn"])
def test_data_does_not_change_what_a_name_means(name):
    params, peaked = {"w": floats(64, 8)}, [(X * 900,)]
    with pytest.warns(UserWarning, match="`data` is not used.*take a `Scheme`"):
        small = jq.quantize_model(linear, params, X, activations=name, data=peaked)
    assert_close(small, jq.quantize_model(linear, params, X, activations=name), 0)


def test_a_static_range_reaches_the_extremes_of_all_shards():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
    rows, x = jax.P("rows"), floats(2, 64) * np.float32([[1], [50]])
    fn = jax.shard_map(linear, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows)
    q = jq.quantize_model(fn, {"w": floats(64, 8)}, x, activations=STATIC, data=[(x,)])["w"]
    assert (q._input.low.item(), q._input.high.item()) == (x.min(), x.max())


def test_data_that_cannot_be_used_gives_a_warning():
    with pytest.warns(UserWarning, match="`data` is not used"):
        jq.quantize_model(linear, {"w": floats(64, 8)}, X, data=[(X,)])


@pytest.mark.parametrize("data", [None, [(TOKENS,)]], ids=["dynamic", "static"])
def test_all_that_the_model_needs_is_stored(data, tmp_path):
    options = {"weights": NO_SHIFT | {"*": "int8"}, "activations": STATIC if data else "int8"}
    small = jq.quantize_model(language_model, language_params(), TOKENS, data=data, **options)
    run = jax.jit(jq.quantized(language_model, strict=True))
    jq.save(tmp_path / "model", small)
    for copy in jq.load(tmp_path / "model"), pickle.loads(pickle.dumps(small)):
        assert_close(copy, small, 0)
        assert_same_bits(run(copy, TOKENS), run(small, TOKENS))
