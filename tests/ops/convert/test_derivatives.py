"""The derivatives of `fake_quantize`, `quantize_gradient`, `dequantize` and `cast`."""

# ruff: noqa: E731

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from bits import assert_same_bits
from operations import assert_close_tree, assert_same_tree, normal

import jaxquant as jq
from jaxquant import QParams, Scheme

X, COTANGENT = 3 * normal(6, 10), normal(6, 10, seed=1)

# The open interval of `x / scale + zero_point` in which nothing is clipped.
INSIDE = {"uint3": (-0.5, 7.5), "float4_e2m1fn": (-7, 7), jq.Codebook([-2, 0, 1]): (-3, 1.5)}
# A scheme's arguments, and the rows and columns that share a scale.
GROUPS = {
    "tensor": ({}, (6, 10)),
    "axis": ({"axis": 1}, (6, 1)),
    "block": ({"axis": 0, "block_size": 4}, (4, 1)),
    "tile": ({"block_size": (4, 3)}, (4, 3)),
}


def spread(per_group, extents):
    return np.kron(per_group, np.ones(extents, np.float32))[: X.shape[0], : X.shape[1]]


def summed(per_value, extents):
    for axis, extent in enumerate(extents):
        per_value = np.add.reduceat(per_value, range(0, X.shape[axis], extent), axis)
    return per_value.astype(np.float32)


def slope_of(function, x):
    return jax.grad(lambda x: function(x).astype(jnp.float32).sum())(jnp.asarray(x))


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("format", INSIDE, ids=["integer", "float", "codebook"])
def test_the_table(format, groups, either_backend):
    arguments, extents = GROUPS[groups]
    scheme, shape = Scheme(format, **arguments), summed(X, extents).shape
    zero_point = 3 + normal(*shape, seed=2) if format == "uint3" else None
    params = QParams(
        0.4 + np.abs(normal(*shape)) / 4, zero_point, np.full((1, 1), 0.75, np.float32)
    )
    tangents = jax.tree.map(lambda leaf: normal(*leaf.shape, seed=3), (X, params))

    @jax.jit
    def run(*primals):
        def function(x, params):
            return jq.fake_quantize(x, scheme, params)

        y, pull_back = jax.vjp(function, *primals)
        return y, pull_back(COTANGENT), jax.jvp(function, primals, tangents)[1]

    y, gradients, tangent = jax.device_get(run(X, params))
    s = spread(params.scale, extents) * 0.75
    v = X / s
    position = v if zero_point is None else v + spread(zero_point.round(), extents)
    inside = (INSIDE[format][0] < position) & (position < INSIDE[format][1])
    assert 0 < inside.mean() < 1
    by_scale = summed(COTANGENT * (y / s - inside * v), extents)
    wanted = QParams(
        by_scale * 0.75,
        None if zero_point is None else summed(COTANGENT * -s * ~inside, extents),
        np.sum(by_scale * params.scale, keepdims=True),
    )
    assert_close_tree(gradients, (COTANGENT * inside, wanted))
    along_tangents = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradients, tangents)))
    np.testing.assert_allclose(np.vdot(tangent, COTANGENT), along_tangents, rtol=1e-4)


@pytest.mark.parametrize(
    ("format", "inside", "outside"),
    [
        ("int8", [127, 127.4, -128.5, 0], [127.5, 127.6, -128.6, 1e10]),
        ("float8_e4m3fn", [448, 464, -464, 1e-30], [465, -465, 1e10, -1e10]),
        (jq.Codebook([-2, 0, 1]), [-3, 1.5, 0, 1], [-3.001, 1.501, 9, -9]),
    ],
)
def test_the_ends_are_inside(format, inside, outside, either_backend):
    x = np.float32([*inside, *outside, np.inf, -np.inf, np.nan])
    assert slope_of(lambda x: jq.fake_quantize(x, format, 1.0), x).tolist() == [1] * 4 + [0] * 7


def test_infinities_give_the_scale_a_finite_gradient():
    x = np.float32([np.inf, -np.inf, 3e38])
    assert slope_of(lambda s: jq.fake_quantize(x, "int4", s), 0.5) == 7 - 8 + 7


def test_a_block_of_zeros_gives_finite_gradients():
    x = np.zeros(32, np.float32)
    params = jq.calibrate(x, "mxfp4")
    function = lambda x, p: jq.fake_quantize(x, "mxfp4", p, estimator=lambda v, _: 1 + v).sum()
    by_x, by_params = jax.grad(function, (0, 1))(x, params)
    assert (by_x.tolist(), by_params.scale.tolist()) == ([1] * 32, [0])


@pytest.mark.parametrize("scale_dtype", ["bfloat16", "float8_e4m3fn", "float8_e8m0fnu"])
def test_the_rounding_of_a_scale_is_straight_through(scale_dtype):
    scheme = Scheme("int4", scale_dtype=scale_dtype)
    rounded = jq.quantize(X, scheme, 0.3).scale.astype(jnp.float32).item()
    assert rounded != np.float32(0.3)
    actual = slope_of(lambda s: jq.fake_quantize(X, scheme, s), 0.3)
    assert_close_tree(actual, slope_of(lambda s: jq.fake_quantize(X, "int4", s), rounded))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_calibrated_scale_is_a_constant(dtype, either_backend):
    x = X.astype(dtype)
    assert_same_bits(slope_of(lambda x: jq.fake_quantize(x, "uint4"), x), np.ones_like(x))
    assert not slope_of(lambda x: jq.calibrate(x, "uint4").scale, x).any()


def test_the_mask_follows_the_random_rounding():
    def function(x, format):
        return jq.fake_quantize(x, format, 1.0, rounding="stochastic", key=jax.random.key(0))

    x = np.full(64, 7.5, np.float32)
    assert_same_bits(slope_of(lambda x: function(x, "int4"), x), 8 - function(x, "int8"))


@pytest.mark.parametrize(
    ("estimator", "slopes"),
    [
        ("identity", [1, 1]),
        (lambda v, inside: 3, [3, 3]),
        (lambda v, inside: inside, [1, 0]),
        (lambda v, inside: jnp.where(inside, v, 0.125), [2.5, 0.125]),
    ],
)
def test_estimators(estimator, slopes):
    function = lambda x: jq.fake_quantize(x, "int4", 0.5, estimator=estimator)
    assert slope_of(function, [1.25, 9.0]).tolist() == slopes
    assert function([1.25, 9.0]).tolist() == [1.0, 3.5]


def test_an_estimator_may_close_over_traced_values():
    @jax.jit
    def function(x, step, gain):
        estimator = lambda v, _: gain * step.astype(jnp.float32) * v
        return jq.fake_quantize(x, "int4", 1.0, estimator=estimator)

    assert jax.grad(function)(1.5, 2, 5.0) == 15
    assert jax.grad(jax.grad(function), (0, 2))(1.5, 2, 5.0) == (10, 3)


def test_second_order_equals_that_of_the_straight_through_formula(either_backend):
    def through(value, source):
        return source + jax.lax.stop_gradient(value - source)

    def formula(x, s, z):
        z = through(jnp.round(z), z)
        code = through(jnp.round(x / s), x / s) + z
        clamped = jax.lax.stop_gradient(jnp.clip(code, -8, 7))
        return (jnp.where(jnp.abs(code + 0.5) < 8, code, clamped) - z) * s

    def hessian(function):
        return jax.jit(jax.hessian(lambda a: jnp.sum(function(a[2:], a[0], a[1]) ** 2)))

    point = np.float32([0.5, 1.2, 0.3, -1.9, 7.0, -11.0])
    actual = hessian(lambda x, s, z: jq.fake_quantize(x, "int4", s, z))(point)
    assert_close_tree(actual, hessian(formula)(point))


@pytest.mark.parametrize("scheme", [Scheme("uint3", axis=0), Scheme("nvfp4")], ids=str)
def test_learned_parameters_deploy_as_they_trained(scheme):
    x, optimizer = normal(4, 64) ** 3, optax.rmsprop(2e-5)

    def error(params):
        return jnp.mean((jq.fake_quantize(x, scheme, params) - x) ** 2)

    def step(carry, _):
        params, state = carry
        loss, gradients = jax.value_and_grad(error)(params)
        updates, state = optimizer.update(gradients, state)
        return (optax.apply_updates(params, updates), state), loss

    start = jq.calibrate(x, scheme)
    start = QParams(start.scale * 0.5, start.zero_point, start.tensor_scale)
    (learned, _), losses = jax.lax.scan(step, (start, optimizer.init(start)), length=20)
    assert losses[-1] < losses[0]
    deployed = jq.dequantize(jq.quantize(x, scheme, learned))
    assert_same_bits(deployed, jq.fake_quantize(x, scheme, learned))


@pytest.mark.parametrize(
    ("scheme", "zero_point", "side", "far"),
    [
        ("uint8", None, 1, 255),
        ("int4", -8, 1, 15),
        ("uint4", 15, -1, -15),
        (jq.Codebook([0, 1, 3]), None, 1, 3),
        (Scheme("uint8", scale_dtype="float8_e8m0fnu"), None, 1, 255),
        ("mxfp8", None, 1, 448),
    ],
    ids=str,
)
def test_a_scale_below_zero_has_the_gradient_of_a_tiny_one(scheme, zero_point, side, far):
    def total(scale):
        return jq.fake_quantize([side * 0.02, side * 0.5], scheme, scale, zero_point).sum()

    for scale in 1e-30, -0.0, -1e-3:
        value, slope = jax.value_and_grad(total)(jnp.float32(scale))
        assert abs(value) < 1e-20
        assert slope == 2 * far


def test_a_negative_scale_that_reaches_its_values_has_the_usual_gradient():
    assert slope_of(lambda s: jq.fake_quantize([-1.125, -99.0], "uint4", s), -0.5) == -0.25 + 15


@pytest.mark.parametrize("scheme", ["uint8", "mxfp8"])
def test_a_learned_scale_comes_back_from_below_zero(scheme):
    x, optimizer = np.abs(normal(32)), optax.rmsprop(5e-4)

    def error(scale):
        return jnp.mean((jq.fake_quantize(x, scheme, scale) - x) ** 2)

    def step(carry, _):
        updates, state = optimizer.update(jax.grad(error)(carry[0]), carry[1])
        return (carry[0] + updates, state), None

    start = jnp.float32(-2e-3)
    (scale, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), length=30)
    assert scale > 0
    assert error(scale) < 0.05 * error(start)


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"estimator": lambda v, _: jnp.cos(v)}], ids=["default", "own estimator"]
)
def test_the_backward_pass_keeps_only_the_input_and_parameters(options, learned):
    scheme, x = Scheme("uint4", block_size=100), np.ones((64, 1024), jnp.bfloat16)
    params = jax.eval_shape(lambda: jq.calibrate(x, scheme))

    def pull_back(x, params):
        given = lambda p: p if learned else None
        return jax.vjp(lambda x, p: jq.fake_quantize(x, scheme, given(p), **options), x, params)[1]

    def nbytes(tree):
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    # The parameters are kept twice: as they were given, and rounded.
    assert nbytes(jax.eval_shape(pull_back, x, params)) <= nbytes((x, params, params))


@pytest.mark.parametrize("options", [{}, {"rounding": "stochastic", "key": np.uint32([1, 2])}])
def test_quantize_gradient(options, either_backend):
    cotangent = COTANGENT.copy()
    cotangent[0, 0] = np.nan
    y, pull_back = jax.vjp(lambda x: jq.quantize_gradient(x, "mxfp4", **options), X)
    assert_same_bits(y, X)
    assert_same_tree(pull_back(cotangent), (jq.fake_quantize(cotangent, "mxfp4", **options),))


@pytest.mark.parametrize(
    ("scheme", "dtype"), [("float8_e5m2", "float32"), ("int8", "float16"), ("mxfp4", "bfloat16")]
)
def test_an_overflow_in_the_cotangent_stays_visible(scheme, dtype):
    cotangent = np.array([np.inf, -np.inf, np.nan, 1, 0], jnp.dtype(dtype))
    pull_back = jax.vjp(lambda x: jq.quantize_gradient(x, scheme), jnp.zeros(5, dtype))[1]
    assert_same_bits(pull_back(cotangent)[0], cotangent)


def test_quantize_has_derivative_zero():
    assert not slope_of(lambda x: jq.dequantize(jq.quantize(x, "int8", 0.5)), X).any()
    assert not slope_of(lambda x: jq.dequantize(jq.quantize(x, "mxfp8")), X).any()
    assert not slope_of(lambda x: jq.cast(x, "int8"), X).any()


@pytest.mark.parametrize(
    ("scale_dtype", "slope"), [("float16", -1024), ("float8_e4m3fn", 0), ("float8_e8m0fnu", 0)]
)
def test_a_stored_scale_never_gives_a_nan_gradient(scale_dtype, slope):
    scheme = Scheme("int16", scale_dtype=scale_dtype)
    assert slope_of(lambda s: jq.dequantize(jq.QArray.from_codes([-1024], scheme, s)), 1.0) == slope


@pytest.mark.parametrize("fused", [False, True])
def test_dequantize_by_scales_and_bias(fused, either_backend):
    codes, scale = np.clip(X, -8, 7).astype(np.int8), normal(2, 4)

    def function(scale, factor, bias):
        params = QParams(scale, 2, factor)
        q = jq.QArray.from_codes(codes, Scheme("int4", block_size=(4, 3)), params)
        return jnp.vdot(jq.dequantize(q.T, bias=bias, fused=fused), COTANGENT.T)

    by_scale = summed(COTANGENT * (codes - 2), (4, 3))
    actual = jax.jit(jax.grad(function, (0, 1, 2)))(scale, 0.5, normal(6))
    assert_close_tree(actual, (by_scale * 0.5, np.vdot(by_scale, scale), COTANGENT.sum(1)))


@pytest.mark.parametrize(
    ("dtype", "overflow", "slopes"),
    [
        ("float8_e4m3fn", None, [1, 1, 0, 0, 0]),
        ("float8_e5m2", "nonfinite", [1, 1, 1, 1, 1]),
        ("float16", "saturate", [1, 1, 1, 0, 0]),
        ("bfloat16", None, [1, 1, 1, 1, 1]),
    ],
)
def test_cast_passes_the_tangent_unless_it_saturates(dtype, overflow, slopes, either_backend):
    x = np.float32([0.3, -448, 500, -1e6, np.inf])
    function = lambda x: jq.cast(x, dtype, overflow=overflow)
    assert slope_of(function, x).tolist() == slopes
    assert jax.jvp(function, (x,), (np.ones_like(x),))[1].tolist() == slopes


def test_the_compat_dequantizers_are_differentiable():
    codes = np.uint8([[[0, 51]]])
    by_range = slope_of(lambda pair: jq.compat.dequantize_minmax(codes, pair), [0.0, 1.0])
    assert_close_tree(by_range, np.float32([1.8, 0.2]))
    assert slope_of(lambda s: jq.compat.bolt_dequantize(np.int8([8]), s), 2.0) == -2


def test_a_derivative_passes_through_a_mapped_call_of_jit():
    snap = jax.jit(lambda scale, x: jq.fake_quantize(x, "int4", scale))
    scales = np.float32([0.25, 0.5])
    mapped = lambda scales, x: (jax.vmap(snap, (0, None))(scales, x) * COTANGENT[None]).sum()
    looped = lambda scales, x: sum((snap(scale, x) * COTANGENT).sum() for scale in scales)
    assert_close_tree(*(jax.grad(f, (0, 1))(scales, X) for f in (mapped, looped)))


def by_scales(x):
    return jq.dequantize(jq.QArray.from_codes(np.full(X.shape, 3), Scheme("int8", axis=1), x[0]))


LAYERS = {
    "activations": lambda x: jq.matmul(x, jq.quantize(normal(10, 10), "int8"), activations="int8"),
    "fake_quantize": lambda x: jq.fake_quantize(x, "int8", 0.05),
    "offset": lambda x: jq.fake_quantize(x, Scheme("uint8", offset=True)),
    "cast": lambda x: jq.cast(x, "bfloat16").astype("float32"),
    "dequantize": by_scales,
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled
def test_a_second_derivative_passes_through_a_scan(name):
    step = lambda x: jnp.sin(LAYERS[name](x))
    looped = lambda x: jax.lax.scan(lambda x, _: (step(x), None), x, length=2)[0].sum()
    second = lambda f: jax.jit(lambda x: jax.jvp(jax.grad(f), (x,), (COTANGENT,))[1])(X)
    expected = second(lambda x: step(step(x)).sum())
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(second(looped), expected, atol=1e-4 * np.abs(expected).max())
