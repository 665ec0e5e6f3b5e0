"""`convert_checkpoint` as a function, and files of `save` as checkpoints."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from safetensors_samples import write

import jaxquant as jq

X = np.random.default_rng(0).standard_normal((8, 32), np.float32)
CONFIG = {"model_type": "llama", "tie_word_embeddings": False}


def test_a_function_gives_the_tensors_once_out_is_checked(tmp_path):
    source, calls = write(tmp_path / "in", {"up.weight": X}, CONFIG), []
    (source / "tokenizer.json").write_text("{}")

    def weights(checkpoint, target):
        calls.append(target)
        return jq.quantize_tree(dict(checkpoint), "mxfp4")

    out = jq.convert_checkpoint(source, tmp_path / "out", weights=weights)
    assert_same_bits(out["up.weight"].data, jq.quantize(X, "mxfp4").data)
    assert (tmp_path / "out/tokenizer.json").exists()
    with pytest.raises(FileExistsError, match="Pass `force=True`"):
        jq.convert_checkpoint(source, tmp_path / "out", weights=weights)
    assert calls == ["compressed-tensors"]


def test_fused_projections_of_different_types_share_their_tensor_scale(tmp_path):
    gate, up = X.astype(jnp.bfloat16), X * np.float32(3.001)
    source = write(tmp_path / "in", {"m.gate_proj.weight": gate, "m.up_proj.weight": up}, CONFIG)
    out = jq.convert_checkpoint(source, tmp_path / "out", weights="nvfp4")
    scheme = jq.Scheme("nvfp4", divide_by_tensor_scale=True)
    both = jq.quantize(np.vstack([np.float32(gate), up]), scheme)
    values = np.vstack([jq.dequantize(q, "float32") for q in out.values()])
    assert_same_bits(values, jq.dequantize(both))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int16"}, "`weights` must be one of"),
        ({"weights": "float"}, "`weights` must be one of"),
        ({"weights": "int8", "method": "gptq"}, "`method` must be one of"),
        ({"weights": "int8", "keep": "head"}, "'head' matches no tensor"),
        ({"weights": dict, "block_size": 32}, "need `weights` to name a scheme"),
    ],
)
def test_arguments_are_checked(options, message, tmp_path):
    source = write(tmp_path / "in", {"up.weight": X}, CONFIG)
    with pytest.raises(ValueError, match=message):
        jq.convert_checkpoint(source, tmp_path / "out", **options)


def test_a_saved_tree_opens_by_its_paths_and_can_be_sharded(tmp_path):
    q = jq.quantize(X, "q8_0")
    jq.save(tmp_path / "tree", {"layers": [{"w": q}], "step": 7})
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("a",)), jax.P("a"))
    checkpoint = jq.load_checkpoint(tmp_path / "tree", shardings=sharding)
    assert checkpoint.metadata == {"step": 7}
    assert checkpoint["layers/0/w"].data.addressable_shards[0].data.shape == (4, 32)
    jax.tree.map(assert_same_bits, checkpoint["layers/0/w"], q)
