"""Choosing a backend: `use_backend`, `JAXQUANT_BACKEND`, `strict` and the log."""

import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant._backends.choice import KERNELS

X = np.float32([1.5, 2.5])
LARGE = np.resize(X, 257)
BEST = jq.available_backends()[-1]


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "jaxquant")
    return caplog


def fresh_cast():
    return jax.jit(lambda x: jq.cast(x, "int8"))


def calls_a_kernel(function, x=LARGE):
    return "custom_call @jaxquant" in function.lower(x).as_text()


def test_available_backends():
    first, *kernels = jq.available_backends()
    assert first == "jax"
    assert kernels == [name for name in KERNELS if name in kernels]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": "sse"}, ValueError, "`name`.*'auto', 'jax'.*'sse'"),
        ({"name": None}, TypeError, "`name`.*None"),
        ({"name": "jax", "strict": "yes"}, TypeError, "`strict`.*'yes'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jq.use_backend(**arguments)


def test_a_kernel_that_cannot_run_here_says_why():
    missing = next(name for name in KERNELS if name not in jq.available_backends())
    with pytest.raises(ValueError, match=f"'{missing}', which is not available: .+'jax'"):
        jq.use_backend(missing)


def test_a_compiled_function_follows_the_backend(kernel, log):
    function = jax.jit(lambda x: jq.cast(x, "int16", rounding="to_odd"))
    assert function(X).tolist() == [1, 3]
    assert f"cast runs on {kernel}" in log.text
    with jq.use_backend("jax"):
        assert function(X).tolist() == [1, 3]
        assert not calls_a_kernel(function)
    assert calls_a_kernel(function)


def test_auto_takes_the_fastest_kernel_and_logs_it(kernel, log):
    with jq.use_backend("auto"):
        assert calls_a_kernel(fresh_cast())
    assert f"cast runs on {BEST}" in log.text


def test_auto_leaves_a_tiny_cast_to_xla_unless_it_is_strict(kernel, log):
    assert calls_a_kernel(fresh_cast(), X)
    with jq.use_backend("auto"):
        assert not calls_a_kernel(fresh_cast(), X)
    assert "so small an array is faster there" in log.text
    with jq.use_backend("auto", strict=True):
        assert calls_a_kernel(fresh_cast(), X)


def test_a_choice_ends_with_its_context_and_its_thread(kernel):
    def in_another_thread():
        with jq.use_backend("jax"):
            return calls_a_kernel(fresh_cast())

    with pytest.raises(KeyError), jq.use_backend("jax"):
        raise KeyError
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(in_another_thread).result()
    assert calls_a_kernel(fresh_cast())


@pytest.mark.parametrize("kind", ["64-bit", "contracting axes"])
def test_strict_refuses_what_no_kernel_serves(kind, kernel):
    def call():
        if kind == "64-bit":
            with jax.enable_x64():
                return jq.cast(X, "int64").tolist()
        q = jq.QArray.from_codes(np.ones((2, 2, 2), int), "int8", 1.0)
        return jq.dot_general(np.eye(2) * [0, 1], q, (((0, 1), (0, 2)), ((), ()))).tolist()

    with jq.use_backend(kernel):
        on_the_side = call()
    with jq.use_backend("jax", strict=True):
        assert call() == on_the_side
    with pytest.raises(NotImplementedError, match=kind):
        call()


def test_the_log_says_why_jax_ran(kernel, log):
    with jq.use_backend("auto"):
        jax.export.export(fresh_cast())(X)
    assert "cast runs on jax: an exported program" in log.text


@pytest.mark.parametrize(
    ("value", "output"),
    [("jax", "cast runs on jax: it was asked for"), ("gpu", "`JAXQUANT_BACKEND` must be one of")],
)
def test_the_environment_sets_the_default(value, output):
    program = (
        "import logging, jaxquant; logging.basicConfig();"
        "logging.getLogger('jaxquant').setLevel('DEBUG'); jaxquant.cast(1, 'int8')"
    )
    environment = {**os.environ, "JAXQUANT_BACKEND": value}
    run = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert output in run.stderr
    assert (run.returncode == 0) == (value == "jax")
