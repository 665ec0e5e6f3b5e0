"""Tiny models with a tokenizer of bytes, which need no torch."""

import json

import numpy as np
import pytest
import safetensors.numpy

CONFIG = {
    "model_type": "llama",
    "vocab_size": 288,
    "max_position_embeddings": 256,
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 256,
}
SHAPES = {
    "model.embed_tokens": (288, 32),
    "model.layers.0.input_layernorm": (32,),
    "model.layers.0.self_attn.q_proj": (32, 32),
    "model.layers.0.self_attn.k_proj": (16, 32),
    "model.layers.0.self_attn.v_proj": (16, 32),
    "model.layers.0.self_attn.o_proj": (32, 32),
    "model.layers.0.post_attention_layernorm": (32,),
    "model.layers.0.mlp.gate_proj": (64, 32),
    "model.layers.0.mlp.up_proj": (64, 32),
    "model.layers.0.mlp.down_proj": (32, 64),
    "model.norm": (32,),
    "lm_head": (288, 32),
}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}assistant:"


@pytest.fixture
def folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({text: i for i, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    path = tmp_path / "model"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE
    ).save_pretrained(path)
    random = np.random.default_rng(0)
    weights = {
        f"{name}.weight": np.float32(random.normal(len(shape) == 1, 0.3, shape))
        for name, shape in SHAPES.items()
    }
    weights["lm_head.weight"][94:] = 0  # So that it writes ASCII, and does not stop by chance.
    safetensors.numpy.save_file(weights, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(CONFIG))
    return path


@pytest.fixture
def rewrite(folder):
    """Changes the model's config, and its weights by a function of them."""

    def rewrite(change=lambda weights: weights, **settings):
        config, file = folder / "config.json", folder / "model.safetensors"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
        weights = change(safetensors.numpy.load_file(file))
        file.unlink()  # An open model maps it.
        safetensors.numpy.save_file(weights, file)

    return rewrite
