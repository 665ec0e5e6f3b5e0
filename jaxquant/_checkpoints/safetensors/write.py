"""Writes a folder in the format compressed-tensors: safetensors files, and config.json."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxquant._arguments.arrays import as_given
from jaxquant._arguments.paths import listed
from jaxquant._checkpoints.folders import INDEX, on_disk
from jaxquant._checkpoints.safetensors.compress import compress
from jaxquant._checkpoints.safetensors.compressed_tensors import is_embedding
from jaxquant._checkpoints.safetensors.config import Settings, quantization_of, read_json
from jaxquant._checkpoints.safetensors.container import DTYPE_CODES
from jaxquant._checkpoints.safetensors.read import shard_names
from jaxquant._convert.dequantize import dequantize
from jaxquant._files.replace import replacing
from jaxquant._types.qarray import QArray
from jaxquant._types.suspect import warn
from jaxquant._types.with_activations import QArrayWithActivations

# A shard is in memory twice while it is written.
SHARD_BYTES = 1 << 30
_WHOLE, _INDEX = "model.safetensors", f"model{INDEX}"
_OLD_SETTINGS = ("quantization_config", "compression_config", "quantization")
_OF_ACTIVATIONS = (".input_scale", ".input_zero_point", ".input_global_scale")
_WRITTEN = re.compile(r"config\.json|model(-\d{5})?\.safetensors(\.index\.json)?")
# In these models such modules are no linear layers, and their weights are (in, out).
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_MODULES = (".c_attn", ".q_attn", ".c_proj", ".c_fc")

Tensors = dict[str, np.ndarray]


def write_compressed_tensors(
    folder: Path, tensors: Mapping[str, Any], metadata: dict[str, Any]
) -> None:
    config = _Config(metadata)
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(
            f"`path` is the file {str(folder)!r}, but compressed-tensors needs a folder."
        )
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    _check_loses_nothing(folder, metadata)
    old = _weight_files(folder)
    try:
        # No file takes its place until all are written.
        with contextlib.ExitStack() as drafts:
            new = set()
            for name, content in _files(tensors, config):
                file = drafts.enter_context(replacing(folder / name))
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
                new.add(name)
                del content
    except BaseException:
        if is_new:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise
    # Loaders would prefer them to the new files, or mix the two.
    for name in old - new:
        (folder / name).unlink()


def _check_loses_nothing(path: Path, metadata: dict[str, Any]) -> None:
    folder = on_disk(path)
    for name in sorted(filter(_WRITTEN.fullmatch, folder.names)):
        if (path / name).is_symlink():
            raise FileExistsError(
                f"{str(path / name)!r} is a link, as in the Hub's cache, and the file that it "
                f"leads to would be lost. Remove the link, or write to another folder."
            )
    has_no_config = not metadata and "config.json" in folder.names
    if has_no_config and read_json(folder, "config.json").values.keys() - {"dtype", *_OLD_SETTINGS}:
        raise FileExistsError(
            f"The config.json of {str(path)!r} would be lost, as no config is given in its place. "
            f"Pass one as `metadata`, or write to another folder."
        )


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
        self.of_activations = _settings_of_activations(old)
        self.groups: dict[str, dict[str, Any]] = {}
        # A head that is tied to the embedding has no tensor.
        self.plain = {"lm_head"}
        self.dtypes: set[str] = set()

    def add(self, module: str, format: str, arguments: dict[str, Any], dtype: np.dtype) -> None:
        if self.model.get("model_type") in _CONV1D_MODELS and module.endswith(_CONV1D_MODULES):
            raise ValueError(
                f"compressed-tensors cannot hold {module!r}, a Conv1D of "
                f"{self.model['model_type']}: it quantizes only linear layers, and transformers "
                f"would give this one random weights."
            )
        group = {"format": format, "weights": {**arguments, "dynamic": False}}
        self.groups.setdefault(json.dumps(group), {**group, "targets": []})["targets"] += [module]
        self.plain.discard(module)
        self.dtypes.add(dtype.name)

    def complete(self) -> dict[str, Any]:
        if not self.groups and not self.kept:
            return self.model
        formats = {group["format"] for group in self.groups.values()}
        settings = {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{i}": group for i, group in enumerate(self.groups.values())},
            "ignore": sorted(self.plain),
            **self.kept,
        }
        lacks_dtype = len(self.dtypes) == 1 and not {"dtype", "torch_dtype"} & self.model.keys()
        dtype = {"dtype": min(self.dtypes)} if lacks_dtype else {}
        return {**self.model, **dtype, "quantization_config": settings}


def _settings_of_activations(settings: Settings) -> list[str]:
    groups = settings.section("config_groups")
    places = [settings, *map(groups.section, groups.values)]
    keys = "input_activations", "output_activations", "kv_cache_scheme", "activation_scheme"
    return [key for key in keys if any(place.get(key) for place in places)]


def _without_old_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_old_settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _OLD_SETTINGS
    }


def _files(tensors: Mapping[str, Any], config: _Config) -> Iterator[tuple[str, bytes]]:
    from safetensors.numpy import save

    places: dict[str, str] = {}
    total = 0
    for number, (shard, is_last) in enumerate(_shards(_stored(tensors, config)), 1):
        file = _WHOLE if number == 1 and is_last else f"model-{number:05}.safetensors"
        places |= dict.fromkeys(shard, file)
        total += sum(tensor.nbytes for tensor in shard.values())
        yield file, save(shard, {"format": "pt"})
    if file != _WHOLE:
        yield _INDEX, _as_json({"metadata": {"total_size": total}, "weight_map": places})
    yield "config.json", _as_json(config.complete())


def _shards(weights: Iterator[Tensors]) -> Iterator[tuple[Tensors, bool]]:
    """Each shard, and whether it is the last. The parts of a weight stay together."""
    shard: Tensors = {}
    size = 0
    for parts in weights:
        more = sum(part.nbytes for part in parts.values())
        if shard and size + more > SHARD_BYTES:
            yield shard, False
            shard.clear()
            size = 0
        shard |= parts
        size += more
    yield shard, True


def _stored(tensors: Mapping[str, Any], config: _Config) -> Iterator[Tensors]:
    left_out = list(config.of_activations)
    for name in tensors:
        tensor, module = tensors[name], name.removesuffix(".weight")
        if isinstance(tensor, QArray) and is_embedding(module):
            warn(
                f"{name!r} is written as the floats that it stands for, since transformers cannot "
                f"load an embedding that is packed, nor tie a head to one that is quantized."
            )
            tensor = dequantize(tensor)
        if name.endswith(_OF_ACTIVATIONS) or isinstance(tensor, QArrayWithActivations):
            left_out.append(name)
        if isinstance(tensor, QArray):
            suffixed, format, arguments = compress(name, tensor)
            config.add(module, format, arguments, tensor.dtype)
            if taken := [name + end for end in suffixed if end and name + end in tensors]:
                raise ValueError(f"{name!r} is stored as {taken[0]!r}, which `tensors` has too.")
            yield {name + end: np.asarray(part, order="C") for end, part in suffixed.items()}
        elif not name.endswith(_OF_ACTIVATIONS):
            array = _plain(name, tensor)
            if array.ndim == 2 and module != name:
                config.plain.add(module)
            yield {name: array}
    if left_out:
        warn(f"Only weights are written, not the quantization of activations: {listed(left_out)}.")


def _plain(name: str, tensor: Any) -> np.ndarray:
    array = np.asarray(as_given(f"tensors[{name!r}]", tensor), order="C")
    if array.dtype not in DTYPE_CODES.values():
        raise TypeError(f"{name!r} holds {array.dtype}, which a safetensors file cannot.")
    return array


def _as_json(value: Any) -> bytes:
    return f"{json.dumps(value, indent=2)}\n".encode()


def _weight_files(path: Path) -> set[str]:
    """Those of the checkpoint that the folder holds now."""
    folder, names = on_disk(path), {_WHOLE, _INDEX}
    if _INDEX in folder.names:
        with contextlib.suppress(ValueError):
            names.update(shard_names(folder, _INDEX).values())
    return {name for name in names if name in folder.names and ".safetensors" in name}
