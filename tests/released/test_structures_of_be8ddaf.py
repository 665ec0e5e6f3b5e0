"""Tree structures that the second release stored apart from their leaves still build QArrays."""

import pickle

import jax
import pytest
from make_structure_fixture import FIXTURES


@pytest.fixture(scope="module")
def stored():
    return pickle.loads((FIXTURES / "structures.pickle").read_bytes())


@pytest.fixture(scope="module")
def arrays():
    return pickle.loads((FIXTURES / "objects.pickle").read_bytes())["arrays"]


def test_a_pickled_structure_takes_the_leaves(stored, arrays):
    leaves, structure = jax.tree.flatten(arrays)
    assert jax.tree.structure(stored["structure"].unflatten(leaves)) == structure


def test_an_exported_program_takes_the_arrays(stored, arrays):
    pytest.importorskip("flatbuffers")
    program = jax.export.deserialize(bytearray(stored["program"]))
    assert program.in_tree == jax.tree.structure(((arrays,), {}))
