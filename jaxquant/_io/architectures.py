"""What the names of tensors say of a PyTorch model. A file does not record its modules' classes."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from jaxquant._io.settings import Config
from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray

_TABLE = re.compile(r"embed|(^|_)emb[._]|token_embd|wte|wpe|codebook|^shared\.weight$")
_HEAD = re.compile(r"lm_head|predictions\.decoder\.|^(output|proj_out)\.weight$")
_ROUTER = re.compile(r"router|gate_inp|\.gate\.weight$")
# These give the names of GPT-2's `Conv1D`s, which are (in, out), to linear layers.
_WITH_LINEAR = {"exaone", "gpt_bigcode", "gpt_neo", "qwen", "starcoder2"}
# The linear layers that vLLM joins into one, by the last part of their names.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
_EMBEDDING = re.compile(r"embed_(tokens|positions|in)\w*|\w*embeddings?|wte|wpe|shared")
# In these models such modules are `Conv1D`s, whose weights are (in, out). Elsewhere they are not.
_CONV1D_MODELS = (
    *("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "clvp_decoder"),
    *("btlm", "jais"),
)
_CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc")


def model_types(config: Mapping[str, Any]) -> set[str]:
    """That of the model, and those of its towers."""
    own = {str(config["model_type"])} if config.get("model_type") else set()
    return own.union(*(model_types(part) for part in config.values() if isinstance(part, dict)))


def own_name(name: str) -> str:
    """That of the tensor and its module. The modules above them say nothing of their kind."""
    return ".".join([part for part in re.split("[./]", name) if not part.isdigit()][-2:])


def is_table(name: str) -> bool:
    return _TABLE.search(own_name(name)) is not None


def is_head(name: str) -> bool:
    return _HEAD.search(name) is not None


def is_router(name: str) -> bool:
    return _ROUTER.search(name) is not None


def is_tied(config: Mapping[str, Any], names: Collection[str]) -> bool:
    """Whether the embedding is the output layer too. Configs leave out what is their default."""
    for part in config, config.get("text_config"):
        if isinstance(part, Mapping) and "tie_word_embeddings" in part:
            return bool(part["tie_word_embeddings"])
    return not any(map(is_head, names))


def input_axis(name: str, shape: Shape, types: Collection[str]) -> int | None:
    """The axis that a module of a model of these `types` contracts, if that is known."""
    if len(shape) != 2 or not name.endswith(".weight"):
        return None
    if name.split(".")[-2] not in _CONV1D_MODULES:
        return -1
    if any(kind in _CONV1D_MODELS for kind in types):
        return -2
    return -1 if _WITH_LINEAR.intersection(types) else None


def conv1d_modules(shapes: Mapping[str, Shape]) -> set[str]:
    """By the shape of each module's matrix: `c_attn` and `c_fc` widen their input."""
    own = {name: s for name, s in shapes.items() if name.rpartition(".")[2] in _CONV1D_MODULES}
    widens = (s[0] < s[1] for name, s in own.items() if name.endswith(("c_attn", "c_fc")))
    return set(own) if any(widens) else set()


def fused_groups(names: Collection[str]) -> list[list[str]]:
    """The sets of `names` that a runtime multiplies as one matrix."""
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for name in names:
        parent, _, module = name.removesuffix(".weight").rpartition(".")
        for modules in _FUSED:
            if module in modules:
                groups.setdefault((parent, modules), []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def is_embedding(module: str) -> bool:
    return _EMBEDDING.fullmatch(module.rpartition(".")[2]) is not None


def is_input_embedding(module: str, rows: int, config: Config) -> bool:
    """Linear layers have such names too, but not a row for each token."""
    towers = [part for part in (config.model, *config.model.values()) if isinstance(part, dict)]
    sizes = [size for tower in towers if isinstance(size := tower.get("vocab_size"), int) and size]
    return is_embedding(module) and rows >= min(sizes, default=0)


def in_float_shape(module: str, q: QArray, config: Config) -> QArray:
    """For the tools that replace each layer, whatever its class, by one that is (out, in)."""
    if module.rpartition(".")[2] not in _CONV1D_MODULES:
        return q
    if not (models := model_types(config.model)):
        raise ValueError(
            f"{module!r} is (in, out) in models such as GPT-2 and (out, in) in others, but no "
            f"`model_type` in a config.json beside the checkpoint says which this is."
        )
    return q.mT if any(model in _CONV1D_MODELS for model in models) else q
