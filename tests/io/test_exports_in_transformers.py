"""transformers loads what we write, and computes what the weights stand for."""

import json
import warnings

import numpy as np
import pytest
from safetensors_samples import read_file

import jaxquant as jq
from jaxquant._cli.main import main
from jaxquant._io.safetensors.runtimes import PLAIN_DECODERS

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 32}
VISION = SIZES | {"image_size": 28, "patch_size": 14}
EXPERTS = DECODER | {"num_experts_per_tok": 2}
T5 = {"d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2, "vocab_size": 48}
WHISPER = {"d_model": 64, "vocab_size": 48, "num_mel_bins": 32, "max_source_positions": 4}
WHISPER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
for side in "encoder", "decoder":
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
WAV2VEC = TEXT | {"conv_dim": (32, 32), "conv_stride": (2, 2), "conv_kernel": (4, 4)}
GPT2 = {"model_type": "gpt2", "n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 48}
GPT2 |= {"add_cross_attention": True, "is_decoder": True}
LLAVA = {
    "text_config": DECODER | {"model_type": "llama"},
    "vision_config": VISION | {"model_type": "clip_vision_model"},
    "image_token_index": 3,
    "vision_feature_layer": -1,
}

TOKENS = np.int64([[3, 3, 3, 3, 9, 21, 5, 40]])
WORDS, REPLY = {"input_ids": TOKENS}, {"decoder_input_ids": TOKENS}
NOISE = np.random.default_rng(0).standard_normal((1, 3, 28, 28), "f")
IMAGE, SOUND = {"pixel_values": NOISE}, NOISE.ravel()[None, :256]

# The class, its config and its inputs.
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER, WORDS),
    "qwen3 without a prefix": ("Qwen3Model", DECODER, WORDS),
    "gemma2, tied": ("Gemma2ForCausalLM", DECODER, WORDS),
    "gpt_neox": ("GPTNeoXForCausalLM", TEXT, WORDS),
    "gpt_bigcode": ("GPTBigCodeForCausalLM", TEXT, WORDS),
    "mamba": ("MambaForCausalLM", TEXT, WORDS),
    "bert": ("BertForMaskedLM", TEXT, WORDS),
    "bert without a prefix": ("BertModel", TEXT, WORDS),
    "nomic_bert, whose qkv is cut": ("NomicBertModel", TEXT, WORDS),
    "t5": ("T5ForConditionalGeneration", T5, WORDS | REPLY),
    "mixtral": ("MixtralForCausalLM", EXPERTS | {"num_local_experts": 2}, WORDS),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        EXPERTS | {"num_experts": 2, "moe_intermediate_size": 32},
        WORDS,
    ),
    "gpt_oss, stacked": ("GptOssForCausalLM", EXPERTS | {"num_local_experts": 2}, WORDS),
    "vit": ("ViTForImageClassification", VISION | {"num_labels": 32}, IMAGE),
    "siglip": ("SiglipVisionModel", VISION, IMAGE),
    "whisper": (
        "WhisperForConditionalGeneration",
        WHISPER,
        {"input_features": SOUND.reshape(1, 32, 8)} | REPLY,
    ),
    "wav2vec2": ("Wav2Vec2ForCTC", WAV2VEC, {"input_values": SOUND}),
    "clip": ("CLIPModel", {"text_config": TEXT, "vision_config": VISION}, WORDS | IMAGE),
    "llava": ("LlavaForConditionalGeneration", LLAVA, WORDS | IMAGE),
    "vit with gpt2": (
        "VisionEncoderDecoderModel",
        {"encoder": VISION | {"model_type": "vit"}, "decoder": GPT2},
        IMAGE | REPLY,
    ),
}

# These libraries warn of much, and the command's own warnings go to standard error.
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def transformers():
    with warnings.catch_warnings(action="ignore"):
        pytest.importorskip("compressed_tensors")
        return pytest.importorskip("transformers")


def saved(kind, settings, folder):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    kind(kind.config_class(**json.loads(json.dumps(settings)))).save_pretrained(folder)
    return folder


def output(kind, folder, inputs):
    torch = pytest.importorskip("torch")
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    with torch.no_grad():
        result = model(**{key: torch.tensor(x) for key, x in inputs.items()})
    return result.get("text_embeds", result[0]).float().numpy()


def error(result, expected):
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


def error_of_loading(kind, folder, inputs):
    """Against the same model with the floats that we say its weights stand for."""
    checkpoint, floats = jq.load_checkpoint(folder), folder.with_name("dequantized")
    assert any(isinstance(tensor, jq.QArray) for tensor in checkpoint.values())
    tensors = jq.dequantize_tree(dict(checkpoint))
    jq.save_checkpoint(floats, tensors, format="compressed-tensors", metadata=checkpoint.metadata)
    return error(output(kind, folder, inputs), output(kind, floats, inputs))


def converted(name, options, transformers, folder):
    kind, settings, inputs = MODELS[name]
    kind = getattr(transformers, kind)
    source = saved(kind, settings, folder / "in")
    main(["convert", str(source), str(folder / "out"), "--quiet", "--weights", *options.split()])
    return kind, folder / "out", inputs


@pytest.mark.sampled
@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_is_close_to_the_float_one(name, transformers, tmp_path):
    kind, out, inputs = converted(name, "int8", transformers, tmp_path)
    assert 0 < error(output(kind, out, inputs), output(kind, tmp_path / "in", inputs)) < 0.03
    assert error_of_loading(kind, out, inputs) < 1e-5


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "vit"])
@pytest.mark.parametrize(
    "options",
    [
        *("int4", "uint4", "int3", "nvfp4", "mxfp4", "mxfp8", "float8_e4m3fn"),
        *("float8_e4m3fn --block-size 32", "int4 --embeddings int8"),
    ],
)
def test_each_scheme_is_loaded_with_its_values(name, options, transformers, tmp_path, capsys):
    # The package computes in the type of the scales, and fp4 and fp8 under bytes in bfloat16.
    assert error_of_loading(*converted(name, options, transformers, tmp_path)) < 0.01
    assert "--embeddings" in options or "only one scheme" not in capsys.readouterr().err


def test_a_bfloat16_model_takes_float16_scales(transformers, tmp_path):
    kind = transformers.LlamaForCausalLM
    source = saved(kind, DECODER, tmp_path / "in")
    kind.from_pretrained(source).bfloat16().save_pretrained(tmp_path / "half")
    main(["convert", str(tmp_path / "half"), str(tmp_path / "out"), "--weights", "int4"])
    assert error_of_loading(kind, tmp_path / "out", WORDS) < 0.01


def test_experts_stay_floats_together(transformers, tmp_path, capsys):
    kind, out, inputs = converted("mixtral", "int8 --keep *.experts.0.w1.*", transformers, tmp_path)
    assert "experts.1.w2.weight" in capsys.readouterr().err
    assert error_of_loading(kind, out, inputs) < 1e-5


def mixed(source, out):
    tensors, config = read_file(source / "model.safetensors"), jq.load_checkpoint(source).metadata
    matrices = [name for name, x in tensors.items() if x.ndim == 2 and ".0." in name]
    schemes = jq.Scheme("int8", axis=0), jq.Scheme("int4", block_size=32)
    tensors |= {name: jq.quantize(tensors[name], schemes[i > 0]) for i, name in enumerate(matrices)}
    jq.save_checkpoint(out, tensors, format="compressed-tensors", metadata=config)
    return out


@pytest.mark.sampled
@pytest.mark.parametrize("model_type", PLAIN_DECODERS)
def test_plain_decoders_mix_schemes_with_and_without_their_heads(
    model_type, transformers, tmp_path
):
    config = transformers.CONFIG_MAPPING[model_type]
    whole, base = (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config],
        transformers.MODEL_MAPPING[config],
    )
    source = saved(whole, DECODER | {"tie_word_embeddings": True}, tmp_path / "in")
    out = mixed(source, tmp_path / "out")
    assert len(jq.load_checkpoint(out).metadata["quantization_config"]["config_groups"]) == 2
    assert error_of_loading(whole, out, WORDS) < 1e-5
    assert error_of_loading(base, out, WORDS) < 1e-5


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["vit", "t5", "mixtral"])
def test_other_models_keep_their_commonest_scheme(name, transformers, tmp_path):
    kind, settings, inputs = MODELS[name]
    source = saved(kind := getattr(transformers, kind), settings, tmp_path / "in")
    with pytest.warns(UserWarning, match="Written as the floats"):
        out = mixed(source, tmp_path / "out")
    assert error_of_loading(kind, out, inputs) < 1e-5
