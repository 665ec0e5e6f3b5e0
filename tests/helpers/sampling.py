"""A pytest plugin that chooses the cases to run. Nearly all of the suite's time is compilation."""

import random
from collections import defaultdict

import pytest

INSTRUCTION_SETS = ("avx512", "avx2", "scalar", "neon")
# Fixtures whose parameter names a backend or a build, and one that takes the fastest kernel.
BACKEND_PARAMETERS = {"backend", "kernel", "build", "jax_or_build", "either_backend", "cuda"}
BACKEND_FIXTURES = BACKEND_PARAMETERS | {"on_the_fastest_kernel"}


def pytest_addoption(parser):
    add = parser.addoption
    add("--all-cases", action="store_true", help="run every case of the sampled tests")
    add("--one-in", type=int, default=16, metavar="N", help="sample one case in N (default: 16)")
    add("--sample", type=int, default=0, metavar="I", help="which sample to take (default: 0)")
    add(
        "--backend",
        action="append",
        choices=("jax", "cuda", *INSTRUCTION_SETS),
        help="run only the tests that take a backend, on this one (may be repeated)",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "sampled: only some cases run without --all-cases")
    config.addinivalue_line("markers", "every_case: never sampled, though it takes a backend")
    if config.getoption("one_in") < 1:
        raise pytest.UsageError("--one-in must be at least 1")


def pytest_collection_modifyitems(config, items):
    cases = defaultdict(list)
    for item in items:
        if is_on(config.getoption("backend"), item):
            cases[item.nodeid.partition("[")[0], backend_of(item)].append(item)

    wanted = set()
    for (test, backend), each in cases.items():
        if is_sampled(each[0]) and not config.getoption("all_cases"):
            each = sample(
                each, test, backend, config.getoption("one_in"), config.getoption("sample")
            )
        wanted.update(each)
    config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
    items[:] = [item for item in items if item in wanted]


def sample(cases, test, backend, one_in, index):
    """At least one of a test's cases on a backend. Each index goes on where the last one ended."""
    # A stride would meet the same value of a parameter each time.
    cases = random.Random(test).sample(cases, len(cases))
    count = -(-len(cases) // one_in)
    start = index * count
    # Each instruction set starts elsewhere, so that between them they see more cases.
    if (name := backend.partition("+")[0]) in INSTRUCTION_SETS:
        start += (INSTRUCTION_SETS.index(name) + 1) * len(cases) // (len(INSTRUCTION_SETS) + 1)
    return [cases[turn % len(cases)] for turn in range(start, start + count)]


def is_sampled(item):
    is_slow = BACKEND_PARAMETERS & parameters(item).keys() or item.get_closest_marker("sampled")
    return is_slow and not item.get_closest_marker("every_case")


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def backend_of(item):
    """A backend or a build, "kernel" for the fastest kernel, or "" for a test that takes none."""
    for name in BACKEND_PARAMETERS & parameters(item).keys():
        return parameters(item)[name]
    return "kernel" if "on_the_fastest_kernel" in item.fixturenames else ""


def is_on(chosen, item):
    if not chosen:
        return True
    name = backend_of(item).partition("+")[0]
    takes_one = BACKEND_FIXTURES.intersection(item.fixturenames)
    return bool(takes_one) and (
        name in chosen or (name == "kernel" and set(chosen) - {"jax", "cuda"})
    )
