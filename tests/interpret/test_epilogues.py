"""What follows a convolution runs in its kernel, with the results and derivatives that it had."""

from functools import partial

import jax
import numpy as np
import pytest
from bits import assert_same_bits
from jax import lax
from operations import assert_close_tree
from products import handlers_in, quickly

import jaxquant as jq
from jaxquant import Scheme
from jaxquant._types.qarray import with_input

relu = jax.nn.relu
ASYMMETRIC = Scheme("int8", symmetric=False)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def conv(x, w):
    groups, numbers = x.shape[-1] // w.shape[-1], ("NHWC", "OHWI", "NHWC")
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, groups)


def conv_apart(x, w):
    """No pattern spans the barrier."""
    return lax.optimization_barrier(conv(x, w))


def layer(channels, size=3, groups=1, static=None, seed=0):
    """Its gains are powers of two, so that a fused multiply-add changes no bit."""
    w = normal(channels, size, size, channels // groups, seed=seed) / 8
    w = quickly(lambda w: jq.quantize(w, Scheme("int8", axis=0)), w)
    if static:
        low, high = np.float32([-1.5 - seed, 4]).reshape(2, 1, 1, 1, 1)
        w = with_input(w, activations=static, low=low, high=high)
    mean, exponent, bias = normal(3, 1, 1, 1, channels, seed=seed)
    return {"w": w, "mean": mean, "gain": np.copysign(2 ** exponent.round(), bias), "bias": bias}


def layers(channels, groups=1, static=None):
    return [layer(channels, size, groups, static, seed) for seed, size in enumerate((3, 3, 1))]


def block(conv, params, x):
    def normed(layer, x):
        return (conv(x, layer["w"]) - layer["mean"]) * layer["gain"] + layer["bias"]

    first, second, shortcut = params
    return relu(normed(second, relu(normed(first, x))) + normed(shortcut, x))


def both_ways(model, transform=lambda function: function, **options):
    return [transform(jq.quantized(partial(model, c), **options)) for c in (conv, conv_apart)]


@pytest.mark.parametrize(
    ("shape", "groups", "static"),
    [
        ((3, 9, 7, 20), 1, ASYMMETRIC),
        ((2, 12, 11, 70), 1, Scheme("uint8")),
        ((2, 1, 1, 64), 1, Scheme("int8")),
        ((2, 5, 4, 35), 35, ASYMMETRIC),
        ((2, 5, 4, 6), 2, ASYMMETRIC),
        ((2, 5, 4, 16), 1, Scheme("int8", convention="torch")),
        ((2, 5, 4, 33), 1, None),
    ],
    ids=str,
)
def test_a_block_keeps_its_bits(build, shape, groups, static):
    params, x = layers(shape[-1], groups, static), normal(*shape)
    x[0, 0, 0, 0] = np.nan
    folded, apart = (jax.jit(f)(params, x) for f in both_ways(block, activations="int8"))
    assert_same_bits(folded, apart)
    assert np.isnan(folded[0]).any()
    assert np.isfinite(folded[1:]).all()


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_what_codes_cannot_hold_reaches_its_own_image_alone(jax_or_build, bad):
    def model(conv, params, x, residual):
        first, second, _ = params
        return relu(conv(relu(conv(x, first["w"]) + residual), second["w"]))

    x, residual = normal(2, 3, 5, 5, 20)
    residual[1, -1, -1, -1] = bad
    y = jax.jit(both_ways(model)[0])(layers(20, static=ASYMMETRIC), x, residual)
    assert np.isnan(y).mean((1, 2, 3)).tolist() == [0, bad != -np.inf, 0]


def test_a_static_block_is_three_calls_and_the_quantization_of_its_input(on_the_fastest_kernel):
    arguments = layers(16, static=ASYMMETRIC), normal(1, 4, 4, 16)
    text = jax.jit(both_ways(block, strict=True)[0]).lower(*arguments).compile().as_text()
    calls = [
        text.count(f'target="jaxquant_{name}') for name in ("epilogue", "convolution", "quantize")
    ]
    assert calls == [3, 0, 2]  # The first layer and the shortcut have ranges of their own.
    folded, apart = (jq.explain(partial(block, c), *arguments) for c in (conv, conv_apart))
    assert str(folded) == str(apart)


# Each takes a convolution's result, a vector of powers of two, and an array like that result.
TAILS = {
    "a bias and a norm": (lambda y, v, other: relu(((v + y) - 2 * v) / v * 0.5 + 1 - v), True),
    "only a residual": (lambda y, v, other: relu(other + y), True),
    "only a ReLU": (lambda y, v, other: relu(y) * v + other, True),
    "subtracted from": (lambda y, v, other: relu(v - y), False),
    "a divisor": (lambda y, v, other: relu(v / y), False),
    "doubled": (lambda y, v, other: relu(y + y), False),
    "read twice": (lambda y, v, other: relu(y + v) - y, False),
    "a gate": (lambda y, v, other: relu(y * other), False),
    "a subtracted residual": (lambda y, v, other: relu(y - other), False),
    "a bias for each image": (lambda y, v, other: relu(y + other[:, :1, :1]), False),
    "a gain after a bias": (lambda y, v, other: relu((y * v + v) * v), False),
    "a gain after a residual": (lambda y, v, other: relu((y + other) * v), False),
    "another activation": (lambda y, v, other: jax.nn.relu6(8 * y), False),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", TAILS)
def test_only_what_the_kernel_computes_is_folded(name, on_the_fastest_kernel):
    tail, is_folded = TAILS[name]
    folded, apart = both_ways(lambda conv, p, x: tail(conv(x, p["w"]), p["gain"], x))
    arguments = layer(4), normal(2, 4, 4, 4)
    assert handlers_in(folded, *arguments) == ["epilogue" if is_folded else "convolution"]
    np.testing.assert_allclose(jax.jit(folded)(*arguments), jax.jit(apart)(*arguments), 1e-5, 1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("static", [None, ASYMMETRIC], ids=str)
@pytest.mark.parametrize("by", ["x", "floats", "scales", "x twice", "x in a loop"])
def test_derivatives_are_those_of_the_steps_in_turn(static, by):
    params, x = layers(4, static=static), normal(2, 3, 3, 4)

    def gradient(model):
        def loss(params, x):
            if by == "x in a loop":
                x, _ = lax.scan(lambda x, _: (jax.checkpoint(model)(params, x), None), x, length=2)
                return x.sum()
            return (model(params, x) ** 2).sum()

        if by == "floats":
            floats = [{name: p[name] for name in ("mean", "gain", "bias")} for p in params]
            return jax.grad(lambda new: loss(list(map(dict.__or__, params, new)), x))(floats)
        if by == "scales":
            return [p["w"].scale for p in jax.grad(loss, allow_int=True)(params, x)]
        by_x = jax.grad(partial(loss, params))
        return jax.jvp(by_x, [x], [x])[1] if by == "x twice" else by_x(x)

    assert_close_tree(*(jax.jit(partial(gradient, f))() for f in both_ways(block)))


def test_a_derivative_that_the_model_takes_itself():
    def model(conv, params, x):
        return jax.grad(lambda x: block(conv, params, x).sum())(x)

    params, x = layers(4), normal(2, 3, 3, 4)
    assert_close_tree(*(jax.jit(f)(params, x) for f in both_ways(model)))


@pytest.mark.sampled
@pytest.mark.parametrize("how", ["vmap", "scan", "sharded", "eager", "float", "quantized bias"])
def test_it_composes(how):
    params, x = layers(4, static=ASYMMETRIC), normal(2, 3, 3, 4)
    model, transform = block, jax.jit
    if how == "vmap":
        x, transform = normal(3, *x.shape), lambda f: jax.jit(jax.vmap(f, (None, 0)))
    elif how == "scan":
        params = jax.tree.map(lambda leaf: np.stack([leaf, leaf[::-1]]), params)

        def model(conv, params, x):
            return lax.scan(lambda x, own: (block(conv, own, x), None), x, params)[0]
    elif how == "sharded":
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("images",))
        transform = partial(jax.jit, in_shardings=(None, jax.NamedSharding(mesh, jax.P("images"))))
    elif how == "eager":
        transform = partial
    elif how == "float":
        params[1]["w"] = jq.dequantize(params[1]["w"])
    else:
        params[0]["bias"] = quickly(lambda bias: jq.quantize(bias, "int8"), params[0]["bias"])
    folded, apart = (f(params, x) for f in both_ways(model, transform))
    np.testing.assert_allclose(folded, apart, 1e-5, 1e-5)


def test_an_adapter_is_added_before_the_epilogue():
    params, x = [layer(8, seed=seed) for seed in range(3)], normal(2, 3, 3, 8)
    adapted = jq.add_adapters(params, rank=2, key=jax.random.key(0))
    adapted = jax.tree.map(
        lambda a: a + 0.1 if a.dtype == np.float32 and not a.any() else a, adapted
    )
    folded, apart = (jax.jit(f)(adapted, x) for f in both_ways(block))
    np.testing.assert_allclose(folded, apart, 1e-5, 1e-5)
    assert not np.allclose(folded, jax.jit(both_ways(block)[0])(params, x), 1e-3, 1e-3)
