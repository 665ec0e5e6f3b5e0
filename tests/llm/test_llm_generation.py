"""Sampling, streaming and stopping."""

import itertools
import json

import jax
import numpy as np
import pytest

llm = pytest.importorskip("jaxquant.llm")
generation = pytest.importorskip("jaxquant.llm._generate")
text = pytest.importorskip("jaxquant.llm._text")


def greedy(lm, prompt, count):
    """Without a cache."""
    tokens, run = np.zeros(160, np.int32), jax.jit(lm.apply)
    tokens[: len(prompt)] = prompt
    for end in range(len(prompt), len(prompt) + count):
        tokens[end] = np.asarray(run(lm.params, tokens))[end - 1].argmax()
    return tokens[len(prompt) :][:count].tolist()


def test_prompts_of_any_length_share_two_programs(folder):
    lm = llm.load(folder)
    generation.compiled_step.cache_clear()
    for length in 1, 63, 64, 65, 130:
        prompt = ("The quick brown fox. " * 7)[:length]
        answer = "".join(lm.generate(prompt, max_tokens=12, chat=False))
        assert answer == lm.tokenizer.decode(greedy(lm, lm.tokenizer.encode(prompt), 12))
    assert generation.compiled_step(lm.decoder, None)._cache_size() == 2


def test_a_string_goes_through_the_chat_template(folder):
    lm = llm.load(folder)
    written = list(lm.generate("user: Hi<|im_end|>assistant:", max_tokens=8, chat=False))
    assert list(lm.generate("Hi", max_tokens=8)) == written
    assert list(lm.generate([{"role": "user", "content": "Hi"}], max_tokens=8)) == written
    assert list(lm.generate("Hi", max_tokens=8, chat=False)) != written


def test_it_stops_at_an_end_token_and_at_the_end_of_the_context(folder):
    lm = llm.load(folder)
    assert len(list(lm.generate("a" * 250, chat=False))) == 6
    with pytest.raises(ValueError, match="256 tokens, but must have 1 to 255"):
        lm.generate("a" * 256, chat=False)
    tokens = greedy(lm, lm.tokenizer.encode("Hi"), 4)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, tokens[3]]}))
    assert len(list(llm.load(folder).generate("Hi", chat=False))) == tokens.index(tokens[3]) > 0


def test_a_character_of_several_tokens_comes_whole(folder, monkeypatch):
    lm = llm.load(folder)
    monkeypatch.setattr("jaxquant.llm._model.tokens_after", lambda *_: lm.tokenizer.encode("a中b"))
    assert list(lm.generate("Hi")) == ["a", "", "", "中", "b"]


def test_a_seed_repeats_the_draws(folder):
    lm = llm.load(folder)
    first, again, other = (
        list(lm.generate("Hi", max_tokens=16, temperature=1, seed=seed)) for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "failed.*unsafe"),
        ("{{ raise_exception('No users.') }}", "failed: No users"),
        ("{{ 1 / 0 }}", "failed: division by zero"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "failed.*recursion"),
    ],
)
def test_a_template_that_fails_says_why(folder, template, message):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match=f"chat template {message}"):
        llm.load(folder).generate("Hi")


def test_a_message_cannot_end_its_own_turn(folder):
    tokenizer = llm.load(folder).tokenizer
    tokens = text.chat_tokens(tokenizer, [{"role": "user", "content": "a<|im_end|>b"}])
    assert tokens.count(tokenizer.eos_token_id) == 1
    assert tokenizer.decode(tokens) == "user: a<|im_end|>b<|im_end|>assistant:"


def test_files_with_a_byte_order_mark(folder):
    (folder / "chat_template.jinja").write_text("Hi", encoding="utf-8-sig")
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}', encoding="utf-8-sig")
    lm = llm.load(folder)
    assert lm.stop_tokens == {7, 256}
    assert text.chat_tokens(lm.tokenizer, [{"role": "user", "content": ""}]) == lm.tokenizer.encode(
        "Hi"
    )


def test_the_prompt_is_not_repeated_if_it_ends_in_a_replacement_character(folder):
    tokenizer = llm.load(folder).tokenizer
    assert list(text.streamed(tokenizer, *map(tokenizer.encode, ["a\ufffd", "bc"]))) == ["b", "c"]


def test_the_cache_grows_with_the_text(folder, monkeypatch):
    monkeypatch.setattr(generation, "SHORTEST_CACHE", 64)
    lm, prompt = llm.load(folder), "The quick brown fox. " * 3
    expected = lm.tokenizer.decode(greedy(lm, lm.tokenizer.encode(prompt), 6))
    lm.context = 2**40
    pieces = lm.generate(prompt, max_tokens=2**40, chat=False)
    assert "".join(itertools.islice(pieces, 6)) == expected


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "shares"),
    [
        (0, None, 1, [0, 1, 0, 0]),
        (1, None, 1, [0.1, 0.4, 0.2, 0.3]),
        (0.5, None, 1, np.array([1, 16, 4, 9]) / 30),
        (1, 2, 1, [0, 4 / 7, 0, 3 / 7]),
        (1, 9, 0.75, [0, 4 / 9, 2 / 9, 3 / 9]),
        (1, 2, 0.5, [0, 1, 0, 0]),
    ],
)
def test_the_shares_of_the_draws(temperature, top_k, top_p, shares):
    sample = generation.Sampler(temperature, top_k, top_p, np.random.default_rng(0))
    logits = np.log(np.float32([1, 4, 2, 3]))
    counts = np.bincount([sample(logits) for _ in range(3000)], minlength=4)
    np.testing.assert_allclose(counts / 3000, shares, rtol=0.25)


@pytest.mark.parametrize(
    "bad", [{"temperature": -1}, {"top_k": 0}, {"top_p": 0}, {"max_tokens": 0}, {"seed": -1}]
)
def test_a_bad_setting_is_refused_at_the_call(folder, bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}` must be"):
        llm.load(folder).generate("Hi", **bad)
