"""The checkpoints that the second release exported open whole, for good."""

import pytest
from bits import assert_same_bits
from exported_samples import EXPORTS, ROTATIONS, samples

import jaxquant as jq

pytest.importorskip("safetensors")


def assert_is_whole(checkpoint, name):
    tensors, _ = samples()[name]
    assert checkpoint.keys() == tensors.keys()
    for key, tensor in jq.dequantize_tree(tensors).items():
        assert isinstance(checkpoint[key], jq.QArray) == isinstance(tensors[key], jq.QArray)
        assert_same_bits(jq.dequantize_tree(checkpoint[key]), tensor)


@pytest.mark.parametrize("name", ["beside", "own.gguf"])
def test_a_users_own_tensors_come_back(name):
    assert_is_whole(jq.load_checkpoint(EXPORTS / name), name)


def test_rotated_weights_come_back_with_their_rotations():
    with pytest.warns(UserWarning, match="rotated"):
        checkpoint = jq.load_checkpoint(EXPORTS / "rotated")
    assert_is_whole(checkpoint, "rotated")
    assert checkpoint.metadata["quantization_config"]["transform_config"] == ROTATIONS
