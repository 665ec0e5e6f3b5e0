"""Writes a GGUF file, a tensor at a time."""

from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxquant._arguments.arrays import from_torch
from jaxquant._checkpoints.checkpoint import Checkpoint
from jaxquant._checkpoints.gguf.blocks import to_blocks
from jaxquant._checkpoints.gguf.choose import choose_type
from jaxquant._checkpoints.gguf.config import from_config, is_config
from jaxquant._checkpoints.gguf.header import (
    MOST_AXES,
    SPLIT_KEYS,
    TensorInfo,
    alignment_of,
    header_bytes,
)
from jaxquant._checkpoints.gguf.llama import Renaming, renamings_for_gguf
from jaxquant._checkpoints.gguf.types import PLAIN_TYPES
from jaxquant._convert.dequantize import dequantize
from jaxquant._files.replace import replacing
from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray

_PLAIN_NUMBERS = {dtype: number for number, dtype in PLAIN_TYPES.items()}


def write_gguf(path: Path, tensors: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
    shapes = _shapes(tensors)
    if has_config := is_config(metadata):
        metadata, derived = from_config(metadata, shapes)
        tensors, shapes = ChainMap(derived, tensors), shapes | _shapes(derived)  # type: ignore[arg-type]
    metadata = {key: value for key, value in metadata.items() if key not in SPLIT_KEYS}
    renamings = renamings_for_gguf(shapes, metadata, required=has_config)
    infos = {name: TensorInfo(new.name, shapes[name], 0, 0) for name, new in renamings.items()}
    alignment, length = alignment_of(metadata), len(header_bytes(metadata, infos.values()))
    with replacing(path) as file:
        # A tensor's type may depend on its values. So the header comes last, into room left for it.
        start = file.seek(length + -length % alignment)
        for name, renaming in renamings.items():
            tensor = from_torch(tensors[name])
            if has_config and len(shapes[name]) == 1:
                tensor = _as_float32(tensor)
            number, data = _encoded(name, tensor, renaming)
            infos[name] = infos[name]._replace(type=number, offset=file.tell() - start)
            file.write(data.data)
            file.write(bytes(-data.size % alignment))
        file.seek(0)
        file.write(header_bytes(metadata, infos.values()).ljust(start, b"\0"))


def _shapes(tensors: Mapping[str, Any]) -> dict[str, Shape]:
    if isinstance(tensors, Checkpoint):
        shapes = {name: entry.shape for name, entry in tensors._entries.items()}
    else:
        shapes = {name: _shape(name, from_torch(tensor)) for name, tensor in tensors.items()}
    for name, shape in shapes.items():
        if len(shape) > MOST_AXES:
            raise ValueError(f"GGUF allows {MOST_AXES} axes, but {name!r} has the shape {shape}.")
    return shapes


def _shape(name: Any, tensor: Any) -> Shape:
    if not isinstance(name, str) or not isinstance(tensor, QArray | jax.Array | np.ndarray):
        raise TypeError(
            f"`tensors` must map strings to arrays and QArrays, but maps {name!r} to a "
            f"{type(tensor).__name__}."
        )
    return tensor.shape


def _as_float32(vector: Any) -> np.ndarray:
    """llama.cpp takes gains and biases in no other type."""
    return np.asarray(dequantize(vector) if isinstance(vector, QArray) else vector, np.float32)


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
