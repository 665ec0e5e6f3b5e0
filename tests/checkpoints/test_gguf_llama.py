"""Llama-style models between transformers and GGUF: names, rows, the config and the tokenizer."""

import numpy as np
import pytest
from bits import assert_same_bits
from gguf_models import BYTES, CONFIG, TOKENIZER, WEIGHTS, write_json

import jaxquant as jq

gguf = pytest.importorskip("gguf")

KEYS = "model.layers.0.self_attn.k_proj.weight"
# Two heads of width 8. llama.cpp rotates neighbours, which transformers keeps half a head apart.
KEY_ROWS = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15]


def saved(folder, tensors=WEIGHTS, **changes):
    metadata = CONFIG | {"tokenizer": None} | changes
    jq.save_checkpoint(folder / "a.gguf", tensors, format="gguf", metadata=metadata)
    reader = gguf.GGUFReader(folder / "a.gguf")
    fields = {key: field.contents() for key, field in reader.fields.items()}
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}, fields


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_names_and_rows_there_and_back(architecture, tmp_path):
    codes = np.arange(16 * 32).reshape(16, 32) % 127
    tensors = WEIGHTS | {KEYS: jq.QArray.from_codes(codes, "q8_0", np.arange(1, 17)[:, None])}
    values = WEIGHTS | {KEYS: codes * np.arange(1, 17)[:, None]}
    written, _ = saved(tmp_path, tensors, model_type=architecture)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 1)
    assert len(written) == len(values)
    for name, expected in values.items():
        if architecture == "llama" and ("k_proj" in name or "q_proj" in name):
            expected = expected[[*KEY_ROWS, *np.add(KEY_ROWS, 16)][: len(expected)]]
        assert_same_bits(written[names.get_name(name, (".weight", ".bias"))], np.float32(expected))

    back = jq.load_checkpoint(tmp_path / "a.gguf", names="transformers")
    assert list(back) == list(values)
    assert_same_bits(jq.dequantize(back[KEYS]), np.float32(values[KEYS]))
    for name in values.keys() - {KEYS}:
        vector_or_matrix = np.float32(values[name]) if values[name].ndim == 1 else values[name]
        assert_same_bits(back[name], vector_or_matrix)
    jq.save_checkpoint(tmp_path / "b.gguf", dict(back), format="gguf", metadata=back.metadata)
    assert (tmp_path / "b.gguf").read_bytes() == (tmp_path / "a.gguf").read_bytes()


@pytest.mark.parametrize(
    ("architecture", "name", "message"),
    [
        ("gemma2", "output.weight", "'gemma2', but .* only for llama, qwen2, qwen3"),
        ("llama", "blk.0.ffn_up_exps.weight", "'blk.0.ffn_up_exps.weight' has no known"),
        ("llama", "blk.0.attn_q.weight", "'llama.attention.head_count' is None"),
    ],
)
def test_names_are_refused_where_they_may_be_wrong(architecture, name, message, tmp_path):
    path, metadata = tmp_path / "a.gguf", {"general.architecture": architecture}
    jq.save_checkpoint(path, {name: WEIGHTS[KEYS]}, format="gguf", metadata=metadata)
    with pytest.raises(ValueError, match=message):
        jq.load_checkpoint(path, names="transformers")


def test_the_config_becomes_metadata(tmp_path):
    rope = {"rope_type": "linear", "factor": 2, "rope_theta": 500}
    _, fields = saved(tmp_path, rope_parameters=rope, **{"general.name": "Small"})
    attention, rope = gguf.Keys.Attention, gguf.Keys.Rope
    expected = {
        gguf.Keys.General.NAME: "Small",
        gguf.Keys.LLM.BLOCK_COUNT: 1,
        gguf.Keys.LLM.EMBEDDING_LENGTH: 32,
        gguf.Keys.LLM.FEED_FORWARD_LENGTH: 256,
        gguf.Keys.LLM.CONTEXT_LENGTH: 64,
        attention.HEAD_COUNT: 4,
        attention.HEAD_COUNT_KV: 2,
        attention.KEY_LENGTH: 8,
        attention.LAYERNORM_RMS_EPS: np.float32(1e-5),
        rope.DIMENSION_COUNT: 8,
        rope.FREQ_BASE: 500,
        rope.SCALING_TYPE: "linear",
        rope.SCALING_FACTOR: 2,
    }
    assert {key: fields[key.format(arch="llama")] for key in expected} == expected


def test_the_rotations_of_llama_3(tmp_path):
    rope = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    rope |= {"rope_type": "llama3", "original_max_position_embeddings": 40}
    written, _ = saved(tmp_path, rope_scaling=rope)
    # Over that context, the four rotations make 6.4, 2.01, 0.64 and 0.2 turns.
    share = (40 / (2 * np.pi * 100**0.25) - 1) / 3
    expected = [1, 1 / (share + (1 - share) / 8), 8, 8]
    np.testing.assert_allclose(written["rope_freqs.weight"], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "'gemma'"),
        ({"hidden_act": "gelu"}, "'hidden_act' is 'gelu'"),
        ({"rope_scaling": {"type": "yarn"}}, "'yarn'"),
        ({"vocab_size": None}, "'vocab_size' must be a positive int"),
        ({"vocab_size": 9}, "'vocab_size' is 9, but .* has the shape"),
        ({"vocab_size": 10**12}, "may be at most"),
        ({"rope_scaling": "linear"}, "`rope_scaling` .* must be an object"),
        ({"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"type": "yarn"}}, "'yarn'"),
        ({"quantization_config": {"transform_config": {"a": 1}}}, "names rotations"),
        ({"num_key_value_heads": 3}, "do not make heads"),
    ],
)
def test_a_config_that_llama_cpp_would_misread_is_refused(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        saved(tmp_path, **changes)


def test_a_config_must_say_where_its_tokenizer_is(tmp_path):
    with pytest.raises(ValueError, match='without "tokenizer"'):
        jq.save_checkpoint(tmp_path / "a.gguf", WEIGHTS, format="gguf", metadata=CONFIG)
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json"):
        saved(tmp_path, tokenizer=tmp_path)


def test_the_tokenizer_becomes_metadata(tmp_path):
    digits = {"type": "Digits", "individual_digits": True}
    template = {"type": "TemplateProcessing", "single": [{"SpecialToken": {}}, {"Sequence": {}}]}
    stages = {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [digits, BYTES]},
        "post_processor": {"type": "Sequence", "processors": [BYTES, template]},
    }
    write_json(tmp_path / "tokenizer.json", TOKENIZER | stages)
    options = {"bos_token": {"content": "<think>"}, "pad_token": "b", "chat_template": "{{ x }}"}
    write_json(tmp_path / "tokenizer_config.json", options)
    _, fields = saved(tmp_path, tokenizer=tmp_path)
    keys, kinds = gguf.Keys.Tokenizer, gguf.TokenType
    expected = {
        keys.MODEL: "gpt2",
        keys.PRE: "smollm",
        keys.LIST: ["<s>", "a", "b", "ab", "é", "<think>", "[PAD6]", "[PAD7]"],
        keys.TOKEN_TYPE: [kinds.CONTROL, *[1] * 4, kinds.USER_DEFINED, *[kinds.UNUSED] * 2],
        keys.MERGES: ["a b"],
        **{keys.BOS_ID: 5, keys.EOS_ID: 0, keys.PAD_ID: 2},
        **{keys.ADD_BOS: True, keys.ADD_EOS: False, keys.CHAT_TEMPLATE: "{{ x }}"},
    }
    assert {key: fields[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre_tokenizer": {"type": "Metaspace"}}, "not byte-level BPE"),
        ({"pre_tokenizer": BYTES | {"add_prefix_space": True}}, "'tokenizer.ggml.pre'"),
        ({"normalizer": {"type": "Lowercase"}}, "prepares text unlike"),
        ({"added_tokens": [{"id": 8, "content": "x", "special": True}]}, "the id 8"),
        ({"model": None}, "not laid out as a tokenizer"),
    ],
)
def test_other_tokenizers_are_refused(changes, message, tmp_path):
    write_json(tmp_path / "tokenizer.json", TOKENIZER | changes)
    with pytest.raises(ValueError, match=message):
        saved(tmp_path, tokenizer=tmp_path)
