"""A float array times a `QArray`."""

from functools import cache

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits
from operations import assert_close_tree, normal

import jaxquant as jq
from jaxquant import Scheme

# For weights of shape (K, N).
SCHEMES = {
    "int8 tensor": Scheme("int8"),
    "int8 outputs": Scheme("int8", axis=1),
    "uint8 inputs": Scheme("uint8", axis=0),
    "uint8 blocks": Scheme("uint8", axis=0, block_size=128, scale_dtype="bfloat16"),
    "int4 outputs": Scheme("int4", axis=1),
    "int4 blocks": Scheme("int4", axis=0, block_size=32),
    "uint4 blocks": Scheme("uint4", axis=0, block_size=32, scale_dtype="float16"),
    "uint4 across": Scheme("uint4", axis=1, block_size=16),
    "fp8 tiles": Scheme("float8_e4m3fn", block_size=(64, 24)),
    "mxfp8_e5m2": Scheme("mxfp8_e5m2", axis=0),
    "mxfp4": Scheme("mxfp4", axis=0),
    "nvfp4": Scheme("nvfp4", axis=0),
    "nf4": Scheme("nf4", axis=0),
    "mxfp6": Scheme("mxfp6_e2m3", axis=0),
    "int2 odd blocks": Scheme("int2", axis=0, block_size=7, symmetric=False),
    "int12": Scheme("int12", axis=1),
    "codebook": Scheme(jq.Codebook(np.linspace(-1, 1, 100) ** 3), axis=1, block_size=5),
}
either_layout = pytest.mark.parametrize("layout", ["in_out", "out_in"])


def stored_as(layout, q):
    """The same matrix, with its codes stored in one layout or the other."""
    if layout == "in_out":
        return q
    return jq.QArray.from_codes(q.T.codes, q.T.scheme, q.T.params).T


@cache
def weights(name, *shape):
    """A `QArray` whose rows and columns differ in size, and its values."""
    sizes = np.exp(normal(shape[0], 1) / 2 + normal(1, shape[1]) / 2)

    @jax.jit
    def make(w):
        q = jq.quantize(w, SCHEMES[name])
        return {layout: stored_as(layout, q) for layout in ("in_out", "out_in")}, jq.dequantize(q)

    with jq.use_backend(jq.available_backends()[-1]):
        return jax.device_get(make((normal(*shape) + 0.3) * sizes))


def assert_accurate(actual, x, w):
    """Within the contract's worst case, and typically within 4 times a float32 dot's error."""
    assert (actual.dtype, actual.shape) == (x.dtype, (*x.shape[:-1], w.shape[-1]))
    wide = x.astype(np.float64)
    exact, size = wide @ w, np.abs(wide) @ np.abs(w)
    error = np.abs(np.asarray(actual, np.float64) - exact)
    sums = (len(w) + 4) * 2.0**-24 * size
    result = 0 if x.dtype == np.float32 else float(ml_dtypes.finfo(x.dtype).eps) / 2
    assert np.all(error <= sums + result * (np.abs(exact) + sums) + 2.0**-25 * (x.dtype == "f2"))

    # Summed in order, since a BLAS may keep more precision than float32 promises.
    plain = sum(x[..., k, None].astype(np.float32) * w[k] for k in range(len(w))).astype(x.dtype)
    if error.size >= 16:
        assert error.mean() <= 4 * np.abs(plain.astype(np.float64) - exact).mean()


def check_products(q, w, rows, dtype=np.float32):
    inputs = [normal(count, len(w)).astype(dtype) for count in rows]
    products = jax.jit(lambda xs, q: [x @ q for x in xs])(inputs, q)
    for x, y in zip(inputs, products, strict=True):
        assert_accurate(y, x, w)


@either_layout
@pytest.mark.parametrize("name", SCHEMES)
def test_every_format_on_the_kernels(name, layout, kernel):
    for shape in (256, 128), (203, 77):
        q, w = weights(name, *shape)
        check_products(q[layout], w, rows=(1, 7, 37))


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.sampled
def test_every_format_on_the_jax_backend(name):
    q, w = weights(name, 203, 77)
    x = normal(3, 203)
    with jq.use_backend("jax"):
        for y in jax.jit(lambda x, q: [x @ each for each in q.values()])(x, q):
            assert_accurate(y, x, w)


@either_layout
@pytest.mark.parametrize("name", ["int4 blocks", "uint8 inputs"])
def test_any_number_of_rows(name, layout, kernel):
    q, w = weights(name, 203, 77)
    check_products(q[layout], w, rows=(2, 4, 5, 6, 7, 8, 13, 64, 65, 300))


@either_layout
@pytest.mark.parametrize("shape", [(1, 1), (2, 33), (33, 1), (31, 17), (2100, 35), (65, 1100)])
def test_awkward_shapes(shape, layout, kernel):
    q, w = weights("uint4 blocks", *shape)
    check_products(q[layout], w, rows=(1, 4, 34))


@either_layout
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_inputs(dtype, layout, backend):
    q, w = weights("int4 blocks", 203, 77)
    check_products(q[layout], w, rows=(2, 9), dtype=dtype)


def test_the_type_of_the_result(either_backend):
    q, w = weights("int8 outputs", 203, 77)
    x = normal(3, 203).astype(jnp.bfloat16)
    wide = jq.matmul(x, q["in_out"], preferred_element_type=jnp.float32)
    assert_accurate(wide, x.astype(np.float32), w)
    assert_accurate(np.arange(203) @ q["in_out"], np.arange(203, dtype=np.float32), w)


@either_layout
def test_nan_and_infinity_stay_in_their_own_row_and_column(layout, backend):
    x, w = normal(6, 37), normal(37, 19)
    x[1, 36], x[2, 0], w[5, 18] = np.nan, np.inf, np.nan
    q = stored_as(layout, jq.quantize(w, "float8_e4m3fn", 0.01))
    for rows in 4, 6:
        spoiled = np.isin(range(rows), [1, 2])[:, None] | (np.arange(19) == 18)
        assert_same_bits(~np.isfinite(x[:rows] @ q), spoiled)


@either_layout
@pytest.mark.parametrize("rows", [2, 40])
def test_a_product_repeats_exactly(rows, layout, kernel):
    q, x = weights("int4 blocks", 2100, 515)[0][layout], normal(rows, 2100)
    first = x @ q
    # Calls that run side by side get different shares of the threads.
    for y in jax.jit(lambda xs, q: [x @ q for x in xs])([x] * 6, q):
        assert_same_bits(y, first)


def small(*shape, seed=0):
    """A `QArray` with a scale for each pair of codes, and its values."""
    rng = np.random.default_rng([seed, *shape])
    codes = rng.integers(-8, 8, shape)
    scale = rng.uniform(0.5, 2, (*shape[:-1], -(-shape[-1] // 2))).astype(np.float32)
    q = jq.QArray.from_codes(codes, Scheme("int4", block_size=2), scale)
    return q, codes.astype(np.float32) * scale.repeat(2, -1)[..., : shape[-1]]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((2, 4, 5), (5, 3)),
        ((5,), (2, 5, 3)),
        ((4, 5), (2, 5, 3)),
        ((2, 4, 5), (2, 5, 3)),
        ((2, 1, 4, 5), (1, 3, 5, 3)),
        ((3, 4, 5), (2, 3, 5, 3)),
    ],
    ids=str,
)
def test_numpy_rules_for_shapes(left, right, either_backend):
    (p, a), (q, b) = small(*left), small(*right, seed=1)
    products = jax.jit(lambda a, b, p, q: (a @ q, p @ b, p @ q))(a, b, p, q)
    assert_close_tree(products, (a @ b,) * 3)


@pytest.mark.parametrize(
    ("left", "right", "numbers"),
    [
        ((3, 4, 6), (4, 6, 5), (((1, 2), (0, 1)), ((), ()))),
        ((3, 6, 4), (5, 4, 6), (((1, 2), (2, 1)), ((), ()))),
        ((3, 5), (5, 2, 4), (((1,), (0,)), ((), ()))),
        ((3, 5), (5, 2, 3), (((1,), (0,)), ((), ()))),
        ((5, 2, 3), (4, 5, 2), (((0,), (1,)), ((1,), (2,)))),
        ((2, 3, 5), (3, 2, 5, 4), (((2,), (2,)), ((0, 1), (1, 0)))),
        ((2, 3, 5), (3, 6, 5, 4), (((2,), (2,)), ((1,), (0,)))),
        ((3,), (4,), (((), ()), ((), ()))),
    ],
    ids=str,
)
def test_dot_general_on_any_axes(left, right, numbers):
    (p, a), (q, b) = small(*left), small(*right, seed=1)
    flipped = small(*right[::-1])

    @jax.jit
    def run(a, b, p, q, flipped):
        pairs = (a, q), (p, b), (p, q), (a, flipped.T)
        return [jq.dot_general(*pair, numbers) for pair in pairs]

    wanted = [jax.lax.dot_general(a, w, numbers, "highest") for w in (b, flipped[1].T)]
    assert_close_tree(run(a, b, p, q, flipped[0]), [wanted[0]] * 3 + [wanted[1]])


def test_plain_arrays_go_to_jax():
    a, numbers = jnp.array([1j, 2]), (((0,), (0,)), ((), ()))
    assert jq.dot_general(a, a, numbers) == 3
    assert jq.matmul([1, 2], [3, 4]) == 11


@pytest.mark.parametrize("axes", [(1, None), (None, 0), (0, 0)], ids=str)
def test_vmap(axes, either_backend):
    q, w = small(3, 5, 4) if axes[1] == 0 else small(5, 4)
    x = normal(5) if axes[0] is None else normal(3, 3, 5)

    def both(x, w):
        return jax.value_and_grad(lambda x: jnp.sum((x @ w) ** 2))(x), w.T @ x.T

    assert_close_tree(jax.jit(jax.vmap(both, axes))(x, q), jax.jit(jax.vmap(both, axes))(x, w))


@either_layout
def test_lora_on_frozen_weights(layout, either_backend):
    q, w = weights("nf4", 203, 77)

    def loss(adapter, x, w):
        down, up = adapter
        hidden = jnp.tanh((x @ w + x @ down @ up) / 50)
        return jnp.sum((w @ hidden.T) ** 2)

    gradient = jax.jit(jax.grad(loss, (0, 1)))
    arguments = (normal(203, 2), normal(2, 77)), normal(6, 203)
    assert_close_tree(gradient(*arguments, q[layout]), gradient(*arguments, w))


def test_the_gradient_has_the_type_of_the_input(either_backend):
    (q, w), x = small(5, 4), normal(5).astype(jnp.bfloat16)
    gradient = jax.grad(lambda x: jq.matmul(x, q, preferred_element_type="float32")[0])(x)
    assert_same_bits(gradient, w[:, 0].astype(jnp.bfloat16))


def test_second_order_in_the_input_and_the_scales(either_backend):
    codes = np.random.default_rng(0).integers(-8, 8, (4, 3))

    def quantized(scale, factor):
        params = jq.QParams(scale, 1, factor)
        return jq.QArray.from_codes(codes, Scheme("int4", axis=0, block_size=2), params)

    def dense(scale, factor):
        return (codes - 1).astype(np.float32) * scale.repeat(2, 0) * factor

    def hessian(matrix):
        def loss(point):
            return jnp.sum((point[:4] @ matrix(point[4:10].reshape(2, 3), point[10])) ** 2)

        return jax.jit(jax.hessian(loss))(normal(11))

    assert_close_tree(hessian(quantized), hessian(dense))


@pytest.mark.parametrize("rows", [1, 40])
@either_layout
def test_huge_inputs_on_tiny_weights(layout, rows, either_backend):
    """Their products with the bare codes overflow, though the result does not."""
    q = jq.quantize((normal(64, 32) + 1) * np.float32(1e-6), SCHEMES["nvfp4"])
    x = np.full((rows, 64), 1e37, np.float32)
    assert_accurate(x @ stored_as(layout, q), x, np.asarray(jq.dequantize(q)))
