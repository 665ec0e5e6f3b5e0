"""Each weight gets what its rule asks for, or `quantize_model` says that it does not."""

from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models import assert_runs_as_on_floats, floats

import jaxquant as jq

TOKENS, X = np.int32([3, 0, 7]), floats(3, 64)


@contextmanager
def reports(*lines):
    """One warning, with a line that starts with each of these and no other."""
    with pytest.warns(UserWarning, match="do not get what `weights` asks for") as caught:
        yield
    (warning,) = caught
    found = [line.strip() for line in str(warning.message).splitlines()[1:-1]]
    assert len(found) == len(lines), found
    assert all(map(str.startswith, found, lines)), found


def template(fn, params, *args, **options):
    return jax.eval_shape(lambda params: jq.quantize_model(fn, params, *args, **options), params)


def quantized_paths(small):
    return {name for name, leaf in small.items() if isinstance(leaf, jq.QArray)}


def heads(w, x):
    return jnp.einsum("bhd,hdo->bo", x, w)


def joined_heads(w, x):
    return heads(w.reshape(4, 80, -1), x)


@pytest.mark.parametrize(("fn", "shape"), [(heads, (4, 80, 8)), (joined_heads, (320, 8))])
def test_heads_of_80_keep_their_format_in_blocks_of_16(fn, shape):
    w, x = floats(*shape), floats(2, 4, 80)
    with reports("'params': blocks of 16"):
        small = jq.quantize_model(fn, w, x, weights="mxfp4")
    expected = jq.fake_quantize(w.reshape(320, 8).T, jq.Scheme("mxfp4", block_size=16))
    np.testing.assert_array_equal(jq.dequantize(small).reshape(320, 8).T, expected)
    assert_runs_as_on_floats(fn, small, x)


def test_a_row_shorter_than_a_block_keeps_its_format():
    small = template(lambda w, x: x @ w, floats(64, 8), X, weights="ternary")
    assert small.scheme.format == "int2"


def convolution(w, x):
    groups = x.shape[1] // w.shape[1]
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=groups)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("fn", "shape", "x", "weights"),
    [
        (convolution, (64, 1, 3, 3), floats(1, 64, 5, 5), "int4"),
        (convolution, (8, 3, 7, 7), floats(1, 3, 5, 5), "int4"),
        (convolution, (8, 8, 1, 1), floats(1, 8, 5, 5), "int4"),
        (lambda w, x: x @ w, (64, 8), X, jq.Scheme("int4", block_size=4)),
        (lambda w, x: x[:, 5:] @ w[5:], (64, 8), X, "int4"),
    ],
    ids=["depthwise", "three colours", "few inputs", "costly scales", "sliced"],
)
def test_a_weight_that_no_blocks_suit_gets_int8(fn, shape, x, weights):
    with reports("'params': int8"):
        small = jq.quantize_model(fn, floats(*shape), x, weights=weights)
    assert small.scheme.format == "int8"
    assert_runs_as_on_floats(fn, small, x)


def language_model(params, tokens):
    x = params["embed"][tokens] + params["places"][jnp.arange(3)] + params["sliced"][:3]
    x = x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True)) * params["gains"][0][None]
    query = (x @ params["query"]) * params["angles"][tokens]
    x = jax.nn.softmax(query @ x.T + params["mask"][tokens][:, :3]) @ x
    x = x @ jnp.maximum(params["pruned"], 0)
    return x[:, :8] @ params["narrow"] + x @ params["embed"].T


SHAPES = {
    **dict.fromkeys(["embed", "query", "angles", "mask", "pruned", "spare"], (64, 64)),
    **dict.fromkeys(["places", "sliced", "gains", "narrow"], (8, 64)),
}
PARAMS = {name: floats(*shape, seed=i) for i, (name, shape) in enumerate(SHAPES.items())}


@pytest.mark.parametrize("make", [jq.quantize_model, template, jq.add_quantizers])
def test_one_warning_names_all_that_does_not_follow_its_rule(make):
    with reports(
        "'angles', 'mask': floats, as a table that is not used like an embedding",
        "'embed': int8, as an embedding that is also the output layer",
        "'narrow': int8",
        "'places': floats, as a table too small",
        "'pruned': floats, as `max` needs its values",
        "'spare': floats, as `fn` computes nothing with it",
    ):
        small = make(language_model, PARAMS, TOKENS, weights="int4")
    kept = {
        name
        for name, x in small.items()
        if isinstance(x, np.ndarray | jax.Array | jax.ShapeDtypeStruct)
    }
    assert small.keys() - kept == {"embed", "narrow", "query"}


def test_rules_that_name_them_settle_it():
    spared = dict.fromkeys(["angles", "mask", "pruned", "spare"])
    weights = spared | {"embed": "int8", "narrow": "int8", "places": "int4", "*": "int4"}
    small = template(language_model, PARAMS, TOKENS, weights=weights)
    assert quantized_paths(small) == {"embed", "narrow", "places", "query"}


def test_a_table_is_an_embedding_by_its_use_and_not_by_its_values():
    def fn(params, tokens, images):
        x = jnp.concatenate([images @ params["w"], jnp.take(params["embed"], tokens, 0)])
        return lax.scan(lambda x, _: (x @ params["w"], None), x, length=2)[0]

    params = {"embed": floats(64, 64) * 1e5, "w": floats(64, 64)}
    assert quantized_paths(jq.quantize_model(fn, params, TOKENS, X)) == {"embed", "w"}


def test_a_weight_that_meets_a_mask_among_the_arguments_is_reported():
    def fn(params, x, mask):
        return x @ params["a"] @ (params["b"] * mask)

    with reports("'b': floats, as `mul` needs its values"):
        template(fn, {"a": floats(64, 8), "b": floats(8, 8)}, X, floats(8, 8))


def test_factors_that_are_added_to_a_weight_are_reported():
    def fn(params, x):
        return x @ (params["w"] + params["a"] @ params["b"])

    with reports("'a': floats", "'w': floats, as `add` needs its values"):
        template(fn, {"w": floats(64, 64), "a": floats(64, 4), "b": floats(4, 64)}, X)


@pytest.mark.parametrize("activations", [None, "int4"])
def test_the_output_of_a_single_head_stays_packed(activations):
    def fn(w, x):
        return jnp.tensordot(x, w, 2)

    w, x = floats(1, 64, 8), floats(3, 1, 64)
    small = jq.quantize_model(fn, w, x, weights="int4", activations=activations)
    assert small.scheme.format == "int4"
    rounded = jq.fake_quantize(x, jq.Scheme("int4", block_size=32)) if activations else x
    y = jq.quantized(fn, strict=True)(small, x)
    np.testing.assert_allclose(y, fn(jq.dequantize(small), rounded), atol=1e-4)


def test_the_bias_of_learned_queries_is_not_reported():
    def fn(params, x):
        queries = jnp.einsum("li,ihd->lhd", params["latents"] * 2, params["w"])
        queries += params["bias"][None]
        return jnp.einsum("lhd,thd->hlt", queries, x.reshape(3, 2, 32))

    params = {"latents": floats(8, 64), "w": floats(64, 2, 32), "bias": floats(2, 32)}
    assert quantized_paths(template(fn, params, X, weights={"latents": None, "*": "int8"})) == {"w"}


def test_an_embedding_is_found_from_one_token_that_is_not_traced():
    params = {"embed": floats(16, 64), "w": floats(64, 8)}
    small = template(lambda params, token: params["embed"][token] @ params["w"], params, 3)
    assert quantized_paths(small) == {"embed", "w"}


def test_a_budget_leaves_out_the_schemes_that_do_not_suit():
    choose = partial(jq.quantize_model, heads, floats(4, 80, 8), floats(2, 4, 80), bits=16)
    assert choose(weights=["q8_0", jq.Scheme("int4", block_size=16)]).scheme.format == "int4"


def two_layers(params, x):
    return jnp.tanh(x @ params["a"]) @ params["b"]


def test_a_batch_that_comes_first_is_refused():
    params = {"a": floats(64, 8), "b": floats(8, 8)}
    with pytest.raises(ValueError, match=r"`params` is used like a batch, and `example_args\[0\]`"):
        jq.quantize_model(lambda batch, params: two_layers(params, batch["x"]), {"x": X}, params)


def test_data_may_meet_activations_as_a_graph_or_a_cache_does():
    small = template(lambda w, x, edges: edges @ (x @ w), floats(64, 8), X, floats(3, 3))
    assert isinstance(small, jq.QArray)


def test_params_that_are_no_pytree_are_named():
    class Sequential:
        w = floats(64, 8)

    with pytest.raises(TypeError, match="types of its leaves are 'Sequential'"):
        jq.quantize_model(lambda model, x: x @ model.w, Sequential(), X)
    with pytest.raises(TypeError, match="types of its leaves are 'Sequential'"):
        jq.compare(lambda model, x: x @ model[0].w, [Sequential()], [Sequential()], [X])
