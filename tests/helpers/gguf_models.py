"""A small Llama-style model, as transformers would save it."""

import json

import ml_dtypes
import numpy as np

CONFIG = {
    "model_type": "llama",
    "vocab_size": 8,
    "max_position_embeddings": 64,
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100,
    "eos_token_id": 0,
}
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
TOKENIZER = {
    "added_tokens": [
        {"id": 0, "content": "<s>", "special": True},
        {"id": 5, "content": "<think>", "special": False},
    ],
    "normalizer": None,
    "pre_tokenizer": BYTES,
    "post_processor": None,
    "model": {"vocab": {"ab": 3, "<s>": 0, "a": 1, "b": 2, "é": 4}, "merges": [["a", "b"]]},
}
_LAYER = {
    "input_layernorm.weight": (32,),
    "self_attn.q_proj.weight": (32, 32),
    "self_attn.k_proj.weight": (16, 32),
    "self_attn.v_proj.weight": (16, 32),
    "self_attn.o_proj.weight": (32, 32),
    "post_attention_layernorm.weight": (32,),
    "mlp.gate_proj.weight": (256, 32),
    "mlp.up_proj.weight": (256, 32),
    "mlp.down_proj.weight": (32, 256),
}
_SHAPES = {
    "model.embed_tokens.weight": (8, 32),
    **{f"model.layers.0.{name}": shape for name, shape in _LAYER.items()},
    "model.norm.weight": (32,),
    "lm_head.weight": (8, 32),
}
WEIGHTS = {
    name: np.random.default_rng(seed).standard_normal(shape).astype(ml_dtypes.bfloat16)
    for seed, (name, shape) in enumerate(_SHAPES.items())
}


def write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8-sig")
