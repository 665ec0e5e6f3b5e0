"""What pickles, checkpoints and exported programs record of a `QArray`."""

import pickle
import pickletools
import pydoc

import jax
import numpy as np
import pytest

import jaxquant as jq
from jaxquant._types.qarray import with_activations, with_learned_table, with_rotation

LEAVES = ["data", "scale", "zero_point", "tensor_scale"]
RANGE = ["input_low", "input_high"]
END = np.ones((1, 1), np.float32)


def plain(scheme="int8"):
    return jq.QArray.from_codes(np.eye(2, 4, dtype=int), scheme, 0.5)


KINDS = {
    "plain": (plain, []),
    "permuted": (lambda: plain().permuted([1, 0, 3, 2]), ["sources"]),
    "dynamic": (lambda: with_activations(plain(), jq.FloatFormat(3, 3)), RANGE),
    "static": (lambda: with_activations(plain(), jq.Scheme("int8"), -END, END), RANGE),
    "rotated": (
        lambda: with_rotation(with_activations(plain(), "int8"), END.repeat(4, 1), 4),
        [*RANGE, "smoothing"],
    ),
}


def keys(q):
    entries, _ = jax.tree.flatten_with_path(q, is_leaf=lambda node: node is not q)
    return [path[0].name for path, _ in entries]


@pytest.mark.parametrize("kind", KINDS)
def test_the_keys_are_those_that_checkpoints_hold(kind):
    make, others = KINDS[kind]
    q = make()
    assert keys(q) == LEAVES + others
    # As after `equinox.partition`.
    assert keys(jax.tree.map(lambda _: None, q)) == LEAVES + others


def test_a_learned_table_stays_in_the_path_beside_activations():
    q = with_learned_table(plain(jq.Codebook([0, 1])))
    assert keys(with_activations(q, "int8"))[0] == keys(q)[0] != "data"


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickle_names_only_public_classes(kind):
    q = KINDS[kind][0]()
    stored = pickle.dumps((q, q.params, q.scheme, jq.Scheme("q4_k"), jq.Codebook([0, 1])))
    words = {word for _, word, _ in pickletools.genops(stored) if isinstance(word, str)}
    assert {word for word in words if word.startswith("jaxquant")} == {"jaxquant"}
    jax.tree.map(np.testing.assert_array_equal, pickle.loads(stored)[0], q)


@pytest.mark.parametrize("kind", KINDS)
def test_an_exported_program_keeps_the_type(kind):
    pytest.importorskip("flatbuffers")
    q = KINDS[kind][0]()
    exported = jax.export.export(jax.jit(lambda q: q))(q)
    assert jax.export.deserialize(exported.serialize()).out_tree == jax.tree.structure(q)


def test_help_shows_the_methods_that_come_from_the_operations():
    text = pydoc.render_doc(jq.QArray, renderer=pydoc.plaintext)
    assert "take(self, indices: 'ArrayLike', axis: 'int | None' = None) -> 'QArray'" in text
    assert "Gathers along an axis" in text
