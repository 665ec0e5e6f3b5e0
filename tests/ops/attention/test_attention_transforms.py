"""`dot_product_attention` under JAX's transformations."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import normal

import jaxquant as jq

B, T, S, K, D = 2, 3, 70, 2, 16
QUERY, KEY, VALUE = normal(B, T, 2 * K, D), normal(B, S, K, D, seed=1), normal(B, S, K, D, seed=2)
BIAS, MASK = normal(B, 2 * K, T, S), normal(B, 1, T, S) > 0
PER_TOKEN = jq.Scheme("uint4", axis=(0, 1, 2))
ANY_CALL = jax.export.DisabledSafetyCheck.custom_call("ALL")

assert_close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def loss_of(attention):
    def loss(query, key, value, bias, scale):
        lengths = np.int32([2, 3])
        output, residual = attention(
            query,
            key,
            value,
            bias,
            MASK,
            scale=scale,
            query_seq_lengths=lengths,
            return_residual=True,
        )
        return jnp.sin(output).sum() + residual[1].sum()

    return loss


@pytest.mark.every_case
def test_gradients_are_those_of_jax(either_backend):
    ours, theirs = (
        jax.jit(jax.grad(loss_of(attention), range(5)))(QUERY, KEY, VALUE, BIAS, 0.3)
        for attention in (jq.dot_product_attention, jax.nn.dot_product_attention)
    )
    jax.tree.map(assert_close, ours, theirs)


@pytest.mark.sampled
def test_a_second_derivative_through_scan():
    def curvature(attention):
        def loss(factor):
            step = lambda x, _: (attention(x, KEY, VALUE, is_causal=True), None)  # noqa: E731
            return jax.lax.scan(step, factor * QUERY, length=2)[0].sum()

        return jax.jit(jax.grad(jax.grad(loss)))(1.0)

    assert_close(curvature(jq.dot_product_attention), curvature(jax.nn.dot_product_attention))


def test_gradients_reach_the_scales_of_a_cache(either_backend):
    cache = jq.quantize(KEY, PER_TOKEN)

    def loss(read, query, scale):
        kv = read(dataclasses.replace(cache, scale=scale))
        return jnp.sin(jq.dot_product_attention(query, kv, kv, soft_cap=2.0)).sum()

    packed, unpacked = (
        jax.jit(jax.grad(partial(loss, read), (0, 1)))(QUERY, cache.scale)
        for read in (lambda q: q, jq.dequantize)
    )
    jax.tree.map(assert_close, packed, unpacked)


@pytest.mark.usefixtures("on_the_fastest_kernel")
def test_the_forward_pass_keeps_no_scores():
    query = normal(1, S, K, 4)
    _, backward = jax.eval_shape(partial(jax.vjp, jq.dot_product_attention), query, query, query)
    assert max(leaf.size for leaf in jax.tree.leaves(backward)) == query.size


@pytest.mark.parametrize("mapped", ["query", "key", "value", "mask", "key_value_seq_lengths"])
def test_vmap(mapped, either_backend):
    stacks = {
        "query": normal(3, *QUERY.shape),
        "key": jq.quantize(normal(3, *KEY.shape), jq.Scheme("uint4", axis=(0, 1, 2, 3))),
        "value": normal(3, *VALUE.shape),
        "mask": normal(3, T, S) > 0,
        "key_value_seq_lengths": np.int32([[1, 70], [0, 5], [65, 64]]),
    }
    first = jax.tree.map(lambda x: x[0], stacks)

    def attention(x):
        return jq.dot_product_attention(**first | {mapped: x}, return_residual=True)

    expected = jax.jit(partial(jax.lax.map, attention))(stacks[mapped])
    jax.tree.map(assert_close, jax.jit(jax.vmap(attention))(stacks[mapped]), expected)


def on_arrays(query, key, value, bias, lengths):
    options = {"key_value_seq_lengths": lengths, "is_causal": True, "return_residual": True}
    return jq.dot_product_attention(query, key, value, bias, **options)


@pytest.mark.every_case
@pytest.mark.parametrize("mode", ["Auto", "Explicit", "Manual"])
def test_sharding_over_batch_and_heads_sends_nothing(mode, either_backend):
    arrays = QUERY, jq.quantize(KEY, PER_TOKEN), VALUE, BIAS, np.int32([2, 70])
    expected = on_arrays(*arrays)
    spec = jax.P("batch", None, "heads")
    specs = spec, spec, spec, jax.P("batch", "heads"), jax.P("batch")
    kind = getattr(jax.sharding.AxisType, "Auto" if mode == "Auto" else "Explicit")
    with jax.set_mesh(jax.make_mesh((2, 2), ("batch", "heads"), (kind, kind))):
        function = on_arrays
        if mode == "Manual":
            function = jax.shard_map(on_arrays, in_specs=specs, out_specs=spec)
        arrays = tuple(map(jax.device_put, arrays, specs))
        compiled = jax.jit(function).lower(*arrays).compile()
        results = compiled(*arrays)
    assert not any(name in compiled.as_text() for name in ("all-", "collective-"))
    assert results[0].addressable_shards[0].data.shape == (1, T, K, D)
    jax.tree.map(assert_close, results, expected)


@pytest.mark.parametrize("keeps_kernels", [False, True])
def test_export_with_symbolic_lengths(keeps_kernels):
    def attention(query, key):
        cache = jq.quantize(key, jq.Scheme("int8", axis=(0, 1, 2)))
        return jq.dot_product_attention(query, cache, key, is_causal=True)

    t, s = jax.export.symbolic_shape("t, s")
    shapes = (jax.ShapeDtypeStruct((B, n, h, D), np.float32) for n, h in ((t, 2 * K), (s, K)))
    with jq.use_backend("auto", export_kernels=keeps_kernels):
        exported = jax.export.export(jax.jit(attention), disabled_checks=[ANY_CALL])(*shapes)
    assert ("jaxquant_attention_v" in exported.mlir_module()) == keeps_kernels
    assert_close(exported.call(QUERY, KEY), attention(QUERY, KEY))


@pytest.mark.every_case
@pytest.mark.usefixtures("on_the_fastest_kernel")
@pytest.mark.parametrize("form", ["layer", "vmap", "heads first"])
def test_a_cache_stays_packed_under_quantized(form):
    def attention(cache):
        return jq.dot_product_attention(QUERY, cache, cache, mask=MASK, return_residual=True)

    def model(stack, layer):
        if form == "vmap":
            return jax.vmap(attention)(stack)
        return attention(stack[layer] if form == "layer" else stack[1].transpose(0, 2, 1, 3))

    floats = normal(3, B, K, S, D) if form == "heads first" else normal(3, *KEY.shape)
    stack = jq.quantize(floats, jq.Scheme("int4", axis=(0, 1, 2, 3)))
    actual = jax.jit(jq.quantized(model, strict=True))(stack, 2)
    jax.tree.map(assert_close, actual, jax.jit(model)(jq.dequantize(stack), 2))
