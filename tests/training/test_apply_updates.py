"""`apply_updates`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxquant as jq

KEY = jax.random.key(0)


def test_each_leaf_moves_by_its_update_on_average_with_its_own_bits():
    ones, update = jnp.ones(10_000, jnp.bfloat16), jnp.full(10_000, 2.0**-9)
    a, b = np.float32(jq.apply_updates([ones, ones], [update, update], key=KEY))
    assert set(a) == {1, 1 + 2.0**-7}
    assert a.mean() - 1 == pytest.approx(2.0**-9, rel=0.05)
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.05


def test_other_leaves_are_added_or_left_alone():
    params = {"float": jnp.float32(1), "int": jnp.int32(1), "frozen": {"f": abs}, "none": None}
    updates = {"float": jnp.bfloat16(2.0**-20), "int": jnp.int8(2), "frozen": None, "none": None}
    result = jq.apply_updates(params, updates, key=KEY)
    assert result == {"float": 1 + 2.0**-20, "int": 3, "frozen": {"f": abs}, "none": None}
    assert (result["float"].dtype, result["int"].dtype) == (jnp.float32, jnp.int32)


def test_nan_and_overflow_show():
    result = jq.apply_updates(jnp.ones(2, jnp.float16), jnp.array([np.nan, 1e6]), key=KEY)
    np.testing.assert_array_equal(result, np.float16([np.nan, np.inf]), strict=True)


@pytest.mark.parametrize("key", [None, 0])
def test_bad_keys(key):
    with pytest.raises(TypeError, match="`key` must be one key"):
        jq.apply_updates(jnp.ones(2), jnp.ones(2), key=key)


@jax.numpy_dtype_promotion("standard")  # For optax.
def test_bfloat16_weights_with_8_bit_adam_learn_where_nearest_rounding_stalls():
    target = np.random.default_rng(0).uniform(1.2, 1.5, (64, 64)).astype(np.float32)
    optimizer = jq.compress_state(optax.adam(1e-3))

    def loss(weights):
        return jnp.mean((weights.astype(jnp.float32) - target) ** 2)

    def trained(apply):
        def step(carry, key):
            weights, state = carry
            updates, state = optimizer.update(jax.grad(loss)(weights), state, weights)
            return (apply(weights, updates, key=key), state), None

        keys = jax.random.split(KEY, 1000)
        return jax.lax.scan(step, (start, optimizer.init(start)), keys)[0][0]

    def to_nearest(weights, updates, key):
        return (weights.astype(jnp.float32) + updates).astype(jnp.bfloat16)

    start = jnp.ones((64, 64), jnp.bfloat16)
    assert loss(trained(to_nearest)) == loss(start)
    assert loss(trained(jq.apply_updates)) < 0.01 * loss(start)
