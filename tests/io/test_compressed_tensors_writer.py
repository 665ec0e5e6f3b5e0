"""`save_checkpoint(format="compressed-tensors")`."""

import importlib.util
import json
import os
import warnings

import numpy as np
import pytest
from bits import assert_same_bits
from safetensors_samples import RECORDED, UP, read_file, recorded

import jaxquant as jq
from jaxquant import Scheme
from jaxquant._io.safetensors import write
from jaxquant._types.qarray import with_activations

X = np.random.default_rng(0).normal(size=(12, 64)).astype("f4")
SCHEMES = [
    Scheme("int4", block_size=32),
    Scheme("int4", block_size=32, symmetric=False),
    Scheme("int3", block_size=16),
    Scheme("uint5", axis=0),
    Scheme("int8", axis=1),
    Scheme("uint8"),
    Scheme("float8_e4m3fn", block_size=(16, 16)),
    Scheme("nvfp4", divide_by_tensor_scale=True),
    Scheme("mxfp4"),
    Scheme("q5_0"),
    Scheme("ternary", block_size=64),
]


def save(folder, tensors, metadata=None):
    jq.save_checkpoint(folder, tensors, format="compressed-tensors", metadata=metadata)
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("folder", ["compressed_tensors_layouts", "ct_w4a16_sym", "ct_nvfp4"])
def test_what_its_makers_wrote_is_written_back_bit_for_bit(folder, tmp_path):
    (tensors, config), checkpoint = recorded(folder), jq.load_checkpoint(RECORDED / folder)
    save(tmp_path, checkpoint, checkpoint.metadata)
    # Integers are always written packed.
    unpacked = ("bytes", "naive")
    written = read_file(tmp_path / "model.safetensors")
    names = {name for name in tensors | written if not name.startswith(unpacked)}
    for name in names:
        assert_same_bits(written[name], tensors[name], name)
    theirs = config["quantization_config"]["config_groups"]
    for group in config_of(tmp_path)["quantization_config"]["config_groups"].values():
        for module in (name for name in group["targets"] if not name.startswith(unpacked)):
            original = theirs.get(module) or theirs["group_0"]
            assert group["format"] == original["format"]
            assert group["weights"].items() <= original["weights"].items()


@pytest.mark.sampled
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_our_weights_come_back_with_their_values(scheme, tmp_path):
    q = jq.quantize(X, scheme)
    again = jq.load_checkpoint(save(tmp_path, {"up.weight": q}))["up.weight"]
    assert_same_bits(jq.dequantize(again), jq.dequantize(q))


def test_a_kernel_stored_as_in_by_out_is_repacked(tmp_path):
    q = jq.quantize(X.T, Scheme("int4", axis=0, block_size=32, symmetric=False)).T
    again = jq.load_checkpoint(save(tmp_path, {"up.weight": q}))["up.weight"]
    assert_same_bits(jq.dequantize(again), jq.dequantize(q))


@pytest.mark.sampled
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_transformers_gives_the_logits_of_our_values(scheme, tmp_path):
    if not importlib.util.find_spec("compressed_tensors"):
        pytest.skip("compressed_tensors is not installed")
    with warnings.catch_warnings(action="ignore"):
        import torch
        import transformers

        sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 32}
        config = transformers.LlamaConfig(
            **sizes, num_hidden_layers=1, num_attention_heads=2, tie_word_embeddings=True
        )
        model = transformers.LlamaForCausalLM(config)
        weights = {name: x.detach().numpy() for name, x in model.named_parameters()}
        # Those that vLLM joins would have to share a tensor scale.
        weights = jq.quantize_tree(weights, {"*[qon]_proj.weight": scheme, "*embed*": "int8"})
        save(tmp_path, weights, config.to_dict())
        # The package unpacks to the type of the scales, and fp4 to bfloat16.
        is_fp4 = scheme.format in ("nvfp4", "float4_e2m1fn")
        dtype = torch.bfloat16 if is_fp4 else getattr(torch, np.dtype(scheme.scale_dtype).name)
        loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=dtype)
        values = {n: torch.tensor(np.array(x)) for n, x in jq.dequantize_tree(weights).items()}
        save(tmp_path / "float", values, config.to_dict())
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "float", dtype=dtype)
        tokens = torch.arange(8)[None]
        assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def test_the_config_is_the_models_with_new_settings(tmp_path):
    old = {"model_type": "llama", "quantization": {"group_size": 64}, "quantization_config": {}}
    tensors = {"a.weight": jq.quantize(X, "int8"), "b.weight": X, "b.bias": X[0]}
    config = config_of(save(tmp_path, tensors, old))
    settings = config.pop("quantization_config")
    assert config == {"model_type": "llama", "dtype": "float32"}
    assert (settings["format"], settings["ignore"]) == ("pack-quantized", ["b", "lm_head"])
    assert config_of(save(tmp_path, {"b.weight": X}, old)) == {"model_type": "llama"}


def test_shards_replace_a_whole_file_and_back(tmp_path, monkeypatch):
    tensors = {f"{name}.weight": X + i for i, name in enumerate("abc")}
    (save(tmp_path, tensors) / "tokenizer.json").write_text("{}")
    with monkeypatch.context() as patch:
        patch.setattr(write, "SHARD_BYTES", 2 * X.nbytes)
        save(tmp_path, jq.load_checkpoint(tmp_path))
    shards = {"model-00001.safetensors", "model-00002.safetensors", "model.safetensors.index.json"}
    assert set(os.listdir(tmp_path)) == {"config.json", "tokenizer.json", *shards}
    save(tmp_path, jq.load_checkpoint(tmp_path))
    assert set(os.listdir(tmp_path)) == {"config.json", "tokenizer.json", "model.safetensors"}
    for name, x in tensors.items():
        assert_same_bits(jq.load_checkpoint(tmp_path)[name], x)


def loaded(folder, module):
    return lambda: jq.load_checkpoint(RECORDED / folder)[f"{module}.weight"]


def zeros(scheme, shape=X.shape, scale=1.0, zero_point=None):
    return lambda: jq.QArray.from_codes(np.zeros(shape, "i1"), scheme, scale, zero_point)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (loaded("bnb_nf4", UP), "no such codes"),
        (loaded("mlx_affine_4bit", UP), "no float offsets"),
        (loaded("mlx_layouts", "experts"), "no matrix"),
        (loaded("gptq_layouts", "ordered4"), "stored in another order"),
        (zeros(Scheme("int4", block_size=48), scale=np.ones((12, 2))), "do not divide its 64"),
        (zeros("float4_e2m1fn"), "no such scales"),
        (zeros("nvfp4", scale=jq.QParams(np.ones((12, 4)), None, 3.0)), "a reciprocal"),
    ],
)
def test_a_scheme_that_it_cannot_hold_is_refused_and_nothing_lost(
    make, message, tmp_path, monkeypatch
):
    monkeypatch.setattr(write, "SHARD_BYTES", 1)
    tensors = {"a": X, "b": X, "up.weight": make()}
    with pytest.raises(ValueError, match=f"cannot hold 'up.weight'.*{message}"):
        save(tmp_path / "new", tensors)
    assert not os.listdir(tmp_path)
    before = {path: path.read_bytes() for path in save(tmp_path, {"c": X + 1, "d": X}).iterdir()}
    with pytest.raises(ValueError, match=message):
        save(tmp_path, tensors)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_bad_arguments_are_refused(tmp_path):
    q = jq.quantize(X, "int8")
    with pytest.raises(ValueError, match="`format` must be one of 'gguf', 'compressed-tensors'"):
        jq.save_checkpoint(tmp_path, {}, format="awq")
    with pytest.raises(TypeError, match="`tensors` must be a dict"):
        save(tmp_path, [q])
    with pytest.raises(TypeError, match=r"tensors\['layer'\]"):
        save(tmp_path, {"layer": {"weight": X}})
    with pytest.raises(ValueError, match=r"'.weight'"):
        save(tmp_path, {"kernel": q})
    with pytest.raises(ValueError, match=r"stored as 'a.weight_scale'"):
        save(tmp_path, {"a.weight": q, "a.weight_scale": X})
    with pytest.raises(TypeError, match="must be JSON"):
        save(tmp_path, {}, {"x": X})
    with pytest.raises(NotADirectoryError, match="needs a folder"):
        save(save(tmp_path, {"x": X}) / "config.json", {"x": X})


LLAMA = {"model_type": "llama"}


@pytest.mark.parametrize(
    ("name", "shape", "config"),
    [
        ("embed_tokens.weight", X.shape, {}),
        ("lm_head.weight", X.shape, LLAMA | {"tie_word_embeddings": True}),
        ("conv1.weight", (12, 2, 32), LLAMA),
        ("mlp.experts.down_proj", (2, 6, 64), LLAMA),
        ("mlp.gate.weight", X.shape, LLAMA),
        ("h.0.mlp.c_fc.weight", X.shape, LLAMA | {"decoder": {"model_type": "gpt2"}}),
        ("h.0.mlp.c_fc.weight", X.shape, {"model_type": "unheard of"}),
        ("attn.Wqkv.weight", X.shape, {"model_type": "nomic_bert"}),
        ("inject_weight.weight", X.shape, LLAMA),
        ("adapted.weight", X.shape, {}),
    ],
)
def test_what_no_runtime_takes_is_written_as_floats(name, shape, config, tmp_path):
    q = jq.quantize(X, "int8")
    tensors = {"up.weight": q, name: q.reshape(shape), "adapted.lora.weight": X}
    with pytest.warns(UserWarning, match=f"Written as the floats .*: '{name}'.$") as seen:
        again = jq.load_checkpoint(save(tmp_path, tensors, config))
    assert len(seen) == 1
    assert isinstance(again["up.weight"], jq.QArray)
    assert_same_bits(again[name], jq.dequantize(q).reshape(shape))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "dpt", "backbone_config": {"model_type": "dinov2"}}, "quantized 'dinov2'"),
        ({"model_type": "llama4_text"}, "experts are stacked"),
    ],
)
def test_a_model_that_loads_only_as_floats_is_refused(config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        save(tmp_path, {"up.weight": zeros("int8")(), "a.experts.down_proj": X}, config)


def test_fused_projections_must_share_their_tensor_scale(tmp_path):
    scheme = Scheme("nvfp4", divide_by_tensor_scale=True)
    names, both = ("mlp.gate_proj.weight", "mlp.up_proj.weight"), np.vstack([X, 2 * X])
    with pytest.raises(ValueError, match=f"joins '{names[0]}' and '{names[1]}'"):
        save(tmp_path, {name: jq.quantize(both * (i + 1), scheme) for i, name in enumerate(names)})
    q = jq.quantize(both, scheme)
    again = jq.load_checkpoint(save(tmp_path, {names[0]: q[:12], names[1]: q[12:]}))
    assert_same_bits(jq.dequantize(again[names[1]]), jq.dequantize(q)[12:])


@pytest.mark.parametrize("format", ["gguf", "compressed-tensors"])
def test_settings_for_activations_are_refused(format, tmp_path):
    q = jq.quantize(X, "q8_0")
    settings = {"config_groups": {"a": {"input_activations": {"num_bits": 8}}}}
    for tensors, config, message in [
        ({"up.weight": with_activations(q, "int4")}, {}, "'up.weight' has activations='int4'"),
        ({"up.weight": q, "up.input_scale": X[0, :1]}, {}, "lose: 'up.input_scale'"),
        ({"up.weight": q}, {"quantization_config": settings}, "lose: 'input_activations'"),
    ]:
        with pytest.raises(ValueError, match=message):
            jq.save_checkpoint(tmp_path / "out", tensors, format=format, metadata=config)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("scheme", [Scheme("int4", block_size=32), "mxfp4", Scheme("int8", axis=0)])
def test_matrices_of_any_shape_count_as_one_scheme(scheme, tmp_path):
    tensors = {
        "fc.weight": jq.quantize(X, scheme),
        "mlp.experts.0.up.weight": (q := jq.quantize(X[:4], scheme)),
        "mlp.experts.0.down.weight": q[:2],
    }
    again = jq.load_checkpoint(save(tmp_path, tensors, {"model_type": "mixtral"}))
    assert all(isinstance(again[name], jq.QArray) for name in tensors)


def test_an_empty_path_and_a_projects_config_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text('{"my": "project"}')
    with pytest.raises(ValueError, match="`path` is empty"):
        save("", {"x": X}, LLAMA)
    with pytest.raises(FileExistsError, match="is no model's"):
        save(".", {"x": X}, LLAMA)
    assert config_of(tmp_path) == {"my": "project"}


def test_no_part_of_the_old_checkpoint_stays(tmp_path):
    for name in "quantize_config.json", "model-00001-of-00002.safetensors", "notes.txt":
        (tmp_path / name).write_text("{}")
    save(tmp_path, {"x": X})
    assert set(os.listdir(tmp_path)) == {"config.json", "model.safetensors", "notes.txt"}


def test_a_folders_config_is_not_lost(tmp_path):
    save(tmp_path, {"x": X}, {"model_type": "llama"})
    assert config_of(save(tmp_path, jq.load_checkpoint(tmp_path))) == {"model_type": "llama"}
    with pytest.raises(FileExistsError, match=r"config.json .* would be lost"):
        save(tmp_path, {"x": X})


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_another_model_is_not_replaced_through_a_link(name, tmp_path):
    (tmp_path / name).symlink_to(save(tmp_path / "other", {"x": X}) / name)
    with pytest.raises(FileExistsError, match=f"{name}' is a link"):
        save(tmp_path, {"x": -X}, {"model_type": "llama"})


def test_rotations_stay_in_the_config(tmp_path):
    rotations = {"config_groups": {"u": {"type": "hadamard"}}}
    old = {"quantization_config": {"transform_config": rotations}}
    save(tmp_path, {"up.weight": zeros("int8")()}, old)
    assert config_of(tmp_path)["quantization_config"]["transform_config"] == rotations


def test_the_layers_of_gpt2_are_refused(tmp_path):
    tensors = {"h.0.mlp.c_fc.weight": zeros("int8")()}
    save(tmp_path, tensors, {"model_type": "gpt_neo"})
    with pytest.raises(ValueError, match=r"'h.0.mlp.c_fc.weight', as .* only plain linear"):
        save(tmp_path, tensors, {"model_type": "gpt2"})


def test_zero_points_that_the_config_denies_are_refused(tmp_path):
    config = config_of(save(tmp_path, {"up.weight": zeros("uint4", zero_point=3)()}))
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["symmetric"] = True
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"`symmetric` .* is not all zeros"):
        jq.load_checkpoint(tmp_path)
