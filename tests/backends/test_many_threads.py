"""A product has work for 64 threads, and the same bits. NPROC sets the size of XLA's pool."""

import ctypes
import os
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from bits import assert_same_bits

import jaxquant as jq
from jaxquant._backends.cpu.library import library

pytestmark = pytest.mark.usefixtures("on_the_fastest_kernel")

THREADS = 64
# Rows, width, the weights' contracting axis, and activations.
CASES = [(1, 2048, 1, "int8"), (1, 2048, 0, "int8"), (1, 2048, 1, None), (256, 576, 1, "int8")]


def product(axis, activations, x, w):
    q = jq.quantize(w, jq.Scheme("int4", axis=axis, block_size=32))
    return jq.matmul(x, q.T if axis else q, activations=activations)


def products_and_tasks():
    latest_tasks = library().handle.jaxquant_latest_product_tasks
    latest_tasks.restype = ctypes.c_char_p
    w = np.random.default_rng(0).standard_normal((2048, 2048), np.float32)
    for rows, width, *options in CASES:
        y = jax.jit(partial(product, *options))(w[:rows, :width], w[:width, :width])
        yield np.asarray(y), int(latest_tasks())


def test_there_is_a_task_for_each_thread(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "NPROC": str(THREADS)}
    command = [sys.executable, __file__, tmp_path / "results"]
    subprocess.run(command, env=environment, check=True, timeout=600)
    with np.load(tmp_path / "results.npz") as saved:
        assert min(saved["tasks"]) >= THREADS
        for index, (expected, _) in enumerate(products_and_tasks()):
            assert_same_bits(saved[f"arr_{index}"], expected)


if __name__ == "__main__":
    with jq.use_backend("auto", strict=True):
        results, tasks = zip(*products_and_tasks(), strict=True)
    np.savez(sys.argv[1], *results, tasks=tasks)
