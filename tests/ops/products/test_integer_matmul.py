"""Two integer `QArray`s: exact sums, and their scaled form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from operations import assert_close_tree, normal

import jaxquant as jq
from jaxquant import Scheme

either_layout = pytest.mark.parametrize("layout", ["in_out", "out_in"])


def limits(format):
    bits = int(format.lstrip("uint"))
    return (0, 2**bits - 1) if format[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def operand(format, rows, terms, grouping, *, zero_point=True, transposed=False, seed=0):
    """A (rows, terms) `QArray` whose codes are often extreme, its `code - z`, and its scales.

    `grouping` is "tensor", "row" or the size of blocks along the terms.
    """
    rng, (low, high) = np.random.default_rng([seed, rows, terms]), limits(format)

    def draw(shape):
        return rng.integers(2 * low - high, 2 * high - low + 1, shape).clip(low, high)

    block = terms if isinstance(grouping, str) else grouping
    groups = (1 if grouping == "tensor" else rows, -(-terms // block))
    codes, scale = draw((rows, terms)), rng.uniform(0.5, 2, groups).astype(np.float32)
    zero = draw(groups) if zero_point else np.zeros(groups, int)
    arguments = {"tensor": {}, "row": {"axis": int(transposed)}}.get(
        grouping, {"axis": int(not transposed), "block_size": block}
    )
    stored = [array.T if transposed else array for array in (codes, scale, zero)]
    q = jq.QArray.from_codes(stored[0], Scheme(format, **arguments), *stored[1 : 2 + zero_point])
    zero, scale = (array.repeat(block, 1)[:, :terms] for array in (zero, scale))
    return q.T if transposed else q, codes - zero, scale.astype(np.float64)


def sums(a, b):
    return jq.matmul(a, b, preferred_element_type=jnp.int32)


def check_sums(x_format, w_format, shape, layout, **options):
    rows, terms, columns = shape
    x, a, _ = operand(x_format, rows, terms, "row", **options)
    w, b, _ = operand(w_format, columns, terms, "row", transposed=layout == "in_out", **options)
    assert_same_bits(sums(x, w.T), (a @ b.T).astype(np.int32))


def check_scaled(x_format, x_groups, w_format, w_groups, shape, layout, **options):
    rows, terms, columns = shape
    x, a, a_scale = operand(x_format, rows, terms, x_groups, **options)
    w, b, b_scale = operand(
        w_format, columns, terms, w_groups, transposed=layout == "in_out", **options
    )
    a, b, y = a * a_scale, (b * b_scale).T, np.asarray(x @ w.T)
    assert (y.dtype, y.shape) == (np.float32, (rows, columns))
    assert np.all(np.abs(y - a @ b) <= (terms + 4) * 2.0**-24 * (np.abs(a) @ np.abs(b)))


@either_layout
@pytest.mark.parametrize(
    ("x_format", "w_format"),
    [("int8", "int8"), ("uint8", "int8"), ("uint8", "uint8"), ("int8", "uint4"), ("uint8", "int4")],
)
def test_sums_are_exact(x_format, w_format, layout, jax_or_build):
    check_sums(x_format, w_format, (7, 203, 37), layout)


@either_layout
@pytest.mark.parametrize("w_format", ["int8", "int4"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 256, 64), (3, 1031, 5), (70, 35, 131)], ids=str)
def test_sums_of_awkward_sizes(shape, w_format, layout, build):
    check_sums("int8", w_format, shape, layout, zero_point=False)


@either_layout
@pytest.mark.parametrize("x_format", ["int8", "uint8"])
@pytest.mark.parametrize("shape", [(17, 4501, 70), (263, 66, 300)], ids=str)
def test_bytes_with_zero_points_span_several_panels(shape, x_format, layout, build):
    check_sums(x_format, "int8", shape, layout)


@pytest.mark.parametrize("formats", [("int4", "uint2"), ("uint7", "int6"), ("int3", "int3")])
def test_sums_of_other_narrow_formats(formats, either_backend):
    check_sums(*formats, (3, 21, 5), "in_out")


def test_sums_of_wide_codes_wrap():
    check_sums("int16", "uint16", (3, 21, 5), "in_out")


@either_layout
@pytest.mark.parametrize("terms", [64, 40_000])
def test_extreme_codes_never_saturate(terms, layout, jax_or_build):
    x_codes, w_codes = np.tile([[255], [0], [255]], terms), np.tile([[-128], [127]] * 2, terms)
    x_zero, w_zero = np.array([0, 255, 128]), np.array([127, -128, 0, 0])
    x = jq.QArray.from_codes(x_codes, Scheme("uint8", axis=0), 1.0, x_zero)
    if layout == "in_out":
        w = jq.QArray.from_codes(w_codes.T, Scheme("int8", axis=1), 1.0, w_zero)
    else:
        w = jq.QArray.from_codes(w_codes, Scheme("int8", axis=0), 1.0, w_zero).T
    exact = (x_codes - x_zero[:, None]) @ (w_codes.T - w_zero)
    assert_same_bits(sums(x, w), exact.astype(np.int32))
    # The int32 sums wrap at this length, but the float product must not.
    np.testing.assert_allclose(x @ w, exact, rtol=(terms + 4) * 2.0**-24)


@either_layout
@pytest.mark.parametrize(
    "operands",
    [
        ("int8", "tensor", "int8", "row"),
        ("uint8", "row", "uint8", "tensor"),
        ("int8", "row", "int4", 32),
        ("uint8", "tensor", "uint4", 64),
        ("int8", 32, "uint4", 32),
        ("uint8", 8, "int8", 8),
        ("int8", 24, "int4", "row"),
    ],
    ids=str,
)
def test_scaled_products(operands, layout, jax_or_build):
    check_scaled(*operands, (6, 203, 37), layout)


@either_layout
@pytest.mark.parametrize(
    "shape", [(1, 256, 64), (3, 384, 640), (2, 33, 3), (35, 1056, 67)], ids=str
)
def test_int8_inputs_on_symmetric_int4_blocks(shape, layout, build):
    check_scaled("int8", 32, "int4", 32, shape, layout, zero_point=False)


@either_layout
@pytest.mark.parametrize(("format", "block"), [("int4", 8), ("uint4", 64), ("int3", 256)])
def test_one_row_of_int8_inputs(format, block, layout, build):
    check_scaled("int8", "row", format, block, (1, 512, 256), layout, zero_point=False)


def test_blocks_along_a_free_axis(either_backend):
    x = jq.quantize(normal(5, 24), Scheme("uint8", block_size=(2, 8)))
    w = jq.quantize(normal(24, 7), Scheme("uint4", block_size=(8, 3)))
    assert_close_tree(x @ w, jq.dequantize(x) @ jq.dequantize(w))


@pytest.mark.parametrize("blocks", [(16, 32), (5, 5)])
def test_blocks_that_do_not_line_up(blocks):
    check_scaled("int8", blocks[0], "int4", blocks[1], (3, 70, 5), "in_out")


def test_batches_broadcast(either_backend):
    a, b = (np.random.default_rng(0).integers(-8, 8, s) for s in [(2, 1, 3, 9), (4, 9, 5)])
    zero_points = np.arange(4).reshape(4, 1, 1)
    x, w = (
        jq.QArray.from_codes(a, "int8", 1.0, 3),
        jq.QArray.from_codes(b, "int4", 2.0, zero_points),
    )
    wanted = ((a - 3) @ (b - zero_points)).astype(np.int32)
    assert_same_bits(sums(x, w), wanted)
    assert_same_bits(x @ w, 2 * wanted.astype(np.float32))


def test_gradients_by_both_scales(either_backend):
    codes = np.random.default_rng(0).integers(-8, 8, (3, 16))

    def loss(scales, product):
        x = jq.QArray.from_codes(codes, Scheme("int8", axis=0), scales[0], 1)
        w = jq.QArray.from_codes(codes[::-1], Scheme("int4", block_size=8), scales[1])
        return jnp.sum(product(x, w.T) ** 2)

    def dense(x, w):
        return jq.dequantize(x) @ jq.dequantize(w)

    gradient, scales = jax.jit(jax.grad(loss), static_argnums=1), (normal(3), normal(3, 2))
    assert_close_tree(gradient(scales, jq.matmul), gradient(scales, dense))


@pytest.mark.parametrize("scheme", [Scheme("int8"), Scheme("int4", block_size=32)], ids=str)
def test_a_sum_of_no_terms_is_zero(scheme):
    q = jq.quantize(np.zeros((3, 0), np.float32), scheme)
    assert_same_bits(q @ q.T, np.zeros((3, 3), np.float32))


def test_scales_whose_own_product_underflows(either_backend):
    q = jq.QArray.from_codes(np.full(128, 127), "int8", 2.0**-67)
    assert_same_bits(q @ q, np.float32(128 * 127**2 * 2.0**-134))


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("block", [None, 32])
@pytest.mark.parametrize(
    ("code", "x_scale", "w_scale"), [(100, 1e35, 1e-35), (100, 1e-35, 1e35), (0, 1e20, 1e20)]
)
def test_nothing_overflows_on_the_way(code, x_scale, w_scale, block, rows, jax_or_build):
    def full(count, scale):
        groups = np.full((count, 2 if block else 1), scale, np.float32)
        return jq.QArray.from_codes(
            np.full((count, 64), code), Scheme("int8", block_size=block or 64), groups
        )

    y = full(rows, x_scale) @ full(3, w_scale).T
    np.testing.assert_allclose(y, np.full((rows, 3), 64.0 * code**2 * x_scale * w_scale), rtol=1e-5)


def test_a_huge_block_leaves_a_tiny_one_its_digits(build):
    scheme = Scheme("int8", block_size=32)
    x = jq.QArray.from_codes(np.full((1, 64), 100), scheme, np.float32([[1e31, 1e-36]]))
    w = jq.QArray.from_codes([[0] * 32 + [1] * 32], scheme, np.float32([[1, 1e30]]))
    np.testing.assert_allclose(x @ w.T, [[3.2e-3]], rtol=1e-6)


@either_layout
@pytest.mark.parametrize("format", ["int4", "uint4", "float4_e2m1fn"])
def test_sums_of_narrow_codes_never_wrap(format, layout, build):
    """Without VNNI, 16 of their products are added in 16 bits."""
    x = jq.QArray.from_codes(np.tile([[-128], [127]] * 2, 64), "int8", 1.0)
    codes = np.tile(np.arange(16)[:, None] - 8 * (format == "int4"), 64)
    w = jq.QArray.from_codes(codes.T if layout == "in_out" else codes, format, 1.0)
    w = w if layout == "in_out" else w.T
    wanted = np.asarray(jq.dequantize(x)) @ np.asarray(jq.dequantize(w))
    assert_same_bits(x @ w + 0, wanted + 0)
    assert_same_bits(x[:2] @ w + 0, wanted[:2] + 0)
