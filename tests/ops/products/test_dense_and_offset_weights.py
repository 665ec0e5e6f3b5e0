"""Products with dense codes, trellis codes, offsets and quantized scales, against float64."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from effort import THOROUGH
from hypothesis import given, settings
from hypothesis import strategies as st
from made_weights import made
from products import assert_within, convolved, handlers_in, loop_of
from reference import TRELLISES

import jaxquant as jq
from jaxquant import Codebook, Scheme
from jaxquant._backends.choice import use_build

PRESETS = ("q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs", "binary")
SCHEMES = (
    *map(Scheme, PRESETS),
    Scheme("int3", block_size=24, dense=True),
    Scheme("uint3", block_size=8, dense=True, offset=True),
    Scheme("int5", block_size=128, dense=True),
    Scheme("uint6", block_size=48, offset=True, scale_dtype="bfloat16"),
    Scheme("uint8", block_size=5, offset=True),
    Scheme("int8", block_size=1 << 14, offset=True),
    Scheme(Codebook([-3, 100]), block_size=16, dense=True),
    Scheme(Codebook([-90, -7, -2, 0, 1, 3, 8, 77]), block_size=32, dense=True),
    Scheme(Codebook([-7, -2, 0, 1, 3]), block_size=32, dense=True, offset=True),
    Scheme(Codebook(np.linspace(-1, 1, 20) ** 3), block_size=32, dense=True),
    Scheme("int4", block_size=8, scale_scheme=Scheme("int2", block_size=32)),
    # No kernel decodes these scales.
    Scheme("int4", block_size=16, scale_scheme=Scheme("int8", block_size=3)),
    Scheme("int4", block_size=16, scale_scheme=Scheme(Codebook([-1, 0.3, 2]), block_size=8)),
)
INPUTS = {
    "floats": None,
    "int8": Scheme("int8", block_size=32),
    "int8 rows": Scheme("int8", axis=0),
    "zero points": Scheme("uint8", block_size=16),
}


def assert_product(y, x, w):
    x = np.float64(x)
    assert_within(np.asarray(y), x @ w.values, np.abs(x) @ w.sizes, x.shape[-1])


def inputs(rng, shape, kind):
    """An operand and its values."""
    if kind == "floats":
        return (x := rng.standard_normal(shape, np.float32)), x
    q, values, _ = made(rng, shape, INPUTS[kind])
    if kind != "zero points":
        return q, values
    zero_point = rng.integers(256, size=q.scale.shape, dtype=np.uint8)
    steps = np.float32(q.data) - zero_point.repeat(16, -1)[:, : shape[1]]
    return replace(q, zero_point=zero_point), steps * q.scale.repeat(16, -1)[:, : shape[1]]


def whole_numbers(rng, shape):
    """With 127 in every block, they are their own int8 codes."""
    x = rng.integers(-127, 128, shape)
    x[..., ::32] = 127
    return np.float32(x)


@pytest.mark.every_case
@settings(max_examples=1500 if THOROUGH else 30)
@given(
    st.sampled_from(SCHEMES),
    st.sampled_from(("(N, K)", "(N, K)", "(K, N)", "(K, N) with blocks along N")),
    st.sampled_from((1, 1, 2, 3, 7, 19)),
    st.sampled_from((3, 64, 203, 256, 576, 1024, 2568)),
    st.sampled_from((1, 9, 70, 256, 301)),
    st.sampled_from(tuple(INPUTS)),
)
def test_any_sizes_in_either_layout(build, scheme, layout, rows, k, n, kind):
    rng = np.random.default_rng([rows, k, n])
    if layout == "(N, K)":
        w = made(rng, (n, k), scheme).T
    else:
        w = made(rng, (k, n), replace(scheme, axis=0) if layout == "(K, N)" else scheme)
    x, values = inputs(rng, (rows, k), kind)
    with use_build(build, strict="fused"):
        assert_product(jax.jit(jq.matmul)(x, w.q), values, w)


@pytest.mark.parametrize("format", ["int5", "uint5", "int6", "uint6"])
@pytest.mark.parametrize("rows", [2, 6])
@pytest.mark.parametrize("layout", ["(N, K)", "(K, N)"])
def test_the_largest_products_do_not_wrap(build, format, rows, layout):
    rng, bits = np.random.default_rng(0), int(format[-1])
    ends = np.array([0, (1 << bits) - 1]) - (format[0] == "i") * (1 << bits - 1)
    scheme, codes = Scheme(format, block_size=32, dense=bits == 5), ends[:, None].repeat(64, 1)
    if layout == "(N, K)":
        w = made(rng, (2, 64), scheme, codes).T
    else:
        w = made(rng, (64, 2), replace(scheme, axis=0), codes.T)
    x = made(rng, (rows, 64), INPUTS["int8"], np.resize([-128, 127], rows)[:, None].repeat(64, 1))
    with use_build(build, strict="fused"):
        assert_product(jax.jit(jq.matmul)(x.q, w.q), x.values, w)


@pytest.mark.parametrize("name", TRELLISES)
@pytest.mark.parametrize("layout", ["(N, K)", "(K, N)"])
@pytest.mark.parametrize("kind", ["floats", "int8 rows"])
def test_trellis_sums_are_exact_in_every_loop(build, name, layout, kind):
    """With scales of 1, every sum is an integer that float32 holds."""
    rng, (k, n) = np.random.default_rng(0), (1056, 37) if layout == "(N, K)" else (523, 288)
    shape, scheme = (n, k) if layout == "(N, K)" else (k, n), Scheme(name)
    codes = rng.integers(1 << TRELLISES[name].bits, size=shape)
    codes[:4, :64] = 0  # Levels of -127, whose pairs of products must not saturate.
    codes[2:4, :64] = 1
    q, w = jq.QArray.from_codes(codes, scheme, 1.0), TRELLISES[name].decode(codes)
    q, w = (q.T, w.T) if layout == "(N, K)" else (q, w)
    xs = [rng.integers(-200, 128, (rows, k)).clip(-128) for rows in (1, 2, 3, 7, 19)]
    operands = [
        np.float32(x) if kind == "floats" else jq.QArray.from_codes(x, "int8", 1.0) for x in xs
    ]
    with use_build(build, strict="fused"):
        ys = jax.jit(lambda xs, q: [x @ q for x in xs])(operands, q)
    for x, y in zip(xs, ys, strict=True):
        np.testing.assert_array_equal(y, x @ w)


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme("trellis2", axis=0, scale_dtype="float16"),
        Scheme("trellis2", block_size=48),
        Scheme("trellis3", block_size=32, scale_scheme=Scheme("int6", block_size=8)),
        Scheme("trellis3", block_size=160),
        Scheme("trellis4", block_size=40),
        Scheme("trellis4", block_size=5),
    ],
    ids=str,
)
@pytest.mark.parametrize("transposed", [True, False])
def test_trellis_words_stay_whole_under_any_blocks(build, scheme, transposed):
    rng = np.random.default_rng(0)
    w = made(rng, (70, 864), scheme)
    w = w.T if transposed else w
    kinds = "floats", "int8 rows", "zero points"
    pairs = [inputs(rng, (rows, len(w.values)), kind) for rows in (1, 19) for kind in kinds]
    with use_build(build, strict="fused"):
        ys = jax.jit(lambda xs, q: [x @ q for x in xs])([x for x, _ in pairs], w.q)
    for (_, values), y in zip(pairs, ys, strict=True):
        assert_product(y, values, w)


@pytest.fixture
def fused(on_the_fastest_kernel):
    with jq.use_backend(on_the_fastest_kernel, strict="fused"):
        yield on_the_fastest_kernel


@pytest.mark.sampled
@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("loop", ["stream_rows", "stream_columns"])
def test_presets_take_one_call_and_sum_in_integers(name, loop, fused):
    rng = np.random.default_rng(1)
    if loop == "stream_rows":
        w = made(rng, (40, 576), name).T
    else:
        w = made(rng, (576, 40), Scheme(name, axis=0))
    x = whole_numbers(rng, (1, 576))
    product = jax.jit(partial(jq.matmul, activations="int8"))
    assert handlers_in(product, x, w.q) == ["integer_matmul"]
    y = product(x, w.q)
    assert loop_of(y) == loop
    assert_product(y, x, w)


@pytest.mark.sampled
@pytest.mark.parametrize("name", TRELLISES)
@pytest.mark.parametrize(("rows", "loop"), [(1, "stream_rows"), (12, "panels")])
def test_a_trellis_takes_one_call_and_sums_in_integers(name, rows, loop, fused):
    rng = np.random.default_rng(1)
    w, x = made(rng, (40, 576), Scheme(name, axis=0)).T, whole_numbers(rng, (rows, 576))
    product = jax.jit(partial(jq.matmul, activations="int8"))
    assert handlers_in(product, x, w.q) == ["integer_matmul"]
    y = product(x, w.q)
    assert loop_of(y) == loop
    assert_product(y, x, w)


@pytest.mark.sampled
@pytest.mark.parametrize("name", [*PRESETS, "trellis3"])
@pytest.mark.parametrize("rows", [1, 12])
def test_the_gradient_reads_the_same_storage(name, rows, fused):
    rng = np.random.default_rng(2)
    w, cotangent = made(rng, (70, 512), name), rng.standard_normal((rows, 70), np.float32)
    gradient = jax.jit(jax.grad(lambda x, q: jnp.vdot(x @ q.T, cotangent)))
    x = np.zeros((rows, 512), np.float32)
    assert handlers_in(gradient, x, w.q) == ["matmul"]
    assert_product(gradient(x, w.q), cotangent, w)


@pytest.mark.parametrize("rows", [1, 12])
def test_an_infinite_input_meets_the_whole_weight(rows, fused):
    """Taken apart, the level and the offset would give inf - inf."""
    q = jq.QArray.from_codes([[3, 1]], Scheme("uint4", block_size=2, offset=True), 1.0, -1.0)
    assert (np.float32([[np.inf, 1]] * rows) @ q.T).tolist() == [[np.inf]] * rows


def test_an_offset_that_is_not_finite_stays_in_its_output(fused):
    rng = np.random.default_rng(3)
    w, x = made(rng, (3, 96), "q4_1"), whole_numbers(rng, (1, 96))
    w.q.zero_point[1, 0] = np.inf
    assert np.isfinite(jq.matmul(x, w.q.T, activations="int8")).tolist() == [[True, False, True]]


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["q4_1", "q5_0", "q3_k", "q5_k"])
@pytest.mark.parametrize("activations", [None, "int8"])
@pytest.mark.parametrize("axis", [1, 2])
def test_gathered_matrices(name, activations, axis, fused):
    rng = np.random.default_rng(4)
    stack = made(rng, (3, 320, 20) if axis == 1 else (3, 20, 320), Scheme(name, axis=axis))
    if axis == 2:
        stack = stack._make(part.mT for part in stack)
    x = whole_numbers(rng, (11, 320))
    y = jq.ragged_dot(x, stack.q, [1, 0, 10], activations=activations)
    for rows, matrix in (slice(1), 0), (slice(1, None), 2):
        w = stack._replace(values=stack.values[matrix], sizes=stack.sizes[matrix])
        assert_product(y[rows], x[rows], w)


@pytest.mark.sampled
@pytest.mark.parametrize("activations", [None, "int8"])
def test_gathered_trellis_matrices(activations, fused):
    rng = np.random.default_rng(4)
    stack = made(rng, (3, 20, 96), Scheme("trellis3", axis=2, block_size=96))
    x = whole_numbers(rng, (11, 96))
    y = jq.ragged_dot(x, stack.q.mT, [1, 0, 10], activations=activations)
    for rows, matrix in (slice(1), 0), (slice(1, None), 2):
        w = stack._replace(values=stack.values[matrix].T, sizes=stack.sizes[matrix].T)
        assert_product(y[rows], x[rows], w)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["q4_1", "q5_0", "q2_k", "trellis3"])
@pytest.mark.parametrize("activations", [None, "int8"])
def test_convolutions(name, activations, fused):
    rng = np.random.default_rng(5)
    w, x = made(rng, (5, 3, 3, 32), name), whole_numbers(rng, (2, 4, 5, 32))
    geometry = (1, 1), ((1, 1), (1, 1)), (1, 1), (1, 1)
    y = jq.conv_general_dilated(
        x, w.q, *geometry, ("NHWC", "OHWI", "NHWC"), activations=activations
    )
    exact, size = convolved(x, w.values, *geometry), convolved(np.abs(x), w.sizes, *geometry)
    assert_within(np.asarray(y), exact, size, 9 * 32)


def test_a_depthwise_convolution_with_offsets(fused):
    rng = np.random.default_rng(6)
    w = made(rng, (10, 3, 3, 1), Scheme("uint8", axis=0, offset=True))
    x, geometry = whole_numbers(rng, (1, 4, 5, 10)), ((1, 1), ((1, 1), (1, 1)), (1, 1), (1, 1))
    y = jq.conv_general_dilated(x, w.q, *geometry, ("NHWC", "OHWI", "NHWC"), 10)
    exact, size = (convolved(a, b, *geometry, 10) for a, b in [(x, w.values), (abs(x), w.sizes)])
    assert_within(np.asarray(y), exact, size, 9)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["q5_0", "q3_k", "q4_k"])
@pytest.mark.parametrize("k", [256, 576, 1024])
@pytest.mark.parametrize("spec", [jax.P("d"), jax.P(None, "d")], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_shards(name, k, spec, axis, fused):
    rng, mesh = np.random.default_rng(7), jax.sharding.Mesh(jax.devices()[:2], "d")
    w = made(rng, (16, k) if axis else (k, 16), Scheme(name, axis=axis))
    w, x = w.T if axis else w, whole_numbers(rng, (3, k))

    def product(x, q):
        data = jax.lax.with_sharding_constraint(q.data, jax.NamedSharding(mesh, spec))
        return jq.matmul(x, replace(q, data=data), activations="int8")

    assert_product(jax.jit(product)(x, w.q), x, w)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["q5_1", "q3_k", "q4_k"])
@pytest.mark.parametrize("spec", [jax.P("d"), jax.P(None, "d")], ids=str)
def test_explicit_shards(name, spec, fused):
    rng = np.random.default_rng(7)
    w, x = made(rng, (6, 512), name), whole_numbers(rng, (3, 512))
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))):
        numbers = ((1,), (1,)), ((), ())
        product = partial(jq.dot_general, dimension_numbers=numbers, out_sharding=jax.P())
        assert_product(jax.jit(product)(x, jax.device_put(w.q, spec)), x, w.T)


def test_one_level_of_the_scales_can_be_mapped_alone(either_backend):
    rng = np.random.default_rng(8)
    w, x = made(rng, (3, 256), "q6_k"), whole_numbers(rng, (1, 256))

    def product(factors):
        return x @ replace(w.q, scale=replace(w.q.scale, scale=factors)).T

    y = jax.jit(jax.vmap(product))(np.stack([w.q.scale.scale, -w.q.scale.scale]))
    assert_product(y[:, 0], np.concatenate([x, -x]), w.T)
