"""Writes a GGUF file, a tensor at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxquant._io.checkpoint import Entries, entry_for
from jaxquant._io.gguf.blocks import to_blocks
from jaxquant._io.gguf.choose import choose_type
from jaxquant._io.gguf.config import from_config, is_config
from jaxquant._io.gguf.header import MOST_AXES, SPLIT_KEYS, TensorInfo, alignment_of, header_bytes
from jaxquant._io.gguf.llama import Renaming, is_for_llama_cpp, needs_float32
from jaxquant._io.gguf.model import checked_renamings, has_names_of_transformers
from jaxquant._io.gguf.types import PLAIN_TYPES
from jaxquant._io.native.replace import replacing
from jaxquant._io.text import shown
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._types.names import VALUE_DTYPES
from jaxquant._types.qarray import QArray

_PLAIN_NUMBERS = {dtype: number for number, dtype in PLAIN_TYPES.items()}
_LONGEST_NAME = 63  # In bytes, for llama.cpp.


def write_gguf(path: Path, tensors: Entries, metadata: Mapping[str, Any]) -> None:
    tensors, metadata, renamings, is_renamed = check_gguf(tensors, metadata)
    shapes, is_model = {name: e.shape for name, e in tensors.items()}, is_for_llama_cpp(metadata)
    infos = {name: TensorInfo(new.name, shapes[name], 0, 0) for name, new in renamings.items()}
    alignment, length = alignment_of(metadata), len(header_bytes(metadata, infos.values()))
    with replacing(path) as file:
        # A tensor's type may depend on its values. So the header comes last, into room left for it.
        start = file.seek(length + -length % alignment)
        for name, renaming in renamings.items():
            tensor = tensors[name].read()
            if is_renamed:
                tensor = _as_weight(name, tensor)
            if is_model and needs_float32(renaming.name, shapes[name]):
                tensor = _widened(tensor)
            number, data = _encoded(name, tensor, renaming)
            infos[name] = infos[name]._replace(type=number, offset=file.tell() - start)
            file.write(data.data)
            file.write(bytes(-data.size % alignment))
        file.seek(0)
        file.write(header_bytes(metadata, infos.values()).ljust(start, b"\0"))


def check_gguf(
    tensors: Entries, metadata: Mapping[str, Any]
) -> tuple[Entries, Mapping[str, Any], dict[str, Renaming], bool]:
    """The file's tensors, keys and names, and whether those were transformers'."""
    promises = None
    if is_config(metadata):
        metadata, derived, promises = from_config(metadata)
        tensors = tensors | {name: entry_for(tensor) for name, tensor in derived.items()}
    metadata = {key: value for key, value in metadata.items() if key not in SPLIT_KEYS}
    shapes = {name: entry.shape for name, entry in tensors.items()}
    for name, shape in shapes.items():
        if len(shape) > MOST_AXES:
            raise ValueError(f"GGUF allows {MOST_AXES} axes, but {name!r} has the shape {shape}.")
    if is_renamed := promises is not None or has_names_of_transformers(shapes, metadata):
        renamings = checked_renamings(tensors, metadata, promises)
    else:
        renamings = {name: Renaming(name) for name in shapes}
    if is_for_llama_cpp(metadata):
        _check_llama_cpp_opens([new.name for new in renamings.values()], metadata)
    return tensors, metadata, renamings, is_renamed


def _check_llama_cpp_opens(names: list[str], metadata: Mapping[str, Any]) -> None:
    for name in names:
        if len(name.encode(errors="surrogateescape")) > _LONGEST_NAME:
            raise ValueError(
                f"llama.cpp takes names of up to {_LONGEST_NAME} bytes, but not {shown(name)}."
            )
    for key, value in metadata.items():
        first = value[0] if isinstance(value, list | tuple) and value else None
        if isinstance(first, list | tuple | np.ndarray):
            raise ValueError(f"llama.cpp takes no array of arrays, but {shown(key)} is one.")


def _as_weight(name: str, tensor: Any) -> Any:
    """llama.cpp multiplies neither plain integers nor float64."""
    if isinstance(tensor, QArray) or tensor.dtype in VALUE_DTYPES:
        return tensor
    if tensor.dtype == np.float64:
        return np.asarray(tensor, np.float32)
    raise ValueError(
        f"The tensor {name!r} is of {tensor.dtype}, but must be a QArray or of float32, float16 or "
        f"bfloat16."
    )


def _widened(tensor: Any) -> Any:
    """The same values in float32."""
    if isinstance(tensor, QArray):
        return np.asarray(dequantize(tensor, np.float32))
    return np.asarray(tensor, np.float32) if tensor.dtype in VALUE_DTYPES else tensor


def _encoded(name: str, tensor: Any, renaming: Renaming) -> tuple[int, np.ndarray]:
    """The tensor's type and its bytes."""
    if isinstance(tensor, QArray):
        kind, fields = choose_type(name, tensor)
        number, data = kind.number, to_blocks(fields, kind)
    elif tensor.dtype in _PLAIN_NUMBERS:
        number, data = _PLAIN_NUMBERS[tensor.dtype], np.ascontiguousarray(tensor)
    else:
        raise ValueError(
            f"GGUF cannot hold {name!r}, which is of {tensor.dtype}: its plain types are "
            f"{', '.join(map(str, _PLAIN_NUMBERS))}."
        )
    return number, renaming.reordered(data.reshape(-1).view(np.uint8))
