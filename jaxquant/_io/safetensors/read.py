"""Gathers a model's shards, and hands their tensors to the reader that its config names."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from jaxquant._arguments.paths import listed
from jaxquant._io.checkpoint import Entry, entry_for
from jaxquant._io.folders import INDEX, Folder
from jaxquant._io.safetensors.bitsandbytes import STATE, read_bitsandbytes
from jaxquant._io.safetensors.compressed_tensors import is_our_export, read_compressed_tensors
from jaxquant._io.safetensors.floats import read_fp8, read_modelopt, read_mxfp4
from jaxquant._io.safetensors.gptq import read_auto_round, read_awq, read_gptq
from jaxquant._io.safetensors.mlx import read_mlx
from jaxquant._io.safetensors.parts import FP8, Parts, Weights, open_tensors
from jaxquant._io.settings import HARMLESS_TENSORS, Config, read_config, read_json
from jaxquant._io.text import shown

READERS: dict[str, Callable[[Parts, Config], Weights]] = {
    "auto-round": read_auto_round,
    "awq": read_awq,
    "bitsandbytes": read_bitsandbytes,
    "compressed-tensors": read_compressed_tensors,
    "fbgemm_fp8": read_fp8,
    "fp8": read_fp8,
    "gptq": read_gptq,
    "mlx": read_mlx,
    "modelopt": read_modelopt,
    "mxfp4": read_mxfp4,
}
LONGEST_NAME = 1000
_PARTS_OF_WEIGHTS = (
    *(".qweight", ".qzeros", ".weight_packed", ".weight_scale", "_scale_inv"),
    *(".weight_global_scale", ".global_scale", ".weight.absmax", ".SCB"),
)


def read_safetensors(folder: Folder, files: list[str]) -> tuple[dict[str, Entry], dict[str, Any]]:
    """`files` are an index, or the shards themselves."""
    config = read_config(folder)
    settings = config.quantization
    # Before any shard is downloaded.
    method = settings.choice("quant_method", READERS) if settings.get("quant_method") else None
    parts = _gathered(folder, files)
    method = method or _evident_method(parts)
    weights = dict(READERS[method](parts, config)) if method else {}
    if twice := [name for name in weights if name in parts]:
        raise ValueError(f"The checkpoint holds {listed(twice)} both quantized and not.")
    if method == "compressed-tensors" and is_our_export(settings):
        # Its other tensors are those that the user gave.
        strays = leftover_parts(parts)
    else:
        strays = strays_in(parts, weights, method is not None)
    if stray := next(strays, None):
        cause = (
            f"{method} has no use for it. Is a shard missing, or the config another model's?"
            if method
            else "no `quant_method` in a config.json beside it says how to read it."
        )
        raise ValueError(
            f"The tensor {stray!r} of {folder.label!r} is part of a quantized weight, but {cause}"
        )
    if not method and settings.given():
        raise settings.refusal("quant_method", "only it could say what the other settings mean")
    tensors: dict[str, Any] = {**parts, **weights}
    return {name: entry_for(tensors[name]) for name in sorted(tensors)}, config.model


def shard_names(folder: Folder, index: str) -> dict[str, str]:
    """The shard in which the index puts each tensor."""
    settings = read_json(folder, index)
    shards = settings.section("weight_map").values
    if not shards or not all(isinstance(shard, str) for shard in shards.values()):
        raise ValueError(f"{index!r} of {folder.label!r} has no `weight_map` from names to files.")
    return shards


def _gathered(folder: Folder, files: list[str]) -> Parts:
    places, why = {}, "which its other shards call for"
    if files[0].endswith(INDEX):
        places, why = shard_names(folder, files[0]), f"which {files[0]!r} names"
        files = sorted(set(places.values()))
    folder.check_has(files, why)
    parts = Parts()
    for file in files:
        tensors, metadata = open_tensors(folder.fetch(file))
        if "jaxquant" in metadata:
            raise ValueError(f"`jaxquant.save` wrote {file!r}. Read it with `jaxquant.load`.")
        for name, tensor in tensors.items():
            if len(name) > LONGEST_NAME:
                raise ValueError(
                    f"{file!r} has the tensor {shown(name)}, but a name may have only "
                    f"{LONGEST_NAME:,} characters."
                )
            if name in parts and name not in places:
                raise ValueError(f"Two shards of {folder.label!r} hold the tensor {name!r}.")
            if places.get(name, file) == file:
                parts[name] = tensor
    if lost := [name for name in places if name not in parts]:
        raise ValueError(
            f"{places[lost[0]]!r} of {folder.label!r} lacks {lost[0]!r}, which its index names."
        )
    return parts


def _evident_method(parts: Parts) -> str | None:
    """Two formats need no config, and are often published without one."""
    if any(STATE in name for name in parts):
        return "bitsandbytes"
    pairs = (f"{name}{joint}scales" for joint in "_." for name in parts.stems(f"{joint}blocks"))
    return "mxfp4" if any(name in parts for name in pairs) else None


def leftover_parts(parts: Parts) -> Iterator[str]:
    """Those whose names or types show that they are part of a quantized weight."""
    yield from (name for name in parts if name.endswith(_PARTS_OF_WEIGHTS))
    yield from parts.weights_of("uint32")


def strays_in(parts: Parts, quantized: Collection[str], has_method: bool) -> Iterator[str]:
    """`quantized` are the names of the weights that were read, and `parts` what is left."""
    yield from leftover_parts(parts)
    # A model may hold plain bytes or 8-bit floats. They are codes if anything lies beside them.
    codes = parts.weights_of("int8", "uint8", *FP8)
    if has_method:
        yield from codes
    weights = {*quantized, *codes}
    modules = {name.removesuffix(".weight") for name in weights}
    for name in parts if weights else ():
        is_harmless = name in weights or name.endswith(("bias", *HARMLESS_TENSORS))
        if not is_harmless and _belongs_to(name, modules, weights):
            yield name


def _belongs_to(name: str, modules: set[str], weights: set[str]) -> bool:
    """Whether it lies within such a module, or is named as in `experts.down_proj_scale`."""
    return any(
        name[:end] in (modules if joint == "." else weights)
        for end, joint in enumerate(name)
        if joint in "._"
    )
