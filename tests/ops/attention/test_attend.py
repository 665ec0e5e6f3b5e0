"""The entry with named axes, which must give what attention written by hand gives."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import assert_within, in_float64, normal, reference

import jaxquant as jq
from jaxquant._backends.plans.attention import Axes
from jaxquant._ops.attention.attend import attend

S, K, G, D = 140, 2, 2, 24
KEY, VALUE = normal(1, S, K, D, seed=1), normal(1, S, K, D, seed=2)
AXES = Axes("btkgd", "bskd", "bske", "btkge", bias="ts", mask="ts")
LOWEST = float(np.finfo(np.float32).min)
both_loops = pytest.mark.parametrize("length", [3, 20])


def grouped(query):
    return query.reshape(1, -1, K, G, D)


@both_loops
@pytest.mark.parametrize("seed", range(12))
def test_any_order_of_axes(seed, length, backend):
    rng = np.random.default_rng(seed)
    axes = Axes(*("".join(rng.permutation(list(letters))) for letters in AXES[:6]))
    query, bias, mask = (
        normal(1, length, K * G, D),
        normal(length, S),
        normal(length, S, seed=1) > 0,
    )
    arrays = grouped(query), KEY, VALUE, None, bias, mask
    q, k, v, _, moved_bias, moved_mask = (
        x if x is None else np.einsum(f"{before}->{after}", x)
        for x, before, after in zip(arrays, AXES, axes, strict=False)
    )
    if seed % 2:
        k = jq.quantize(k, jq.Scheme("int8", axis=axes.key.index("s")))
        key = np.einsum(f"{axes.key}->{AXES.key}", np.asarray(jq.dequantize(k)))
    else:
        key = KEY
    entry = partial(attend, axes=axes, scale=0.3, has_residual=True)
    output, residual = jax.jit(entry)(q, k, v, bias=moved_bias, mask=moved_mask)
    outputs, residuals = reference(query, key, VALUE, bias, mask, scale=0.3)
    output = np.einsum(f"{axes.output}->{AXES.output}", np.asarray(output))
    residual = np.einsum(f"{axes.residual}->{AXES.residual}", np.asarray(residual))
    assert_within(output.reshape(query.shape), *outputs)
    assert_within(residual.reshape(query.shape[:-1]), *residuals)


@both_loops
@pytest.mark.parametrize("low", [-np.inf, LOWEST, -1e9, -1e4])
@pytest.mark.parametrize("form", ["where", "added"])
def test_rows_that_are_wholly_masked(form, low, length, backend):
    query = grouped(normal(1, length, K * G, D))
    mask = np.arange(S) < 3 * np.arange(length)[:, None]
    bias = np.where(mask, 0, low).astype(np.float32)

    scores = np.einsum("btkgd,bskd->bkgts", query, KEY)
    scores = np.where(mask, scores, np.float32(low)) if form == "where" else scores + bias
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = np.einsum("bkgts,bske->btkge", weights / weights.sum(-1, keepdims=True), VALUE)

    entry = partial(attend, axes=AXES, fill=low if form == "where" else -np.inf)
    masks = {"mask": mask} if form == "where" else {"bias": bias}
    output, _ = jax.jit(entry)(query, KEY, VALUE, **masks)
    assert np.isnan(expected[0, 0]).all() == (low == -np.inf)
    np.testing.assert_allclose(output, expected, atol=3e-3 if low == -1e4 else 2e-5)


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("layer", [-1, 1, 7])
def test_one_layer_of_a_stack(layer, format, backend):
    """The stack holds keys and values, and its indexed axes are stored the other way round."""
    stack, query = normal(2, 3, S, K, D), normal(K, G, D)
    stack = jq.quantize(stack, jq.Scheme(format, axis=(0, 1, 2, 3))) if format else stack
    stack = stack.transpose(1, 0, 2, 3, 4)

    def step(query, stack, layer):
        axes = Axes("kgd", "##skd", "##ske", "kge")
        return attend(query, stack, stack, axes, key_index=(layer, 0), value_index=(layer, 1))[0]

    key, value = (in_float64(stack)[None, min(max(layer, 0), 2), i] for i in (0, 1))
    outputs, _ = reference(query.reshape(1, 1, -1, D), key, value, scale=1)
    assert_within(jax.jit(step)(query, stack, layer).reshape(1, 1, -1, D), *outputs)


@pytest.mark.usefixtures("on_the_fastest_kernel")
@pytest.mark.parametrize("format", [None, "int8"])
def test_a_stacked_cache_is_updated_and_read_in_place(format):
    def decode(x, cache, position):
        def layer(carry, index):
            x, cache = carry
            cache = cache.at[index, position].set(x)
            axes, mask = Axes("kd", "#skd", "#ske", "ke", mask="s"), jnp.arange(1024) <= position
            indices = {"key_index": (index,), "value_index": (index,)}
            return (attend(x, cache, cache, axes, mask=mask, **indices)[0], cache), None

        return jax.lax.scan(layer, (x, cache), jnp.arange(3))[0]

    cache = jnp.zeros((3, 1024, K, 64))
    cache = jq.quantize(cache, jq.Scheme(format, axis=(0, 1, 2))) if format else cache
    compiled = jax.jit(decode, donate_argnums=1).lower(normal(K, 64), cache, 5).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.nbytes / 30
