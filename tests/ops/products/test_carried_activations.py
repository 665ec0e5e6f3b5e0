"""Outside `quantized` too, products obey what `quantize_model` leaves with a weight."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from operations import normal
from products import assert_within_bound, quickly, values_of

import jaxquant as jq
from jaxquant import Scheme
from jaxquant._ops.convert.hadamard import rotated
from jaxquant._types.qarray import with_activations, with_rotation, without_activations

STATIC, BOUNDS = Scheme("uint4"), np.float32([-0.5, 1])
# Each is `x @ w.T`, for (5, 64) weights.
PRODUCTS = {
    "right": lambda x, w: x @ w.T,
    "left": lambda x, w: (w @ x.T).T,
    "matmul": lambda x, w: jq.matmul(x, w.T, activations="int8"),
    "dot_general": lambda x, w: jq.dot_general(x, w, (((1,), (1,)), ((), ()))),
    "einsum": lambda x, w: jq.einsum("ti,oi->to", x, w),
    "ragged_dot": lambda x, w: jq.ragged_dot(x, w.reshape(1, 5, 64).mT, [len(x)]),
    "convolution": lambda x, w: jq.conv_general_dilated(
        x[..., None], w.reshape(5, 64, 1), [1], "VALID"
    )[..., 0],
}


def weights(*setting):
    q = quickly(lambda w: jq.quantize(w, Scheme("int8", axis=0)), normal(5, 64, seed=1))
    return with_activations(q, setting[0], *(np.full((1, 1), end) for end in setting[1:]))


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.sampled
def test_a_name(name):
    x, q = normal(3, 64), weights("int4")
    rounded = jq.fake_quantize(x, Scheme("int4", block_size=32))
    assert_within_bound(PRODUCTS[name](x, q), rounded, values_of(q).T)


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_static_range(name):
    x, q = normal(3, 64), weights(STATIC, *BOUNDS)
    rounded = jq.fake_quantize(x, STATIC, jq.calibrate(BOUNDS, STATIC))
    assert_within_bound(PRODUCTS[name](x, q), rounded, values_of(q).T)


def test_a_range_does_not_hold_for_a_sum_over_the_outputs():
    d_y, q = normal(3, 5), weights(STATIC, *BOUNDS)
    assert_within_bound(d_y @ q, d_y, values_of(q))


def test_the_derivative_is_straight_through():
    q = weights(STATIC, *BOUNDS)
    gradient = jax.grad(lambda x: (x @ q.T).sum())(normal(3, 64))
    assert_within_bound(gradient, np.ones((3, 5)), values_of(q))


def test_rotated_weights_meet_rotated_inputs():
    x, smoothing = normal(3, 64), np.exp(normal(1, 64, seed=2))
    stored = weights("int4")
    q = with_rotation(stored, smoothing, 16)
    with jq.use_backend("auto", strict="fused"):
        y = x @ q.T
    np.testing.assert_allclose(y, rotated(x / smoothing, 16) @ stored.T, atol=1e-4)
    np.testing.assert_allclose(y, jq.quantized(PRODUCTS["right"])(x, q), atol=1e-4)
    # A sum over the outputs meets no such input.
    assert_within_bound(y @ q, y, values_of(q))


# Each is `x @ w.T`, for inputs with two axes of rows.
LAYOUTS = {
    "tokens": lambda w, x: x @ w.T,
    "columns": lambda w, x: (w @ x.reshape(6, 64).T).T.reshape(2, 3, 5),
    "heads": lambda w, x: jnp.tensordot(
        x.reshape(2, 3, 2, 32), w.reshape(5, 2, 32), [[2, 3], [1, 2]]
    ),
    "channels first": lambda w, x: jax.lax.conv(x.mT, w.reshape(5, 64, 1), [1], "VALID").mT,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "scheme", [Scheme("int8", axis=0), Scheme("int4", axis=-2), Scheme("mxfp4")], ids=str
)
@pytest.mark.sampled
def test_in_a_model_a_scheme_for_rows_follows_the_rows(scheme, layout):
    x, q, fn = normal(2, 3, 64), weights(scheme), LAYOUTS[layout]
    rows = 2 if layout == "channels first" and scheme.axis == 0 else 6
    rounded = jq.fake_quantize(x.reshape(rows, -1), scheme).reshape(x.shape)
    given = jq.quantized(fn, activations=scheme)(without_activations(q), x)
    for y in given, jq.quantized(fn)(q, x):
        assert_within_bound(y, rounded, values_of(q).T)
