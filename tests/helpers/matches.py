"""Runs a function through `quantized`, and checks it against the function itself."""

import jax
import numpy as np

import jaxquant as jq


def random(*shapes, seed=0, dtype=np.float32):
    generator = np.random.default_rng(seed)
    return [generator.normal(size=shape).astype(dtype) for shape in shapes]


def _leniently(fn):
    """Models rely on the promotions that the suite forbids jaxquant itself."""

    def run(*args):
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return fn(*args)

    return run


def _with_qarray(fn):
    """`quantized` leaves a function alone unless it gets a `QArray`."""
    return lambda _, *args: _leniently(fn)(*args)


def _qarray():
    return jq.quantize(np.ones(2, np.float32), "int8")


def matched(fn):
    return lambda *args: jq.quantized(_with_qarray(fn))(_qarray(), *args)


def reasons(fn, *args):
    """For each attention, why it is not fused, or None."""
    return [found["reason"] for found in jq.explain(_with_qarray(fn), _qarray(), *args).attention]


def assert_same(got, expected, tolerance=2e-5):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(np.float32(a), np.float32(b), rtol=tolerance, atol=tolerance)


def check(fn, *args, reason=None, tolerance=2e-5):
    """Its one attention is fused, or else declined for `reason`. Its results are the same."""
    traced = jax.jit(matched(fn)).trace(*args)
    (found,) = reasons(fn, *args)
    assert found is None if reason is None else reason in found
    assert ("jaxquant_attention" in str(traced.jaxpr)) == (reason is None)
    lowered = traced.lower()
    assert ("stablehlo.exponential" in lowered.as_text()) == (reason is not None)
    expected = jax.jit(_leniently(fn))(*jq.dequantize_tree(args))
    assert_same(lowered.compile()(*args), expected, tolerance)
