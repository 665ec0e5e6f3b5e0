"""Each format gives the values that its makers' package reads from it."""

import importlib.util
import json
import warnings

import ml_dtypes
import numpy as np
import pytest
from bits import assert_same_bits
from safetensors_samples import RECORDED, UP, expected, method, read_file, recorded, words, write

import jaxquant as jq
from jaxquant._io import deferred

FOLDERS = [
    *("awq_gemm", "bnb_nf4", "ct_fp8_channel", "ct_nvfp4", "ct_w4a16_actorder", "ct_w4a16_sym"),
    *("fp8_block_ragged", "gpt_oss_mxfp4", "gptq_4bit_sym"),
    *("bitsandbytes_layouts", "compressed_tensors_layouts", "gptq_layouts", "mlx_layouts"),
    "modelopt_layouts",
]
WEIGHTS = [(folder, name) for folder in FOLDERS for name in expected(folder)]
E4M3 = ml_dtypes.float8_e4m3fn


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def small_pieces(monkeypatch):
    """Repacks a small matrix in as many pieces as a large one."""
    monkeypatch.setattr(deferred, "_PIECE_BYTES", 64)
    monkeypatch.setattr(deferred, "_BAND_BYTES", 12)


def assert_has_values(q, values, name=""):
    assert isinstance(q, jq.QArray)
    # A codebook has one zero, where FP4's table has two.
    values = values + 0 if name == "fp4.weight" else values
    actual = np.asarray(jq.dequantize(q, values.dtype))
    # ModelOpt's table has +0 for the code of -0.
    is_modelopt_fp4 = q.scheme == jq.Scheme("nvfp4")
    assert_same_bits(actual + 0 if is_modelopt_fp4 else actual, values, name)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize(("folder", "name"), WEIGHTS)
def test_a_recorded_weight_has_its_makers_values(folder, name):
    q, values = jq.load_checkpoint(RECORDED / folder)[name], expected(folder)[name]
    assert_has_values(q, values, name)
    assert q.dtype == (ml_dtypes.bfloat16 if folder == "fp8_block_ragged" else values.dtype)


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_names_are_those_of_the_float_model(folder):
    tensors, config = recorded(folder)
    checkpoint = jq.load_checkpoint(RECORDED / folder)
    plain = {name for name in tensors if name == "model.norm.weight" or name.endswith("_bias")}
    assert set(checkpoint) == {*expected(folder), *plain}
    assert checkpoint.metadata == config
    for name in plain:
        assert_same_bits(checkpoint[name], tensors[name])


@pytest.mark.sampled
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("maker", ["bitsandbytes", "compressed_tensors", "gptq", "mlx", "modelopt"])
def test_fresh_weights_have_their_makers_values(maker, seed, tmp_path):
    package = "auto_gptq" if maker == "gptq" else maker
    if not all(map(importlib.util.find_spec, ("torch", package))):
        pytest.skip(f"{package} is not installed")
    with warnings.catch_warnings(action="ignore"):
        makers = importlib.import_module("safetensors_makers")
        makers.record(getattr(makers, maker), tmp_path, seed)
    checkpoint = jq.load_checkpoint(tmp_path)
    for name, values in read_file(tmp_path / "expected.safetensors").items():
        assert_has_values(checkpoint[name], values, name)


def test_mlx_rounds_its_product_to_the_models_type_and_we_do_not():
    q = jq.load_checkpoint(RECORDED / "mlx_affine_4bit")[f"{UP}.weight"]
    scale, offset = (
        np.repeat(leaf, 64, axis=1) for leaf in map(np.asarray, (q.scale, q.zero_point))
    )
    codes = np.asarray(q.codes)
    assert_same_bits(
        codes.astype(scale.dtype) * scale + offset, expected("mlx_affine_4bit")[f"{UP}.weight"]
    )
    assert_has_values(q, codes * scale.astype("f4") + offset.astype("f4"))


@pytest.mark.parametrize(
    ("folder", "name", "bits"),
    [
        ("bitsandbytes_layouts", "nested", 4 + 8 / 64 + 32 / 256 + 32 / (66 * 256)),
        ("gptq_layouts", "bits3", 3 + 24 / 32),
        ("gptq_4bit_sym", UP, 4 + 16 / 128),
        ("mlx_layouts", "bits5", 5 + 64 / 32),
    ],
)
def test_weights_stay_packed(folder, name, bits):
    q = jq.load_checkpoint(RECORDED / folder)[f"{name}.weight"]
    assert 8 * q.nbytes == round(bits * q.size)


def test_a_loaded_weight_multiplies_and_is_saved(tmp_path):
    for folder, name in ("gptq_layouts", "ordered4"), ("bitsandbytes_layouts", "nested"):
        jq.save(tmp_path / "q", jq.load_checkpoint(RECORDED / folder)[f"{name}.weight"])
        q, values = jq.load(tmp_path / "q"), expected(folder)[f"{name}.weight"]
        picked = np.eye(3, q.shape[1], dtype=values.dtype) @ q.T
        np.testing.assert_allclose(picked, values[:, :3].T, rtol=1e-3)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptq_takes_every_zero_point(version, bits, random, tmp_path):
    codes, zeros = (
        random.integers(1 << bits, size=(32, 64)),
        random.integers(1 << bits, size=(2, 32)),
    )
    zeros[:, [0, 9, 10]] = 0
    scales = random.uniform(0.5, 1, (2, 32)).astype("f2")
    stored = words(zeros, bits)
    if version == "gptq":
        # GPTQModel subtracts from whole words, except where codes straddle them.
        stored = words(zeros - 1, 3) if bits == 3 else stored - words(np.ones_like(zeros), bits)
    tensors = {"up.qweight": words(codes, bits).T, "up.qzeros": stored, "up.scales": scales}
    config = method("gptq", bits=bits, group_size=32, sym=True, checkpoint_format=version)
    values = (codes - zeros.T.repeat(32, 1)).astype("f2") * scales.T.repeat(32, 1)
    assert_has_values(jq.load_checkpoint(write(tmp_path, tensors, config))["up.weight"], values)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 7, 8])
def test_stacked_experts_in_act_order_with_zero_points(bits, random, tmp_path):
    shape, groups = (2, 11, 45), random.permutation(np.arange(45, dtype="i4") // 15)
    codes, zeros = (
        random.integers(1 << bits, size=shape),
        random.integers(1 << bits, size=(2, 11, 3)),
    )
    scales = random.uniform(0.5, 1, zeros.shape).astype("f4")
    parts = {"packed": words(codes, bits), "scale": scales, "shape": shape, "g_idx": groups}
    parts["zero_point"] = words(zeros.mT, bits).mT
    weights = {"num_bits": bits, "group_size": 15, "symmetric": False, "actorder": "group"}
    group = {"targets": ["Linear"], "weights": weights}
    config = method("compressed-tensors", format="pack-quantized", config_groups={"0": group})
    folder = write(tmp_path, {f"up.weight_{key}": x for key, x in parts.items()}, config)
    values = (codes - zeros[..., groups]).astype("f4") * scales[..., groups]
    assert_has_values(jq.load_checkpoint(folder)["up.weight"], values)


@pytest.mark.parametrize(
    ("shape", "tile", "suffix", "groups"),
    [
        ((3, 6, 8), [4, 4], "_scale_inv", (3, 2, 2)),
        ((3, 6, 8), None, "_scale", (3, 1, 1)),
        ((6, 8), None, "_scale", ()),
        ((6, 8), None, "_scale", (6, 1)),
    ],
)
def test_fp8_scales_for_tiles_experts_tensors_and_rows(
    shape, tile, suffix, groups, random, tmp_path
):
    codes, scale = random.normal(size=shape).astype(E4M3), random.uniform(1, 2, groups).astype("f4")
    tensors = {"up": codes, f"up{suffix}": scale, "input_scale": np.float32(3)}
    checkpoint = jq.load_checkpoint(write(tmp_path, tensors, method("fp8", weight_block_size=tile)))
    factors = scale.repeat(4, 1).repeat(4, 2)[:, :6] if tile else scale
    assert_has_values(checkpoint["up"], codes.astype("f4") * factors)
    assert checkpoint["input_scale"] == 3


def test_openais_own_files_need_no_config_and_are_not_transposed(tmp_path):
    tensors, name = recorded("gpt_oss_mxfp4")[0], "model.layers.0.mlp.experts.down_proj"
    own = {f"mlp2_weight.{part}": tensors[f"{name}_{part}"] for part in ("blocks", "scales")}
    q = jq.load_checkpoint(write(tmp_path, own))["mlp2_weight"]
    assert_has_values(q, expected("gpt_oss_mxfp4")[name].mT)


def test_a_name_beats_a_pattern_and_a_pattern_a_class(tmp_path):
    bits = {"a.up": 8, "b.up": 2, "b.down": 4, "embed_tokens": 3}
    targets = {"Linear": 4, "Embedding": 3, r"re:.*\.up$": 2, "a.up": 8}
    groups = {
        target: {"targets": [target], "weights": {"num_bits": n, "strategy": "channel"}}
        for target, n in targets.items()
    }
    tensors = {}
    for module, n in bits.items():
        parts = {"packed": np.zeros((2, n), "i4"), "scale": np.ones((2, 1), "f4"), "shape": (2, 32)}
        tensors |= {f"{module}.weight_{key}": part for key, part in parts.items()}
    config = method("compressed-tensors", format="pack-quantized", config_groups=groups)
    checkpoint = jq.load_checkpoint(write(tmp_path, tensors, config))
    for module, n in bits.items():
        assert checkpoint[f"{module}.weight"].scheme.format == f"int{n}"


def test_plain_tensors_keep_their_bits(random, tmp_path):
    floats = ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "bfloat16", "float16", "float64"]
    tensors = {
        name: np.frombuffer(random.bytes(256), getattr(ml_dtypes, name, name)).reshape(4, -1)
        for name in [*floats, "int64", "uint8"]
    }
    tensors |= {"scalar": np.float32(2), "empty": np.ones((0, 3), "f4"), "mask": np.eye(2) > 0}
    checkpoint = jq.load_checkpoint(write(tmp_path, tensors) / "model.safetensors")
    assert list(checkpoint) == sorted(tensors)
    for name, tensor in tensors.items():
        assert_same_bits(checkpoint[name], tensor)


def edited(settings, changes):
    for path, value in changes.items():
        *sections, key = path.split("/")
        target = settings
        for section in sections:
            target = target[section]
        target[key] = value


CT = "config_groups/group_0"


@pytest.mark.parametrize(
    ("folder", "changes", "message"),
    [
        ("awq_gemm", {"quant_method": "hqq"}, "`quant_method` .* is 'hqq', but only .*'awq'"),
        ("awq_gemm", {"quant_method": None}, "up_proj.q.*no `quant_method`"),
        ("awq_gemm", {"quant_method": "fp8", "zero_point": None}, "up_proj.q.*fp8 has no use"),
        ("awq_gemm", {"quant_method": "gptq", "zero_point": None}, r"scales' has shape \(2, 32\)"),
        ("awq_gemm", {"version": "GEMV"}, "`version` .* is 'GEMV'"),
        ("awq_gemm", {"group_size": 64}, r"scales' has shape \(2, 32\).*=64.* needs \(4, 32\)"),
        ("gptq_4bit_sym", {"bits": 8}, "up_proj.scales' has shape"),
        ("gptq_4bit_sym", {"bits": "4"}, "`bits` .* is '4', but only 2, 3, 4, 8"),
        ("gptq_4bit_sym", {"bits": None}, "`bits` .* is missing"),
        ("gptq_4bit_sym", {"group_size": 0}, "`group_size` .* must be a positive integer"),
        ("gptq_4bit_sym", {"group_size": 130}, "g_idx' does not put 130 inputs in each group"),
        ("gptq_4bit_sym", {"checkpoint_format": "marlin"}, "is 'marlin'"),
        ("gptq_4bit_sym", {"dynamic": {"+:(": {}}}, "is no pattern"),
        ("fp8_block_ragged", {"weight_block_size": [64, 64]}, r"_inv' has shape \(2, 2\)"),
        ("fp8_block_ragged", {"weight_block_size": 128}, "must be a list of 2"),
        ("fp8_block_ragged", {"weight_block_size": None}, r"_inv' has shape \(2, 2\)"),
        ("ct_w4a16_sym", {f"{CT}/format": "marlin-24"}, "is 'marlin-24'"),
        ("ct_w4a16_sym", {f"{CT}/weights/num_bits": 8}, "weight_packed' has shape"),
        ("ct_w4a16_sym", {f"{CT}/weights/symmetric": False}, "lacks .*weight_zero_point"),
        ("ct_w4a16_sym", {f"{CT}/weights/actorder": "group"}, "lacks .*weight_g_idx"),
        ("ct_w4a16_sym", {f"{CT}/targets": ["re:.*q_proj"]}, "no group of the config targets"),
        ("ct_w4a16_sym", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ("ct_fp8_channel", {f"{CT}/weights/type": "int"}, "holds float8_e4m3fn, but .* int8"),
        ("mlx_affine_4bit", {"bits": 3}, "no whole 3-bit codes"),
        ("mlx_affine_4bit", {"mode": "lattice"}, "is 'lattice'"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_name(folder, changes, message, tmp_path):
    tensors, config = recorded(folder)
    edited(config.get("quantization") or config["quantization_config"], changes)
    with pytest.raises(ValueError, match=message):
        jq.load_checkpoint(write(tmp_path, tensors, config))


@pytest.mark.parametrize("folder", [*FOLDERS[:9], "mlx_affine_4bit"])
def test_no_part_of_a_weight_goes_missing_unnoticed(folder, tmp_path):
    tensors, config = recorded(folder)
    optional = ("norm.weight", "_bias", ".g_idx", ".bias")
    for missing in [name for name in tensors if not name.endswith(optional)]:
        write(tmp_path, {name: x for name, x in tensors.items() if name != missing}, config)
        with pytest.raises(ValueError, match="_proj"):
            jq.load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("folder", "name", "value", "message"),
    [
        ("ct_w4a16_sym", "weight_shape", np.array([1 << 40, 256]), "weight_packed' has shape"),
        ("ct_w4a16_sym", "weight_shape", np.array([36, -1]), "is no matrix"),
        ("ct_w4a16_sym", "weight", np.ones(3, "f4"), "both quantized and not"),
        ("bnb_nf4", "weight", np.ones((8, 1), "u1"), r"`shape` .* is \[16, 256\]"),
        ("bnb_nf4", "weight.quant_map", np.ones(16, "f4"), "no table of distinct"),
        ("bnb_nf4", "SCB", np.ones(16, "f4"), "LLM.int8"),
        ("mlx_affine_4bit", "global_scale", np.ones(1, "f4"), "mlx has no use for it"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(folder, name, value, message, tmp_path):
    tensors, config = recorded(folder)
    with pytest.raises(ValueError, match=message):
        jq.load_checkpoint(write(tmp_path, tensors | {f"{UP}.{name}": value}, config))


def of_modelopt(kind):
    tensors, _ = recorded("modelopt_layouts")
    return {name: tensor for name, tensor in tensors.items() if kind in name}


@pytest.mark.parametrize(("algorithm", "kind"), [("NVFP4", "mlp"), ("FP8", "attn")])
def test_modelopt_may_have_only_its_own_settings_file(algorithm, kind, tmp_path):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": []}
    write(tmp_path, of_modelopt(kind), {"model_type": "llama"})
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    checkpoint, values = jq.load_checkpoint(tmp_path), expected("modelopt_layouts")
    assert set(checkpoint) == {name for name in values if kind in name}
    for name, q in checkpoint.items():
        assert_has_values(q, values[name], name)


@pytest.mark.parametrize(
    ("settings", "more", "message"),
    [
        ({"quant_algo": "NVFP4_AWQ"}, {}, "`quant_algo` .* is 'NVFP4_AWQ'"),
        ({"quantized_layers": {UP: {"quant_algo": "MXFP8"}}}, {}, "is 'MXFP8'"),
        ({"quant_algo": "FP8"}, {}, "holds uint8"),
        ({"group_size": 32}, {}, "weight_scale' has shape"),
        ({}, {f"{UP}.pre_quant_scale": np.ones(32, "f")}, "pre_quant_scale"),
        ({}, {"experts.down_proj_weight_scale": np.ones(2, "f")}, "as one stack"),
    ],
)
def test_what_modelopt_needs_more_steps_for_is_refused(settings, more, message, tmp_path):
    config = method("modelopt", **{"quant_algo": "NVFP4"} | settings)
    with pytest.raises(ValueError, match=message):
        jq.load_checkpoint(write(tmp_path, of_modelopt("mlp") | more, config))
