"""What `quantized` takes and gives, and how it treats activations and caches."""

import functools
import logging
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from jax import lax
from models import assert_close, floats, temporary_bytes

import jaxquant as jq

X = floats(3, 64)
W = jq.quantize(floats(16, 64), jq.Scheme("int4", block_size=32))


def linear(w, x):
    return x @ w.T


def test_other_leaves_go_in_and_out_untraced():
    def fn(x, *, layer, repeats):
        return [layer["act"](x @ layer["w"].T)] * repeats, layer["name"], layer["w"]

    layer = {"w": W, "act": jnp.tanh, "name": "up"}
    ys, name, w = jq.quantized(fn, strict=True)(X, layer=layer, repeats=2)
    assert_close(ys, [jnp.tanh(X @ W.T)] * 2)
    assert name == "up"
    assert_same_bits(w.data, W.data)


@pytest.mark.parametrize("bind", [jax.tree_util.Partial, functools.partial, types.MethodType])
def test_the_function_may_hold_the_weights(bind):
    result = jq.quantized(bind(linear, W), activations="int8")(X)
    assert_same_bits(result, jq.matmul(X, W.T, activations="int8"))


def test_options_that_cannot_reach_a_closure_give_a_warning():
    with pytest.warns(UserWarning, match="closes over"):
        jq.quantized(lambda x: x @ W.T, strict=True)(X)


def test_the_batch_may_be_symbolic():
    tokens = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), jnp.int32)
    with jq.use_backend("jax"):
        run = jax.jit(jq.quantized(lambda w, tokens: w[tokens] @ w.T))
        exported = jax.export.export(run)(W, tokens)
        assert_close(exported.call(W, jnp.arange(3)), run(W, jnp.arange(3)))


def test_inputs_may_come_from_torch():
    torch = pytest.importorskip("torch")
    assert_close(jq.quantized(linear)(W, torch.tensor(X.T).T), X @ W.T)


def test_only_a_function_is_taken():
    with pytest.raises(TypeError, match="`fn` must be a function, but is a dict"):
        jq.quantized({"w": W})


def test_a_jitted_function_is_compiled_once(caplog):
    run = jq.quantized(jax.jit(lambda w, x: jnp.sin(x @ w.T)))
    for compiles in True, False:
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            run(W, X)
        assert ("Compiling" in caplog.text) == compiles


@pytest.mark.parametrize("activations", [None, "int8", jq.Scheme("float8_e4m3fn", axis=0)])
def test_activations_are_those_of_matmul(activations, either_backend):
    def fn(w, x):
        return x @ w.T, x @ w[:8].T

    whole, part = jq.quantized(fn, activations=activations)(W, X)
    assert_close(whole, jq.matmul(X, W.T, activations=activations), 1e-6)
    assert_close(part, whole[:, :8], 1e-6)


@pytest.mark.parametrize(("rows", "count"), [(256, 3), (255, 2)])
def test_products_that_share_a_large_input_quantize_it_once(on_the_fastest_kernel, rows, count):
    def fn(ws, x):
        return [x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16).T for w in ws]

    run = jax.jit(jq.quantized(fn, activations="int8"))
    other = jq.quantize(floats(8, 64), "q5_0")
    text = run.lower([W, other, W], floats(rows, 64)).compile().as_text()
    calls = re.findall(r'custom_call_target="jaxquant_(\w+?)_v', text)
    assert (len(calls), calls.count("integer_matmul")) == (count, 2)


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_the_precision_is_the_models_own(precision):
    with jq.use_backend("jax"):
        run = jq.quantized(lambda w, x: jnp.dot(x, w.T, precision=precision))
        assert ("HIGHEST" in jax.jit(run).lower(W, X).as_text()) == (precision == "highest")


def attend(cache, new, position):
    cache = lax.dynamic_update_slice_in_dim(cache, new[:, None], position, axis=1)
    return jnp.einsum("hd,htd->ht", new, cache), cache


def attend_by_index(cache, new, position):
    cache = cache.at[:, position].set(new)
    return jnp.einsum("hd,htd->ht", new, cache), cache


def attend_in_a_loop(cache, new, position):
    state = jnp.zeros(cache.shape[:2]), cache
    return lax.fori_loop(0, position + 1, lambda _, state: attend(state[1], new, position), state)


def attend_by_layers(cache, new, position):
    def layer(_, pair):
        return None, attend(pair[0][None], pair[1][None], position)

    scores, cache = lax.scan(layer, None, (cache, new))[1]
    return scores[:, 0], cache[:, 0]


def attend_if(cache, new, position):
    skip = lambda cache, *_: (jnp.zeros(cache.shape[:2]), cache)  # noqa: E731
    return lax.cond(position > 0, attend, skip, cache, new, position)


def attend_by_heads(cache, new, position):
    positions = jnp.full(len(new), position)
    scores, cache = jax.vmap(attend)(cache[:, None], new[:, None], positions)
    return scores[:, 0], cache[:, 0]


def cache_of(values, order):
    stored = jq.quantize(
        values.transpose(order), jq.Scheme("int8", axis=sorted(map(order.index, (0, 1))))
    )
    return stored.transpose(np.argsort(order))


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
@pytest.mark.parametrize(
    "fn", [attend, attend_by_index, attend_in_a_loop, attend_by_layers, attend_if, attend_by_heads]
)
def test_a_cache_stays_packed(fn, order):
    values, new = floats(2, 5, 32), floats(2, 32)
    run = jax.jit(jq.quantized(fn, strict=True))
    scores, cache = run(cache_of(values, order), new, jnp.int32(3))
    values[:, 3] = new
    expected = cache_of(values, (0, 1, 2))
    assert_same_bits(cache.codes, expected.codes)
    assert_same_bits(cache.params.scale, expected.scale)
    assert_close(scores, jnp.einsum("hd,htd->ht", new, jq.dequantize(expected)))


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)])
@pytest.mark.parametrize("fn", [attend, attend_by_index])
def test_a_donated_cache_is_updated_in_place(fn, order, on_the_fastest_kernel):
    cache = cache_of(jnp.zeros((2, 1024, 128)), order)
    arguments = cache, floats(2, 128), jnp.int32(3)
    assert temporary_bytes(jq.quantized(fn), *arguments, donate_argnums=0) < cache.nbytes / 8


def test_a_cache_whose_positions_share_scales_is_dequantized():
    cache = jq.quantize(floats(2, 5, 32), "int8")
    with pytest.raises(ValueError, match="share a scale"):
        jq.quantized(attend, strict=True)(cache, floats(2, 32), 3)


EINSUMS = {
    "bi,oi->bo": [(3, 32), (8, 32)],
    "...i,hoi->...ho": [(2, 3, 32), (2, 8, 32)],
    "hti,hoi->oht": [(2, 3, 32), (2, 8, 32)],
    "bi,oi,oj": [(3, 32), (8, 32), (8, 4)],
    "b,ii->bi": [(3,), (32, 32)],
    "bi,oi->b": [(3, 32), (8, 32)],
    "oi,oi->o": [(1, 32), (8, 32)],
}


@pytest.mark.parametrize("subscripts", EINSUMS)
def test_einsum(subscripts):
    x, w, *others = (floats(*shape) for shape in EINSUMS[subscripts])
    q = jq.quantize(w, "mxfp4")
    expected = np.einsum(subscripts, np.float64(x), jq.dequantize(q), *others)
    assert_close(jq.einsum(subscripts, x, q, *others), np.float32(expected))


def test_einsum_has_the_types_and_the_activations_of_matmul():
    half = X.astype(jnp.bfloat16)
    for x, options in (half, {}), (half, {"preferred_element_type": "float32"}), (W, {}):
        assert_same_bits(jq.einsum("bi,oi", x, W, **options), jq.matmul(x, W.T, **options))
    in_int8 = jq.einsum("bi,oi", X, W, activations="int8")
    assert_same_bits(in_int8, jq.matmul(X, W.T, activations="int8"))
    assert_same_bits(jq.einsum("oi->io", W), jq.dequantize(W).T)
    assert_same_bits(jq.einsum("bi,oi", X, X), jnp.einsum("bi,oi", X, X))
    with pytest.raises(TypeError, match="`subscripts` must be a string"):
        jq.einsum(X, [0, 1], W, [2, 1])
