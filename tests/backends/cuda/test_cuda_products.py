"""The cuda backend's products keep to the contract's bound."""

import re
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from operations import normal
from products import assert_within, quickly

import jaxquant as jq
from jaxquant import Scheme

# For weights of shape (N, K).
SCHEMES = {
    "int8 tensor": Scheme("int8"),
    "int8 outputs": Scheme("int8", axis=0),
    "uint8 blocks": Scheme("uint8", block_size=128, scale_dtype="bfloat16"),
    "uint4 outputs": Scheme("uint4", axis=0),
    "uint4 blocks": Scheme("uint4", block_size=64, scale_dtype="float16"),
    "int4 blocks of 8": Scheme("int4", block_size=8, symmetric=False),
    "int4 blocks of 96": Scheme("int4", block_size=96),
    "int4 blocks of 512": Scheme("int4", block_size=512),
    "int3": Scheme("int3", block_size=32),
    "fp8 tiles": Scheme("float8_e4m3fn", block_size=(24, 128)),
    "fp8 fnuz": Scheme("float8_e4m3fnuz", axis=0),
    "codebook": Scheme(jq.Codebook(np.linspace(-1, 1, 100) ** 3), block_size=32),
    "qlora": Scheme("nf4", scale_scheme=Scheme("uint8", block_size=4, offset=True)),
    **{
        name: Scheme(name)
        for name in (
            *("mxfp4", "nvfp4", "nf4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2"),
            *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"),
            *("iq4_nl", "iq4_xs", "binary", "ternary"),
        )
    },
}


@cache
def weights(name, *shape):
    """A `QArray` whose rows and columns differ in size, and its values."""
    w = (normal(*shape) + 0.3) * np.exp(normal(*shape[:-1], 1) / 2 + normal(shape[-1], seed=1) / 2)
    quantize = lambda w: jq.quantize(w, SCHEMES[name])  # noqa: E731
    q = quickly(jax.vmap(quantize) if len(shape) == 3 else quantize, w)
    return q, quickly(jq.dequantize, q)


def check(actual, x, w, subscripts="...k,nk->...n"):
    x, w = np.float64(x), np.float64(w)
    # With offsets, the bound is for the magnitudes of both parts of a weight.
    exact, size = np.einsum(subscripts, x, w), np.einsum(subscripts, np.abs(x), 2 * np.abs(w))
    assert_within(np.asarray(actual), exact, size, x.shape[-1])
    if actual.dtype == np.float32:
        assert np.linalg.norm(np.float64(actual) - exact) < 1e-6 * np.linalg.norm(exact)


@jax.jit
def layer(x, q):
    numbers = ((x.ndim - 1,), (1,)), ((), ())
    return jq.dot_general(x, q, numbers, "highest", preferred_element_type="float32")


@pytest.mark.parametrize("k", [2560, 512, 328, 77])
@pytest.mark.parametrize("name", SCHEMES)
def test_every_format(name, k, cuda):
    (q, w), x = weights(name, 37, k), normal(3, k).astype(jnp.bfloat16)
    check(layer(x, q), x, w)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("rows", [1, 2, 5, 9, 16, 17, 21])
@pytest.mark.parametrize("name", ["q4_0", "q2_k", "uint8 blocks"])
def test_any_rows_of_any_float(name, rows, dtype, cuda):
    (q, w), x = weights(name, 70, 768), normal(rows, 768).astype(dtype)
    y = jax.jit(lambda x, q: x @ q.T)(x, q)
    assert y.dtype == dtype
    check(y, x, w)


@pytest.mark.parametrize("shape", [(1, 8), (1, 1), (16, 256), (17, 264), (3, 9000), (300, 32)])
def test_awkward_shapes(shape, cuda):
    (q, w), x = weights("q4_0", *shape), normal(2, 2, shape[1])
    check(layer(x, q), x, w)


@pytest.mark.parametrize("name", ["q4_k", "nvfp4", "uint4 outputs"])
def test_stacks_and_vmap(name, cuda):
    (q, w), x = weights(name, 3, 20, 256), normal(2, 3, 2, 256)
    check(jax.vmap(layer)(x[0], q), x[0], w, "bmk,bnk->bmn")
    check(jax.vmap(jax.vmap(layer), (0, None))(x, q), x, w, "abmk,bnk->abmn")
    check(jax.vmap(layer, (None, 0))(x[0, 0], q), x[0, 0], w, "mk,bnk->bmn")


@pytest.mark.parametrize("tokens", [1, 3, 40])
@pytest.mark.parametrize("name", ["q4_0", "nvfp4"])
def test_gathered_experts(name, tokens, cuda):
    def mixture(experts, chosen, x):
        return jnp.einsum("tk,tenk->ten", x, experts[chosen])

    (q, w), x = weights(name, 4, 20, 256), normal(tokens, 256)
    chosen = np.random.default_rng(0).integers(4, size=(tokens, 2), dtype=np.int32)
    check(jax.jit(jq.quantized(mixture, strict=True))(q, chosen, x), x, w[chosen], "tk,tenk->ten")


def test_ragged_dot(cuda):
    (q, w), x, sizes = weights("q4_0", 4, 20, 256), normal(30, 256), np.int32([11, 0, 1, 18])
    y = jq.ragged_dot(x, q.transpose(0, 2, 1), sizes)
    check(y, x, w[np.arange(4).repeat(sizes)], "tk,tnk->tn")


def test_heads_are_outputs_or_inputs(cuda):
    (q, w), x = weights("q4_0", 32, 256), normal(2, 256)
    check(jq.einsum("tk,hdk->thd", x, q.reshape(4, 8, 256)).reshape(2, 32), x, w)
    check(jq.einsum("thd,nhd->tn", x.reshape(2, 4, 64), q.reshape(32, 4, 64)), x, w)


@pytest.mark.parametrize("activations", ["int8", Scheme("uint8", axis=0), "mxfp4"], ids=str)
@pytest.mark.parametrize("name", ["q4_0", "nf4", "fp8 tiles"])
def test_quantized_inputs_give_what_they_do_elsewhere(name, activations, cuda):
    def product(x, q):
        numbers = ((1,), (1,)), ((), ())
        return jq.dot_general(x, q, numbers, "highest", activations=activations)

    (q, _), x = weights(name, 37, 512), normal(4, 512).copy()
    x[1, 5], x[2, 300] = np.nan, np.inf
    actual = np.asarray(jax.jit(product)(x, q))
    with jq.use_backend("jax"):
        expected = np.asarray(jax.jit(product)(x, q))
    assert np.isfinite(actual).any(1).tolist() == [True, False, False, True]
    np.testing.assert_allclose(actual[::3], expected[::3], atol=1e-5 * np.abs(expected[::3]).max())


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_nan_and_inf_reach_their_own_rows_alone(dtype, cuda):
    q = jq.QArray.from_codes(np.ones((20, 40), np.int8), "int8", scale=0.5)
    x = np.ones((4, 40), dtype)
    x[0, 39], x[1, 0], x[2, 7] = np.nan, np.inf, -np.inf
    np.testing.assert_array_equal(layer(x, q), np.tile([[np.nan], [np.inf], [-np.inf], [20]], 20))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float6_e3m2fn", "uint8", "int8"])
def test_every_code_has_its_value(name, cuda):
    codes = np.arange(256, dtype=np.uint8).repeat(24).reshape(256, 24)
    q = jq.QArray.from_packed(codes.tobytes(), (256, 32 if "6" in name else 24), name, scale=1.0)
    x = np.eye(1, q.shape[1], dtype=jnp.bfloat16)
    with np.errstate(invalid="ignore"):
        expected = (quickly(jq.dequantize, q) * np.float32(x)).sum(1)
    np.testing.assert_array_equal(layer(x, q)[0], expected)


@pytest.mark.parametrize("name", ["nvfp4", "int8 outputs", "q4_1", "fp8 tiles", "iq4_nl"])
def test_huge_inputs_on_tiny_weights(name, cuda):
    """Their products with the bare codes overflow, though the result does not."""
    q = quickly(lambda w: jq.quantize(w, SCHEMES[name]), (normal(32, 512) + 1) * np.float32(1e-4))
    x = np.full((1, 512), 1e37, np.float32)
    check(layer(x, q), x, quickly(jq.dequantize, q))


def test_derivatives(cuda):
    (q, w), x, d = weights("q4_0", 37, 512), normal(2, 512), normal(2, 512, seed=1)
    y, tangent = jax.jvp(lambda x: layer(x, q), (x,), (d,))
    check(y, x, w), check(tangent, d, w)
    # The gradient contracts the outputs, so it is XLA's product.
    with pytest.raises(NotImplementedError, match=r"not stored as \(out, in\)"):
        jax.grad(lambda x: layer(x, q).sum())(x)


def test_each_shard_of_a_shard_map_runs_the_kernel(cuda):
    (q, w), x = weights("q4_0", 64, 1024), normal(2, 1024)
    mesh = jax.make_mesh((jax.device_count(),), ("k",), (jax.sharding.AxisType.Auto,))
    specs = jax.P(None, "k"), jq.partition_specs(q, jax.P(None, "k"))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=jax.P())
    def product(x, q):
        return jax.lax.psum(layer(x, q), "k")

    check(product(x, q), x, w)


@pytest.mark.every_case
def test_explain_says_what_is_left_to_xla(cuda):
    def model(weights, x):
        return x[:1] @ weights["few"].T, x @ weights["many"].T, x[:1] @ weights["in_out"]

    q, x = weights("q4_0", 32, 32)[0], normal(100, 32)
    lines = repr(jq.explain(model, dict.fromkeys(["few", "many", "in_out"], q), x)).splitlines()
    assert [re.search(r"matmul on (\w+)", line)[1] for line in lines[1:4]] == ["cuda", "jax", "jax"]


def test_rows_too_long_for_its_indices_are_declined(cuda):
    x = jax.ShapeDtypeStruct((1, 1 << 27), jnp.bfloat16)
    w = jax.ShapeDtypeStruct((32, 1 << 27), jnp.bfloat16)
    q = jax.eval_shape(lambda w: jq.quantize(w, SCHEMES["int8 outputs"]), w)
    with pytest.raises(NotImplementedError, match="too long"):
        layer.lower(x, q)


def test_a_result_repeats(cuda):
    (q, _), x = weights("q4_0", 37, 2560), normal(5, 2560)
    assert_same_bits(layer(x, q), layer(x, q))
    assert_same_bits(layer(x[:1], q), layer(x[:2], q)[:1])
