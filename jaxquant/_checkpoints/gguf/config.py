"""What llama.cpp must know of a model, from its transformers config."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxquant._checkpoints.gguf.llama import ROPE_FACTORS, check_architecture
from jaxquant._checkpoints.gguf.tokenizer import tokenizer_metadata
from jaxquant._checkpoints.safetensors.config import Settings, quantization_of
from jaxquant._types.groups import Shape

_INTEGERS = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "rope.dimension_count": "head_dim",
}
# llama.cpp would ignore any other value of these, and compute something else.
_FIXED = {"hidden_act": "silu", "use_sliding_window": False, "partial_rotary_factor": 1}
_EMBEDDING = "model.embed_tokens.weight"
# Lists are made of these lengths, so a slip in one must not take all memory.
_MOST = {"vocab_size": 1 << 24, "head_dim": 1 << 16}


def is_config(metadata: Mapping[str, Any]) -> bool:
    return "model_type" in metadata and "general.architecture" not in metadata


def from_config(
    config: Mapping[str, Any], shapes: Mapping[str, Shape]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The metadata, and the tensors that only llama.cpp has. GGUF's own keys pass through."""
    architecture = check_architecture(config["model_type"])
    if "tokenizer" not in config:
        raise ValueError(
            '`metadata` is a transformers config without "tokenizer". Add that key, with the '
            "folder that holds tokenizer.json, or with None to write no tokenizer."
        )
    if quantization_of(Settings(dict(config), "the config")).get("transform_config"):
        raise ValueError(
            "The config's 'transform_config' names rotations, which llama.cpp would not apply."
        )
    settings = _settings(config)
    for key, value in _FIXED.items():
        if settings.get(key, value) != value:
            raise ValueError(
                f"The config's {key!r} is {settings[key]!r}, but llama.cpp takes it as {value!r}."
            )
    own: dict[str, Any] = {key: _number(settings, name, int) for key, name in _INTEGERS.items()}
    if _EMBEDDING in shapes and shapes[_EMBEDDING][:1] != (own["vocab_size"],):
        raise ValueError(
            f"The config's 'vocab_size' is {own['vocab_size']}, but {_EMBEDDING!r} has the shape "
            f"{shapes[_EMBEDDING]}."
        )
    own["attention.layer_norm_rms_epsilon"] = _number(settings, "rms_norm_eps", float)
    own["rope.freq_base"] = _number(settings, "rope_theta", float)
    tensors = {}
    match settings.get("rope_type", settings.get("type", "default")):
        case "default":
            pass
        case "linear":
            own["rope.scaling.type"] = "linear"
            own["rope.scaling.factor"] = _number(settings, "factor", float)
        case "llama3" if architecture == "llama":
            tensors[ROPE_FACTORS] = _llama3_factors(settings)
        case other:
            raise ValueError(
                f"The config's 'rope_type' is {other!r}, but the choices are 'default', 'linear' "
                f"and, for a llama, 'llama3'."
            )
    prefixes = "general.", "tokenizer.", f"{architecture}."
    metadata = {
        "general.architecture": architecture,
        "general.quantization_version": 2,
        **{f"{architecture}.{key}": value for key, value in own.items()},
        **tokenizer_metadata(config["tokenizer"], own["vocab_size"], config),
        **{key: value for key, value in config.items() if key.startswith(prefixes)},
    }
    return metadata, tensors


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config in one level, with transformers' defaults. Its releases nest it differently."""
    whole = Settings(dict(config), "the config")
    new, old = (whole.section(key).values for key in ("rope_parameters", "rope_scaling"))
    # People lengthen a context by adding the old key to a config that has the new one.
    theta = new.get("rope_theta", config.get("rope_theta"))
    merged = {**config, "rope_theta": theta, **(old or new)}
    settings = {key: value for key, value in merged.items() if value is not None}
    heads, width = (_number(settings, key, int) for key in ("num_attention_heads", "hidden_size"))
    head_width = 128 if config["model_type"] == "qwen3" else width // heads
    defaults = {"num_key_value_heads": heads, "head_dim": head_width}
    return defaults | {"rope_theta": 10000.0, "rms_norm_eps": 1e-6} | settings


def _number(settings: Mapping[str, Any], key: str, kind: type) -> Any:
    value = settings.get(key)
    if not isinstance(value, int | kind) or not value > 0:  # type: ignore[operator]
        raise ValueError(f"The config's {key!r} must be a positive {kind.__name__}: {value!r}.")
    if key in _MOST and kind(value) > _MOST[key]:
        raise ValueError(f"The config's {key!r} is {value:,}, but may be at most {_MOST[key]:,}.")
    return kind(value)


def _llama3_factors(settings: Mapping[str, Any]) -> np.ndarray:
    """Slow rotations are slowed by `factor`, fast ones not at all, and those between in part."""
    keys = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
    factor, low, high, context = (_number(settings, key, float) for key in keys)
    half = settings["head_dim"] // 2
    turns = context / (2 * np.pi * float(settings["rope_theta"]) ** (np.arange(half) / half))
    return (1 / np.interp(turns, [low, high], [1 / factor, 1])).astype(np.float32)
