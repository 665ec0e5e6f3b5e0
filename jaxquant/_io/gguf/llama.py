"""What llama.cpp expects: its names and row orders, and the tensors that it wants as floats."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxquant._io.text import shown
from jaxquant._types.groups import Shape

ATTENTION, MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
# It adds, multiplies or convolves these value by value, which it can do only in float32.
_ELEMENTWISE = re.compile(
    r"_norm\.weight$|\.bias$|ssm_[ad]$|ssm_conv1d|shortconv\.conv\.|\.position_embd"
    r"|_mix_(lerp|first|decay\.|[avw]0)"
)
# Routers, low-rank factors, positions and the kernels of vision towers, as in llama-quantize.
_SKIPPED = re.compile(
    r"ffn_gate_inp|altup|laurel|per_layer_model_proj|indexer\.[kq]_proj|time_mix_(decay_)?[agvw]\d"
    r"|pos(ition)?_embd|token_types|attn_rel_b|\.rel_pos|\.patch_(embd|merger)|sam\.(neck|net_)"
    r"|rvq\.codebook|\.code_embd"
)


class Architecture(NamedTuple):
    """What llama.cpp does for a kind of model."""

    # Whether its rotary embedding pairs neighbouring rows of queries and keys. transformers always
    # pairs the two halves of a head.
    pairs_neighbours: bool = False
    normalizes_heads: bool = False
    takes_rope_factors: bool = False
    takes_any_head_width: bool = True
    biases: tuple[str, ...] = ()  # The modules of a layer that may have one.


ARCHITECTURES = {
    "llama": Architecture(pairs_neighbours=True, takes_rope_factors=True, biases=ATTENTION + MLP),
    "qwen2": Architecture(takes_any_head_width=False, biases=ATTENTION[:3]),
    "qwen3": Architecture(normalizes_heads=True),
    "smollm3": Architecture(pairs_neighbours=True),
}
# Factors on the rotary wavelengths, which transformers derives from its config.
ROPE_FACTORS = "rope_freqs.weight"

_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "rope_freqs": "rope_freqs",
    "blk.#.attn_norm": "model.layers.#.input_layernorm",
    "blk.#.attn_q": "model.layers.#.self_attn.q_proj",
    "blk.#.attn_k": "model.layers.#.self_attn.k_proj",
    "blk.#.attn_v": "model.layers.#.self_attn.v_proj",
    "blk.#.attn_q_norm": "model.layers.#.self_attn.q_norm",
    "blk.#.attn_k_norm": "model.layers.#.self_attn.k_norm",
    "blk.#.attn_output": "model.layers.#.self_attn.o_proj",
    "blk.#.ffn_norm": "model.layers.#.post_attention_layernorm",
    "blk.#.ffn_gate": "model.layers.#.mlp.gate_proj",
    "blk.#.ffn_up": "model.layers.#.mlp.up_proj",
    "blk.#.ffn_down": "model.layers.#.mlp.down_proj",
}
# The last three are the ranges of activations, which come with NVFP4 and FP8 weights.
_KINDS = "weight", "bias", "input_scale", "k_scale", "v_scale"
_GGUF_NAMES = {theirs: ours for ours, theirs in _NAMES.items()}


class Renaming(NamedTuple):
    """A tensor's name on the other side, and the order of its rows there."""

    name: str
    rows: np.ndarray | None = None  # For each row there, its index here.

    def reordered(self, data: np.ndarray) -> np.ndarray:
        """A row is a run of whole blocks, so its bytes move as they are."""
        return data if self.rows is None else data.reshape(len(self.rows), -1)[self.rows].ravel()


def check_architecture(architecture: Any) -> str:
    if not isinstance(architecture, str) or architecture not in ARCHITECTURES:
        raise ValueError(
            f"The architecture is {shown(architecture)}, but the mapping between the tensors of "
            f"llama.cpp and transformers is known only for {', '.join(ARCHITECTURES)}."
        )
    return architecture


def to_transformers(name: str, shape: Shape, metadata: Mapping[str, Any]) -> Renaming:
    renamed, rows = _renamed(name, _NAMES, "transformers"), _gguf_rows(name, shape, metadata)
    return Renaming(renamed, None if rows is None else np.argsort(rows))


def to_gguf(name: str, shape: Shape, metadata: Mapping[str, Any]) -> Renaming:
    renamed = _renamed(name, _GGUF_NAMES, "llama.cpp")
    return Renaming(renamed, _gguf_rows(renamed, shape, metadata))


def _renamed(name: str, table: Mapping[str, str], side: str) -> str:
    module, _, kind = name.rpartition(".")
    layer = "".join(re.findall(r"\d+", module))
    if kind not in _KINDS or (pattern := re.sub(r"\d+", "#", module)) not in table:
        raise ValueError(f"The tensor {shown(name)} has no known counterpart in {side}.")
    return f"{table[pattern].replace('#', layer)}.{kind}"


def _gguf_rows(name: str, shape: Shape, metadata: Mapping[str, Any]) -> np.ndarray | None:
    architecture = metadata["general.architecture"]
    if not ARCHITECTURES[architecture].pairs_neighbours or not re.search(
        r"\.attn_[qk]\.(weight|bias)$", name
    ):
        return None
    key = f"{architecture}.attention.head_count"
    if ".attn_k." in name and f"{key}_kv" in metadata:
        key += "_kv"
    heads, rows = metadata.get(key), shape[0] if len(shape) in (1, 2) else 0
    if not isinstance(heads, int | np.integer) or min(heads, rows) < 1 or rows % (2 * int(heads)):
        raise ValueError(
            f"The tensor {name!r} has the shape {shape}, whose rows do not make heads of an even "
            f"width, since {key!r} is {shown(heads)}."
        )
    return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


def is_for_llama_cpp(metadata: Mapping[str, Any]) -> bool:
    """Other programs keep their tensors in GGUF too. Each of its models counts its layers."""
    return any(key.endswith(".block_count") for key in metadata)


def needs_float32(name: str, shape: Shape) -> bool:
    """Whether llama.cpp cannot compute with the tensor in any other type."""
    return len(shape) == 1 or bool(_ELEMENTWISE.search(name))


def stays_float(name: str, shape: Shape) -> bool:
    """Whether a tensor of a GGUF file must be left alone when the file is quantized."""
    is_matrix = name.endswith(".weight") and math.prod(shape[:-1]) > 1
    return not is_matrix or needs_float32(name, shape) or bool(_SKIPPED.search(name))
