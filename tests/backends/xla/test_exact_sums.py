"""The JAX backend's sums have IEEE's bits, though XLA flushes subnormals and drops `+ 0`."""

import itertools

import jax
import numpy as np
import pytest

from jaxquant._backends.exact import float32

EXPONENTS = 0, 1, 2, 24, 25, 26, 62, 102, 103, 126, 127, 229, 230, 253, 254, 255
MANTISSAS = 0, 1, 3, 0x2AAAAA, 0x400000, 0x7FFFFE, 0x7FFFFF
EDGES = np.uint32(
    [s << 31 | e << 23 | m for s, e, m in itertools.product((0, 1), EXPONENTS, MANTISSAS)]
).view(np.float32)


@pytest.mark.parametrize("other", [EDGES[:, None], 0.0], ids=["edges", "a constant zero"])
def test_a_sum_rounds_once(other):
    actual = np.asarray(jax.jit(lambda x: float32.add(x, other))(EDGES[None]))
    with np.errstate(all="ignore"):
        expected = EDGES[None] + np.float32(other)
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))
