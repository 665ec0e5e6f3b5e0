"""Callable leaves are left out of a file, but their arrays are never lost in silence."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq

W = np.ones((2, 2), np.float32)


class Layer:
    def __init__(self, held):
        self.held, self.itself = held, self

    def __call__(self, x):
        return x @ self.held


class SlottedLayer:
    __slots__ = ("held",)
    __call__ = Layer.__call__

    def __init__(self, held):
        self.held = held


def closure_over(held):
    return lambda x: x @ held


@pytest.mark.parametrize(
    "make",
    [
        lambda: Layer(jq.QArray.from_codes([1], "int8", 1.0)),
        lambda: Layer({"layers": [Layer(W)]}),
        lambda: Layer(closure_over(W)),
        lambda: Layer(jax.random.key(0)),
        lambda: SlottedLayer(jnp.asarray(W)),
    ],
)
def test_an_object_that_holds_arrays_is_refused(path, make):
    with pytest.raises(TypeError, match=r"(?s)Layer in `tree` holds arrays.*'model'"):
        jq.save(path, {"model": make()})
    assert not path.exists()


@pytest.mark.parametrize(
    "holding",
    [
        closure_over,
        lambda w: jax.jit(closure_over(w)),
        lambda w: functools.partial(np.dot, w),
        lambda w: Layer(w).__call__,
    ],
)
def test_the_arrays_of_a_function_are_stored_and_checked(path, holding):
    jq.save(path, {"f": holding(W)})
    np.testing.assert_array_equal(jq.load(path)["f"], [W])
    like = {"f": holding(jnp.asarray(W))}
    assert jq.load(path, like=like) == like
    for other in holding(2 * W), abs:
        with pytest.raises(ValueError, match="function at 'f' held other arrays"):
            jq.load(path, like={"f": other})
    with pytest.raises(ValueError, match="Only in the file: 'f'"):
        jq.load(path, like={})


def test_callables_without_arrays_come_from_like(path):
    mesh = jax.make_mesh((1,), ("x",))
    callables = [
        *(jax.nn.relu, jax.nn.gelu, jnp.tanh, jnp.add, np.tanh, jnp.float32, jq.dot_general),
        functools.partial(jax.nn.leaky_relu, negative_slope=np.float32(0.1)),
        jax.nn.initializers.lecun_normal(),
        Layer([0.1, jq.Scheme("nf4"), mesh, logging.getLogger(), np]),
        lambda x: x @ W,
    ]
    jq.save(path, callables)
    assert jq.load(path, like=callables) == callables


def test_load_warns_of_weights_that_are_not_from_the_file(path):
    # Release 0.1.0 wrote the same node for a Layer as for a function.
    jq.save(path, abs)
    with pytest.warns(UserWarning, match="its arrays are those of `like`"):
        jq.load(path, like=Layer(W))
