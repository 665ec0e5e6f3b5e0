"""Every public operation as a function of `(x, scale, key)`, with four examples to run it on."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits

import jaxquant as jq


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


X = 3 * normal(4, 8, 64)
SCALES = 0.05 + np.abs(normal(4, 8, 1)) / 4
KEYS = np.arange(8, dtype=np.uint32).reshape(4, 2)
WEIGHT_CODES = np.random.default_rng(0).integers(-8, 8, (64, 12), np.int8)
ROWS = jq.Scheme("int4", axis=0)


def _weights():
    scheme = jq.Scheme("int4", axis=0, block_size=32)
    return jq.QArray.from_codes(WEIGHT_CODES, scheme, normal(2, 12))


def _rows(x, scale):
    return jq.QArray.from_codes(jq.cast(x, "int8"), jq.Scheme("int8", axis=0), scale, 3)


def _compat(x, scale, key):
    codes, min_max = jq.compat.quantize_minmax(x[None])
    y = jq.compat.dequantize_minmax(codes, min_max)
    return y, jq.compat.bolt_dequantize(codes, 0.3, normal(64), fused=True)


CONVERSIONS = {
    "cast": lambda x, s, k: jq.cast(x, "bfloat16", rounding="stochastic", key=k),
    "quantize": lambda x, s, k: jq.quantize(x, ROWS, s, -1, rounding="stochastic", key=k),
    "quantize_calibrated": lambda x, s, k: jq.quantize(x, "nvfp4"),
    "dequantize": lambda x, s, k: jq.dequantize(_rows(x, s), bias=x, fused=True),
    "fake_quantize": lambda x, s, k: jq.fake_quantize(x, ROWS, s, 1.25),
    "fake_quantize_calibrated": lambda x, s, k: jq.fake_quantize(
        x, "mxfp6_e2m3", rounding="stochastic", key=k
    ),
    "quantize_gradient": lambda x, s, k: jq.quantize_gradient(
        x, "float8_e5m2", rounding="stochastic", key=k
    ),
    "calibrate": lambda x, s, k: (
        jq.calibrate(x, ROWS, "percentile", percentile=90),
        jq.RunningRange.start(ROWS, x.shape).update(x).params,
    ),
    "requantize": lambda x, s, k: jq.requantize(
        jq.cast(x, "int32"), "int8", 1 << 30, jq.cast(s, "int32", rounding="ceil")
    ),
    "compat": _compat,
}
PRODUCTS = {
    "matmul": lambda x, s, k: x @ _weights(),
    "dot_general": lambda x, s, k: jq.dot_general(
        _rows(x, s), normal(5, 64), (((1,), (1,)), ((), ()))
    ),
    "integer_matmul": lambda x, s, k: _rows(x, s) @ _weights(),
}
OPERATIONS = CONVERSIONS | PRODUCTS
WITHOUT_DERIVATIVE = ("quantize_calibrated", "calibrate", "requantize", "compat")

every_operation = pytest.mark.parametrize("name", OPERATIONS)


def example(index=0):
    return X[index], SCALES[index], KEYS[index]


def loss(name):
    """A scalar in which every number of the result has a weight of its own."""

    def weighted(array):
        return jnp.sum(array.astype(jnp.float32) * normal(*array.shape))

    def function(x, *others):
        total = sum(map(weighted, jax.tree.leaves(OPERATIONS[name](x, *others))))
        # The gradient of this product is the result, so it shows a wrong one.
        return total * weighted(x) if name in WITHOUT_DERIVATIVE else total

    return function


def gradient(name):
    return jax.grad(loss(name), argnums=(0, 1))


@cache
def _reference(name, of_gradient):
    return jax.jit(gradient(name) if of_gradient else OPERATIONS[name])


def expected(name, *arguments, of_gradient=False):
    """One plain call on the JAX backend, by default for each example in turn."""
    if not arguments:
        return stack([expected(name, *example(i), of_gradient=of_gradient) for i in range(len(X))])
    with jq.use_backend("jax"):
        result = _reference(name, of_gradient)(*arguments)
    assert any(map(np.any, jax.device_get(jax.tree.leaves(result)))), "zeros would show no fault"
    return result


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def assert_same_tree(actual, wanted):
    jax.tree.map(assert_same_bits, actual, wanted)


def assert_close_tree(actual, wanted):
    """For float sums, whose order is free."""

    def check(a, b):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * np.abs(b).max(), strict=True)

    jax.tree.map(check, actual, wanted)


def assert_result(name, actual, wanted):
    (assert_close_tree if name in PRODUCTS else assert_same_tree)(actual, wanted)
