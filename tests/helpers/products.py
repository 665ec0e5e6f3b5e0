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


def values_of(array):
    if not isinstance(array, jq.QArray):
        return array
    return quickly(lambda q: jq.dequantize(q, dtype=np.float32), array)


def convolved(x, w, strides, padding, of_x, of_w, groups=1):
    """In float64, for (images, *spatial, channels) and (outputs, *window, channels)."""
    x, w = np.float64(x), np.float64(w)
    shape = []
    for axis, (low, high) in enumerate(padding, 1):
        length, dilation = x.shape[axis], of_x[axis - 1]
        index, rest = np.divmod(
            np.arange(-low, max((length - 1) * dilation + 1, 0) + high), dilation
        )
        zero = np.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        exists = (rest == 0) & (index >= 0) & (index < length)
        x = np.concatenate([x, zero], axis).take(np.where(exists, index, length), axis)
        reach = (w.shape[axis] - 1) * of_w[axis - 1] + 1
        shape.append(len(range(0, len(index) - reach + 1, strides[axis - 1])))
    y = np.zeros((len(x), *shape, groups, len(w) // groups))
    x = x.reshape(*x.shape[:-1], groups, w.shape[-1])
    w = w.reshape(groups, len(w) // groups, *w.shape[1:])
    for tap in np.ndindex(w.shape[2:-1]):
        places = [
            i * d + s * np.arange(n) for i, d, s, n in zip(tap, of_w, strides, shape, strict=True)
        ]
        y += np.einsum("...gc,gnc->...gn", x[:, *np.ix_(*places)], w[:, :, *tap], optimize=True)
    return y.reshape(*y.shape[:-2], groups * w.shape[1])


def assert_within(actual, exact, size, terms):
    """The contract's bound for sums of magnitudes `size`, and the rounding to a narrower dtype."""
    assert actual.shape == exact.shape
    bound = (terms + 4) * 2.0**-24 * size
    if actual.dtype != np.float32:
        bound += (np.abs(exact) + bound) * float(jax.numpy.finfo(actual.dtype).eps) / 2 + 2.0**-25
    wrong = ~(np.abs(np.float64(actual) - exact) <= bound)
    assert not wrong.any(), f"{wrong.sum()} of {exact.size} results are off"


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes
