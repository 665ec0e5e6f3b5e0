"""What `llm.load` opens, and what it refuses."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxquant as jq

llm = pytest.importorskip("jaxquant.llm")

TOKENS = np.arange(8, dtype=np.int32)


@pytest.mark.parametrize("out", ["small.gguf", "small"])
def test_quantized_weights_stay_packed_and_run(folder, out):
    out = folder.with_name(out)
    jq.convert_checkpoint(folder, out, weights="int4")
    lm = llm.load(out)
    assert lm.params["model.layers.0.mlp.up_proj.weight"].scheme.format == "int4"
    expected = jax.jit(lm.apply)(jq.dequantize_tree(lm.params), TOKENS)
    for run in lm.apply, jq.quantized(lm.apply, strict=True):
        np.testing.assert_allclose(jax.jit(run)(lm.params, TOKENS), expected, atol=1e-4)
    assert lm.stop_tokens == {256}
    assert lm.tokenizer.chat_template == llm.load(folder).tokenizer.chat_template


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma2"}, "architecture is 'gemma2'"),
        ({"hidden_act": "gelu"}, "'hidden_act' is 'gelu'"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "'rope_type' is 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "'partial_rotary_factor' is 0.5"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "code of the model's own"),
        ({"num_hidden_layers": 10**9}, "from 1 to 1024"),
        ({"num_hidden_layers": 2}, "lacks 'model.layers.1"),
        ({"num_key_value_heads": 4}, r"is \(16, 32\), but the config says \(32, 32\)"),
        ({"hidden_size": "wide"}, "not that of a llama"),
    ],
)
def test_a_model_that_would_compute_something_else_is_refused(folder, change, message):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        llm.load(folder)


def test_a_tensor_that_would_be_ignored_is_refused(folder):
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    weights["model.layers.0.self_attn.sinks"] = np.ones(4, np.float32)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"no place for .*sinks"):
        llm.load(folder)


def test_an_unknown_gguf_setting_is_refused(folder):
    path = folder.with_name("model.gguf")
    checkpoint = jq.load_checkpoint(folder)
    config = checkpoint.metadata | {"tokenizer": None, "llama.attention.scale": 0.5}
    jq.save_checkpoint(path, checkpoint, format="gguf", metadata=config)
    with pytest.raises(ValueError, match=r"'attention\.scale', which is not known"):
        llm.load(path)


def test_a_model_without_a_tokenizer_runs_but_does_not_write(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    lm = llm.load(folder)
    assert jax.eval_shape(lm.apply, lm.params, TOKENS).shape == (8, 288)
    with pytest.raises(ValueError, match=r"tokenizer\.json"):
        lm.generate("Hello")
