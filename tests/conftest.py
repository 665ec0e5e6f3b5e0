"""Settings for the whole suite, and the fixtures that run a test on each backend."""

import jax
import pytest
from hypothesis import HealthCheck, settings

import jaxquant as jq
from jaxquant._backends import KERNELS, why_missing

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=("jax", *KERNELS),
        help="run the tests that take a backend on this one only (may be repeated)",
    )


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("backend") or ("jax", *KERNELS)
    for fixture, names in ("backend", ("jax", *KERNELS)), ("kernel", KERNELS):
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, [name for name in names if name in chosen], indirect=True)


def _use(name):
    if name not in jq.available_backends():
        pytest.skip(f"{name}: {why_missing(name)}")
    if name != "jax" and jax.default_backend() != "cpu":
        pytest.skip(f"{name}: the default device is not a CPU")
    with jq.use_backend(name, strict=True):
        yield name


@pytest.fixture
def backend(request):
    """Runs the test once on each backend, with `strict=True`."""
    yield from _use(request.param)


@pytest.fixture
def kernel(request):
    """Runs the test once on each kernel, with `strict=True`."""
    yield from _use(request.param)
