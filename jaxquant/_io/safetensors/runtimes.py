"""What transformers and vLLM can take of a model in compressed-tensors.

transformers has two ways to load one. By default it packs the modules that the config names. That
fails wherever it renames a module, or reads a module's weight itself, as a great many models do.
With `dequantize` in the config it goes by the tensors alone, and so suits every model, but then
knows only one scheme. Either way it computes with floats.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxquant._io.architectures import (
    input_axis,
    is_head,
    is_router,
    is_table,
    is_tied,
    model_types,
)
from jaxquant._io.safetensors.compress import layout_of
from jaxquant._io.text import shown
from jaxquant._types.formats import IntFormat
from jaxquant._types.groups import Shape
from jaxquant._types.scheme import E8M0, Scheme, named_axes

# Their modules have the names of their tensors, and are only ever called. So schemes can be mixed.
PLAIN_DECODERS = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"),
    *("phi3", "granite", "olmo2", "smollm3"),
)
# These three tables follow conversion_mapping.py of transformers 5.27, and the first two go by how
# a model's type starts. With any quantization config, it fails to build these models' conversions.
_FLOAT_MODELS = (
    *("dinov2", "gradium_phonon_tts", "hrm_text", "inkling_mm", "molmo2", "molmo3"),
    *("nemo_speechlm", "qianfan_ocr", "sapiens2", "tipsv2", "unlimited_ocr"),
)
# It cuts, joins or transposes these modules' weights, which it can do only with floats.
_RESHAPED = {
    **dict.fromkeys(["bailing_hybrid", "glm5_next", "kimi_linear", "olmo_hybrid"], "[qkv]_conv1d"),
    **dict.fromkeys(["jina_embeddings_v3", "nomic_bert"], "Wqkv"),
    **dict.fromkeys(["param2moe", "sarvam_moe"], "query_key_value"),
    "ernie4_5_vl_moe": "gate",
    "gte": "qkv_proj|up_gate_proj",
    "inkling2": "lm_head",
    "kimi_k25": "wqkv",
    "lara_mini": "in_proj",
    "minimax_m3_vl": "gate_proj|up_proj",
    "mistral_large4": "wq|wk",
    "ovis2_5": "vte",
    "qwen4_exp": r"shard_\d+",
    "radio": "qkv",
    "step3p7": r"moe\.(gate|up)_proj",
}
# It renames these but not their scales, or takes a module's name for that of its tensor.
_RENAMED = re.compile(r"^head\.weight$|projector\.layers\.weight$|weight\.")
_EXPERT = re.compile(r"\.experts\.\d+\.")
# transformers hands whatever it stacks or reshapes to the experts' scheme. All but 8-bit floats
# drop a tensor that is not quantized. So where there is one, the experts get a group without any.
_PASS_THROUGH = {
    "format": "float-quantized",
    "weights": {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor"},
    "targets": ["re:no_experts$"],
}


def unloadable(
    schemes: Mapping[str, Scheme], shapes: Mapping[str, Shape], config: Mapping[str, Any]
) -> dict[str, str]:
    """Those of `schemes` that must be written as floats, each with the reason."""
    types, has_tied_head = model_types(config), bool(config) and is_tied(config, shapes)
    if why := _why_only_floats(shapes, types):
        return dict.fromkeys(schemes, why)
    reshaped, holders = _reshaped(shapes, types), _holders_of_more(shapes)
    reasons = {}
    for name in schemes:
        if is_table(name) or (is_head(name) and has_tied_head):
            reasons[name] = "compressed-tensors' runtimes want embeddings and tied heads as floats"
        elif name.removesuffix(".weight") in holders or (
            types and (input_axis(name, shapes[name], types) != -1 or is_router(name))
        ):
            reasons[name] = "compressed-tensors' runtimes quantize only plain linear layers"
        elif name in reshaped or (types and _RENAMED.search(name)):
            reasons[name] = "transformers renames or reshapes these as it loads them"
    if not types:
        return reasons

    layouts = {
        name: layout_of(scheme, shapes[name])
        for name, scheme in schemes.items()
        if name not in reasons
    }
    experts = [name for name in shapes if _EXPERT.search(name) and name.endswith(".weight")]
    are_alike = len({layouts.get(name) for name in experts}) == 1 and experts[0] in layouts
    if reshaped or not (are_alike and _suits_experts(schemes[experts[0]])):
        why = "transformers cannot stack these experts unless they are floats"
        reasons |= {name: why for name in experts if layouts.pop(name, None)}
    if layouts and not can_mix(config):
        sizes: Counter[str] = Counter()
        for name, layout in layouts.items():
            sizes[layout] += math.prod(shapes[name])
        [(commonest, _)] = sizes.most_common(1)
        why = "transformers takes only one scheme for this model, and these have another"
        reasons |= {name: why for name, layout in layouts.items() if layout != commonest}
    return reasons


def can_mix(config: Mapping[str, Any]) -> bool:
    return not model_types(config) or config.get("model_type") in PLAIN_DECODERS


def settings_for(
    groups: list[dict[str, Any]], floats: Collection[str], config: Mapping[str, Any]
) -> dict[str, Any]:
    """The settings that lead transformers to the weights. `floats` names all other tensors."""
    types, settings = model_types(config), {}
    if len(groups) > 1 and not can_mix(config):
        first, second = (group["targets"][0] for group in groups[:2])
        raise ValueError(
            f"transformers takes only one scheme for this model, but {first!r} and {second!r} "
            f"differ in their scales or zero points."
        )
    if types and len(groups) > 1:
        groups = [group | {"targets": _patterns(group["targets"])} for group in groups]
    elif types and groups:
        settings["dequantize"] = True
        experts = [name for name in floats if _EXPERT.search(name) and name.endswith(".weight")]
        if experts or _reshaped(floats, types):
            groups = [*groups, _PASS_THROUGH]
    return {"config_groups": {f"group_{i}": group for i, group in enumerate(groups)}, **settings}


def _why_only_floats(names: Collection[str], types: Collection[str]) -> str | None:
    if found := sorted(kind for kind in types if kind.startswith(_FLOAT_MODELS)):
        return f"transformers cannot load a quantized {shown(found[0])}"
    if "llama4_text" in types and any(name.endswith(".experts.down_proj") for name in names):
        return "transformers cannot load a quantized 'llama4' whose experts are stacked"
    return None


def _holders_of_more(names: Collection[str]) -> set[str]:
    """The modules with more in them than a weight and a bias."""
    holders: set[str] = set()
    for name in names:
        *path, leaf = name.split(".")
        is_usual = leaf.startswith("weight") or leaf.endswith("bias")
        holders.update(".".join(path[: i + 1]) for i in range(len(path) - is_usual))
    return holders


def _reshaped(names: Collection[str], types: Collection[str]) -> set[str]:
    own = [kinds for start, kinds in _RESHAPED.items() if any(t.startswith(start) for t in types)]
    pattern = re.compile(rf"(^|\.)({'|'.join(own)})\.weight$")
    return set(filter(pattern.search, names)) if own else set()


def _suits_experts(scheme: Scheme) -> bool:
    """For experts, transformers reads no zero point and no tensor scale, and fp8 only by rows."""
    format, scale_dtype = scheme._code_format, np.dtype(scheme.scale_dtype)
    if isinstance(format, IntFormat):
        return format.signed and scheme.symmetric
    return scale_dtype == E8M0 if format.bits == 4 else -1 not in named_axes(scheme, 2)


def _patterns(modules: list[str]) -> list[str]:
    """A model is loaded with or without its head, and so its modules with or without "model."."""
    layers, others = defaultdict(list), []
    for module in (module.removeprefix("model.") for module in modules):
        if found := re.fullmatch(r"layers\.(\d+)\.(.*)", module):
            layers[found[2]].append(found[1])
        else:
            others.append(re.escape(module))
    in_layers = (rf"layers\.({'|'.join(own)})\.{re.escape(kind)}" for kind, own in layers.items())
    return [rf"re:(model\.)?{pattern}$" for pattern in (*in_layers, *others)]
