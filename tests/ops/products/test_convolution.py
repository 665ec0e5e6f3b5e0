"""`conv_general_dilated`, against NumPy."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from jax import lax
from products import (
    assert_within,
    convolved,
    handlers_in,
    loop_of,
    quickly,
    temporary_bytes,
    values_of,
)

import jaxquant as jq
from jaxquant import Scheme
from jaxquant._backends.choice import use_build
from jaxquant._ops.products.activations import Activations
from jaxquant._ops.products.convolve import Convolution, convolve

LAST = "NHWC", "OHWI", "NHWC"
PER_OUTPUT = Scheme("int8", axis=0)
ASYMMETRIC = Scheme("int8", symmetric=False)
UINT8 = Scheme("uint8")


def normal(*shape):
    rng = np.random.default_rng(shape)
    return rng.standard_normal(shape, np.float32) * np.exp(rng.standard_normal(shape, np.float32))


def quantized(array, scheme):
    return quickly(lambda array: jq.quantize(array, scheme), array)


def conv(x, q, strides=(1, 1), padding=((1, 1), (1, 1)), groups=1, **options):
    function = jq.conv_general_dilated
    return function(x, q, strides, padding, None, None, LAST, groups, **options)


def check(y, x, w, strides=(1, 1), padding=((1, 1), (1, 1)), of_x=(1, 1), of_w=(1, 1), groups=1):
    x, w, geometry = values_of(x), values_of(w), (strides, padding, of_x, of_w, groups)
    exact, size = convolved(x, w, *geometry), convolved(np.abs(x), np.abs(w), *geometry)
    assert_within(y, exact, size, math.prod(w.shape[1:]))


@pytest.mark.parametrize("seed", range(160))
def test_any_convolution(jax_or_build, seed):
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    def each(*choices):
        return tuple(one_of(*choices) for _ in range(rank))

    rank = one_of(1, 2, 2, 3)
    groups, channels, outputs = one_of(
        (1, one_of(1, 3, 8, 32, 40, 64), one_of(1, 7, 16, 70)),
        (1, one_of(16, 32, 96), one_of(8, 33)),
        (one_of(2, 3, 20), one_of(1, 2, 4, 8, 32), one_of(1, 2, 4, 17)),
        (one_of(5, 32, 75), 1, one_of(1, 1, 3)),
    )
    x = normal(one_of(1, 2, 3), *each(*(1, 4, 7, 19 if rank < 3 else 5)), groups * channels)
    w = normal(groups * outputs, *each(1, 2, 3, 3, 5 if rank < 3 else 1), channels)
    padding = tuple(zip(each(0, 1, 1, 2, 4), each(-1, 0, 1, 2, 3), strict=True))
    padding = one_of(padding, tuple(pair[::-1] for pair in padding))
    geometry = each(1, 1, 2, 3), padding, each(1, 1, 1, 2, 3), each(1, 1, 2)

    # Each operand is stored in an order of its own, which the dimension numbers undo.
    natural = np.arange(rank + 2)
    orders = [one_of(natural, natural, rng.permutation(rank + 2)) for _ in range(3)]
    places = [np.argsort(order).tolist() for order in orders]
    numbers = lax.ConvDimensionNumbers(*((first, last, *rest) for first, *rest, last in places))
    (image, *_, channel), (output, *_, summed), _ = places
    scheme = one_of(
        Scheme(one_of("int8", "uint8", "int4", "float8_e4m3fn")),
        Scheme(one_of("int8", "uint8", "uint4", "int6", "int2", "float8_e5m2"), axis=output),
        Scheme("int8", axis=one_of(output, summed)),
        Scheme(one_of("int4", "uint4", "int8", "nf4", "float4_e2m1fn"), axis=summed, block_size=16),
    )
    rule = one_of(
        None,
        Scheme(one_of("int8", "uint8", "uint4", "float8_e4m3fn")),
        Scheme(one_of("int8", "uint8"), axis=one_of(image, image, channel)),
        Scheme(one_of("int8", "uint8"), axis=channel, block_size=one_of(8, 32)),
    )
    dtype, is_given = one_of(np.float32, np.float32, jnp.bfloat16), one_of(False, True)
    x = one_of(x, np.maximum(x, 0))
    x, q = x.transpose(orders[0]).astype(dtype), quantized(w.transpose(orders[1]), scheme)
    codes = quantized(x, rule) if rule else x

    def function(x, q):
        return jq.conv_general_dilated(x, q, *geometry, numbers, groups, activations=rule)

    # Some layouts have no kernel, which the fixture's `strict` would refuse.
    with (jq.use_backend if jax_or_build == "jax" else use_build)(jax_or_build):
        y = np.asarray(jax.jit(function)(codes if is_given else x, q))
    assert y.dtype == (np.float32 if rule and is_given else dtype)
    x, w, y = map(np.transpose, (values_of(codes), values_of(q), y), places)
    check(y, x, w, *geometry, groups)


@pytest.mark.parametrize("scheme", [ASYMMETRIC, Scheme("uint8", axis=0), Scheme("int8")], ids=str)
@pytest.mark.parametrize(
    ("shape", "outputs", "padding"),
    [
        ((2, 7, 7, 64), 16, ((1, 1), (1, 1))),
        ((3, 21, 16, 19), 70, ((0, 3), (-1, 2))),
        ((1, 6, 40, 3), 9, ((0, 0), (0, 0))),
        ((1, 8, 8, 100), 130, ((1, 1), (1, 1))),
    ],
    ids=str,
)
@pytest.mark.parametrize("outputs_last", [False, True])
def test_winograd_tiles_give_the_exact_sums_of_patches(
    build, shape, outputs, padding, scheme, outputs_last
):
    x, q = (
        quantized(normal(*shape), scheme),
        quantized(normal(outputs, 3, 3, shape[-1]), PER_OUTPUT),
    )
    if outputs_last:
        q = quantized(normal(3, 3, shape[-1], outputs), Scheme("int8", axis=3)).transpose(
            3, 0, 1, 2
        )
    y = conv(x, q, padding=padding)
    otherwise = "direct" if build.endswith("+vnni") else "panels"
    assert loop_of(y) == ("winograd" if build in ("avx2", "avx512") else otherwise)
    check(y, x, q, padding=padding)
    assert_same_bits(y[:, ::2, ::2], conv(x, q, (2, 2), padding))


@pytest.mark.parametrize("channels", [5, 20, 244])
@pytest.mark.parametrize("outputs_last", [False, True])
def test_each_image_is_padded_with_its_own_zero_point(build, channels, outputs_last):
    """With the most channels, a panel of weights ends within a pixel."""
    x = normal(3, 5, 4, channels) + np.float32([-30, 0, 30])[:, None, None, None]
    x, w = quantized(x, Scheme("int8", axis=0, symmetric=False)), normal(3, 5, channels, 70)
    if outputs_last:
        q = quantized(w, Scheme("uint8", axis=3)).transpose(3, 0, 1, 2)
    else:
        q = quantized(w.transpose(3, 0, 1, 2), Scheme("uint8", axis=0))
    padding = (2, 1), (1, 3)
    check(conv(x, q, padding=padding), x, q, padding=padding)


@pytest.mark.parametrize(
    ("channels", "scheme", "activations"),
    [
        (40, PER_OUTPUT, "int8"),
        (256, PER_OUTPUT, "int8"),
        (64, Scheme("uint8", block_size=16), "int8"),
        (45, Scheme("uint8", axis=0), Scheme("int8", axis=0)),
    ],
    ids=str,
)
def test_an_image_without_negative_values_gives_the_same_bits_alone(
    on_the_fastest_kernel, channels, scheme, activations
):
    """Alone it may take another microkernel, which one negative code would send wrong."""
    x = np.sign(normal(2, 7, 6, channels)).clip(0) * np.float32(3)
    x[1, -1, -1, -1] = -3
    q = quantized(np.sign(normal(20, 2, 3, channels)), scheme)
    both = conv(x, q, activations=activations)
    check(both, quantized(x, "int8"), q)
    assert_same_bits(both[:1], conv(x[:1], q, activations=activations))


@pytest.mark.parametrize("channels", [512, 1024, 2048])
def test_the_largest_sums_do_not_wrap(build, channels):
    x = jq.QArray.from_codes(np.full((1, 8, 8, channels), 255, np.uint8), "uint8", 2.0**100)
    q = jq.QArray.from_codes(np.full((2, 3, 3, channels), -128, np.int8), "int8", 2.0**-100)
    check(conv(x, q), x, q)


@pytest.mark.parametrize(
    ("channels", "groups", "scheme", "is_narrowed"),
    [
        (40, 1, PER_OUTPUT, True),
        (64, 1, Scheme("int4", block_size=32), True),
        (96, 3, Scheme("uint8", axis=0), True),
        (24, 1, PER_OUTPUT, False),
        (36, 1, PER_OUTPUT, True),
        (48, 48, PER_OUTPUT, False),
        (32, 1, Scheme("float8_e4m3fn"), True),
    ],
    ids=str,
)
def test_the_bare_name_scales_each_pixel(either_backend, channels, groups, scheme, is_narrowed):
    x, q = normal(2, 6, 5, channels), quantized(normal(48, 3, 3, channels // groups), scheme)
    by_pixel = Scheme("int8", block_size=channels // groups, convention="torch")
    y = conv(x, q, groups=groups, activations="int8")
    check(y, quantized(x, by_pixel) if is_narrowed else x, q, groups=groups)


def test_a_static_range_clips_and_pads_with_its_zero_point(either_backend):
    x, q = normal(2, 9, 8, 5), quantized(normal(6, 3, 3, 5), PER_OUTPUT)
    bounds = np.float32([-0.5, 3])
    numbers = lax.conv_dimension_numbers(x.shape, q.shape, LAST)
    how = Convolution((1, 1), ((1, 1),) * 2, (1, 1), (1, 1), numbers, 1, 1, "highest", x.dtype)
    y, route = convolve(x, q, how, Activations(ASYMMETRIC, bounds))
    assert route.kernel.startswith("integer_convolution on ")
    check(y, jq.quantize(x, ASYMMETRIC, jq.calibrate(bounds, ASYMMETRIC)), q)


@pytest.mark.parametrize("shape", [(2, 1, 1, 8), (2, 3, 2, 8)], ids=str)
def test_padding_is_zero_under_a_zero_point_that_is_no_code(either_backend, shape):
    x = jq.QArray.from_codes(np.full(shape, 7, np.int8), "int8", 0.5, jnp.int32(300))
    q = quantized(normal(4, 1, 1, 8), PER_OUTPUT)
    check(conv(x, q), x, q)


@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [
        ((0, 4, 4, 8), (2, 3, 3, 8)),
        ((1, 0, 4, 8), (2, 1, 3, 8)),
        ((1, 4, 4, 0), (2, 3, 3, 0)),
        ((1, 4, 4, 8), (0, 3, 3, 8)),
        ((1, 1, 4, 8), (2, 5, 3, 8)),
    ],
    ids=str,
)
@pytest.mark.parametrize("activations", [None, "int8", UINT8], ids=str)
@pytest.mark.sampled
def test_empty_arrays(x_shape, w_shape, activations):
    x, q = np.ones(x_shape, np.float32), quantized(np.ones(w_shape, np.float32), PER_OUTPUT)
    check(conv(x, q, activations=activations), x, q)


def test_batch_groups_and_quantized_images_with_float_filters():
    x, w = normal(4, 3, 6), normal(6, 3, 2)
    options = {"window_strides": [1], "padding": "SAME", "batch_group_count": 2}
    for pair in (x, quantized(w, PER_OUTPUT)), (quantized(x, "uint8"), w):
        expected = lax.conv_general_dilated(*map(values_of, pair), **options)
        np.testing.assert_allclose(jq.conv_general_dilated(*pair, **options), expected, atol=1e-4)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)], ids=str)
@pytest.mark.parametrize(("groups", "activations"), [(1, None), (1, UINT8), (2, UINT8), (16, None)])
def test_vmap(either_backend, axes, groups, activations):
    xs, ws = normal(2, 2, 6, 7, 16), normal(2, 16, 3, 3, 16 // groups)

    def function(x, w):
        return conv(x, jq.quantize(w, PER_OUTPUT), groups=groups, activations=activations)

    given = [array if axis == 0 else array[1] for array, axis in zip((xs, ws), axes, strict=True)]
    x = quantized(xs[1], activations) if activations else xs[1]
    y = jax.jit(jax.vmap(function, axes))(*given)
    check(y[1], x, quantized(ws[1], PER_OUTPUT), groups=groups)


@pytest.mark.parametrize(("groups", "activations"), [(1, None), (1, UINT8), (2, None), (16, None)])
def test_gradients_by_the_input_and_the_scales(either_backend, groups, activations):
    x, q = normal(2, 6, 5, 16), quantized(normal(16, 3, 3, 16 // groups), PER_OUTPUT)

    def gradients(product):
        def loss(x, scale):
            y = product(x, jq.QArray.from_codes(q.codes, PER_OUTPUT, scale))
            return (y * normal(*y.shape)).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(x, q.scale)

    def in_floats(x, q):
        if activations:
            x += lax.stop_gradient(jq.fake_quantize(x, activations) - x)
        return conv(x, jq.dequantize(q), (2, 1), groups=groups)

    fused = gradients(partial(conv, strides=(2, 1), groups=groups, activations=activations))
    for actual, expected in zip(fused, gradients(in_floats), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("activations", [None, "int8", UINT8], ids=str)
def test_neither_patches_nor_float_filters_are_built(on_the_fastest_kernel, activations):
    x, q = normal(1, 16, 16, 64), quantized(normal(128, 3, 3, 64), PER_OUTPUT)
    function = partial(conv, activations=activations)
    assert "convolution" in handlers_in(function, x, q)
    assert temporary_bytes(function, x, q) < min(x.nbytes, q.size)


def test_bad_geometry_is_refused_as_jax_does():
    with pytest.raises(ValueError, match="feature dimension"):
        conv(normal(1, 4, 4, 8), quantized(normal(2, 3, 3, 5), PER_OUTPUT))
