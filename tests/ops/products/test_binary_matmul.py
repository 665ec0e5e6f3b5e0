"""Products of two operands whose codes are single bits."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from effort import THOROUGH
from hypothesis import given, settings
from hypothesis import strategies as st
from made_weights import made
from products import assert_within_bound, handlers_in, loop_of

import jaxquant as jq
from jaxquant import Codebook, Scheme
from jaxquant._backends.choice import use_build

BINARY, BY_ROW = Scheme("binary"), Scheme(Codebook([-1, 1]), axis=0, dense=True)
SCHEMES = (
    BINARY,
    BY_ROW,
    Scheme(Codebook([-0.3, 0.3]), block_size=96, dense=True),
    Scheme(Codebook([-1, 1]), block_size=64, dense=True, scale_scheme=Scheme("int8", block_size=8)),
)


@pytest.mark.every_case
@settings(max_examples=400 if THOROUGH else 10)
@given(
    st.sampled_from(SCHEMES),
    st.sampled_from(SCHEMES),
    st.sampled_from((1, 2, 7, 300)),
    st.sampled_from((1, 37, 128, 768, 1001, 8300)),
    st.sampled_from((1, 9, 128, 333)),
)
def test_any_sizes(build, of_x, of_w, rows, k, n):
    rng = np.random.default_rng([rows, k, n])
    x, w = made(rng, (rows, k), of_x), made(rng, (n, k), of_w).T
    with use_build(build, strict="fused"):
        y = jax.jit(jq.matmul)(x.q, w.q)
    assert loop_of(y) == "binary"
    assert_within_bound(y, x.values, w.values)


def test_without_blocks_the_sums_are_exact(jax_or_build):
    rng = np.random.default_rng(0)
    codes = np.vstack([rng.integers(2, size=(3, 1001)), np.zeros((2, 1001), int)])
    x, w = made(rng, (5, 1001), BY_ROW, codes), made(rng, (5, 1001), BY_ROW, 1 - codes)
    x_scale, signs = np.float32(2.0 ** rng.integers(-3, 3, (5, 1))), 2 * codes - 1
    y = jax.jit(jq.matmul)(replace(x.q, scale=x_scale), w.q.T)
    np.testing.assert_array_equal(y, np.float32(signs @ -signs.T) * x_scale * w.q.scale.T)


def test_batches_and_derivatives(either_backend):
    rng = np.random.default_rng(1)
    x, w = made(rng, (2, 5, 200), BINARY), made(rng, (2, 3, 200), BINARY)

    def product(scale):
        return replace(x.q, scale=scale) @ w.q.mT

    # The product is linear in the scales.
    for y in jax.jit(lambda scale: jax.jvp(product, [scale], [scale]))(x.q.scale):
        assert_within_bound(y, x.values, w.values, "bmk,bnk->bmn")


def test_gathered_matrices_of_bits(on_the_fastest_kernel):
    rng = np.random.default_rng(2)
    x, stack = made(rng, (4, 200), BINARY), made(rng, (2, 3, 200), BINARY)
    y = jq.ragged_dot(x.q, stack.q.mT, [1, 3])
    assert loop_of(y) == "binary"
    assert_within_bound(y, x.values, stack.values[[0, 1, 1, 1]], "mk,mnk->mn")


@pytest.mark.parametrize("spec", [jax.P("d"), jax.P(None, "d")], ids=str)
def test_shards_of_bits(spec, on_the_fastest_kernel):
    rng, mesh = np.random.default_rng(3), jax.sharding.Mesh(jax.devices()[:2], "d")
    x, w = made(rng, (3, 512), BINARY), made(rng, (6, 512), BINARY)
    y = jax.jit(lambda x, q: x @ q.T)(x.q, jax.device_put(w.q, jax.NamedSharding(mesh, spec)))
    assert_within_bound(y, x.values, w.values.T)


def test_a_table_on_the_left_is_still_the_weights(on_the_fastest_kernel):
    rng = np.random.default_rng(4)
    table, queries = made(rng, (300, 128), BINARY), made(rng, (2, 128), BINARY)
    lines = jax.jit(jq.matmul).lower(table.q, queries.q.T).as_text().splitlines()
    (call,) = [line for line in lines if "custom_call @jaxquant_binary" in line]
    assert call.endswith("tensor<2x300xf32>")


@pytest.mark.parametrize(
    "other",
    [
        replace(BINARY, block_size=16),
        replace(BINARY, format=Codebook([-1, 2])),
        replace(BINARY, axis=0),
    ],
    ids=str,
)
def test_other_bits_are_multiplied_as_floats(other, on_the_fastest_kernel):
    rng = np.random.default_rng(5)
    x, w = made(rng, (2, 200), BINARY), made(rng, (3, 200), other).T
    assert "binary_matmul" not in handlers_in(jq.matmul, x.q, w.q)
    assert_within_bound(jax.jit(jq.matmul)(x.q, w.q), x.values, w.values)
