"""What the tests of unchanged models share."""

import jax
import numpy as np

import jaxquant as jq


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_close(actual, expected, tolerance=1e-5):
    """Each leaf is within a share of its largest value, and has NaN in the same places."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = np.float64(got), np.float64(wanted)
        largest = np.nanmax(np.abs(wanted), initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest)


def assert_runs_as_on_floats(fn, *args, strict=True, tolerance=1e-5):
    actual = jax.jit(jq.quantized(fn, strict=strict))(*args)
    assert_close(actual, jax.jit(fn)(*jq.dequantize_tree(args)), tolerance)


def temporary_bytes(fn, *args, **options):
    return jax.jit(fn, **options).lower(*args).compile().memory_analysis().temp_size_in_bytes
