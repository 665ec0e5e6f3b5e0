"""Settings for the whole suite, and the fixtures that run a test on each backend."""

import ctypes
import gc

import jax
import pytest
from effort import THOROUGH
from hypothesis import HealthCheck, settings

import jaxquant as jq
from jaxquant._backends.choice import KERNELS, why_missing
from jaxquant._backends.cpu.library import library

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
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


# Nearly all of the suite's time is compilation. So by default, each backend runs a share of a
# test's cases.
SAMPLE_EVERY = 5
BACKEND_FIXTURES = {"backend", "kernel", "either_backend", "on_the_fastest_kernel"}


def pytest_addoption(parser):
    parser.addoption(
        "--all-cases",
        action="store_true",
        default=THOROUGH,
        help="run every case of the tests that compile slowly, instead of a fixed sample",
    )
    parser.addoption(
        "--backend",
        action="append",
        choices=("jax", *KERNELS),
        help="run only the tests that take a backend, on this one (may be repeated)",
    )
    parser.addoption("--guard-pages", metavar="LIBRARY", help="see tools/sanitize.sh")


def pytest_configure(config):
    config.addinivalue_line("markers", "sampled: only some cases run without --all-cases")
    if path := config.getoption("guard_pages"):
        wrap, capsule = ctypes.CDLL(path).with_guard_pages, jax.ffi.pycapsule
        wrap.restype = ctypes.CFUNCTYPE(None)
        jax.ffi.pycapsule = lambda handler: capsule(wrap(handler))


def pytest_generate_tests(metafunc):
    for fixture, names in ("backend", ("jax", *KERNELS)), ("kernel", KERNELS):
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, names, indirect=True)


def pytest_collection_modifyitems(config, items):
    chosen, seen = config.getoption("backend"), {}

    def is_wanted(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        name = next((params[key] for key in BACKEND_FIXTURES if key in params), "kernel")
        if chosen:
            matches = name in chosen or (name == "kernel" and chosen != ["jax"])
            if not (matches and BACKEND_FIXTURES.intersection(item.fixturenames)):
                return False
        has_cases = len(params) > 1 and BACKEND_FIXTURES.intersection(params)
        is_slow = has_cases or item.get_closest_marker("sampled")
        if config.getoption("all_cases") or not is_slow:
            return True
        turn = seen[item.function, name] = seen.get((item.function, name), -1) + 1
        # Each kernel takes other cases.
        return turn % SAMPLE_EVERY == {"avx2": 1, "scalar": 2, "neon": 3}.get(name, 0)

    wanted = {item: is_wanted(item) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not wanted[item]])
    items[:] = filter(wanted.get, items)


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


@pytest.fixture(params=["jax", "kernel"])
def either_backend(request):
    """Runs the test on the JAX backend and on the fastest kernel, with `strict=True`."""
    chosen = request.config.getoption("backend") or jq.available_backends()
    names = [
        name
        for name in jq.available_backends()
        if name in chosen and (name == "jax") == (request.param == "jax")
    ]
    if not names or (request.param == "kernel" and jax.default_backend() != "cpu"):
        pytest.skip(f"no {request.param} backend is available and chosen")
    with jq.use_backend(names[-1], strict=True):
        yield names[-1]


@pytest.fixture
def on_the_fastest_kernel():
    if library().failure or jax.default_backend() != "cpu":
        pytest.skip(library().failure or "the default device is not a CPU")
    with jq.use_backend("auto", strict=True):
        yield
