"""The decoder beside transformers, on tiny random models of each family."""

import jax
import numpy as np
import pytest

import jaxquant as jq

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
llm = pytest.importorskip("jaxquant.llm")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 128,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
}
SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA_3 = {**SCALED, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {**SCALED, "rope_type": "yarn"}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 5, "head_dim": 32}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "yarn": (
        "qwen3",
        {"head_dim": 16, "rope_parameters": {**YARN, "truncate": False, "beta_fast": 2}},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
}
TOKENS = np.random.default_rng(0).integers(64, size=(2, 24), dtype=np.int32)


def saved(name, folder):
    kind, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.normal_(float(parameter.ndim == 1), 0.3)
    model.save_pretrained(folder)
    return model


def assert_close(logits, expected):
    np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max(), rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_those_of_transformers(name, tmp_path):
    expected = saved(name, tmp_path)(torch.tensor(TOKENS)).logits.numpy()
    lm = llm.load(tmp_path)
    assert_close(jax.jit(jq.quantized(lm.apply))(lm.params, TOKENS), expected)

    # Through the cache: a padded prompt, and then a token.
    step = jax.jit(jq.quantized(lm.decoder.step))
    logits, cache = step(lm.params, lm.decoder.empty_cache(32, batch=2), TOKENS[:, :20], 0, 15)
    assert_close(logits, expected[:, 15])
    assert_close(step(lm.params, cache, TOKENS[:, 16:17], 16)[0], expected[:, 16])
    assert np.isnan(step(lm.params, cache, TOKENS[:, 16:17], 32)[0]).all()


def test_padding_is_not_seen(tmp_path):
    expected = saved("llama", tmp_path)(torch.tensor(TOKENS[:1, 5:])).logits.numpy()
    lm = llm.load(tmp_path)
    inputs = torch.tensor(TOKENS[0]).long(), (torch.arange(24) >= 5).long()
    logits = jax.jit(lambda params: lm.apply(params, *inputs))(lm.params)
    assert_close(logits[5:], expected[0])


@pytest.mark.parametrize("name", ["llama", "llama3", "linear", "qwen2", "qwen3"])
def test_a_gguf_file_computes_the_same(name, tmp_path):
    expected = saved(name, tmp_path)(torch.tensor(TOKENS)).logits.numpy()
    checkpoint, path = jq.load_checkpoint(tmp_path), tmp_path / "model.gguf"
    config = checkpoint.metadata | {"tokenizer": None}
    jq.save_checkpoint(path, checkpoint, format="gguf", metadata=config)
    lm = llm.load(path)
    assert_close(jax.jit(lm.apply)(lm.params, TOKENS), expected)
