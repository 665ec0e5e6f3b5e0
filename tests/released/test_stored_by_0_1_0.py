"""What release 0.1.0 stored opens whole, for good."""

import json
import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from released_samples import FIXTURES, FORMATS, SCHEMES, arrays, digests, running_range

import jaxquant as jq

dequantize_tree = jax.jit(jq.dequantize_tree)


def recorded(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def shapes():
    """The trees as today's code would build them."""
    return jax.eval_shape(lambda: {"arrays": arrays(), "range": running_range()})


@pytest.fixture(scope="module")
def from_file():
    return {"arrays": jq.load(FIXTURES / "arrays.safetensors")}


@pytest.fixture(scope="module")
def from_pickle():
    return pickle.loads((FIXTURES / "objects.pickle").read_bytes())


@pytest.fixture(scope="module")
def from_orbax(shapes):
    blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FIXTURES.resolve() / "orbax", blank)


@pytest.mark.parametrize("source", ["from_file", "from_pickle", "from_orbax"])
def test_qarrays_keep_their_schemes_leaves_and_values(source, shapes, request):
    tree = request.getfixturevalue(source)["arrays"]
    assert jax.tree.structure(tree) == jax.tree.structure(shapes["arrays"])
    assert digests(tree) == recorded("leaves")
    assert digests(dequantize_tree(tree)) == recorded("values")


@pytest.mark.parametrize("source", ["from_pickle", "from_orbax"])
def test_a_running_range_keeps_its_bounds(source, shapes, request):
    seen = request.getfixturevalue(source)["range"]
    assert jax.tree.structure(seen) == jax.tree.structure(shapes["range"])
    assert digests({"range": seen, "params": seen.params}) == recorded("range")


def test_pickled_schemes_and_formats_equal_new_ones(from_pickle):
    for old, new in (from_pickle["schemes"], SCHEMES), (from_pickle["formats"], FORMATS):
        assert old == new
        assert list(map(hash, old.values())) == list(map(hash, new.values()))
        assert repr(old) == repr(new)


def test_a_pickled_report_keeps_its_figures(from_pickle):
    report = from_pickle["report"]
    for part, records in recorded("report").items():
        for record, old in zip(getattr(report, part), records, strict=True):
            assert {key: record[key] for key in old} == old
    assert "ternary" in repr(report)
