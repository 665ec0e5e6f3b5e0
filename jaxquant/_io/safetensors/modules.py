"""The classes of a model's modules. A file does not record them, so names and configs must do."""

import re
from collections.abc import Iterator
from typing import Any

from jaxquant._io.safetensors.config import Config
from jaxquant._types.qarray import QArray

_EMBEDDING = re.compile(r"embed_(tokens|positions|in)\w*|\w*embeddings?|wte|wpe|shared")
# In these models such modules are `Conv1D`s, whose weights are (in, out). Elsewhere they are not.
_CONV1D_MODELS = (
    *("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "clvp_decoder"),
    *("btlm", "jais"),
)
_CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc")


def is_embedding(module: str) -> bool:
    return _EMBEDDING.fullmatch(module.rpartition(".")[2]) is not None


def is_input_embedding(module: str, rows: int, config: Config) -> bool:
    """Linear layers have such names too, but not a row for each token."""
    sizes = [size for size in _stated(config.model, "vocab_size") if isinstance(size, int)]
    return is_embedding(module) and rows >= min(sizes, default=0)


def in_float_shape(module: str, q: QArray, config: Config) -> QArray:
    """For the tools that replace each layer, whatever its class, by one that is (out, in)."""
    if module.rpartition(".")[2] not in _CONV1D_MODULES:
        return q
    if not (models := list(_stated(config.model, "model_type"))):
        raise ValueError(
            f"{module!r} is (in, out) in models such as GPT-2 and (out, in) in others, but no "
            f"`model_type` in a config.json beside the checkpoint says which this is."
        )
    return q.mT if any(model in _CONV1D_MODELS for model in models) else q


def _stated(model: dict[str, Any], key: str) -> Iterator[Any]:
    """By the model and by its towers, such as a `decoder`."""
    for tower in model, *model.values():
        if isinstance(tower, dict) and tower.get(key):
            yield tower[key]
