"""A derivative is the same whether it is taken inside `quantized` or outside."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from models import assert_close, floats

import jaxquant as jq
from jaxquant._types.qarray import with_activations

X, KEY = jnp.asarray(floats(3, 32)), jnp.asarray(floats(32) / 6)
ROWS = jq.Scheme("int8", axis=0)
W, CACHE = jq.quantize(floats(32, 32) / 6, ROWS), jq.quantize(floats(4, 32) / 6, ROWS)
STATIC = with_activations(W, jq.Scheme("int8"), jnp.full((1, 1), -4.0), jnp.full((1, 1), 4.0))


def pushed(fn):
    # Its tangent lies far outside the static range.
    return lambda w, x: jax.jvp(lambda x: fn(w, x), (x,), (100 * x[::-1],))


def pulled(fn):
    return jax.value_and_grad(lambda w, x: jnp.sin(fn(w, x)).sum(), 1)


MODES = {
    "jvp": pushed,
    "grad": pulled,
    "jacfwd": lambda fn: jax.jacfwd(fn, 1),
    "jvp of jvp": lambda fn: pushed(pushed(fn)),
}


def assert_agree(mode, fn, w, x, tolerance=1e-4, **options):
    inside = jax.jit(jq.quantized(mode(fn), **options))(w, x)
    assert_close(jax.jit(mode(jq.quantized(fn, **options)))(w, x), inside, tolerance)


def layer(w, x):
    return jnp.tanh(x @ w.T)


MODELS = {
    "layer": layer,
    "twice": lambda w, x: x @ w.T @ w.T,
    "on the left": lambda w, x: jnp.tanh(w @ x.T),
    "jit": jax.jit(layer),
    "remat in scan": lambda w, x: lax.scan(
        jax.checkpoint(lambda x, _: (layer(w, x), None)), x, length=2
    )[0],
    "convolution": lambda w, x: jnp.tanh(lax.conv(x[..., None], w[..., None], [1], "SAME")),
}


@pytest.mark.sampled
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("w", [STATIC, W], ids=["static", "dynamic"])
def test_only_values_are_rounded_as_activations(w, name, mode):
    assert_agree(MODES[mode], MODELS[name], w, X, activations=jq.Scheme("int4", axis=0))


@jax.custom_jvp
def steep(w, x):
    return x @ w.T


steep.defjvps(None, lambda dx, _, w, x: 3 * dx @ w.T)


def test_no_tangent_meets_a_static_range():
    def linearized(w, x):
        return jax.linearize(lambda x: 2 * x @ w.T + x, x)[1](100 * x)

    assert_agree(lambda fn: pushed(pulled(fn)), layer, STATIC, X)
    assert_close(jq.quantized(linearized)(STATIC, X), 200 * X @ W.T + 100 * X)
    assert_close(pushed(jq.quantized(steep))(STATIC, X)[1], 300 * X[::-1] @ W.T)


def attend(cache, key):
    return jnp.tanh(cache.at[1].set(key) @ key)


def decode(cache, key):
    def step(cache, position):
        cache = lax.dynamic_update_index_in_dim(cache, jnp.sin(cache[0] + key), position, 0)
        return cache, cache @ key

    cache, scores = lax.scan(step, cache, jnp.arange(3))
    return scores, cache


@pytest.mark.sampled
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "fn", [attend, jax.jit(attend), lambda *args: decode(*args)[0]], ids=["set", "jit", "loop"]
)
def test_derivatives_pass_through_a_cache(fn, mode):
    assert_agree(MODES[mode], fn, CACHE, KEY, strict=True)


def test_a_gradient_reaches_a_closure_through_a_cache_that_is_returned_too():
    def loss(run, cache, key):
        scores, cache = run(lambda cache: decode(cache, key))(cache)
        return scores.sum(), cache

    gradient = jax.jit(jax.grad(loss, 2, has_aux=True), static_argnums=0)
    on_floats = gradient(jax.jit, jq.dequantize(CACHE), KEY)[0]
    assert_close(gradient(jq.quantized, CACHE, KEY)[0], on_floats, 0.02)


def test_a_hessian_through_a_cache_is_right_inside_and_not_finite_outside():
    second = pushed(pulled(attend))
    assert_close(jq.quantized(second)(CACHE, KEY), second(jq.dequantize(CACHE), KEY), 0.03)
    assert np.isnan(pushed(pulled(jq.quantized(attend)))(CACHE, KEY)[1][1]).all()


def write(cache, key):
    return cache.at[1].set(key)


@pytest.mark.parametrize("write", [write, jq.quantized(write)], ids=["by hand", "returned"])
def test_a_derivative_that_codes_would_lose_is_not_taken_for_zero(write):
    def read(key, between=lambda cache: cache):
        return (between(write(CACHE, key)) @ key).sum()

    with pytest.raises(TypeError, match="cannot reach the values"):
        jax.grad(read)(KEY)
    assert np.isnan(jax.jvp(read, (KEY,), (KEY,))[1])
    stopped = jax.grad(read)(KEY, lax.stop_gradient)
    assert_close(stopped, jq.dequantize(write(CACHE, KEY)).sum(0))


def test_side_effects_are_not_repeated_for_a_derivative():
    def logged(cache, key):
        io_callback(lambda: None, None)
        return attend(cache, key).sum()

    assert_close(jq.quantized(logged)(CACHE, KEY), jq.quantized(attend)(CACHE, KEY).sum())
    with pytest.raises(TypeError, match="has side effects"):
        jax.grad(jq.quantized(logged), 1)(CACHE, KEY)


def test_an_expert_out_of_range_gives_nan_only_to_its_own_input():
    def by_experts(experts, x):
        return jnp.einsum("eoi,ei->eo", jnp.take(experts, jnp.array([1, 9]), 0), x).sum()

    experts = jq.quantize(floats(4, 8, 32), "q4_0")
    expected = jax.grad(by_experts, 1)(jq.dequantize(experts), X[:2])
    assert_close(jax.grad(jq.quantized(by_experts, strict=True), 1)(experts, X[:2]), expected)
