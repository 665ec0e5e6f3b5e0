"""llama.cpp runs what we write, and gets the tokens and the logits of transformers.

These tests need its programs `llama-results` and `llama-tokenize` on the PATH.
"""

import json
import shutil
import subprocess
import warnings

import numpy as np
import pytest

import jaxquant as jq
from jaxquant._cli.main import main
from jaxquant._io.gguf.types import GGUF_PRESETS

if not shutil.which("llama-results"):
    pytest.skip("llama.cpp's llama-results is not on the PATH", allow_module_level=True)

gguf, tokenizers, torch, transformers = map(
    pytest.importorskip, ("gguf", "tokenizers", "torch", "transformers")
)
# This brings in every quantization library that is installed, some of which warn.
with warnings.catch_warnings(action="ignore"):
    pytest.importorskip("transformers.modeling_utils")
pre_tokenizers = tokenizers.pre_tokenizers

TEXT = "It'S 12345 km,  or   7 days.\n\n  Ça va?<|end|>(zebra) 東京 isn't<think>far!\n x"
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# What comes before the bytes, and whether merges are skipped for a word of the vocabulary.
SPLITTERS = {
    "gpt-2": (None, False),
    "smollm": ("digits", False),
    "llama-bpe": (WORDS % r"\p{N}{1,3}", True),
    "smaug-bpe": (WORDS % r"\p{N}{1,3}", False),
    "qwen2": (WORDS % r"\p{N}", False),
}
SIZES = {
    **{"vocab_size": 384, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256},
    **{"rms_norm_eps": 0.01, "bos_token_id": None, "eos_token_id": None},
}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
YARN = LINEAR | {"rope_type": "yarn", "original_max_position_embeddings": 64}
LLAMA_3 = LINEAR | {"rope_type": "llama3", "original_max_position_embeddings": 32}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
# llama.cpp keeps keys and values in float16, and rounds the inputs of quantized layers to int8.
FLOAT_ERROR, QUANTIZED_ERROR = 0.005, 0.06


def save_tokenizer(folder, splitter="qwen2", template="$A"):
    first, ignore_merges = SPLITTERS[splitter]
    # Trained on the unsplit text, it has merges across every boundary that a splitter may draw.
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    pairs = [TEXT[start : start + 2] for start in range(len(TEXT))]
    tokenizer.train_from_iterator(pairs, tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet))
    described = json.loads(tokenizer.to_str())
    # No merges lead to this word.
    described["model"]["vocab"]["Ġdays"] = len(described["model"]["vocab"])
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(described))

    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=first in (None, "digits"))]
    if first == "digits":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    elif first:
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(first), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.add_special_tokens(special := ["<|start|>", "<|end|>", "<|last|>"])
    tokenizer.add_tokens(["<think>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[(text, tokenizer.token_to_id(text)) for text in special]
    )
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")
    wrapped.save_pretrained(folder)
    return wrapped


def random_model(architecture, **settings):
    config = transformers.AutoConfig.for_model(architecture, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    # From transformers, biases are 0, gains 1, and attention nearly even.
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        spread = weight.shape[1] ** -0.5 if weight.ndim == 2 else 0.3
        weight.normal_(float("norm" in name), spread)
    return model


def run(program, path, *options):
    command = [program, "--model", path, "--prompt", TEXT, "--no-escape", *options]
    done = subprocess.run(command, capture_output=True, check=False)
    assert not done.returncode, done.stderr.decode(errors="replace")
    return done.stdout


def assert_computes(path, model, error):
    results = path.with_name("results.gguf")
    # Larger batches would be dequantized for BLAS, and miss the kernels that generate text.
    options = "--ubatch-size", "16", "--ctx-size", "256", "--threads", "1"
    run("llama-results", path, "--output", results, *options)
    tokens, logits = (np.array(tensor.data).ravel() for tensor in gguf.GGUFReader(results).tensors)
    expected = model(torch.tensor(tokens[None])).logits.numpy().ravel()
    assert np.linalg.norm(logits - expected) < error * np.linalg.norm(expected)


def assert_computes_quantized(folder, model, preset):
    """`model` is given the values that the quantized matrices stand for."""
    tensors = dict(model.named_parameters())
    for name, weight in tensors.items():
        if weight.ndim == 2:
            tensors[name] = jq.quantize(weight.numpy(), preset)
            weight.copy_(torch.tensor(np.asarray(jq.dequantize(tensors[name]))))
    save_tokenizer(folder)
    metadata = model.config.to_dict() | {"tokenizer": folder}
    jq.save_checkpoint(folder / "a.gguf", tensors, format="gguf", metadata=metadata)
    assert_computes(folder / "a.gguf", model, QUANTIZED_ERROR)


def converted(model, folder):
    model.save_pretrained(folder / "in")
    save_tokenizer(folder / "in")
    main(["convert", str(folder / "in"), str(folder / "a.gguf"), "--quiet"])
    return folder / "a.gguf"


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
        ("llama", {"rope_parameters": LINEAR, "num_key_value_heads": 4}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen2", {"rope_parameters": LINEAR}),
        ("qwen2", {"rope_parameters": YARN}),
        ("smollm3", {"num_hidden_layers": 4, "pad_token_id": None}),
        ("qwen3", {"tie_word_embeddings": True, "head_dim": 32}),
        ("qwen3", {"rope_parameters": LINEAR, "head_dim": 16}),
    ],
)
def test_a_float_model(architecture, settings, tmp_path):
    model = random_model(architecture, **settings)
    assert_computes(converted(model, tmp_path), model, FLOAT_ERROR)


def test_a_base_model(tmp_path):
    model = random_model("qwen3", tie_word_embeddings=True)
    assert_computes(converted(model.model, tmp_path), model, FLOAT_ERROR)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_a_quantized_model(architecture, is_tied, tmp_path):
    model = random_model(architecture, tie_word_embeddings=is_tied, head_dim=16)
    assert_computes_quantized(tmp_path, model, "q4_0")


@pytest.mark.sampled
@pytest.mark.parametrize("preset", GGUF_PRESETS)
def test_every_type(preset, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    model = random_model("llama", tie_word_embeddings=True, num_key_value_heads=4, **sizes)
    assert_computes_quantized(tmp_path, model, preset)


@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="llama-tokenize is not on the PATH")
@pytest.mark.parametrize(
    ("splitter", "template"),
    [
        ("gpt-2", "$A"),
        ("smollm", "<|start|> $A <|end|>"),
        ("llama-bpe", "$A"),
        ("smaug-bpe", "<|start|> $A"),
        ("qwen2", "<|start|> $A <|last|>"),
    ],
)
def test_the_tokens(splitter, template, tmp_path):
    model, tokenizer = random_model("llama"), save_tokenizer(tmp_path, splitter, template)
    metadata = model.config.to_dict() | {"tokenizer": tmp_path}
    jq.save_checkpoint(tmp_path / "a.gguf", model.state_dict(), format="gguf", metadata=metadata)
    tokens = json.loads(run("llama-tokenize", tmp_path / "a.gguf", "--ids"))
    assert tokens == tokenizer(TEXT).input_ids
