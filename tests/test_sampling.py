"""Sampling leaves no file untouched, and no case that every sample misses."""

import shutil
import subprocess
from collections import Counter, defaultdict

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
        recorder = pytester.inline_run(
            "--collect-only", "--limit=9999", *options, plugins=[sampling]
        )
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


@pytest.fixture
def limited(pytester, monkeypatch):
    """The cases that run with some options, of files with 1, 9 and 30 tests."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    test = "@pytest.mark.parametrize('case', CASES)\ndef test_{}(case): pass\n"
    head = "import pytest\nCASES = [0, 1, pytest.param(2, marks=pytest.mark.skip)]\n"
    pytester.makepyfile(
        **{f"test_of_{n}": head + "".join(map(test.format, range(n))) for n in (1, 9, 30)},
        test_whole=head + "@pytest.mark.every_case\n" + test.format(0),
    )

    def run(*options):
        recorder = pytester.inline_run("--collect-only", *options, plugins=[sampling])
        items = recorder.getcall("pytest_collection_finish").session.items
        return {(i.path.stem, i.originalname, i.callspec.params["case"]) for i in items}

    return run


def test_the_limit_leaves_each_file_its_share(limited):
    cases = limited("--limit=10", "--sample=5")
    files = Counter(file for file, _, _ in cases)
    assert files == {"test_of_1": 1, "test_of_9": 3, "test_of_30": 8, "test_whole": 3}
    assert len({(file, test) for file, test, _ in cases}) == 1 + 3 + 8 + 1
    assert {file for file, _, case in cases if case == 2} == {"test_whole"}


def test_samples_in_a_row_reach_every_test(limited):
    cases = set().union(*(limited("--limit=10", f"--sample={index}") for index in range(7, 11)))
    assert len({(file, test) for file, test, _ in cases}) == 41


def test_a_selection_within_the_limit_runs_whole(limited):
    assert len(limited("--limit=27", "-k", "test_of_9")) == 27


@pytest.mark.skipif(not shutil.which("git"), reason="it needs git")
def test_the_code_of_the_commit_chooses_the_sample(tmp_path):
    def git(*arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
        command = ["git", *identity, "-c", "commit.gpgsign=false", *arguments]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    def sample_after_writing(*files):
        for file in files:
            (tmp_path / file).parent.mkdir(exist_ok=True)
            (tmp_path / file).touch()
        git("add", "--all")
        git("commit", "-m", "A change")
        return sampling.sample_of_commit(tmp_path)

    assert sampling.sample_of_commit(tmp_path) == 0
    git("init")
    first = sample_after_writing("jaxquant/a.py", "ffi/a.h", "tests/test_a.py")
    assert sample_after_writing("README.md") == first != sample_after_writing("jaxquant/b.py")
