"""What a config of transformers says of a model: its decoder, and the tensors that it needs."""

import copy
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxquant.llm._decoder import EMBEDDING, HEAD, Decoder

ARCHITECTURES = "llama", "mistral", "qwen2", "qwen3", "smollm3"
MOST_LAYERS, MOST_HEADS, MOST_HEAD_CHANNELS = 1024, 1024, 4096


def read_config(settings: Mapping[str, Any]) -> Any:
    """transformers fills in each architecture's defaults, and reads its older spellings."""
    from transformers import AutoConfig

    if "model_type" not in settings:
        raise ValueError("The checkpoint has no config.json whose 'model_type' says what it is.")
    _check_choice("The architecture", settings.get("model_type"), ARCHITECTURES)
    if any(key.startswith("AutoModel") for key in settings.get("auto_map") or ()):
        raise ValueError("The config's 'auto_map' names code of the model's own, which is not run.")
    _check_count("num_hidden_layers", settings.get("num_hidden_layers"), MOST_LAYERS)
    if _rotates_inputs(settings):
        raise ValueError("The config's 'transform_config' names rotations, which are not applied.")
    # People lengthen a context by adding 'rope_scaling', which replaces all of 'rope_parameters'.
    if isinstance(rope := settings.get("rope_parameters"), Mapping) and "rope_theta" in rope:
        settings = {**settings, "rope_theta": rope["rope_theta"]}
    try:
        config = AutoConfig.for_model(**copy.deepcopy(settings))
    except Exception as error:  # Its validators have no common class of error.
        raise ValueError(
            f"The config is not that of a {settings['model_type']}: {error}"
        ) from error
    _check_count("num_attention_heads", heads := config.num_attention_heads, MOST_HEADS)
    _check_count("num_key_value_heads", config.num_key_value_heads, heads)
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    _check_count("head_dim", config.head_dim, MOST_HEAD_CHANNELS)
    if config.head_dim % 2 or heads % config.num_key_value_heads:
        raise ValueError(
            f"Heads must have an even width and share their keys evenly, but the config has "
            f"{heads} of width {config.head_dim}, and {config.num_key_value_heads} for keys."
        )
    for kind in getattr(config, "layer_types", None) or ():
        _check_choice("One of 'layer_types'", kind, ("full_attention", "sliding_attention"))
    _check_choice("'hidden_act'", config.hidden_act, ("silu", "swish"))
    _check_choice("'is_causal'", getattr(config, "is_causal", True), (True,))
    is_bidirectional = settings.get("use_bidirectional_attention") or False
    _check_choice("'use_bidirectional_attention'", is_bidirectional, (False,))
    return config


def _rotates_inputs(settings: Any) -> bool:
    """Whether a transform of compressed-tensors, at any depth, is not folded into the weights."""
    if not isinstance(settings, Mapping):
        return isinstance(settings, list) and any(map(_rotates_inputs, settings))
    if "targets" in settings and "location" in settings:
        return settings["location"] not in ("weight_input", "weight_output")
    return _rotates_inputs(list(settings.values()))


def decoder_of(config: Any, dtype: DTypeLike, stretch: Any = 1.0) -> Decoder:
    """`stretch` has factors on the rotary wavelengths, as GGUF stores Llama 3's scaling."""
    # JAX's attention does not run in float16 on a CPU.
    _check_choice("`dtype`", jnp.dtype(dtype).name, ("float32", "bfloat16"))
    layers, kinds = range(config.num_hidden_layers), getattr(config, "layer_types", None) or ()
    if config.model_type == "mistral" and not kinds:
        kinds = ["sliding_attention"] * len(layers)
    has_window = config.model_type != "llama" and config.sliding_window
    sliding = [i for i, kind in enumerate(kinds) if has_window and kind == "sliding_attention"]
    # The list is named for the layers without rotation, but holds 1 for those with it.
    rotates = config.no_rope_layers if config.model_type == "smollm3" else [1] * len(layers)
    if len(rotates) < len(layers):
        raise ValueError(f"'no_rope_layers' has {len(rotates)} entries for {len(layers)} layers.")
    frequencies, gain = _rotary(config)
    return Decoder(
        depth=len(layers),
        kv_heads=config.num_key_value_heads,
        frequencies=tuple((frequencies / stretch).tolist()),
        rotary_gain=gain,
        epsilon=config.rms_norm_eps,
        windows=tuple((i, config.sliding_window) for i in sliding),
        unrotated=tuple(i for i in layers if not rotates[i]),
        dtype=jnp.dtype(dtype),
    )


def _rotary(config: Any) -> tuple[np.ndarray, float]:
    """The frequencies, and the gain. Scaling slows down those that turn seldom in a context."""
    rope = {key: value for key, value in config.rope_parameters.items() if value is not None}
    kind = rope.get("rope_type", "default")
    _check_choice("'rope_type'", kind, ("default", "linear", "llama3", "yarn"))
    _check_choice("'partial_rotary_factor'", rope.get("partial_rotary_factor", 1), (1,))
    half = config.head_dim // 2
    frequencies = rope["rope_theta"] ** -(np.arange(half) / half)
    if kind == "default":
        return frequencies, 1.0
    if kind == "linear":
        return frequencies / rope["factor"], 1.0

    context = rope.get("original_max_position_embeddings", config.max_position_embeddings)
    factor = rope.get("factor", config.max_position_embeddings / context)
    if kind == "llama3":
        turns = frequencies * context / (2 * np.pi)
        ramp = rope["low_freq_factor"], rope["high_freq_factor"]
        return frequencies * np.interp(turns, ramp, [1 / factor, 1]), 1.0

    # YaRN's ramp runs between the pairs of channels that turn this often.
    turns = np.array([rope.get("beta_fast") or 32, rope.get("beta_slow") or 1])
    low, high = half * np.log(context / (2 * np.pi * turns)) / np.log(rope["rope_theta"])
    if rope.get("truncate", True):
        low, high = np.floor(low), np.ceil(high)
    ramp = max(low, 0), min(high, config.head_dim - 1) + 1e-9
    growth = 0.1 * np.log(max(factor, 1))
    gain = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    slowed = frequencies * np.interp(np.arange(half), ramp, [1, 1 / factor])
    return slowed, float(rope.get("attention_factor", gain))


def tensor_shapes(config: Any, has_any_biases: bool) -> tuple[dict[str, tuple[int, ...]], set[str]]:
    """The shape of each tensor that the model may have, and the names of those that it must."""
    width, hidden = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    if config.model_type == "qwen3":
        layer |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (config.head_dim,))
    modules = {EMBEDDING: (config.vocab_size, width), "model.norm": (width,)}
    modules[HEAD] = modules[EMBEDDING]
    for index in range(config.num_hidden_layers):
        modules |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    weights = {f"{name}.weight": shape for name, shape in modules.items()}
    biases = {f"{name}.bias": shape[:1] for name, shape in modules.items() if "_proj" in name}
    optional = {f"{HEAD}.weight"} if config.tie_word_embeddings else set()
    due = {name: shape for name, shape in biases.items() if _has_bias(config, name)}
    return weights | (biases if has_any_biases else due), (weights | due).keys() - optional


def _has_bias(config: Any, name: str) -> bool:
    if config.model_type == "qwen2":
        return "self_attn" in name and "o_proj" not in name
    if "self_attn" in name:
        return config.model_type != "mistral" and config.attention_bias
    return config.model_type in ("llama", "smollm3") and config.mlp_bias


def _check_choice(what: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{what} is {value!r:.80}, but jaxquant.llm runs only {listed}.")


def _check_count(key: str, value: Any, most: int) -> None:
    if not isinstance(value, int) or not 0 < value <= most:
        raise ValueError(f"The config's {key!r} is {value!r:.80}, but must be from 1 to {most}.")
