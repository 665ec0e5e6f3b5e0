"""A history holds maxima, however the steps' derivatives are combined."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import floats

import jaxquant as jq

W, BATCHES = floats(16, 4), floats(4, 8, 16) * np.float32([1, 1.1, 0.2, 1.05])[:, None, None]
RECIPE = jq.Recipe(*[jq.Scheme("int8")] * 3)
GRADIENT = np.float32(1e-5)


def model(w, x):
    return jnp.sum(x @ w) * GRADIENT


def loss(history, x, w=W):
    return jq.fake_quantized(model, RECIPE, history=history)(w, x)


@jax.jit
def seen_in(history, x):
    return jax.grad(loss)(history, x)


def maxima_of(x):
    x, w = np.abs(x).max(), np.abs(W).max()
    return np.float32([x, w, GRADIENT, w, x, GRADIENT])


@pytest.fixture(scope="module")
def history():
    empty = jq.AmaxHistory.start(model, RECIPE, W, BATCHES[0])
    return empty.update(seen_in(empty, BATCHES[0]))


def combined(history, batches, combine):
    seen = jax.tree.map(lambda *each: combine(each, 0), *(seen_in(history, x) for x in batches))
    return np.asarray(history.update(seen).maxima)[0, :, 0] / maxima_of(batches)


@pytest.mark.parametrize("combine", [np.sum, np.mean])
@pytest.mark.parametrize(
    ("has_past", "growth", "most"), [(1, 1, 1.05), (1, 8, 1.3), (1, 1 / 8, 1.3), (0, 1e-5, 1.6)]
)
def test_micro_batches_err_upward(history, combine, has_past, growth, most):
    history = jax.tree.map(lambda maxima: maxima * has_past, history)
    batches = BATCHES * np.float32(growth)
    for own in batches, np.concatenate([batches[:1] * np.float32(0.95)] * 63 + [batches[:1]]):
        ratios = combined(history, own, combine)
        assert 1 <= ratios[0] <= most
        # The weight and the gradient are the same in each.
        np.testing.assert_allclose(ratios[[1, 2, 3, 5]], 1, 1e-5)


def test_the_maximum_of_derivatives_is_exact(history):
    np.testing.assert_array_equal(combined(history, BATCHES, np.max), 1)


def test_a_derivative_can_update_a_later_history(history):
    seen = seen_in(jax.tree.map(np.zeros_like, history), BATCHES[1])
    np.testing.assert_array_equal(history.update(seen).maxima[0, :, 0], maxima_of(BATCHES[1]))


def under_vmap(history, batches):
    return jax.grad(lambda history: jax.vmap(partial(loss, history))(batches).sum())(history)


def on_shards(history, batches):
    mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("a")), "out_specs": jax.P()}
    return jax.shard_map(jax.grad(loss), mesh=mesh, **specs)(history, batches)


@pytest.mark.parametrize("seen", [under_vmap, on_shards])
def test_examples_and_shards_give_the_exact_maximum(seen):
    empty = jq.AmaxHistory.start(model, RECIPE, W, BATCHES[0], window=3)
    newest = empty.update(jax.jit(seen)(empty, BATCHES)).maxima[0, :, 0]
    np.testing.assert_allclose(newest, maxima_of(BATCHES), 1e-6)


def test_mapped_histories_stay_apart(history):
    histories = jax.tree.map(lambda x: jnp.stack([x] * 4), history)
    newest = histories.update(jax.vmap(seen_in)(histories, BATCHES)).maxima[:, 0, :, 0]
    np.testing.assert_array_equal(newest, list(map(maxima_of, BATCHES)))


@pytest.mark.parametrize("optimizer", [optax.sgd(0.1), optax.adam(1e-3)], ids=["sgd", "adam"])
@jax.numpy_dtype_promotion("standard")  # For optax.
def test_an_optimizer_leaves_it_alone(history, optimizer):
    seen = seen_in(history, BATCHES[1])
    assert optax.tree.norm(seen) < 1e-12
    updates, _ = optimizer.update(seen, optimizer.init(history))
    np.testing.assert_allclose(
        optax.apply_updates(history, updates).maxima, history.maxima, 0, 1e-8
    )
    assert jq.apply_updates([history], [history], key=jax.random.key(0))[0] is history
