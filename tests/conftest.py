"""Settings for the whole suite, and the fixtures that run a test on each backend."""

import gc
import itertools
import os
from functools import cache

import jax
import pytest
from effort import THOROUGH
from hypothesis import HealthCheck, settings

import jaxquant as jq
from jaxquant._backends.choice import KERNELS, use_build, why_missing
from jaxquant._backends.cpu.library import library

pytest_plugins = ["pytester", "sampling"]

os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
if jax.default_backend() != "cpu":
    # The error bound is that of float32, and an accelerator's default is narrower.
    jax.config.update("jax_default_matmul_precision", "highest")
# Tracing makes so many objects that collecting them at the usual pace takes a tenth of the time.
gc.set_threshold(100_000, 50, 100)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# With the instruction sets of other architectures, so that they show as skipped.
BUILDS = tuple(dict.fromkeys((*library().built, *KERNELS)))


def pytest_configure(config):
    config.option.all_cases |= THOROUGH


def pytest_itemcollected(item):
    """Marks the cases that cannot run here, so that the sample can pass them over."""
    name = getattr(item, "callspec", None) and _backend_parameter(item.callspec.params)
    if name and (reason := _why_it_cannot_run(name)):
        item.add_marker(pytest.mark.skip(reason=reason))


def _backend_parameter(parameters):
    fixtures = "backend", "kernel", "build", "jax_or_build", "cuda"
    names = [parameters[fixture] for fixture in fixtures if fixture in parameters]
    return next((name for name in names if name in (*BUILDS, "cuda")), None)


@cache
def _why_it_cannot_run(name):
    if name not in (*library().runnable, *jq.available_backends()):
        return f"{name}: {why_missing(name)}"
    if name not in ("jax", "cuda") and jax.default_backend() != "cpu":
        return f"{name}: the default device is not a CPU"
    return None


_tests_run = itertools.count(1)


@pytest.fixture(autouse=True)
def _forget_compiled_programs():
    """JAX keeps each one, and a long run would grow by some gigabytes."""
    yield
    if next(_tests_run) % 250 == 0:
        jax.clear_caches()
        gc.collect()


def _on(name, use=jq.use_backend):
    if reason := _why_it_cannot_run(name):
        pytest.skip(reason)
    with use(name, strict=True):
        yield name


@pytest.fixture(params=("jax", *KERNELS))
def backend(request):
    """Runs the test once on each backend, with `strict=True`."""
    yield from _on(request.param)


@pytest.fixture(params=KERNELS)
def kernel(request):
    """`backend` without "jax". Each instruction set takes its best build."""
    yield from _on(request.param)


@pytest.fixture(params=BUILDS)
def build(request):
    """`kernel` for products, which differ between builds such as "avx2" and "avx2+vnni"."""
    yield from _on(request.param, use_build)


@pytest.fixture(params=("jax", *BUILDS))
def jax_or_build(request):
    """`backend` for products."""
    yield from _on(request.param, jq.use_backend if request.param == "jax" else use_build)


@pytest.fixture(params=("jax", "kernel"))
def either_backend(request):
    """The JAX backend and the fastest kernel, for behaviour that no instruction set can change."""
    yield from _on("jax" if request.param == "jax" else _fastest_kernel(request.config))


@pytest.fixture
def on_the_fastest_kernel(request):
    yield from _on(_fastest_kernel(request.config))


def _fastest_kernel(config):
    chosen = [name for name in KERNELS if name in (config.getoption("backend") or KERNELS)]
    return ([name for name in chosen if name in library().runnable] or chosen)[-1]
