"""What llama.cpp must know of a model, from its transformers config."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxquant._io.gguf.llama import ARCHITECTURES, ATTENTION, MLP, ROPE_FACTORS, check_architecture
from jaxquant._io.gguf.model import Promises
from jaxquant._io.gguf.tokenizer import tokenizer_metadata
from jaxquant._io.settings import Settings, online_rotation, quantization_of
from jaxquant._io.text import shown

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
_FIXED = {
    "hidden_act": ("silu", "swish"),
    "use_sliding_window": (False,),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    **{"beta_fast": (32,), "beta_slow": (1,), "truncate": (True,)},  # Of YaRN.
}
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_ROPE_KEYS = (
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor"),
    *(
        "low_freq_factor",
        "high_freq_factor",
        _ORIGINAL_CONTEXT,
        "beta_fast",
        "beta_slow",
        "truncate",
    ),
)
# Lists are made of these lengths, so a slip in one must not take all memory.
_MOST = {"vocab_size": 1 << 24, "head_dim": 1 << 16}


class Translation(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, np.ndarray]  # Those that only llama.cpp has.
    promises: Promises


def is_config(metadata: Mapping[str, Any]) -> bool:
    return "model_type" in metadata and "general.architecture" not in metadata


def from_config(config: Mapping[str, Any]) -> Translation:
    """GGUF's own keys pass through."""
    architecture = check_architecture(config["model_type"])
    if "tokenizer" not in config:
        raise ValueError(
            '`metadata` is a transformers config without "tokenizer". Add that key, with the '
            "folder that holds tokenizer.json, or with None to write no tokenizer."
        )
    settings = _settings(config)
    _check_is_computed_alike(settings)
    own: dict[str, Any] = {key: _number(settings, name, int) for key, name in _INTEGERS.items()}
    own["attention.layer_norm_rms_epsilon"] = _number(settings, "rms_norm_eps", float)
    own["rope.freq_base"] = _number(settings, "rope_theta", float)
    tensors = {}
    rope = settings["rope_parameters"]
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            pass
        case "linear":
            own["rope.scaling.type"] = "linear"
            own["rope.scaling.factor"] = _number(rope, "factor", float)
        case "yarn":
            own["rope.scaling.type"] = "yarn"
            own["rope.scaling.factor"] = _number(rope, "factor", float)
            context = {_ORIGINAL_CONTEXT: own["context_length"]} | settings
            own["rope.scaling.original_context_length"] = _number(context, _ORIGINAL_CONTEXT, int)
        case "llama3" if ARCHITECTURES[architecture].takes_rope_factors:
            tensors[ROPE_FACTORS] = _llama3_factors(settings)
        case other:
            raise ValueError(
                f"The config's 'rope_type' is {shown(other)}, but the choices are 'default', "
                f"'linear', 'yarn' and, for a llama, 'llama3'."
            )
    if unknown := [key for key in rope if key not in _ROPE_KEYS]:
        raise ValueError(
            f"The config's rotary settings have {shown(unknown[0])}, which llama.cpp would ignore."
        )
    prefixes = "general.", "tokenizer.", f"{architecture}."
    metadata = {
        "general.architecture": architecture,
        "general.quantization_version": 2,
        **{f"{architecture}.{key}": value for key, value in own.items()},
        **tokenizer_metadata(config["tokenizer"], own["vocab_size"], config),
        **{key: value for key, value in config.items() if key.startswith(prefixes)},
    }
    is_tied = bool(settings["tie_word_embeddings"]) if "tie_word_embeddings" in settings else None
    return Translation(metadata, tensors, Promises(_biased(settings), bool(tensors), is_tied))


def _check_is_computed_alike(settings: dict[str, Any]) -> None:
    whole = Settings(settings, "the config")
    if online_rotation(quantization_of(whole)):
        raise ValueError(
            "The config's 'transform_config' names rotations, which llama.cpp would not apply."
        )
    if any(key.startswith("AutoModel") for key in whole.section("auto_map").values):
        raise ValueError(
            "The config's 'auto_map' names code of the model's own, which llama.cpp would not run. "
            f"If that computes what any {settings['model_type']} does, remove the key."
        )
    for key, values in _FIXED.items():
        if settings.get(key, values[0]) not in values:
            raise ValueError(
                f"The config's {key!r} is {shown(settings[key])}, but llama.cpp takes it as "
                f"{values[0]!r}."
            )
    kinds = settings.get("layer_types", [])
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        raise ValueError(
            f"The config's 'layer_types' is {shown(kinds)}, but in llama.cpp every layer has "
            f"'full_attention'."
        )
    if settings["model_type"] == "smollm3":
        rotates = settings.get("no_rope_layers")
        if isinstance(rotates, list):
            is_usual = all(bool(flag) == bool((i + 1) % 4) for i, flag in enumerate(rotates))
        else:
            is_usual = rotates is None and settings.get("no_rope_layer_interval", 4) == 4
        if not is_usual:
            raise ValueError(
                "By the config's 'no_rope_layers' or 'no_rope_layer_interval', other layers lack "
                "a rotary embedding than every fourth, as in llama.cpp."
            )
    # A Qwen has a window only under 'use_sliding_window'.
    if settings["model_type"] == "llama" and "sliding_window" in settings:
        window = _number(settings, "sliding_window", int)
        if window < _number(settings, "max_position_embeddings", int):
            raise ValueError(
                f"The config's 'sliding_window' is {window}, but llama.cpp would attend to the "
                f"whole context."
            )


def _biased(settings: Mapping[str, Any]) -> tuple[str, ...]:
    if settings["model_type"] == "qwen2":
        return ARCHITECTURES["qwen2"].biases
    attention = ATTENTION if settings.get("attention_bias") else ()
    return attention + (MLP if settings.get("mlp_bias") else ())


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config in one level, with transformers' defaults. Its releases nest it differently."""
    whole = Settings(dict(config), "the config")
    new, old = (whole.section(key).values for key in ("rope_parameters", "rope_scaling"))
    # People lengthen a context by adding the old key to a config that has the new one.
    theta = new.get("rope_theta", config.get("rope_theta"))
    rope = {key: value for key, value in (old or new).items() if value is not None}
    merged = {**config, "rope_theta": theta, **rope, "rope_parameters": rope}
    settings = {key: value for key, value in merged.items() if value is not None}
    heads, width = (_number(settings, key, int) for key in ("num_attention_heads", "hidden_size"))
    head_width = 128 if config["model_type"] == "qwen3" else width // heads
    defaults = {"num_key_value_heads": heads, "head_dim": head_width}
    theta = 2e6 if config["model_type"] == "smollm3" else 1e4
    return defaults | {"rope_theta": theta, "rms_norm_eps": 1e-6} | settings


def _number(settings: Mapping[str, Any], key: str, kind: type) -> Any:
    value = settings.get(key)
    if not isinstance(value, int | kind) or not 0 < value < 1 << 64:  # type: ignore[operator]
        raise ValueError(
            f"The config's {key!r} must be a positive {kind.__name__}, but is {shown(value)}."
        )
    if key in _MOST and kind(value) > _MOST[key]:
        raise ValueError(f"The config's {key!r} is {value:,}, but may be at most {_MOST[key]:,}.")
    return kind(value)


def _llama3_factors(settings: Mapping[str, Any]) -> np.ndarray:
    """Slow rotations are slowed by `factor`, fast ones not at all, and those between in part."""
    keys = "factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_CONTEXT
    factor, low, high, context = (_number(settings, key, float) for key in keys)
    half = settings["head_dim"] // 2
    cycles = context / (2 * np.pi * float(settings["rope_theta"]) ** (np.arange(half) / half))
    return (1 / np.interp(cycles, [low, high], [1 / factor, 1])).astype(np.float32)
