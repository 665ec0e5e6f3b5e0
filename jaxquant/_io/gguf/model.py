"""Holds a Llama-style model's tensors against its settings, before it is written for llama.cpp.

llama.cpp refuses a file that lacks a tensor or has one too many, and without a head it takes the
embedding for one. So each tensor must be accounted for.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._arguments.paths import listed
from jaxquant._io.checkpoint import Entries
from jaxquant._io.gguf.llama import ARCHITECTURES, ROPE_FACTORS, Renaming, to_gguf
from jaxquant._io.text import shown
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
# A base model, such as `LlamaModel`, saves these without "model." before them.
_BASE = "embed_tokens.", "layers.", "norm."
# They follow from the config.
_ROTARY_BUFFER = re.compile(r"(^|\.)rotary_emb\.((original_)?inv_freq|(cos|sin)_cached)$")
_MOST_LAYERS = 512  # llama.cpp's own limit.


class Promises(NamedTuple):
    """What a config says of the tensors, and GGUF's keys do not."""

    biased: Collection[str]  # The modules of a layer that have a bias.
    has_rope_factors: bool
    is_tied: bool | None  # None if it does not say.


def has_names_of_transformers(names: Collection[str], metadata: Mapping[str, Any]) -> bool:
    architecture = metadata.get("general.architecture")
    is_known = isinstance(architecture, str) and architecture in ARCHITECTURES
    return is_known and any(name.startswith(("model.", *_BASE)) for name in names)


def checked_renamings(
    tensors: Entries, metadata: Mapping[str, Any], promises: Promises | None
) -> dict[str, Renaming]:
    """For each tensor that llama.cpp needs, by its name in `tensors`."""
    architecture = metadata["general.architecture"]
    sources, expected = _by_full_name(tensors), _all_shapes(metadata)
    if promises and promises.is_tied and _HEAD in sources:
        if _EMBEDDING not in sources:
            sources[_EMBEDDING] = sources.pop(_HEAD)
        elif has_copied_head(tensors):
            del sources[_HEAD]
    expected = {n: shape for n, shape in expected.items() if _is_due(n, sources, promises)}

    for name, source in sources.items():
        if name in expected and tensors[source].shape != expected[name]:
            raise ValueError(
                f"The tensor {source!r} has the shape {tensors[source].shape}, but the model's "
                f"sizes call for {expected[name]}."
            )
    if missing := [name for name in expected if name not in sources]:
        advice = ' If the embedding may serve as the head, set "tie_word_embeddings" to true.'
        raise ValueError(
            f"The model lacks {listed(missing)}, which its settings call for."
            f"{advice if missing == [_HEAD] else ''}"
        )
    strays = [source for name, source in sources.items() if name not in expected]
    # GPTQ's packers give every layer a bias.
    if strays := [n for n in strays if not (n.endswith(".bias") and _is_zero(tensors[n].read()))]:
        raise ValueError(
            f"In llama.cpp, a {architecture} of these settings has no place for {listed(strays)}."
        )
    return {
        source: to_gguf(name, expected[name], metadata)
        for name, source in sources.items()
        if name in expected
    }


def has_copied_head(tensors: Entries) -> bool:
    """Whether a tied table is stored twice. Two that differ stay two, as in transformers."""
    sources = _by_full_name(tensors)
    tables = [tensors[sources[name]] for name in (_EMBEDDING, _HEAD) if name in sources]
    return len(tables) == 2 and _are_same(*(table.read() for table in tables))


def _by_full_name(names: Collection[str]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for name in names:
        full = f"model.{name}" if name.startswith(_BASE) else name
        if full in sources:
            raise ValueError(f"{shown(name)} and {shown(sources[full])} name the same tensor.")
        if not _ROTARY_BUFFER.search(name):
            sources[full] = name
    return sources


def _is_due(name: str, present: Collection[str], promises: Promises | None) -> bool:
    """llama.cpp runs with or without some tensors, so only a config can say that they are due."""
    if name == _HEAD:
        return name in present or (promises is not None and promises.is_tied is False)
    if name == ROPE_FACTORS:
        return promises.has_rope_factors if promises else name in present
    if name.endswith(".bias"):
        return name.split(".")[-2] in promises.biased if promises else name in present
    return True


def _all_shapes(metadata: Mapping[str, Any]) -> dict[str, Shape]:
    """Every tensor that llama.cpp would take, by its name in transformers."""
    name = metadata["general.architecture"]
    architecture = ARCHITECTURES[name]

    def size(key: str, default: int | None = None) -> int:
        value = metadata.get(key := f"{name}.{key}", default)
        if not isinstance(value, int | np.integer) or value < 1:
            raise ValueError(f"The key {key!r} must be a positive integer, but is {shown(value)}.")
        return int(value)

    layers, width, inner = map(size, ("block_count", "embedding_length", "feed_forward_length"))
    heads = size("attention.head_count")
    kv_heads = size("attention.head_count_kv", heads)
    head_width = size("attention.key_length", width // heads)
    vocabulary = len(metadata.get("tokenizer.ggml.tokens", ())) or size("vocab_size")
    if layers > _MOST_LAYERS:
        raise ValueError(f"The model has {layers:,} layers, and llama.cpp takes {_MOST_LAYERS}.")
    if heads % kv_heads:
        raise ValueError(f"The model's {heads} heads cannot share {kv_heads} heads of keys evenly.")
    if head_width % 2:
        raise ValueError(f"Rotary embeddings need heads of an even width, which is {head_width}.")
    if not architecture.takes_any_head_width and heads * head_width != width:
        raise ValueError(
            f"In llama.cpp the heads of a {name} must add up to its width, {width}, but there are "
            f"{heads} with a 'head_dim' of {head_width}."
        )

    weights: dict[str, Shape] = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (heads * head_width, width),
        "self_attn.k_proj": (kv_heads * head_width, width),
        "self_attn.v_proj": (kv_heads * head_width, width),
        "self_attn.o_proj": (width, heads * head_width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    if architecture.normalizes_heads:
        weights |= {"self_attn.q_norm": (head_width,), "self_attn.k_norm": (head_width,)}
    layer = {f"{module}.weight": shape for module, shape in weights.items()}
    for module, shape in weights.items():
        if module.endswith(architecture.biases):
            layer[f"{module}.bias"] = shape[:1]
    return {
        _EMBEDDING: (vocabulary, width),
        **{f"model.layers.{i}.{n}": shape for i in range(layers) for n, shape in layer.items()},
        "model.norm.weight": (width,),
        _HEAD: (vocabulary, width),
        **({ROPE_FACTORS: (head_width // 2,)} if architecture.takes_rope_factors else {}),
    }


def _is_zero(tensor: Any) -> bool:
    return not np.asarray(dequantize(tensor) if isinstance(tensor, QArray) else tensor).any()


def _are_same(a: Any, b: Any) -> bool:
    structures = set(map(jax.tree.structure, (a, b)))
    return len(structures) == 1 and all(map(np.array_equal, jax.tree.leaves(a), jax.tree.leaves(b)))
