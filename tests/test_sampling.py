"""Sampling thins a test's cases, but never drops a test for a backend."""

from collections import defaultdict

import pytest
import sampling

COUNTS = 1, 2, 3, 5, 16, 17, 40
BUILDS = "jax", "scalar", "neon", "neon+dotprod", "avx2", "avx512", "avx512+vnni"
SUITE = f"""
import pytest

@pytest.fixture(params={BUILDS})
def jax_or_build(): pass

@pytest.mark.parametrize("case", range(40))
def test_quick(case): pass

@pytest.mark.sampled
@pytest.mark.parametrize("case", range(40))
def test_marked(case): pass

@pytest.mark.every_case
@pytest.mark.parametrize("case", range(40))
def test_whole(case, jax_or_build): pass
""" + "".join(
    f"@pytest.mark.parametrize('case', range({n}))\ndef test_{n}(case, jax_or_build): pass\n"
    for n in COUNTS
)


@pytest.fixture
def chosen(pytester, monkeypatch):
    """The cases that run with some options, by test and build."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(SUITE)

    def run(*options):
        recorder = pytester.inline_run("--collect-only", *options, plugins=[sampling])
        cases = defaultdict(set)
        for item in recorder.getcall("pytest_collection_finish").session.items:
            parameters = item.callspec.params
            cases[item.originalname, parameters.get("jax_or_build")].add(parameters["case"])
        return dict(cases)

    return run


@pytest.mark.parametrize("index", [0, 1, 7])
@pytest.mark.parametrize("one_in", [2, 16, 1000])
def test_every_test_keeps_its_share_on_every_backend(one_in, index, chosen):
    wanted = {(f"test_{n}", build): 1 + (n - 1) // one_in for n in COUNTS for build in BUILDS}
    wanted |= {("test_quick", None): 40, ("test_marked", None): 1 + 39 // one_in}
    wanted |= {("test_whole", build): 40 for build in BUILDS}
    cases = chosen(f"--one-in={one_in}", f"--sample={index}")
    assert {key: len(each) for key, each in cases.items()} == wanted


def test_the_samples_together_hold_every_case(chosen):
    samples = [chosen("--one-in=4", f"--sample={index}") for index in range(4)]
    every = chosen("--all-cases")
    assert every["test_40", "neon"] == set(range(40))
    assert {key: set().union(*(each[key] for each in samples)) for key in every} == every


def test_a_chosen_backend_keeps_its_builds_and_its_sample(chosen):
    wanted = {key: each for key, each in chosen().items() if key[1] in ("neon", "neon+dotprod")}
    assert chosen("--backend=neon") == wanted
