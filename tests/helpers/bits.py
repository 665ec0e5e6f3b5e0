"""Comparisons of bits. `==` would equate 0 with -0 and tell NaN from itself."""

import ml_dtypes
import numpy as np


def width(dtype):
    """The bits in one value, which may be fewer than those of its byte."""
    dtype = np.dtype(dtype)
    if dtype.itemsize > 1 or dtype.kind == "b":
        return 8 * dtype.itemsize
    return (ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits


def bits_of(array):
    """The bit patterns, as unsigned integers."""
    array = np.asarray(array)
    patterns = array.view(f"u{array.dtype.itemsize}")
    return patterns & patterns.dtype.type((1 << width(array.dtype)) - 1)


def every_value(dtype):
    """Each bit pattern of a type of up to 16 bits, in order."""
    dtype = np.dtype(dtype)
    return np.arange(1 << width(dtype), dtype=f"u{dtype.itemsize}").view(dtype)


def assert_same_bits(actual, expected, note="", *, inputs=None):
    """Asserts the same dtype, shape and bits. A failure shows `note` and the `inputs` at fault."""
    __tracebackhide__ = True
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise AssertionError(
            f"{note} got {actual.dtype}{list(actual.shape)}, "
            f"expected {expected.dtype}{list(expected.shape)}".lstrip()
        )
    differs = bits_of(actual) != bits_of(expected)
    if not differs.any():
        return
    lines = [f"{note} {differs.sum()} of {actual.size} values differ".lstrip()]
    for index in map(tuple, np.argwhere(differs)[:8].tolist()):
        source = "" if inputs is None else f" from {_show(inputs, index)}"
        lines.append(
            f"  {list(index)}{source}: got {_show(actual, index)}, "
            f"expected {_show(expected, index)}"
        )
    raise AssertionError("\n".join(lines))


def _show(array, index):
    array = np.asarray(array)
    return f"{array[index]!s} ({int(bits_of(array)[index]):#x})"
