"""Which code runs a product. Every path gives the right result, so only these see a slow one."""

import logging
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from operations import normal
from products import assert_within_bound, handlers_in, loop_of, quickly

import jaxquant as jq
from jaxquant import Scheme

# For (N, K) weights.
INTEGER = {
    "float16 scales": Scheme("int4", block_size=32, scale_dtype="float16"),
    "int2": Scheme("int2", block_size=32),
    "int6": Scheme("int6", block_size=32),
    "int8 rows": Scheme("int8", axis=0),
    "zero points": Scheme("uint4", block_size=32),
    "one zero point": Scheme("uint8"),
    "mxfp4": Scheme("mxfp4"),
    "nvfp4": Scheme("nvfp4"),
    "nf4": Scheme("nf4"),
}
FLOAT = {
    "fp8 rows": Scheme("float8_e4m3fn", axis=0),
    "fp8 tiles": Scheme("float8_e4m3fn", block_size=(128, 128)),
    "mxfp6": Scheme("mxfp6_e2m3"),
}


@pytest.fixture
def fused(on_the_fastest_kernel):
    if on_the_fastest_kernel == "scalar":
        pytest.skip("scalar: it has only the panel loop for floats")
    with jq.use_backend(on_the_fastest_kernel, strict="fused"):
        yield


def in_both_layouts(scheme, w):
    q = jq.quantize(w, scheme).T
    return q, jq.QArray.from_codes(q.codes, q.scheme, q.params)


@pytest.mark.sampled
@pytest.mark.parametrize("name", INTEGER | FLOAT)
def test_one_row_streams_and_many_take_panels(name, fused):
    by_row, by_column = quickly(partial(in_both_layouts, (INTEGER | FLOAT)[name]), normal(140, 203))
    one, many = normal(1, 203).astype(jnp.bfloat16), normal(11, 203)
    assert loop_of(one @ by_row) == "stream_rows"
    assert loop_of(one @ by_column) == "stream_columns"
    assert loop_of(many @ by_row) == "panels"
    product = partial(jq.matmul, activations="int8")
    assert loop_of(product(one, by_row)) == "stream_rows"
    assert loop_of(product(one, by_column)) == "stream_columns"
    # Without integer sums the input is still rounded, by calls of its own.
    expected = {"integer_matmul"} if name in INTEGER else {"calibrate", "dequantize", "matmul"}
    assert set(handlers_in(product, one, by_row)) == expected


@pytest.mark.parametrize(
    "scheme", [Scheme("int8", axis=(0, 1)), Scheme("uint4", block_size=16)], ids=str
)
@pytest.mark.parametrize("activations", [None, "int8"])
def test_a_cache_of_time_heads_and_width(scheme, activations, fused):
    cache = jq.quantize(normal(50, 3, 32), scheme)
    values = np.asarray(jq.dequantize(cache))
    # Whole numbers up to 127 in every block are their own codes.
    queries = np.float32(np.where(np.arange(32) == 0, 127, np.round(9 * normal(3, 2, 32))))
    scores = jq.dot_general(queries, cache, (((2,), (2,)), ((0,), (1,))), activations=activations)
    assert loop_of(scores) == "stream_rows"
    assert_within_bound(scores, queries, values, "hgd,thd->hgt")
    shares = np.float32(np.where(np.arange(50) % 32 == 0, 127, np.round(9 * normal(3, 2, 50))))
    mixed = jq.dot_general(shares, cache, (((2,), (0,)), ((0,), (1,))), activations=activations)
    assert loop_of(mixed) == "stream_columns"
    assert_within_bound(mixed, shares, values, "hgt,thd->hgd")


@pytest.mark.parametrize("rows", [1, 500])
def test_the_weights_are_chosen_by_role(rows, fused):
    """Were the inputs taken for the weights, the product's last axis would be theirs."""
    x = jq.quantize(normal(rows, 64), Scheme("int8", block_size=32))
    for format, product in ("int8", lambda x, q: x @ q.T), ("int4", lambda x, q: q @ x.T):
        q = jq.quantize(normal(3, 64), Scheme(format, block_size=32))
        (call,) = [
            line
            for line in jax.jit(product).lower(x, q).as_text().splitlines()
            if "custom_call @jaxquant" in line
        ]
        assert call.endswith(f"tensor<{rows}x3xf32>")


def unfused(kind):
    q = jq.QArray.from_codes(np.ones((2, 2, 2), int), "int8", 1.0)
    if kind == "copies the weights' codes":
        return jq.dot_general(q, q, (((0,), (0,)), ((2,), (2,))))
    return jax.grad(lambda s: jnp.ones(2) @ jq.QArray.from_codes([1, 2], "int8", s))(1.0)


@pytest.mark.parametrize("kind", ["copies the weights' codes", "derivative by the weights' scales"])
def test_fused_refuses_what_strict_lets_pass(kind, on_the_fastest_kernel, caplog):
    caplog.set_level(logging.DEBUG, "jaxquant")
    unfused(kind)
    assert kind in caplog.text
    with (
        jq.use_backend(on_the_fastest_kernel, strict="fused"),
        pytest.raises(NotImplementedError, match=kind),
    ):
        unfused(kind)


def test_fused_refuses_products_in_jax_but_not_conversions():
    with jq.use_backend("jax", strict="fused"):
        q = jq.quantize([1.0, 2.0], "int8", 1.0)
        with pytest.raises(NotImplementedError, match="not fused"):
            jnp.ones(2) @ q


def test_the_log_says_why_sums_are_in_floats(on_the_fastest_kernel, caplog):
    caplog.set_level(logging.DEBUG, "jaxquant")
    jq.matmul(normal(11), jq.quantize(normal(11), "float8_e5m2"), activations="int8")
    assert "sums in floats: its weights have no int8 levels" in caplog.text


def dots_of(function, *arguments):
    with jq.use_backend("jax"):
        text = jax.jit(function).lower(*arguments).as_text()
    return [
        line.rpartition(" : ")[2] for line in text.splitlines() if "dot_general" in line
    ], text.count("\n")


@pytest.mark.parametrize(
    ("inputs", "scheme", "element"),
    [
        ("float32", Scheme("int4", block_size=32), "f32"),
        ("bfloat16", Scheme("int8", axis=0), "bf16"),
        ("bfloat16", Scheme("mxfp4"), "bf16"),
        ("bfloat16", Scheme("int4", block_size=32), "f32"),
        (Scheme("uint8", axis=0), Scheme("int4", axis=0, symmetric=False), "i8"),
        (Scheme("float8_e4m3fn", axis=0), Scheme("float8_e4m3fn", axis=0), "f8E4M3FN"),
    ],
    ids=str,
)
def test_plain_jax_takes_the_narrowest_exact_dot(inputs, scheme, element, either_backend):
    def make(x, w):
        x, q = (
            jq.quantize(x, inputs) if isinstance(inputs, Scheme) else x.astype(inputs),
            jq.quantize(w, scheme).T,
        )
        return x, q, jq.cast(x, "float32"), jq.dequantize(q)

    x, q, x_values, w_values = quickly(make, normal(3, 64), normal(5, 64))
    product = partial(jq.matmul, preferred_element_type="float32")
    assert_within_bound(product(x, q), x_values, w_values)
    dots, lines = dots_of(product, x, q)
    sums = "i32" if element == "i8" else "f32"
    assert dots == [f"(tensor<3x64x{element}>, tensor<64x5x{element}>) -> tensor<3x5x{sums}>"]
    assert lines < 150


def test_a_lower_precision_lets_plain_jax_multiply_in_bfloat16():
    x, q = (
        normal(3, 64).astype(jnp.bfloat16),
        jq.quantize(normal(64, 5), Scheme("int4", axis=0, block_size=32)),
    )
    (dot,), _ = dots_of(
        lambda x, q: jq.dot_general(x, q, (((1,), (0,)), ((), ())), "default"), x, q
    )
    assert "64x5xbf16" in dot
