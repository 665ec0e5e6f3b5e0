"""What `llm.load` opens, and what it refuses."""

import doctest

import jax
import numpy as np
import pytest

import jaxquant as jq

llm = pytest.importorskip("jaxquant.llm")

TOKENS = np.arange(8, dtype=np.int32)
TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
BIAS = "model.layers.0.self_attn.o_proj.bias"
ROTATED = {"config_groups": {"r": {"apply": [{"targets": ["Linear"], "location": "input"}]}}}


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
        ({"attention_bias": True}, r"lacks .*k_proj\.bias"),
        ({"num_key_value_heads": 3}, "share their keys evenly"),
        ({"use_bidirectional_attention": True}, "'use_bidirectional_attention' is True"),
        ({"transform_config": ROTATED}, "rotations, which are not applied"),
    ],
)
def test_a_model_that_would_compute_something_else_is_refused(folder, rewrite, change, message):
    rewrite(**change)
    with pytest.raises(ValueError, match=message):
        llm.load(folder)


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.sinks", BIAS])
def test_a_tensor_that_would_be_ignored_is_refused(folder, rewrite, name):
    rewrite(lambda weights: weights | {name: np.ones(32, np.float32)})
    with pytest.raises(ValueError, match=f"no place for .*{name}"):
        llm.load(folder)


def without(weights, *names):
    return {name: x for name, x in weights.items() if name not in names}


@pytest.mark.parametrize(
    "as_published",
    [
        lambda w: {name.removeprefix("model."): x for name, x in w.items()},
        lambda w: w | {HEAD: w[TABLE]},
        lambda w: without(w, TABLE) | {HEAD: w[TABLE]},
        lambda w: w | {BIAS: np.zeros(32, np.float16)},
        lambda w: w | {"model.layers.0.self_attn.rotary_emb.cos_cached": np.ones(4, np.float32)},
    ],
    ids=["base model", "head stored twice", "head alone", "zero bias", "buffer"],
)
def test_the_same_model_stored_another_way(folder, rewrite, as_published):
    rewrite(lambda weights: without(weights, HEAD), tie_word_embeddings=True)
    expected = jax.tree.map(np.array, llm.load(folder).params)
    rewrite(as_published)
    lm = llm.load(folder)
    np.testing.assert_equal(jax.tree.map(np.array, lm.params), expected)
    assert jax.eval_shape(lm.apply, lm.checkpoint.shapes, TOKENS).shape == (8, 288)


def test_a_mistral_may_list_its_sliding_layers(folder, rewrite):
    rewrite(model_type="mistral", sliding_window=4, layer_types=["full_attention"])
    assert llm.load(folder).decoder.windows == ()


def test_added_scaling_keeps_the_rotary_base(folder, rewrite):
    rewrite(
        rope_parameters={"rope_type": "default", "rope_theta": 16.0},
        rope_scaling={"rope_type": "linear", "factor": 2.0},
    )
    assert llm.load(folder).decoder.frequencies == (1 / 2, 1 / 4, 1 / 8, 1 / 16)


def test_a_token_outside_the_vocabulary_is_not_taken_for_another(folder):
    lm = llm.load(folder)
    run, padded = jax.jit(lm.apply), np.int32([1, 2, -100])
    for token in -1, 288:
        with pytest.raises(ValueError, match=f"token {token} is not in"):
            lm.apply(lm.params, [1, token])
        assert np.isnan(run(lm.params, np.int32([1, token, 0]), padded > 0)[1]).all()
    assert np.isfinite(run(lm.params, padded, padded > 0)).all()


def test_the_model_is_not_its_parameters(folder):
    lm = llm.load(folder)
    with pytest.raises(TypeError, match=r"a dict like `\.params`, not a LanguageModel"):
        jq.explain(lm.apply, lm, TOKENS)


def test_bfloat16(folder):
    exact, narrow = llm.load(folder), llm.load(folder, dtype="bfloat16")
    expected, logits = (jax.jit(lm.apply)(lm.params, TOKENS) for lm in (exact, narrow))
    assert logits.dtype == "bfloat16"
    np.testing.assert_allclose(np.float32(logits), expected, atol=0.3)
    narrow.params = jq.quantize_model(narrow.apply, narrow.params, TOKENS, weights="q8_0")
    assert len(list(narrow.generate("Hi", max_tokens=2, chat=False))) == 2
    with pytest.raises(ValueError, match="`dtype` is 'float16'"):
        llm.load(folder, dtype="float16")


def as_gguf(folder, keys):
    path, checkpoint = folder.with_name("model.gguf"), jq.load_checkpoint(folder)
    config = checkpoint.metadata | {"tokenizer": None} | keys
    jq.save_checkpoint(path, checkpoint, format="gguf", metadata=config)
    return llm.load(path)


def test_keys_that_the_converter_of_llama_cpp_writes(folder, rewrite):
    rewrite(model_type="smollm3")
    keys = {"smollm3.attention.rope_pattern": [False], "smollm3.expert_count": 0}
    assert as_gguf(folder, keys).decoder.unrotated == (0,)


@pytest.mark.parametrize("merges", [{}, {"merges": ["b c"]}])
def test_a_broken_vocabulary_is_a_value_error(folder, merges):
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": list(map(str, range(288)))} | merges
    lm = as_gguf(folder, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    with pytest.raises(ValueError, match="no tokenizer that can be read"):
        lm.generate("Hi")


def test_the_examples_that_would_download_a_model(folder, monkeypatch):
    lm, kinds = llm.load(folder), (llm.load, llm.LanguageModel, llm.Decoder)
    monkeypatch.setattr(llm, "load", lambda _: lm)
    # One program is quicker than many eager operations.
    monkeypatch.setattr(lm, "apply", jax.jit(lm.apply))
    runner, report = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), []
    for kind in kinds:
        names = {"jq": jq, "np": np, "llm": llm, "lm": lm}
        for test in doctest.DocTestFinder().find(kind, globs=names):
            for example in test.examples:
                example.options.pop(doctest.SKIP, None)
            runner.run(test, out=report.append)
    assert runner.tries > 15
    assert not report, "".join(report)


def test_an_unknown_gguf_setting_is_refused(folder):
    with pytest.raises(ValueError, match=r"'attention\.scale', which is not known"):
        as_gguf(folder, {"llama.attention.scale": 0.5})


def test_a_model_without_a_tokenizer_runs_but_does_not_write(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    lm = llm.load(folder)
    assert jax.eval_shape(lm.apply, lm.params, TOKENS).shape == (8, 288)
    with pytest.raises(ValueError, match=r"tokenizer\.json"):
        lm.generate("Hello")
