"""`save_adapters` and `load_adapters`: LoRA in the format of Hugging Face's peft.

peft has `A` (rank, in) and `B` (out, rank) for each module, whichever way its weight lies. Our
factors follow the stored axes of the base, so they are `A` and `B`, or `B.T` and `A.T`.
"""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.nodes import map_nodes, read_whole
from jaxquant._arguments.paths import Keys, is_adapted, listed, path_of, unboxed
from jaxquant._extras import needs_extra
from jaxquant._io.architectures import conv1d_modules, is_embedding, is_head
from jaxquant._io.native.container import check_path
from jaxquant._io.native.replace import replacing_in_folder
from jaxquant._io.native.stream import write_safetensors
from jaxquant._io.safetensors.parts import open_tensors
from jaxquant._io.text import read_json
from jaxquant._ops.moves.low_rank import order_of_base
from jaxquant._ptq.rules import holds_floats
from jaxquant._ptq.trees import leaves_with_paths
from jaxquant._training.adapters import add_adapters, is_base
from jaxquant._types.adapter import Adapted
from jaxquant._types.checks import check_flag
from jaxquant._types.suspect import warn

_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_LINEAR, _EMBEDDING = ("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")
# A whole decoder that has no head of its own takes its embedding for one.
_DECODER_TABLE, _LAST_NORM = (
    re.compile(r"(.*\.)?(embed_tokens|wte)"),
    re.compile(r"(.*\.)?(norm|ln_f)"),
)
# Settings under which an adapter is more than `scale * B @ A`.
_VARIANT = re.compile(r"use_(?!rslora)\w+|(?!eva|runtime)\w+_config|alora_\w+|layer_replication")
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")

Rename = Callable[[str], str] | None


class _Module(NamedTuple):
    name: str
    parameter: str  # "weight", or Flax's "kernel" or "embedding".

    @staticmethod
    def at(path: str, rename: Rename) -> _Module:
        name = path if rename is None else rename(path)
        module, _, parameter = name.replace("/", ".").rpartition(".")
        return _Module(module, parameter)

    def tensors(self, is_table: bool) -> list[str]:
        return [f"{_PREFIX}{self.name}.{part}" for part in (_EMBEDDING if is_table else _LINEAR)]

    def is_transposed(self, w: Adapted, is_table: bool, conv1d: Container[str]) -> bool:
        """Whether the base is stored as (in, out)."""
        has_inputs_first = is_table or self.name in conv1d or self.parameter == "kernel"
        return has_inputs_first == (order_of_base(w.base) == (0, 1))


def save_adapters(
    path: str | os.PathLike[str],
    params: Any,
    *,
    rename: Callable[[str], str] | None = None,
    fan_in_fan_out: bool = False,
) -> None:
    """Writes adapters to a folder that `peft.PeftModel.from_pretrained` reads.

    A weight's path must be its name in transformers, with dots or slashes. A last part `weight`
    lies as in torch, and `kernel` or `embedding` as in Flax. peft has no place for stacks, kernels
    with heads or tied adapters, which are refused. Other float leaves are left out, with a warning.

    Args:
      path: The folder. Other files in it stay.
      params: A tree from `add_adapters`.
      rename: Gives the name in transformers for a path, if they differ.
      fan_in_fan_out: Whether each `weight` but the head's is (in, out). GPT-2's are known by
        their names and shapes.

    Example:
      >>> small = {"up.weight": jq.quantize(jnp.ones((8, 64)), "nf4")}
      >>> jq.save_adapters("lora", jq.add_adapters(small, 2, jax.random.key(0)))
      >>> jq.load_adapters("lora", small)["up.weight"].down.shape
      (2, 64)
    """
    folder, fan_in_fan_out = check_path(path), check_flag("fan_in_fan_out", fan_in_fan_out)
    leaves = leaves_with_paths(params)
    conv1d = _conv1d_modules(leaves, rename, fan_in_fan_out)
    tensors: dict[str, np.ndarray] = {}
    ranks, alphas = {}, {}
    for own, w in leaves:
        if not is_adapted(w) or (w.up is None and w._tie is None):
            continue
        module = _Module.at(own, rename)
        _check_plain(own, w)
        if module.parameter not in ("weight", "kernel", "embedding") or module.name in ranks:
            raise ValueError(
                f"The weight at {own!r} needs a name of its own that ends in '.weight', '.kernel' "
                f"or '.embedding'. Pass `rename`, which gives that for its path."
            )
        is_table = module.parameter == "embedding" or is_embedding(module.name)
        a, b = (np.asarray(unboxed(factor), np.float32) for factor in (w.down, w.up))
        a, b = (b.T, a.T) if module.is_transposed(w, is_table, conv1d) else (a, b)
        tensors |= zip(module.tensors(is_table), map(np.ascontiguousarray, (a, b)), strict=True)
        ranks[module.name], alphas[module.name] = len(a), w.scale * len(a)
    _check_head_is_untied([*ranks], [_Module.at(own, rename).name for own, _ in leaves])
    if not tensors:
        raise ValueError("`params` has no adapters. `add_adapters` makes them.")
    if others := [own for own, x in leaves if holds_floats(x)]:
        warn(
            f"Only adapters are written, so any training of {listed(others)} is left out. "
            f"`add_adapters(..., freeze_rest=True)` keeps those as they are."
        )
    config = {"peft_type": "LORA", "target_modules": [*ranks], "fan_in_fan_out": bool(conv1d)}
    config |= _with_exceptions("r", "rank_pattern", ranks)
    config |= _with_exceptions("lora_alpha", "alpha_pattern", alphas)
    old = [name for name in (_CONFIG, _TENSORS) if (folder / name).exists()]
    with replacing_in_folder(folder, old) as draft, (draft / _TENSORS).open("wb") as file:
        write_safetensors(file, tensors, {"format": "pt"})
        (draft / _CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def load_adapters(
    path: str | os.PathLike[str],
    params: Any,
    *,
    rename: Callable[[str], str] | None = None,
    freeze_rest: bool = False,
) -> Any:
    """Puts the LoRA adapters that peft saved on a model's weights, quantized or float.

    Variants such as DoRA, and folders that hold more than adapters, are refused. It needs
    `jaxquant[files]`.

    Args:
      path: The folder with `adapter_config.json` and `adapter_model.safetensors`.
      params: The model's weights, with paths as for `save_adapters`.
      rename: Gives the name in transformers for a path, if they differ.
      freeze_rest: As for `add_adapters`.

    Returns:
      A tree as from `add_adapters`, with the folder's factors, ranks and `alpha`.

    Example:
      >>> params = {"up": {"kernel": jnp.ones((64, 8))}}
      >>> jq.save_adapters("lora", jq.add_adapters(params, 2, jax.random.key(0), alpha=16))
      >>> jq.load_adapters("lora", params)["up"]["kernel"].scale
      8.0
    """
    folder = check_path(path)
    with needs_extra("files", "`load_adapters`"):
        tensors, _ = open_tensors(folder / _TENSORS)
    config = read_json(folder / _CONFIG)
    _check_config(config)
    leaves = leaves_with_paths(params := read_whole(params))
    found = {
        own: (module, is_table)
        for own, x in leaves
        if is_base(x, may_be_float=True) and (module := _Module.at(own, rename))
        for is_table in (False, True)
        if set(module.tensors(is_table)) <= tensors.keys()
    }
    used = {name for module, is_table in found.values() for name in module.tensors(is_table)}
    # Beside the adapter of an embedding, peft stores its base.
    left = [name for name in tensors if name not in used and ".base_layer.weight" not in name]
    if left or not found:
        raise ValueError(
            f"These tensors of {str(folder)!r} are no factors for a weight of `params`: "
            f"{listed(left)}. If only the names differ, pass `rename`."
        )

    modules = [_Module.at(own, rename).name for own, _ in leaves]
    _check_head_is_untied([module.name for module, _ in found.values()], modules)
    conv1d = _conv1d_modules(leaves, rename, bool(config.get("fan_in_fan_out")))

    def filled(keys: Keys, w: Adapted) -> Adapted:
        if (own := path_of(keys)) not in found:
            return w
        _check_plain(own, w)
        module, is_table = found[own]
        a, b = (tensors[name].part() for name in module.tensors(is_table))
        alpha = _alpha(config, module.name)
        scale = alpha / (math.sqrt(len(a)) if config.get("use_rslora") else len(a))
        is_transposed = module.is_transposed(w, is_table, conv1d)
        down, up = (b.T, a.T) if is_transposed else (a, b)
        if (down.shape, up.shape) != (unboxed(w.down).shape, unboxed(w.up).shape):
            raise ValueError(
                f"The factors for {module.name!r} have the shapes {a.shape} and {b.shape}, which "
                f"do not fit the weight at {own!r} of shape {w.shape}."
            )
        factors = [jnp.asarray(factor, jnp.float32) for factor in (down, up)]
        return dataclasses.replace(jax.tree.unflatten(jax.tree.structure(w), factors), scale=scale)

    ranks = {own: tensors[m.tensors(is_table)[0]].shape[0] for own, (m, is_table) in found.items()}
    adapted = add_adapters(params, ranks, jax.random.key(0), freeze_rest=freeze_rest)
    return map_nodes(filled, adapted, is_adapted)


def _conv1d_modules(leaves: list[tuple[str, Any]], rename: Rename, is_stated: bool) -> set[str]:
    """peft has one flag for all modules, which it sets as the last one that it meets needs."""
    matrices = [(_Module.at(own, rename), x) for own, x in leaves if getattr(x, "ndim", 0) == 2]
    shapes = {module.name: x.shape for module, x in matrices if module.parameter == "weight"}
    stated = {name for name in shapes if is_stated and not is_head(f"{name}.weight")}
    return conv1d_modules(shapes) or stated


def _check_plain(path: str, w: Adapted) -> None:
    if w._tie is not None or w.ndim != 2:
        kind = "is tied to another" if w._tie is not None else f"has the shape {w.shape}"
        raise ValueError(
            f"peft's format has an adapter for each matrix, but the weight at {path!r} {kind}."
        )


def _check_head_is_untied(adapted: list[str], modules: list[str]) -> None:
    table = next(filter(_DECODER_TABLE.fullmatch, adapted), None)
    has_head = any(is_head(f"{name}.weight") for name in modules)
    if table and not has_head and any(map(_LAST_NORM.fullmatch, modules)):
        raise ValueError(
            f"{table!r} is also the model's output layer, to which peft does not apply its "
            f"adapter, though we would. Give it the rank None, or give `params` a copy of it as "
            f"'lm_head.weight'."
        )


def _check_config(config: dict[str, Any]) -> None:
    refused = {key: value for key, value in config.items() if value and _VARIANT.fullmatch(key)}
    if config.get("peft_type") != "LORA":
        refused["peft_type"] = config.get("peft_type")
    if config.get("init_lora_weights", True) not in _STARTS_THAT_KEEP_THE_BASE:
        refused["init_lora_weights"] = config["init_lora_weights"]
    if refused:
        raise ValueError(
            f"Only plain LoRA on an unchanged base can be read, but {_CONFIG} has {refused}. "
            f"Merge it with peft's `merge_and_unload`."
        )


def _with_exceptions(usual: str, exceptions: str, values: dict[str, Any]) -> dict[str, Any]:
    first = next(iter(values.values()))
    others = {f"^{re.escape(name)}": value for name, value in values.items() if value != first}
    return {usual: first, exceptions: others}


def _alpha(config: dict[str, Any], module: str) -> float:
    """As in peft, the first pattern that matches the end of the name wins, and 8 is the default."""
    patterns = (config.get("alpha_pattern") or {}).items()
    matching = (value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    return float(next(matching, config.get("lora_alpha", 8)))
