"""A pytest plugin that chooses the cases to run, since each costs a trace and a compilation.

A slow test keeps a share of its cases on each backend. If the run is still over its limit, each
file keeps a share of its tests.
"""

import math
import random
import subprocess
import zlib
from collections import defaultdict

import pytest

INSTRUCTION_SETS = ("avx512", "avx2", "scalar", "neon")
# Fixtures whose parameter names a backend or a build, and one that takes the fastest kernel.
BACKEND_PARAMETERS = {"backend", "kernel", "build", "jax_or_build", "either_backend", "cuda"}
BACKEND_FIXTURES = BACKEND_PARAMETERS | {"on_the_fastest_kernel"}
# The folders whose contents choose the sample. A change to prose alone draws no new cases.
CODE = ("jaxquant", "ffi", "tests")


def pytest_addoption(parser):
    add = parser.addoption
    add("--all-cases", action="store_true", help="run every case of every test")
    add("--one-in", type=int, default=16, metavar="N", help="of a slow test's cases (default: 16)")
    add("--limit", type=int, default=250, metavar="N", help="run about N cases (default: 250)")
    add("--sample", type=int, metavar="I", help="which sample to take (default: by the commit)")
    add(
        "--backend",
        action="append",
        choices=("jax", "cuda", *INSTRUCTION_SETS),
        help="run only the tests that take a backend, on this one (may be repeated)",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "sampled: slow, so only some of its cases run")
    config.addinivalue_line("markers", "every_case: never sampled, and outside the limit")
    if min(config.option.one_in, config.option.limit) < 1:
        raise pytest.UsageError("--one-in and --limit must be at least 1")
    if config.option.sample is None:
        config.option.sample = sample_of_commit(config.rootpath)


def pytest_terminal_summary(terminalreporter, config):
    if not config.option.all_cases:
        index = config.option.sample
        terminalreporter.write_line(
            f"This was sample {index}. Add --sample={index} to repeat it, or --all-cases for all."
        )


def sample_of_commit(root):
    """A hash of the code in the commit that is checked out, or 0 in a tree without git."""
    command = ["git", "rev-parse", *(f"HEAD:./{folder}" for folder in CODE)]
    try:
        trees = subprocess.run(command, cwd=root, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return 0
    return zlib.crc32(trees) % 10_000


@pytest.hookimpl(trylast=True)  # So that the limit counts only what -k and -m leave.
def pytest_collection_modifyitems(config, items):
    option = config.option
    wanted = [item for item in items if is_on(option.backend, item)]
    if not option.all_cases:
        whole = [item for item in wanted if item.get_closest_marker("every_case")]
        rest = [item for item in wanted if not item.get_closest_marker("every_case")]
        rest = thin_slow_tests(rest, option.one_in, option.sample)
        wanted = whole + within_limit(rest, option.limit, option.sample)
    wanted = set(wanted)
    config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
    items[:] = [item for item in items if item in wanted]


def thin_slow_tests(items, one_in, index):
    """Keeps at least one case of each test on each backend."""
    kept = []
    for (test, backend), cases in grouped(items, lambda i: (name_of(i), backend_of(i))).items():
        if is_slow(cases[0]):
            count = math.ceil(len(cases) / one_in)
            start = index * count
            # Each instruction set starts elsewhere, so that between them they see more cases.
            if (name := backend.partition("+")[0]) in INSTRUCTION_SETS:
                place = INSTRUCTION_SETS.index(name) + 1
                start += place * len(cases) // (len(INSTRUCTION_SETS) + 1)
            cases = take(cases, count, start, seed=test)
        kept += cases
    return kept


def within_limit(items, limit, index):
    """Deals about `limit` turns to the tests, and at least one to each file. A turn is one case."""
    if len(items) <= limit:
        return items
    tests = grouped(items, name_of)
    kept = []
    for file, names in grouped(tests, lambda name: name.partition("::")[0]).items():
        turns = math.ceil(len(names) * limit / len(tests))
        for name, its_turns in grouped(take(names, turns, index * turns, seed=file), str).items():
            # A case that will be skipped would waste the turn.
            cases = [case for case in tests[name] if not case.get_closest_marker("skip")]
            cases = cases or tests[name][:1]
            kept += random.Random(f"{name} {index}").sample(cases, min(len(its_turns), len(cases)))
    return kept


def take(choices, count, start, seed):
    """Goes round the choices in a shuffled order. A stride would meet one value of a parameter."""
    shuffled = random.Random(seed).sample(choices, len(choices))
    return [shuffled[turn % len(shuffled)] for turn in range(start, start + count)]


def grouped(values, key):
    groups = defaultdict(list)
    for value in values:
        groups[key(value)].append(value)
    return groups


def name_of(item):
    return item.nodeid.partition("[")[0]


def is_slow(item):
    return BACKEND_PARAMETERS & parameters(item).keys() or item.get_closest_marker("sampled")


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
