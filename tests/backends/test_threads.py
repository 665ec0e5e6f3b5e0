"""However the work is divided, nothing hangs and no bit changes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from bits import assert_same_bits

import jaxquant as jq

pytestmark = pytest.mark.usefixtures("on_the_fastest_kernel")

# Large enough for every kernel to use several threads. A fifth of the values are subnormal.
W = np.random.default_rng(0).standard_normal((640, 1024), np.float32)
W[::5] *= np.float32(1e-39)


def work(w):
    q = jq.quantize(w, jq.Scheme("int4", block_size=32))
    row = jq.quantize(w[1:2], jq.Scheme("int8", block_size=32))
    return (
        jq.cast(w, "int8", rounding="ceil"),
        jq.fake_quantize(w, "uint8", rounding="stochastic", key=jax.random.key(0)),
        jq.dequantize(jq.quantize(w, "mxfp8")),
        *(x @ q.T for x in (w[1:2], w[:3], w[:40], row)),
        *(x @ q for x in (w[1:2, :640], w[:40, :640])),
        jq.matmul(w[1:3], jq.quantize(w.T, "int8"), activations="int8"),
    )


def assert_same_results(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)


def test_many_independent_calls_in_one_program():
    """XLA runs them on the very threads that they want to share their work with."""
    expected = jax.jit(work)(W)
    for results in jax.jit(lambda ws: [work(w) for w in ws])([W] * 8):
        assert_same_results(results, expected)


def test_calls_from_several_python_threads():
    compiled = jax.jit(work).lower(W).compile()
    expected = compiled(W)
    with ThreadPoolExecutor(6) as pool:
        for results in pool.map(lambda w: jax.device_get(compiled(w)), [W] * 30, timeout=600):
            assert_same_results(results, expected)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cores cannot be chosen here")
def test_one_core(tmp_path):
    command = [sys.executable, __file__, tmp_path / "results"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run(command, env=environment, check=True, timeout=600)
    with np.load(tmp_path / "results.npz") as results:
        assert_same_results(results.values(), jax.jit(work)(W))


def test_the_flushing_of_subnormals_is_put_back():
    def doubled(x):
        return x * 2

    before = jax.jit(doubled)(W)
    assert_same_bits(jax.jit(lambda w: doubled(jq.cast(w, "float32")))(W), before)


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with jq.use_backend("auto", strict=True):
        np.savez(sys.argv[1], *jax.jit(lambda ws: [work(w) for w in ws])([W] * 4)[-1])
