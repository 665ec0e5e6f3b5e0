"""A tokenizer of transformers as GGUF's metadata."""

import pytest
from gguf_models import BYTES, CONFIG, TOKENIZER, WEIGHTS, write_json

import jaxquant as jq

gguf = pytest.importorskip("gguf")

KEYS, KINDS = gguf.Keys.Tokenizer, gguf.TokenType


def written(folder, changes=None, config=None, **files):
    """GGUF's keys for `TOKENIZER` with `changes`, beside more JSON files."""
    for name, content in {"tokenizer": TOKENIZER | (changes or {}), **files}.items():
        write_json(folder / f"{name}.json", content)
    metadata = CONFIG | {"tokenizer": folder} | (config or {})
    jq.save_checkpoint(folder / "a.gguf", WEIGHTS, format="gguf", metadata=metadata)
    return {key: f.contents() for key, f in gguf.GGUFReader(folder / "a.gguf").fields.items()}


def adding(*pieces):
    """A post-processor, where "$" stands for the text."""
    single = [{"Sequence" if piece == "$" else "SpecialToken": {"id": piece}} for piece in pieces]
    special = {piece: {"tokens": [piece]} for piece in pieces}
    template = {"type": "TemplateProcessing", "single": single, "special_tokens": special}
    return {"post_processor": {"type": "Sequence", "processors": [BYTES, template]}}


def model(**changes):
    return {"model": TOKENIZER["model"] | changes}


def test_a_config_must_say_where_its_tokenizer_is(tmp_path):
    path = tmp_path / "a.gguf"
    with pytest.raises(ValueError, match='without "tokenizer"'):
        jq.save_checkpoint(path, WEIGHTS, format="gguf", metadata=CONFIG)
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json"):
        jq.save_checkpoint(path, WEIGHTS, format="gguf", metadata=CONFIG | {"tokenizer": tmp_path})


def test_the_tokenizer_becomes_metadata(tmp_path):
    digits = {"type": "Digits", "individual_digits": True}
    stages = adding("<think>", "$") | {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [digits, BYTES]},
    }
    options = {"bos_token": {"content": "<think>"}, "pad_token": "b", "chat_template": "{{ x }}"}
    options["added_tokens_decoder"] = {"7": {"content": "<late>", "special": True}}
    fields = written(tmp_path, stages, tokenizer_config=options)
    expected = {
        KEYS.MODEL: "gpt2",
        KEYS.PRE: "smollm",
        "tokenizer.ggml.normalizer.nfc": True,
        KEYS.LIST: ["<s>", "a", "b", "ab", "é", "<think>", "[PAD6]", "<late>"],
        KEYS.TOKEN_TYPE: [KINDS.CONTROL, *[1] * 4, KINDS.USER_DEFINED, KINDS.UNUSED, KINDS.CONTROL],
        KEYS.MERGES: ["a b"],
        **{KEYS.BOS_ID: 5, KEYS.EOS_ID: 0, KEYS.PAD_ID: 2},
        **{KEYS.ADD_BOS: True, KEYS.ADD_EOS: False, KEYS.CHAT_TEMPLATE: "{{ x }}"},
    }
    assert {key: fields[key] for key in expected} == expected


def test_the_older_files_count_where_the_newer_key_is_missing(tmp_path):
    files = {"added_tokens": {"<s>": 0, "<late>": 6}, "special_tokens_map": {"eos_token": "<late>"}}
    fields = written(tmp_path, tokenizer_config={"eos_token": "a"}, **files)
    assert (fields[KEYS.LIST][6], fields[KEYS.EOS_ID]) == ("<late>", 6)
    assert fields[KEYS.TOKEN_TYPE][0] == KINDS.CONTROL


def test_every_token_that_ends_a_text_is_kept(tmp_path):
    known = {"added_tokens_decoder": {"7": {"content": "<|im_end|>", "special": True}}}
    stops = {"eos_token_id": [7, 5, 0, 4]}
    fields = written(tmp_path, tokenizer_config=known, generation_config=stops)
    assert [fields[key] for key in (KEYS.EOS_ID, KEYS.EOT_ID, KEYS.EOM_ID)] == [0, 5, 4]


@pytest.mark.parametrize(
    "processor",
    [
        adding("a", "$", "<think>"),
        {"post_processor": {"type": "RobertaProcessing", "cls": ["a", 1], "sep": ["<think>", 5]}},
    ],
)
def test_the_tokens_that_are_added_to_a_text_are_the_bos_and_the_eos(processor, tmp_path):
    fields = written(tmp_path, processor, tokenizer_config={"bos_token": "b"})
    expected = {KEYS.BOS_ID: 1, KEYS.EOS_ID: 5, KEYS.EOT_ID: 0, KEYS.ADD_BOS: 1, KEYS.ADD_EOS: 1}
    assert {key: fields[key] for key in expected} == expected


@pytest.mark.parametrize("in_files", [False, True])
def test_every_chat_template_is_kept(in_files, tmp_path):
    templates = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
    if in_files:
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("B")
        (tmp_path / "chat_template.jinja").write_text("A")
    fields = written(tmp_path, tokenizer_config={"chat_template": "old" if in_files else templates})
    keys = KEYS.CHAT_TEMPLATE, KEYS.CHAT_TEMPLATE_N.format(name="tool_use"), KEYS.CHAT_TEMPLATES
    assert [fields[key] for key in keys] == ["A", "B", ["tool_use"]]


NAMED = {"config": {"tokenizer.ggml.pre": "falcon"}}
TEMPLATE = {"tokenizer_config": {"bos_token": "b", "chat_template": "{{ bos_token }}"}}


@pytest.mark.parametrize(
    ("changes", "more", "message"),
    [
        ({"pre_tokenizer": {"type": "Metaspace"}}, NAMED, "not byte-level BPE"),
        ({"pre_tokenizer": BYTES | {"add_prefix_space": True}}, NAMED, "'add_prefix_space' is"),
        ({"pre_tokenizer": BYTES | {"use_regex": False}}, {}, "'tokenizer.ggml.pre'"),
        ({"normalizer": {"type": "Lowercase"}}, NAMED, "normalizer 'Lowercase'"),
        (model(ignore_merges=True), {}, "splits text unlike"),
        (model(end_of_word_suffix="</w>"), {}, "'end_of_word_suffix' is '</w>'"),
        (model(vocab={"a": 1, "b": 1}), {}, "the id 1 to 'a' and to 'b'"),
        (model(vocab={"<think>": 1}), {}, "'<think>' the ids 1 and 5"),
        (model(vocab={"a": -1}), {}, "the id -1"),
        ({"added_tokens": [{"id": 8, "content": "x"}]}, {}, "the id 8"),
        ({"added_tokens": [{"id": 6, "content": "x", "rstrip": True}]}, {}, "'x' has 'rstrip'"),
        (adding("a", "b", "$"), {}, "one token at either end"),
        (adding("a", "$"), TEMPLATE, "takes 'b' for 'bos_token'"),
        ({}, {"config": {"eos_token_id": None}}, "needs a token that ends a text"),
        ({}, {"config": {"eos_token_id": [0, 1, 2, 3]}}, "2 more at most"),
        ({"model": None}, {}, "not laid out as a tokenizer"),
    ],
)
def test_what_llama_cpp_would_tokenize_otherwise_is_refused(changes, more, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        written(tmp_path, changes, **more)
