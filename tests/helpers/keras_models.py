"""What the tests of `jaxquant.keras` share."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxquant as jq


@pytest.fixture(autouse=True)
def default_promotion():
    """Keras's own code does not keep to the suite's strict rules."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def round_like(model, small):
    """Gives the float model the values that the codes stand for, which makes it the reference."""
    params = small.get_params()
    for variable in model.weights:
        if isinstance(q := params[variable.path], jq.QArray):
            variable.assign(jq.dequantize(q))


def assert_close(actual, expected):
    def check(x, y):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4 * np.abs(y).max())

    jax.tree.map(check, actual, expected)


def in_new_process(code, folder, **environment):
    command = [sys.executable, "-c", code]
    environment = os.environ | environment
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
