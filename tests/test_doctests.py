"""The `>>>` examples in docstrings, the README and the manual."""

import doctest
import importlib.util
import inspect
import pkgutil
import re
from operator import attrgetter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq

ROOT = Path(__file__).parents[1]


def modules():
    """All but those whose extra is not installed."""
    yield jq
    for found in pkgutil.walk_packages(jq.__path__, "jaxquant."):
        try:
            yield importlib.import_module(found.name)
        except ModuleNotFoundError as error:
            if str(error.name).startswith("jaxquant"):
                raise


def docstrings():
    for module in modules():
        yield from doctest.DocTestFinder().find(module, globs={})
        # A public class gives its package as its module, so no module claims its methods.
        for name in getattr(module, "__all__", ()):
            if isinstance(cls := getattr(module, name), type) and cls.__module__ == module.__name__:
                yield from doctest.DocTestFinder().find(cls, f"{cls.__module__}.{name}", False, {})


def pages():
    for path in ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")):
        # A closing fence would be read as part of the last example's output.
        text = re.sub(r"(?m)^ *```.*$", "", path.read_text(encoding="utf-8"))
        name = path.relative_to(ROOT).as_posix()
        yield doctest.DocTestParser().get_doctest(text, {}, name, str(path), 0)


EXAMPLES = {test.name: test for test in (*docstrings(), *pages()) if test.examples}
# An example that has one of these words is skipped without the module.
OPTIONAL = {"flax": "flax.nnx", "keras": "keras", "keras_hub": "keras_hub", "torch": "torch"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test, report = EXAMPLES[name], []
    for word, module in OPTIONAL.items():
        if any(re.search(rf"\b{word}\b", example.source) for example in test.examples):
            pytest.importorskip(module, exc_type=ImportError)
    # It can be imported only as its example shows.
    if "import torchax" in test.docstring and not importlib.util.find_spec("torchax"):
        pytest.skip("it needs torchax")
    test.globs = {"__name__": "__main__", "jq": jq, "jax": jax, "jnp": jnp, "np": np}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    # Readers have JAX's default promotion rules, not the suite's strict ones.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        failed, _ = runner.run(test, out=report.append)
    assert not failed, "".join(report)


def test_the_examples_are_found():
    assert {"jaxquant._ops.convert.cast.cast", "jaxquant.QArray.from_codes"} <= set(EXAMPLES)


def test_the_api_page_has_every_signature():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    listed = dict(re.findall(r"(?m)^\| `(\w[\w.]*)\((.*?)\)`", page))
    results = {"Checkpoint", "Comparison", "Explanation", "Report"}
    assert {name.partition(".")[0] for name in listed} | results == set(jq.__all__)
    for name, arguments in listed.items():
        parameters = inspect.signature(attrgetter(name)(jq)).parameters
        assert re.findall(r"(?:^|, )\*{0,2}(\w+)", arguments) == list(parameters), name
