"""`jaxquant.keras` on a tiny GPT-2 of KerasHub."""

import jax
import pytest
from keras_models import assert_close, default_promotion, in_new_process, normal, round_like  # noqa: F401

import jaxquant as jq

keras_hub = pytest.importorskip("keras_hub")
from jaxquant.keras import quantize  # noqa: E402

TEXTS = ["abc de", "fa"]


@pytest.fixture(scope="module")
def models():
    """A quantized model, and a float one with the same values."""
    tokens = ["!", *"abcdefghijklmnopqrstuvwxyzĠ.,", "ab", "<|endoftext|>"]
    tokenizer = keras_hub.models.GPT2Tokenizer({x: i for i, x in enumerate(tokens)}, ["a b"])
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=12)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        backbone = keras_hub.models.GPT2Backbone(32, 1, 1, 32, 32, max_sequence_length=12)
        model = keras_hub.models.GPT2CausalLM(backbone, preprocessor)
        model.set_weights([normal(*w.shape, seed=i) / 2 for i, w in enumerate(model.weights)])
        small = quantize(model, TEXTS, weights={"token_embedding/*": "int8", "*/kernel": "int4"})
        round_like(model, small)
    return model, small


def test_predict_and_evaluate_take_text(models):
    model, small = models
    assert "0 of 8 uses are dequantized" in str(small.explain(TEXTS))
    logits = model.predict(TEXTS, verbose=0)
    assert_close(small.predict(TEXTS, verbose=0), logits)
    dataset = pytest.importorskip("grain").MapDataset.source(TEXTS).batch(2)
    assert_close(small.predict(dataset, steps=1, verbose=0), logits)
    expected = model.evaluate(TEXTS, verbose=0, return_dict=True)
    assert_close(small.evaluate(TEXTS, verbose=0, return_dict=True), expected)


SAMPLERS = {
    "greedy": lambda: "greedy",
    "top_k": lambda: keras_hub.samplers.TopKSampler(k=8, seed=1, temperature=4),
    "top_p": lambda: keras_hub.samplers.TopPSampler(p=0.9, seed=1, temperature=4),
    "beam": lambda: keras_hub.samplers.BeamSampler(num_beams=2),
    "contrastive": lambda: keras_hub.samplers.ContrastiveSampler(k=2),
}


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.sampled
def test_generate_gives_the_text_of_the_float_model(models, sampler):
    texts = []
    for model in models:
        model.compile(sampler=SAMPLERS[sampler]())
        texts.append([model.generate(TEXTS, max_length=12) for _ in range(2)])
    assert texts[0] == texts[1]
    assert (texts[1][0] != texts[1][1]) == sampler.startswith("top")


def test_the_loop_over_tokens_keeps_the_weights_packed(models, monkeypatch):
    quantized = jq.quantized
    monkeypatch.setattr(jq, "quantized", lambda fn: quantized(fn, strict=True))
    models[1].compile(sampler="top_k")
    assert models[1].generate("abc", max_length=12).startswith("abc")


def test_a_new_process_gets_the_tokenizer_and_the_sampler(models, tmp_path):
    small = models[1]
    small.compile(sampler=SAMPLERS["top_k"]())
    small.save(tmp_path / "small.keras")
    code = """if True:
        import jaxquant.keras, keras
        print(ascii(keras.saving.load_model("small.keras").generate("abc", max_length=12)))
    """
    result = in_new_process(code, tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip() == ascii(small.generate("abc", max_length=12))
