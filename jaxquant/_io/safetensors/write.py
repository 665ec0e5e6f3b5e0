"""Writes a folder in the format compressed-tensors: safetensors files, and config.json."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxquant._io.architectures import fused_groups, model_types
from jaxquant._io.checkpoint import Entries
from jaxquant._io.folders import INDEX, on_disk
from jaxquant._io.native.replace import is_read_only, replacing_in_folder
from jaxquant._io.safetensors.compress import compress
from jaxquant._io.safetensors.parts import DTYPE_CODES
from jaxquant._io.safetensors.read import shard_names
from jaxquant._io.safetensors.runtimes import settings_for, unloadable
from jaxquant._io.settings import SIDE_FILES, Settings, quantization_of, read_json
from jaxquant._io.text import report
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._types.qarray import QArray

# A shard is in memory twice while it is written.
SHARD_BYTES = 1 << 30
CONFIG, _WHOLE, _INDEX = "config.json", "model.safetensors", f"model{INDEX}"
_OLD_SETTINGS = ("quantization_config", "compression_config", "quantization")
_WEIGHTS = re.compile(r"model(-\d{5}(-of-\d{5})?)?\.safetensors(\.index\.json)?")

Tensors = dict[str, np.ndarray]


def write_compressed_tensors(folder: Path, tensors: Entries, metadata: dict[str, Any]) -> None:
    config = _Config(metadata)
    old = checkpoint_files(folder)
    check_replaceable(folder, old)
    if CONFIG in old:
        _check_config_may_go(folder, old, metadata)
    floats = _written_as_floats(tensors, config.model)
    with replacing_in_folder(folder, old) as draft:
        _write_shards(draft, _stored(tensors, floats, config))
        _write_json(draft / CONFIG, config.complete())
    report(
        {name: f"Written as the floats that they stand for, as {floats[name]}" for name in floats}
    )


def checkpoint_files(path: Path) -> set[str]:
    """The weights and settings that the folder holds. Loaders would mix them with new ones."""
    if not path.is_dir():
        return set()
    folder = on_disk(path)
    names = {CONFIG, *SIDE_FILES, *filter(_WEIGHTS.fullmatch, folder.names)}
    if _INDEX in folder.names:
        with contextlib.suppress(ValueError):
            names.update(n for n in shard_names(folder, _INDEX).values() if ".safetensors" in n)
    return {name for name in names if name in folder.names}


def check_replaceable(folder: Path, names: set[str]) -> None:
    for path in (folder / name for name in sorted(names)):
        if path.is_symlink():
            raise FileExistsError(
                f"{str(path)!r} is a link, as in the Hub's cache, which must keep what it has. "
                f"Remove the link, or write to another folder."
            )
        if path.is_dir():
            raise IsADirectoryError(f"{str(path)!r} is a folder, which would be lost.")
        if is_read_only(path):
            raise PermissionError(f"{str(path)!r} is read-only.")


def _check_config_may_go(path: Path, old: set[str], metadata: dict[str, Any]) -> None:
    keys = read_json(on_disk(path), CONFIG).values.keys() - {"dtype", *_OLD_SETTINGS}
    subject = f"The config.json of {str(path)!r} would be lost"
    if keys and "model_type" not in keys and not any(map(_WEIGHTS.fullmatch, old)):
        raise FileExistsError(f"{subject}, and is no model's. Write to another folder.")
    if keys and not metadata:
        raise FileExistsError(
            f"{subject}, as no config is given in its place. Pass one as `metadata`, or write to "
            f"another folder."
        )


def _written_as_floats(tensors: Entries, config: dict[str, Any]) -> dict[str, str]:
    """The `QArray`s that no runtime would load as such, each with the reason."""
    shapes = {name: entry.shape for name, entry in tensors.items()}
    schemes = {name: entry.scheme for name, entry in tensors.items() if entry.scheme}
    floats = unloadable(schemes, shapes, config)
    if model_types(config) and schemes and len(floats) == len(schemes):
        name, why = next(iter(floats.items()))
        raise ValueError(
            f"compressed-tensors cannot hold {name!r}, as {why}, nor any other QArray of `tensors`."
        )
    return floats


class _Config:
    """The model's config, and how each of the modules seen so far is quantized."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        self.model = _without_old_settings(metadata)
        try:
            json.dumps(self.model)
        except (TypeError, ValueError) as error:
            raise TypeError(f"`metadata` becomes config.json, so must be JSON: {error}.") from None
        old = quantization_of(Settings(metadata, "`metadata`"))
        # The weights stay rotated, so the model must still rotate their inputs.
        rotations = old.get("transform_config")
        self.kept = {"transform_config": rotations} if rotations else {}
        self.groups: dict[str, dict[str, Any]] = {}
        self.floats: dict[str, int] = {}  # With their numbers of axes.
        self.dtypes: set[str] = set()

    def add(self, module: str, format: str, arguments: dict[str, Any], dtype: np.dtype) -> None:
        group = {"format": format, "weights": {**arguments, "dynamic": False}}
        self.groups.setdefault(json.dumps(group), {**group, "targets": []})["targets"] += [module]
        self.dtypes.add(dtype.name)

    def complete(self) -> dict[str, Any]:
        if not self.groups and not self.kept:
            return self.model
        groups = list(self.groups.values())
        formats = {group["format"] for group in groups}
        matrices = (name for name, ndim in self.floats.items() if ndim == 2)
        ignored = {name.removesuffix(".weight") for name in matrices if name.endswith(".weight")}
        # A head that is tied to the embedding has no tensor.
        if not any("lm_head" in group["targets"] for group in groups):
            ignored.add("lm_head")
        settings = {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            **settings_for(groups, self.floats, self.model),
            "ignore": sorted(ignored),
            **self.kept,
        }
        lacks_dtype = len(self.dtypes) == 1 and not {"dtype", "torch_dtype"} & self.model.keys()
        dtype = {"dtype": min(self.dtypes)} if lacks_dtype else {}
        return {**self.model, **dtype, "quantization_config": settings}


def _without_old_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_old_settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _OLD_SETTINGS
    }


def _write_shards(folder: Path, weights: Iterator[Tensors]) -> None:
    """The parts of a weight stay together."""
    from safetensors.numpy import save

    places: dict[str, str] = {}
    shard: Tensors = {}
    number = size = total = 0

    def flush(file: str) -> None:
        (folder / file).write_bytes(save(shard, {"format": "pt"}))
        places.update(dict.fromkeys(shard, file))
        shard.clear()

    for parts in weights:
        more = sum(part.nbytes for part in parts.values())
        if shard and size + more > SHARD_BYTES:
            number, size = number + 1, 0
            flush(f"model-{number:05}.safetensors")
        shard.update(parts)
        size, total = size + more, total + more
    flush(f"model-{number + 1:05}.safetensors" if number else _WHOLE)
    if number:
        _write_json(folder / _INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def _stored(tensors: Entries, floats: Mapping[str, str], config: _Config) -> Iterator[Tensors]:
    fused = {name: group[0] for group in fused_groups(list(tensors)) for name in group}
    global_scales: dict[str, tuple[str, float]] = {}
    for name, entry in tensors.items():
        tensor = dequantize(entry.read()) if name in floats else entry.read()
        if not isinstance(tensor, QArray):
            if tensor.dtype not in DTYPE_CODES.values():
                raise TypeError(f"{name!r} holds {tensor.dtype}, which a safetensors file cannot.")
            config.floats[name] = tensor.ndim
            yield {name: np.asarray(tensor, order="C")}
            continue
        suffixed, format, arguments = compress(name, tensor)
        config.add(name.removesuffix(".weight"), format, arguments, tensor.dtype)
        if taken := [name + end for end in suffixed if end and name + end in tensors]:
            raise ValueError(f"{name!r} is stored as {taken[0]!r}, which `tensors` has too.")
        if name in fused and "_global_scale" in suffixed:
            own = name, suffixed["_global_scale"].item()
            _check_same_scale(global_scales.setdefault(fused[name], own), own)
        yield {name + end: np.asarray(part, order="C") for end, part in suffixed.items()}


def _check_same_scale(first: tuple[str, float], second: tuple[str, float]) -> None:
    if first[1] != second[1]:
        raise ValueError(
            f"vLLM joins {first[0]!r} and {second[0]!r} under one tensor scale, but theirs are "
            f"{first[1]:g} and {second[1]:g}. Quantize them as one matrix and slice its rows, or "
            f"use `convert_checkpoint`."
        )


def _write_json(path: Path, value: Any) -> None:
    path.write_bytes(f"{json.dumps(value, indent=2)}\n".encode())
