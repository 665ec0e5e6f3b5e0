"""A setting or a tensor that changes what a weight means is understood, or refused by name."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits
from safetensors_samples import UP, expected, method, recorded, words, write

import jaxquant as jq

E4M3 = ml_dtypes.float8_e4m3fn
ONES = np.ones(4, "f4")
FOLDERS = [
    *("awq_gemm", "bnb_nf4", "ct_w4a16_sym", "fp8_block_ragged"),
    *("gpt_oss_mxfp4", "gptq_4bit_sym", "mlx_affine_4bit"),
]


def changed(folder, path, settings=(), tensors=(), model=(), module=UP):
    """A recorded checkpoint with more settings and tensors, and perhaps another module's name."""
    own, config = recorded(folder)
    (config.get("quantization") or config["quantization_config"]).update(settings)
    own = {name.replace(UP, module): tensor for name, tensor in own.items()}
    return jq.load_checkpoint(write(path, own | dict(tensors), config | dict(model)))


def assert_is(q, values):
    assert_same_bits(jq.dequantize(q, values.dtype), values)


def up_of(folder):
    return expected(folder)[f"{UP}.weight"]


@pytest.mark.parametrize("folder", FOLDERS)
def test_an_unknown_setting_is_refused_unless_it_is_empty(folder, tmp_path):
    assert changed(folder, tmp_path, {"a": None, "b": {}, "c": []})
    with pytest.raises(ValueError, match=r"`rotation` of .* is 'hadamard', but such a setting"):
        changed(folder, tmp_path, {"rotation": "hadamard"})


def ct_group(weights=(), **group):
    weights = {"num_bits": 4, "group_size": 128, **dict(weights)}
    return {"config_groups": {"a": {"targets": ["Linear"], "weights": weights, **group}}}


def transform(*locations):
    uses = [{"targets": ["Linear"], "location": location} for location in locations]
    return {"transform_config": {"config_groups": {"u": {"type": "hadamard", "apply": uses}}}}


@pytest.mark.parametrize(
    ("folder", "settings", "message"),
    [
        ("gptq_4bit_sym", {"dynamic": {"+:.*up": {"rotation": "random"}}}, "`rotation` of `.:"),
        ("gptq_4bit_sym", {"extra_config": {"up_": {"data_type": "nv_fp"}}}, "is 'nv_fp'"),
        ("gptq_4bit_sym", {"format": "gptq_v2"}, "`checkpoint_format` is 'gptq'"),
        ("gptq_4bit_sym", {"pack_dtype": "int16"}, "is 'int16'"),
        ("gptq_4bit_sym", {"method": "qqq"}, "is 'qqq'"),
        ("gptq_4bit_sym", {"interleaved": False}, "`interleaved`"),
        ("gptq_4bit_sym", {"quant_method": "auto-round"}, "`packing_format` .* is missing"),
        ("awq_gemm", {"backend": "llm-awq"}, "is 'llm-awq'"),
        ("fp8_block_ragged", {"weight_scale_semantics": "log"}, "is 'log'"),
        ("fp8_block_ragged", {"weight_scale_semantics": "inverse"}, "divisors that reach 1"),
        ("fp8_block_ragged", {"store_dtype": "mxfp4"}, "is 'mxfp4'"),
        ("mlx_affine_4bit", {UP: {"bits": 4, "lattice": 8}}, "`lattice`"),
        ("mlx_affine_4bit", {"quant_method": "paroquant"}, "is 'paroquant'"),
        ("ct_w4a16_sym", ct_group(shuffle=True), "`shuffle` of `a`"),
        ("ct_w4a16_sym", ct_group({"sub_block_structure": [1, 8]}), "`sub_block_structure`"),
        ("ct_w4a16_sym", ct_group({"actorder": True}), "lacks .*weight_g_idx"),
        ("ct_w4a16_sym", transform("weight_input", "input"), "`location` .* is 'input'"),
        ("ct_w4a16_sym", {"moe_sparsity_config": {"method": "novice"}}, "is 'novice'"),
    ],
)
def test_a_setting_that_changes_the_weights_is_refused(folder, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        changed(folder, tmp_path, settings)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (method("gptq", bits=4, is_marlin_format=True), "`is_marlin_format`"),
        ({"quantization_config": {"quant_algo": "W4A8"}}, "`quant_method` .* is missing"),
    ],
)
def test_settings_count_even_if_no_tensor_has_a_known_name(config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        jq.load_checkpoint(write(tmp_path, {"up.B": np.ones((2, 2), "i4"), "up.s": ONES}, config))


def test_a_setting_in_gptqmodels_own_file_counts_under_any_method(tmp_path):
    side = {"quant_method": "awq", "format": "gemm", "rotation": "hadamard"}
    (tmp_path / "quantize_config.json").write_text(json.dumps(side))
    with pytest.raises(ValueError, match=r"`rotation` of .*quantize_config.json"):
        changed("awq_gemm", tmp_path)


@pytest.mark.parametrize(
    ("folder", "settings"),
    [
        ("gptq_4bit_sym", {"use_exllama": True, "exllama_config": {"version": 1}, "dataset": "c4"}),
        ("gptq_4bit_sym", {"method": "gptq", "format": "gptq", "pack_dtype": "int32"}),
        ("gptq_4bit_sym", {"meta": {"quantizer": ["gptqmodel:7.7.0"]}, "lm_head": False}),
        ("gptq_4bit_sym", {"provider": "auto-round", "data_type": "int", "iters": 1000}),
        ("awq_gemm", {"backend": "torch_awq", "do_fuse": False, "desc_act": False, "sym": True}),
        ("fp8_block_ragged", {"weight_per_tensor": False, "scale_fmt": "ue8m0"}),
        ("ct_w4a16_sym", transform("weight_input", "weight_output") | {"dequantize": True}),
    ],
)
def test_harmless_settings_change_nothing(folder, settings, tmp_path):
    assert_is(changed(folder, tmp_path, settings)[f"{UP}.weight"], up_of(folder))


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("awq_gemm", "model.layers.0.mlp.act.scales"),
        ("awq_gemm", f"{UP}.g_idx"),
        ("gptq_4bit_sym", f"{UP}.lora_A"),
        ("fp8_block_ragged", f"{UP}.pre_quant_scale"),
        ("ct_w4a16_sym", f"{UP}.u_input.weight"),
        ("bnb_nf4", f"{UP}.weight.nested_absmax"),
        ("gpt_oss_mxfp4", "model.layers.0.mlp.experts.down_proj_offsets"),
    ],
)
def test_a_tensor_that_belongs_to_a_weight_is_not_passed_on(folder, name, tmp_path):
    with pytest.raises(ValueError, match=f"'{name}'"):
        changed(folder, tmp_path, tensors={name: ONES})


def test_biases_ranges_of_activations_and_neighbours_are_passed_on(tmp_path):
    names = [f"{UP}{end}" for end in (".bias", ".input_scale", ".k_scale", "_norm.weight")]
    checkpoint = changed("fp8_block_ragged", tmp_path, tensors=dict.fromkeys(names, ONES))
    assert checkpoint.keys() >= set(names)


def test_codes_without_a_config_are_refused_only_beside_a_scale(tmp_path):
    codes = {"up.weight": np.ones((2, 2), E4M3), "up.bias": ONES}
    assert jq.load_checkpoint(write(tmp_path, codes))["up.weight"].dtype == E4M3
    with pytest.raises(ValueError, match=r"'up.scale_weight' .* no `quant_method`"):
        jq.load_checkpoint(write(tmp_path, codes | {"up.scale_weight": ONES}))


@pytest.mark.parametrize(
    ("settings", "groups"),
    [
        ({"weight_scale_method": "row", "weight_scale_semantics": "inverse"}, (4,)),
        ({"weight_scale_method": "tensor"}, ()),
        ({"weight_scale_method": "block", "weight_block_size": [2, 8]}, (2, 1)),
        ({"weight_block_size": [2, 8], "dynamic": {"up": {"weight_scale_method": "row"}}}, (4,)),
    ],
)
def test_gptqmodels_fp8_scales_divide(settings, groups, tmp_path):
    random = np.random.default_rng(0)
    codes, divisors = random.normal(size=(4, 8)).astype(E4M3), random.uniform(1e3, 1e4, groups)
    tensors = {"up.weight": codes, "up.weight_scale_inv": np.float32(divisors)}
    q = jq.load_checkpoint(write(tmp_path, tensors, method("fp8", **settings)))["up.weight"]
    by_row = np.repeat(divisors, 4 // np.size(divisors))[:, None]
    np.testing.assert_allclose(jq.dequantize(q), codes.astype("f4") / by_row, rtol=3e-7)


def test_fbgemms_square_experts_have_a_scale_for_each_column(tmp_path):
    scale = np.arange(1, 9, dtype="f4").reshape(2, 1, 4)
    tensors = {"gate_up_proj": np.ones((2, 4, 4), E4M3), "gate_up_proj_scale": scale}
    checkpoint = jq.load_checkpoint(write(tmp_path, tensors, method("fbgemm_fp8")))
    assert_is(checkpoint["gate_up_proj"], scale.repeat(4, 1))


@pytest.mark.parametrize("folder", ["gptq_4bit_sym", "awq_gemm", "bnb_nf4"])
def test_conv1d_layers_have_the_float_shape(folder, tmp_path):
    def load(**model):
        return changed(folder, tmp_path, model=model, module="mlp.c_fc")["mlp.c_fc.weight"]

    assert_is(load(model_type="gpt2"), up_of(folder).T)
    assert load(model_type="a", decoder={"model_type": "gpt2"}).shape == up_of(folder).T.shape
    assert load(model_type="gpt_bigcode").shape == up_of(folder).shape
    with pytest.raises(ValueError, match="no `model_type`"):
        load()


def gptq(module, codes, bits=4, zero=7):
    """Version 1, with one group in a row, and scales of 1."""
    return {
        f"{module}.qweight": words(codes, bits).T,
        f"{module}.qzeros": words(np.full((1, len(codes)), zero), bits),
        f"{module}.scales": np.ones((1, len(codes)), "f2"),
        f"{module}.g_idx": np.zeros(codes.shape[1], "i4"),
    }


def test_gptqmodels_embedding_has_a_row_for_each_token(tmp_path):
    table = np.random.default_rng(0).integers(16, size=(21, 8))
    tensors = gptq("embed_tokens", table.T) | gptq("time_embedding", table[:16].T)
    config = method("gptq", bits=4) | {"vocab_size": 21}
    checkpoint = jq.load_checkpoint(write(tmp_path, tensors, config))
    assert_is(checkpoint["embed_tokens.weight"], (table - 8).astype("f2"))
    assert checkpoint["time_embedding.weight"].shape == (8, 16)


def test_a_conv1d_layer_is_sharded_as_the_float_one(tmp_path):
    codes = np.random.default_rng(0).integers(16, size=(8, 16))
    write(tmp_path, gptq("c_fc", codes), method("gptq", bits=4) | {"model_type": "gpt2"})
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("model",))
    sharding = jax.NamedSharding(mesh, jax.P(None, "model"))
    q = jq.load_checkpoint(tmp_path, shardings=sharding)["c_fc.weight"]
    assert q.data.sharding.spec[0] == "model"
    assert_is(q, (codes.T - 8).astype("f2"))


def test_gptqmodels_names_for_bitsandbytes(tmp_path):
    tensors = {
        name.replace("weight.", "weight_").removesuffix(".bitsandbytes__nf4"): tensor
        for name, tensor in recorded("bitsandbytes_layouts")[0].items()
        if name.startswith("nested.")
    }
    config = method("bitsandbytes", method="bitsandbytes", bits=4, format="nf4", block_size=64)
    checkpoint = jq.load_checkpoint(write(tmp_path, tensors, config))
    assert list(checkpoint) == ["nested.weight"]
    assert_is(checkpoint["nested.weight"], expected("bitsandbytes_layouts")["nested.weight"])


def test_an_unknown_setting_in_the_state_of_bitsandbytes_is_refused(tmp_path):
    key = f"{UP}.weight.quant_state.bitsandbytes__nf4"
    state = json.loads(recorded("bnb_nf4")[0][key].tobytes()) | {"packing": "cpu"}
    with pytest.raises(ValueError, match="`packing` of"):
        changed("bnb_nf4", tmp_path, tensors={key: np.frombuffer(json.dumps(state).encode(), "u1")})


@pytest.mark.parametrize(("packing", "offset"), [("auto_round:auto_gptq", 1), ("auto_round", 0)])
def test_auto_round_with_settings_for_single_modules(packing, offset, tmp_path):
    codes, bits = (
        np.random.default_rng(0).integers(4, size=(16, 16)),
        {"a": 4, "b.up": 8, "c.up": 2},
    )
    extra = {r"\.up": {"bits": 2}, "b.up": {"bits": 8}, ".*": {"bits": 16, "data_type": "float"}}
    tensors = {k: x for name, n in bits.items() for k, x in gptq(name, codes, n, zero=2).items()}
    config = method("auto-round", bits=4, sym=False, packing_format=packing, extra_config=extra)
    checkpoint = jq.load_checkpoint(write(tmp_path, tensors, config))
    for module in bits:
        assert_is(checkpoint[f"{module}.weight"], (codes - 2 - offset).astype("f2"))


def test_auto_round_in_the_layout_of_awq(tmp_path):
    settings = {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}
    assert_is(changed("awq_gemm", tmp_path, settings)[f"{UP}.weight"], up_of("awq_gemm"))


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"prism.hadamard.version": 1}, {}, "the key 'prism.hadamard.version'"),
        ({"general.quantization_version": 1}, {}, "quantization_version = 1"),
        ({}, {"blk.0.ffn_up.scale": ONES[:1]}, "multiplies 'blk.0.ffn_up.weight'"),
    ],
)
def test_gguf_weights_that_need_more_than_their_blocks(metadata, tensors, message, tmp_path):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "test")
    writer.add_block_count(1)
    for key, value in metadata.items():
        writer.add_uint32(key, value)
    blocks = np.zeros((2, 34), "u1")
    writer.add_tensor("blk.0.ffn_up.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(ValueError, match=message):
        jq.load_checkpoint(tmp_path)
