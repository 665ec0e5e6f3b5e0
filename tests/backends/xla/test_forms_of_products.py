"""The forms that large products take on each platform, run on small arrays on any device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from products import assert_within, quickly, temporary_bytes, values_of

import jaxquant as jq
from jaxquant._backends.xla import backend, code_dots, few_rows, panels, weights

ROWS_BY_STORED_ROWS, ROWS_BY_STORED_COLUMNS = (([1], [0]), ([], [])), (([1], [1]), ([], []))
# Blocks lie along the stored axis that is given, whichever is summed.
PRESETS = "q4_0 q4_1 q5_0 q8_0 q2_k q3_k q6_k nf4 binary nvfp4 mxfp6_e3m2 mxfp8 mxfp8_e5m2"
SCHEMES = {
    **{name: lambda axis, name=name: jq.Scheme(name, axis=axis) for name in PRESETS.split()},
    "uint4 in blocks of 12": lambda axis: jq.Scheme(
        "uint4", axis=axis, block_size=12, symmetric=False
    ),
    "int4 by channel": lambda axis: jq.Scheme("int4", axis=1 - axis),
    "uint4 by channel": lambda axis: jq.Scheme("uint4", axis=1 - axis, symmetric=False),
    "uint8 with offsets": lambda axis: jq.Scheme("uint8", axis=1 - axis, offset=True),
    "fp8 by channel": lambda axis: jq.Scheme("float8_e4m3fn", axis=1 - axis),
    "uint3 by channel": lambda axis: jq.Scheme("uint3", axis=1 - axis, symmetric=False),
    "fp4 by channel": lambda axis: jq.Scheme("float4_e2m1fn", axis=1 - axis),
    "fp6 by channel": lambda axis: jq.Scheme("float6_e3m2fn", axis=1 - axis),
    "tiles": lambda axis: jq.Scheme("int4", axis=(0, 1), block_size=(16, 16)),
    "three entries": lambda axis: jq.Scheme(jq.Codebook([-1, 0.25, 1]), axis=axis, block_size=32),
}


@pytest.fixture(params=["cpu", "cpu unrolled", "gpu"])
def form(request, monkeypatch):
    monkeypatch.setattr(backend, "KINDS", dict.fromkeys(backend.KINDS, request.param[:3]))
    if "unrolled" in request.param:
        monkeypatch.setattr(few_rows, "MOST_ROLLED", 0)
    monkeypatch.setattr(weights, "LARGE", 1)
    monkeypatch.setattr(panels, "PANEL", 256)
    with jq.use_backend("jax"):
        yield request.param


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def quantized(scheme, *shape):
    return quickly(lambda w: jq.quantize(w, scheme), normal(*shape, seed=1))


def assert_product(x, q, numbers, precision="highest", terms=0, x_values=None, **options):
    y = jax.jit(lambda x, q: jq.dot_general(x, q, numbers, precision, **options))(x, q)
    x, w = values_of(x) if x_values is None else x_values, values_of(q)
    # An offset's share of the bound is at most the range of the weights.
    sizes = np.abs(x), np.abs(w) + q.scheme.offset * np.ptp(w)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        exact, size = (
            np.asarray(jax.lax.dot_general(np.float64(a), np.float64(b), numbers))
            for a, b in [(x, w), sizes]
        )
    assert_within(y, exact, size, terms + np.prod([x.shape[axis] for axis in numbers[0][0]]))


@pytest.mark.sampled
@pytest.mark.parametrize("rows", [1, 3, 9])
@pytest.mark.parametrize(("summed", "blocks"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("name", SCHEMES)
def test_the_highest_precision_keeps_the_bound(name, summed, blocks, rows, form):
    shape = [(256, 256), (101, 75)][(rows + summed + len(name)) % 2]
    q = quantized(SCHEMES[name](blocks), *shape)
    assert_product(normal(rows, shape[summed]), q, (([1], [summed]), ([], [])))


@pytest.mark.sampled
@pytest.mark.parametrize("summed", [0, 1])
@pytest.mark.parametrize("name", SCHEMES)
def test_by_default_the_weights_may_be_bfloat16(name, summed, form):
    q = quantized(SCHEMES[name](summed), 101, 75)
    x = normal(9, q.shape[summed]).astype(jnp.bfloat16)
    assert_product(x, q, (([1], [summed]), ([], [])), "default", terms=2**16)


@pytest.mark.parametrize("subscripts", ["mk,kn->nm", "bmk,bkn->bnm", "mjk,jnk->nm"])
def test_float32_sums_of_bfloat16_can_be_transposed(subscripts):
    sizes = {"b": 2, "j": 4, "k": 32, "m": 6, "n": 64}
    of_x, of_w = ([sizes[axis] for axis in side] for side in subscripts.split("->")[0].split(","))
    x, q = normal(*of_x).astype(jnp.bfloat16), quantized("q4_0", *of_w)
    with jq.use_backend("jax"), jax.default_matmul_precision("default"):
        y = jq.einsum(subscripts, x, q, preferred_element_type="float32")
    np.testing.assert_allclose(y, np.einsum(subscripts, np.float32(x), values_of(q)), atol=0.2)


@pytest.mark.parametrize(("kind", "bits"), [("gpu", 10), (None, 7)], ids=["gpu", "tpu"])
def test_zero_weights_give_zero_though_the_dot_rounds_its_input(kind, bits, monkeypatch):
    def rounding(x, *others, product=code_dots.dot):
        return product(jax.lax.reduce_precision(x, 8, bits), *others)

    monkeypatch.setattr(backend, "KINDS", dict.fromkeys(backend.KINDS, kind))
    monkeypatch.setattr(code_dots, "dot", rounding)
    q = jq.QArray.from_codes(np.full((64, 8), 3), "uint8", 1.0, 3)
    with jq.use_backend("jax"), jax.default_matmul_precision("default"):
        y = jax.jit(lambda x, q: x @ q)(normal(9, 64), q)
    np.testing.assert_allclose(y, 0, atol=2e-3)


@pytest.mark.sampled
@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize("scheme", ["q4_0", jq.Scheme("int8", axis=(0, 1))], ids=["q4_0", "int8"])
@pytest.mark.parametrize(
    ("summed", "batch"), [([2], [0]), ([1], [0]), ([2], [1]), ([0], [1]), ([1, 2], []), ([0], [])]
)
def test_batches_and_several_axes(summed, batch, scheme, rows, form):
    q = quantized(scheme, 70, 66, 40)
    x = normal(*(q.shape[axis] for axis in batch), rows, *(q.shape[axis] for axis in summed))
    of_x = range(x.ndim - len(summed), x.ndim), range(len(batch))
    assert_product(x, q, ((tuple(of_x[0]), summed), (tuple(of_x[1]), batch)))


@pytest.mark.sampled
@pytest.mark.parametrize("shape", [(2,), (2, 2)], ids=str)
@pytest.mark.parametrize("summed", [0, 1])
@pytest.mark.parametrize("name", ["q4_1", "nf4"])
def test_mapped_rows_share_a_matrix(name, summed, shape, form):
    q = quantized(SCHEMES[name](summed), 101, 75)
    x, w = normal(*shape, q.shape[summed]), np.moveaxis(values_of(q), summed, 0)
    with jax.default_matmul_precision("highest"):
        y = jax.jit(jax.vmap(lambda x: x @ (q.T if summed else q)))(x)
    np.testing.assert_allclose(y, x @ w, atol=1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("summed", [0, 1])
@pytest.mark.parametrize(
    ("inputs", "name"),
    [
        (jq.Scheme("uint8", axis=0, symmetric=False), "uint4 by channel"),
        (jq.Scheme("int8", axis=0), "int4 by channel"),
        (jq.Scheme("int8", axis=0), "uint3 by channel"),
        (jq.Scheme("int8", axis=0), "fp4 by channel"),
        (jq.Scheme("int8", block_size=32), "q4_0"),
        (jq.Scheme("float8_e5m2", axis=0), "fp8 by channel"),
    ],
    ids=["uint8", "int8", "uint3", "fp4", "blocks", "fp8"],
)
def test_codes_on_both_sides(inputs, name, summed, rows, form):
    q = quantized(SCHEMES[name](summed), 101, 75)
    assert_product(quantized(inputs, rows, q.shape[summed]), q, (([1], [summed]), ([], [])))


@pytest.mark.sampled
@pytest.mark.parametrize("rows", [1, 9])
def test_a_product_rounds_its_own_input(rows, form):
    x = normal(rows, 96)
    scheme = jq.Scheme("int8", block_size=32, convention="torch")
    rounded = quickly(lambda x: jq.fake_quantize(x, scheme), x)
    q = quantized("q4_0", 70, 96)
    assert_product(x, q, ROWS_BY_STORED_COLUMNS, x_values=rounded, activations="int8")


@pytest.mark.sampled
@pytest.mark.parametrize("numbers", [ROWS_BY_STORED_ROWS, ROWS_BY_STORED_COLUMNS])
@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(("format", "zero"), [("int8", None), ("uint8", 3)])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_huge_row_on_tiny_weights(dtype, format, zero, rows, numbers, form):
    q = jq.QArray.from_codes(np.full((64, 64), 100), format, 2.0**-100, zero)
    sizes = np.resize([2.0**126, 1], (rows, 1))
    x = np.broadcast_to(sizes, (rows, 64)).astype(dtype)
    y = jax.jit(lambda x, q: jq.dot_general(x, q, numbers, "default"))(x, q)
    exact = np.broadcast_to(sizes * 2.0**-100 * 64 * (100 - (zero or 0)), y.shape)
    np.testing.assert_array_equal(np.float64(y), exact)


@pytest.mark.sampled
@pytest.mark.parametrize("summed", [0, 1])
@pytest.mark.parametrize("name", ["q2_k", "q6_k", "nf4"])
def test_a_huge_row_on_tiny_blocks(name, summed, form):
    w = (1 + normal(256, 256) / 8) * np.float32(2.0**-9)
    q = quickly(lambda w: jq.quantize(w, SCHEMES[name](summed)), w)
    x = np.full((1, 256), 2.0**126, np.float32)
    assert_product(x, q, (([1], [summed]), ([], [])), "default")


@pytest.mark.parametrize("form", ["cpu"], indirect=True)
def test_the_last_whole_block_may_end_within_a_word(form):
    q = quantized(SCHEMES["uint4 in blocks of 12"](1), 5, 64)
    assert_product(normal(1, 64), q, ROWS_BY_STORED_COLUMNS)


@pytest.mark.parametrize("convention", ["onnx", "torch"])
def test_a_cpu_rounds_an_input_as_quantize_does(convention):
    scheme, random = (
        jq.Scheme("int8", block_size=32, convention=convention),
        np.random.default_rng(0),
    )
    # Halfway between two codes, where the last bit of a quotient decides.
    steps = np.concatenate(
        [np.full((2048, 1), 127), random.integers(-127, 127, (2048, 31)) + 0.5], 1
    )
    x = np.float32(steps * np.exp(random.uniform(-60, 60, (2048, 1))))
    x[0] = 0
    identity = jq.QArray.from_codes(np.eye(32, dtype=int), "int8", 1.0)
    with jq.use_backend("jax"):
        y = jq.matmul(x, identity, activations=scheme)
    np.testing.assert_array_equal(y, quickly(lambda x: jq.fake_quantize(x, scheme), x))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "format",
    [
        "float8_e4m3fn",
        "float8_e5m2",
        "float6_e2m3fn",
        "float4_e2m1fn",
        jq.FloatFormat(3, 4, specials="ieee"),
        jq.FloatFormat(4, 3, specials="fnuz"),
        jq.FloatFormat(5, 2, specials="none"),
    ],
    ids=str,
)
def test_every_code_of_a_float_format(format, form):
    scheme = jq.Scheme(format)
    q = quantized(scheme, 256, 24)
    q = jax.tree.map(
        lambda leaf: (
            np.tile(np.arange(256, dtype="u1")[:, None], leaf.shape[1])
            if leaf.dtype == np.uint8
            else np.ones_like(leaf)
        ),
        q,
    )
    first = np.eye(1, 24, dtype="f4")
    y = jax.jit(lambda q: jq.dot_general(first, q, ROWS_BY_STORED_COLUMNS, "highest"))(q)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(y[0], (values_of(q) * first).sum(1))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the default device is not a CPU")
@pytest.mark.sampled
@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("summed", [0, 1])
@pytest.mark.parametrize("name", ["q4_0", "q8_0", "nf4"])
def test_a_cpu_holds_a_small_part_of_the_floats(name, summed, rows):
    w = jax.ShapeDtypeStruct((8192, 8192), np.float32)
    q = jax.eval_shape(lambda w: jq.quantize(w, SCHEMES[name](summed)), w)
    with jq.use_backend("jax"):
        numbers = ([1], [summed]), ([], [])
        held = temporary_bytes(lambda x, q: jq.dot_general(x, q, numbers), normal(rows, 8192), q)
    assert held < 4 * w.size / 16


@pytest.mark.parametrize("rows", ["1", "rows"])
def test_an_export_for_several_platforms(rows):
    q, x = quantized("q4_0", 256, 256), normal(1, 256)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{rows}, 256"), np.float32)
    with jq.use_backend("jax"), jax.default_matmul_precision("highest"):
        product = jax.jit(lambda x: x @ q.T)
        exported = jax.export.export(product, platforms=["cpu", "cuda", "tpu"])(shape)
    np.testing.assert_allclose(exported.call(x), x @ values_of(q).T, atol=1e-3)


@pytest.mark.sampled
@pytest.mark.parametrize("setting", [None, "highest"])
@pytest.mark.parametrize(
    "product",
    [
        lambda x, q: x @ q,
        lambda x, q: jq.einsum("mk,kn->mn", x, q),
        lambda x, q: jq.dot_general(x, q, ROWS_BY_STORED_ROWS),
        lambda x, q: jq.ragged_dot(x, q.reshape(1, 64, 64), np.int32([8])),
        lambda x, q: jq.conv_general_dilated(x[..., None], q.T.reshape(64, 64, 1), [1], "VALID"),
    ],
    ids=["matmul", "einsum", "dot_general", "ragged_dot", "convolution"],
)
def test_no_precision_means_the_default_of_jax(product, setting):
    q = quantized(jq.Scheme("q4_0", axis=0), 64, 64)
    x = jax.ShapeDtypeStruct((8, 64), jnp.bfloat16)
    with jq.use_backend("jax"), jax.default_matmul_precision(setting):
        text = jax.jit(product).trace(x, q).lower(lowering_platforms=("tpu",)).as_text()
    dots = [line for line in text.splitlines() if ".dot_general" in line or ".convolution" in line]
    operands = "xf32>)" if setting else "xbf16>)"
    assert dots
    assert all(operands in line and ("HIGHEST" in line) == bool(setting) for line in dots)
