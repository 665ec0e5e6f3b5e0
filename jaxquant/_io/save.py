"""`save_checkpoint`: hands tensors to the writer of a format."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from jaxquant._arguments.arrays import as_given
from jaxquant._arguments.paths import listed
from jaxquant._extras import needs_extra
from jaxquant._io.checkpoint import Checkpoint, Entries, Entry, entry_for
from jaxquant._io.gguf.write import write_gguf
from jaxquant._io.native.container import check_path
from jaxquant._io.safetensors.write import write_compressed_tensors
from jaxquant._io.settings import Settings, quantization_of
from jaxquant._types.checks import check_choice
from jaxquant._types.model_schemes import activation_scheme
from jaxquant._types.qarray import QArray

GGUF, FOLDER = "gguf", "compressed-tensors"
# What a checkpoint has if it quantizes its activations.
_TENSORS = (".input_scale", ".input_zero_point", ".input_global_scale")
_SETTINGS = ("input_activations", "output_activations", "kv_cache_scheme", "activation_scheme")
_DYNAMIC_INT8 = {"type": "int", "num_bits": 8, "dynamic": True}


def save_checkpoint(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    *,
    format: str,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes a model for other tools to read. No weight is quantized again.

    A scheme that the format cannot hold is refused by name, and so are settings for activations,
    except "int8" in GGUF. A weight that the format's runtimes take only as floats is dequantized,
    with a warning. The checkpoint at `path` is replaced only once the new files are complete, and
    a folder's other files stay. It needs `jaxquant[checkpoints]`.

    Args:
      path: A file for GGUF, and a folder for compressed-tensors.
      tensors: `QArray`s and arrays by name, with matrices as (out, in). A `Checkpoint` will do.
      format: "gguf" or "compressed-tensors".
      metadata: For GGUF, its keys. For compressed-tensors, the model's config.json as a dict.
        By default, that of a `Checkpoint`.

    Example:
      >>> import os, tempfile
      >>> weights = {"up.weight": jq.quantize(jnp.ones((4, 64)), "mxfp4")}
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     jq.save_checkpoint(folder, weights, format="compressed-tensors")
      ...     sorted(os.listdir(folder))
      ['config.json', 'model.safetensors']
    """
    target = check_target("path", path)
    check_choice("format", format, (GGUF, FOLDER))
    entries, metadata = (
        entries_of(tensors),
        _by_name("metadata", {} if metadata is None else metadata),
    )
    # GGUF's keys are no config.
    if isinstance(tensors, Checkpoint) and (
        format == GGUF or "general.architecture" not in tensors.metadata
    ):
        metadata = metadata or tensors.metadata
    with needs_extra("checkpoints", "`save_checkpoint`"):
        write_entries(target, entries, format, dict(metadata))


def check_target(argument: str, path: Any) -> Path:
    target = check_path(path)
    # `Path` would make the working folder of an unset variable.
    if not os.fspath(path).strip():
        raise ValueError(f"`{argument}` is empty. It must name a file or a folder.")
    return target


def entries_of(tensors: Mapping[str, Any]) -> Entries:
    if isinstance(tensors, Checkpoint):
        return tensors._entries
    return {
        name: entry_for(x if isinstance(x, QArray) else as_given(f"tensors[{name!r}]", x))
        for name, x in _by_name("tensors", tensors).items()
    }


def write_entries(path: Path, entries: Entries, format: str, metadata: dict[str, Any]) -> None:
    def checked(name: str, entry: Entry) -> Entry:
        return entry._replace(open=lambda: _checked_weight(name, entry.open(), format))

    _check_activation_settings(entries, metadata, format)
    write = write_gguf if format == GGUF else write_compressed_tensors
    write(path, {name: checked(name, entry) for name, entry in entries.items()}, metadata)


def _by_name(argument: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"`{argument}` must be a dict, but is a {type(value).__name__}.")
    if others := [key for key in value if not isinstance(key, str)]:
        raise TypeError(f"The keys of `{argument}` must be strings, but one is {others[0]!r}.")
    return value


def _checked_weight(name: str, tensor: Any, format: str) -> Any:
    """An export holds only weights. llama.cpp itself rounds inputs to blocks of int8."""
    if isinstance(tensor, QArray) and tensor._input.rotated:
        raise ValueError(
            f"{name!r} has a rotation of its inputs, which an export would lose. Quantize the "
            f"model with `target=`, or store it with `jaxquant.save`."
        )
    if not isinstance(tensor, QArray) or (activations := tensor._input.activations) is None:
        return tensor
    is_static = tensor._input.low is not None
    is_int8 = activation_scheme(activations) == activation_scheme("int8")
    if format == "gguf" and is_int8 and not is_static:
        return tensor
    choice = ' or with "int8", as llama.cpp runs it' if format == "gguf" else ""
    raise ValueError(
        f"{name!r} has {'static ' * is_static}activations={activations!r}, which an export would "
        f"lose. Quantize the model without `activations`{choice}, or store it with `jaxquant.save`."
    )


def _check_activation_settings(
    names: Collection[str], metadata: Mapping[str, Any], format: str
) -> None:
    """Another tool's checkpoint keeps them in its config, and in tensors of their own."""
    settings = quantization_of(Settings(dict(metadata), "`metadata`"))
    groups = settings.section("config_groups")
    places = [settings, *map(groups.section, groups.values)]

    def is_lost(place: Settings, key: str) -> bool:
        may_stay = format == "gguf" and key == "input_activations"
        stays = may_stay and _DYNAMIC_INT8.items() <= place.section(key).values.items()
        return bool(place.get(key)) and not stays

    found = [key for key in _SETTINGS if any(is_lost(place, key) for place in places)]
    if found := found + [name for name in names if name.endswith(_TENSORS)]:
        raise ValueError(
            f"The model quantizes its activations, which an export would lose: {listed(found)}. "
            f"To export only its weights, call `save_checkpoint` without these."
        )
