"""Llama-style models between transformers and GGUF: names, rows, tensors and the config."""

import numpy as np
import pytest
from bits import assert_same_bits
from gguf_models import CONFIG, WEIGHTS

import jaxquant as jq
from jaxquant._io.gguf.llama import stays_float
from jaxquant._types.qarray import with_activations

gguf = pytest.importorskip("gguf")

LAYER, EMBEDDING, HEAD = "model.layers.0", "model.embed_tokens.weight", "lm_head.weight"
KEYS = f"{LAYER}.self_attn.k_proj.weight"
BIASES = {
    f"{LAYER}.self_attn.{letter}_proj.bias": np.arange(length, dtype=np.float16)
    for letter, length in zip("qkvo", (32, 16, 16, 32), strict=True)
}
NORMS = {f"{LAYER}.self_attn.{letter}_norm.weight": np.ones(8, np.float16) for letter in "qk"}
# What each architecture adds to `WEIGHTS` and to `CONFIG`.
EXTRAS = {
    "llama": (BIASES, {"attention_bias": True}),
    "qwen2": (dict(list(BIASES.items())[:3]), {"model_type": "qwen2"}),
    "qwen3": (NORMS, {"model_type": "qwen3", "head_dim": 8}),
}
# Two heads of width 8. llama.cpp rotates neighbours, which transformers keeps half a head apart.
KEY_ROWS = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15]


def saved(folder, tensors=WEIGHTS, **changes):
    metadata = CONFIG | {"tokenizer": None} | changes
    jq.save_checkpoint(folder / "a.gguf", tensors, format="gguf", metadata=metadata)
    reader = gguf.GGUFReader(folder / "a.gguf")
    fields = {key: field.contents() for key, field in reader.fields.items()}
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}, fields


def without(*names):
    return {name: weight for name, weight in WEIGHTS.items() if name not in names}


def assert_same_tensors(written, expected):
    assert written.keys() == expected.keys()
    for name in expected:
        assert_same_bits(written[name], expected[name])


@pytest.mark.parametrize("architecture", EXTRAS)
def test_names_and_rows_there_and_back(architecture, tmp_path):
    codes = np.arange(16 * 32).reshape(16, 32) % 127
    extra, settings = EXTRAS[architecture]
    values = WEIGHTS | extra | {KEYS: codes * np.arange(1, 17)[:, None]}
    tensors = values | {KEYS: jq.QArray.from_codes(codes, "q8_0", np.arange(1, 17)[:, None])}
    written, _ = saved(tmp_path, tensors, **settings)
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


def with_inputs(**changes):
    inputs = {"type": "int", "num_bits": 8, "dynamic": True} | changes
    return {"quantization_config": {"config_groups": {"a": {"input_activations": inputs}}}}


def rotated(location):
    rotations = {"config_groups": {"u": {"apply": [{"location": location}]}}}
    return {"quantization_config": {"transform_config": rotations}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "'gemma'"),
        ({"hidden_act": "gelu"}, "'hidden_act' is 'gelu'"),
        ({"rope_scaling": {"type": "dynamic"}}, "'dynamic'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 16}}, "'beta_fast' is 16"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "mscale": 1}}, "have 'mscale'"),
        ({"model_type": "smollm3", "no_rope_layers": [0]}, "every fourth"),
        ({"model_type": "smollm3", "no_rope_layer_interval": 2}, "every fourth"),
        ({"vocab_size": None}, "'vocab_size' must be a positive int"),
        ({"vocab_size": 9}, r"embed_tokens.weight' has the shape \(8, 32\), but .* \(9, 32\)"),
        ({"vocab_size": 10**12}, "may be at most"),
        ({"rope_scaling": "linear"}, "`rope_scaling` .* must be an object"),
        (
            {"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"type": "dynamic"}},
            "'dynamic'",
        ),
        (rotated("input"), "names rotations"),
        (with_inputs(num_bits=4), "lose: 'input_activations'"),
        (with_inputs(dynamic=False), "lose: 'input_activations'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "have 'full_attention'"),
        ({"is_causal": False}, "'is_causal' is False"),
        ({"sliding_window": 8}, "'sliding_window' is 8"),
        ({"layer_types": ["sliding_attention"]}, "'layer_types' is"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "code of the model's own"),
        ({"num_key_value_heads": 3}, "4 heads cannot share 3"),
        ({"num_key_value_heads": 4}, "k_proj.weight' has the shape"),
        ({"hidden_size": 64}, "embed_tokens.weight' has the shape"),
        ({"llama.feed_forward_length": 64}, "gate_proj.weight' has the shape"),
        ({"head_dim": 7}, "even width"),
        ({"model_type": "qwen2", "head_dim": 16}, "must add up to its width"),
        ({"num_hidden_layers": 2}, "lacks 'model.layers.1.input_layernorm.weight'"),
        ({"num_hidden_layers": 10**12}, "llama.cpp takes 512"),
        ({"mlp_bias": True}, "lacks 'model.layers.0.mlp.gate_proj.bias'"),
        ({"model_type": "qwen2"}, "lacks 'model.layers.0.self_attn.q_proj.bias'"),
        ({"model_type": "qwen3", "head_dim": 8}, "lacks '.*q_norm.weight'"),
    ],
)
def test_a_config_that_llama_cpp_would_misread_is_refused(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        saved(tmp_path, **changes)


@pytest.mark.parametrize(
    ("tensors", "changes", "message"),
    [
        (without(KEYS), {}, f"lacks {KEYS!r}, which"),
        (without(EMBEDDING), {}, f"lacks {EMBEDDING!r}"),
        (without(HEAD), {"tie_word_embeddings": False}, f"lacks {HEAD!r}.*tie_word_embeddings"),
        (WEIGHTS | {"score.weight": WEIGHTS[HEAD]}, {}, "no place for 'score.weight'"),
        (WEIGHTS | {KEYS.replace("0", "1"): WEIGHTS[KEYS]}, {}, "no place for 'model.layers.1"),
        (WEIGHTS | {"rope_freqs.weight": np.ones(4)}, {}, "no place for 'rope_freqs.weight'"),
        (WEIGHTS | NORMS, {}, "no place for '.*q_norm.weight'"),
        (WEIGHTS | BIASES, {}, "no place for '.*q_proj.bias'"),
        (WEIGHTS | BIASES, {"model_type": "qwen2"}, "no place for '[^,]*o_proj.bias'"),
        (WEIGHTS | {"norm.weight": np.ones(32)}, {}, "name the same tensor"),
        (WEIGHTS | {KEYS: WEIGHTS[KEYS].T}, {}, r"has the shape \(32, 16\)"),
        (WEIGHTS | {KEYS: np.ones((16, 32), np.int8)}, {}, "k_proj.weight' is of int8"),
    ],
)
def test_tensors_that_do_not_make_the_model_are_refused(tensors, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        saved(tmp_path, tensors, **changes)
    assert not list(tmp_path.iterdir())


def test_tensors_are_held_against_the_keys_of_gguf_too(tmp_path):
    saved(tmp_path)
    metadata = jq.load_checkpoint(tmp_path / "a.gguf").metadata
    with pytest.raises(ValueError, match=f"lacks {KEYS!r}"):
        jq.save_checkpoint(tmp_path / "b.gguf", without(KEYS), format="gguf", metadata=metadata)


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_table_is_written_once_under_whichever_name_it_came(names, tmp_path):
    expected, _ = saved(tmp_path, without(HEAD))
    tensors = without(EMBEDDING, HEAD) | {name: WEIGHTS[EMBEDDING].copy() for name in names}
    assert_same_tensors(saved(tmp_path, tensors, tie_word_embeddings=True)[0], expected)


def test_tied_tables_that_differ_stay_two(tmp_path):
    assert_same_tensors(saved(tmp_path, tie_word_embeddings=True)[0], saved(tmp_path)[0])


@pytest.mark.parametrize(("scale", "has_head"), [(1, False), (2, True)])
def test_quantized_tables_are_one_if_codes_and_scales_agree(scale, has_head, tmp_path):
    tables = {
        name: jq.QArray.from_codes(np.ones((8, 32), np.int8), "q8_0", np.full((8, 1), value))
        for name, value in ((EMBEDDING, 1), (HEAD, scale))
    }
    written, _ = saved(tmp_path, WEIGHTS | tables, tie_word_embeddings=True)
    assert ("output.weight" in written) == has_head


@pytest.mark.parametrize(
    "tensors",
    [
        WEIGHTS | {name: np.zeros_like(bias) for name, bias in BIASES.items()},
        WEIGHTS | {f"model.rotary_emb.{n}inv_freq": np.ones(4) for n in ("", "original_")},
        WEIGHTS | {f"{LAYER}.self_attn.rotary_emb.inv_freq": np.ones(4)},
        {name.removeprefix("model."): weight for name, weight in WEIGHTS.items()},
        {name: weight.astype(np.float64) for name, weight in WEIGHTS.items()},
    ],
    ids=["zero biases", "rotary buffers", "an old rotary buffer", "a base model", "float64"],
)
def test_other_spellings_of_a_model_give_the_same_tensors(tensors, tmp_path):
    assert_same_tensors(saved(tmp_path, tensors)[0], saved(tmp_path)[0])


def test_only_the_activations_that_llama_cpp_has_are_taken(tmp_path):
    q = jq.QArray.from_codes(np.ones((16, 32), np.int8), "q8_0", np.ones((16, 1)))
    saved(tmp_path, WEIGHTS | {KEYS: with_activations(q, "int8")}, **with_inputs())
    for settings in ["int4"], [jq.Scheme("int8"), np.float32([[-1]]), np.float32([[1]])]:
        with pytest.raises(ValueError, match=f"{KEYS!r} has .*activations="):
            saved(tmp_path, WEIGHTS | {KEYS: with_activations(q, *settings)})


def test_rotations_that_are_folded_into_the_weights_need_nothing_of_llama_cpp(tmp_path):
    assert_same_tensors(saved(tmp_path, **rotated("weight_input"))[0], saved(tmp_path)[0])


RWKV = {"general.architecture": "rwkv6", "rwkv6.block_count": 1}


def test_what_llama_cpp_reads_as_floats_is_widened_in_any_architecture(tmp_path):
    q = jq.QArray.from_codes(np.arange(64).reshape(2, 32), "q8_0", np.ones((2, 1)))
    tensors = {"time_mix_key": q, "time_mix_first": q, "time_mix_ln": np.ones(4, np.float16)}
    tensors = {f"blk.0.{name}.weight": tensor for name, tensor in tensors.items()}
    jq.save_checkpoint(tmp_path / "a.gguf", tensors, format="gguf", metadata=RWKV)
    written = gguf.GGUFReader(tmp_path / "a.gguf").tensors
    assert [tensor.tensor_type.name for tensor in written] == ["Q8_0", "F32", "F32"]
    assert written[1].data.ravel().tolist() == list(range(64))


def test_which_tensors_of_a_gguf_file_stay_floats():
    packed = "attn_qkv ffn_gate_exps ssm_in ssm_dt shortconv.in_proj time_mix_gate time_mix_value"
    floats = "ffn_gate_inp ssm_norm ssm_conv1d_q shortconv.conv time_mix_decay_w1 time_mix_g2"
    names = f"{packed} {floats}".split()
    assert [n for n in names if stays_float(f"blk.0.{n}.weight", (64, 64))] == floats.split()
    assert stays_float("blk.0.ssm_a", (64, 64))
    assert stays_float("blk.0.time_mix_k_k.weight", (1, 1, 64))


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [("é" * 32, {}, "up to 63 bytes"), ("a", {"b": [[1], [2]]}, "no array of arrays")],
)
def test_a_model_that_llama_cpp_could_not_open_is_refused(name, keys, message, tmp_path):
    path, tensors = tmp_path / "a.gguf", {name: WEIGHTS[KEYS]}
    with pytest.raises(ValueError, match=message):
        jq.save_checkpoint(path, tensors, format="gguf", metadata=RWKV | keys)
