"""What the tests of products share."""

import ctypes

import jax
import numpy as np

import jaxquant as jq
from jaxquant._backends.cpu.library import library


def loop_of(product):
    """Which of the kernels' loops ran last, once `product` is there."""
    jax.block_until_ready(product)
    function = library().handle.jaxquant_latest_product_loop
    function.restype = ctypes.c_char_p
    return function().decode()


def handlers_in(function, *arguments):
    """The kernels that a function calls, in order."""
    parts = jax.jit(function).lower(*arguments).as_text().split("custom_call @jaxquant_")
    return [part.partition("_v")[0] for part in parts[1:]]


def quickly(function, *arguments):
    """Makes a test's data on the backend that compiles fastest. Its bits are tested elsewhere."""
    with jq.use_backend(jq.available_backends()[-1]):
        return jax.device_get(jax.jit(function)(*arguments))


def assert_within_bound(actual, x, w, subscripts="...k,kn->...n", *, k=None, spare=4):
    """Within the contract's `(K + spare) 2^-24 sum |x w|` of the exact product."""
    x, w = np.float64(x), np.float64(w)
    exact, size = np.einsum(subscripts, x, w), np.einsum(subscripts, np.abs(x), np.abs(w))
    assert (actual.dtype, actual.shape) == (np.float32, exact.shape)
    excess = np.abs(np.float64(actual) - exact) - ((k or x.shape[-1]) + spare) * 2.0**-24 * size
    assert np.all(excess <= 0), f"{np.sum(~(excess <= 0))} of {exact.size} results are off"
