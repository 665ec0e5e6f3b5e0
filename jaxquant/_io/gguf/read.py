"""Reads a GGUF file, or the parts of a split one."""

import math
import mmap
import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxquant._io.checkpoint import Entries, Entry, entry_for, refusing
from jaxquant._io.deferred import Deferred, Place, Version, computed, version_of
from jaxquant._io.gguf.blocks import from_blocks
from jaxquant._io.gguf.header import SPLIT_KEYS, Header, TensorInfo, alignment_of, parse_header
from jaxquant._io.gguf.llama import Renaming, check_architecture, is_for_llama_cpp, to_transformers
from jaxquant._io.gguf.types import BLOCK_TYPES, OTHER_TYPES, PLAIN_TYPES
from jaxquant._io.text import shown
from jaxquant._types.names import FLOAT32

_BLOCK_TYPES = {kind.number: kind for kind in BLOCK_TYPES}
_QUANTIZATION_VERSION = 2


class _File(NamedTuple):
    path: Path
    version: Version
    header: Header


def read_gguf(paths: list[Path], names: str | None) -> tuple[Entries, dict[str, Any]]:
    files = list(map(_open, paths))
    _check_parts(files)
    metadata = {k: v for k, v in files[0].header.metadata.items() if k not in SPLIT_KEYS}
    if names:
        check_architecture(metadata.get("general.architecture"))
    entries: dict[str, Entry] = {}
    for file in files:
        for info in file.header.tensors:
            size = _checked_size(file, info)
            renaming = to_transformers(*info[:2], metadata) if names else Renaming(info.name)
            if renaming.name in entries:
                raise ValueError(f"{str(file.path)!r} repeats the tensor {info.name!r}.")
            entries[renaming.name] = _entry(file, info, size, renaming)
        _check_offsets(file)
    _check_meaning(files, metadata)
    return entries, metadata


def _open(path: Path) -> _File:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        try:
            if not status.st_size:
                raise ValueError("It is empty.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _File(path, version_of(status), parse_header(data))
        except ValueError as error:
            raise ValueError(f"{str(path)!r} cannot be read as GGUF. {error}") from None


def _check_parts(files: list[_File]) -> None:
    tensors = sum(len(file.header.tensors) for file in files)
    for index, file in enumerate(files):
        found = index, len(files), tensors
        for key, value in zip(SPLIT_KEYS, found, strict=True):
            # Some tools leave a count of 0 in a file that they have merged.
            if not np.array_equal(declared := file.header.metadata.get(key, value), value) and (
                np.any(declared) or len(files) > 1
            ):
                raise ValueError(
                    f"{str(file.path)!r} has {key} = {declared}, where {value} was expected. The "
                    f"parts of one model must lie together, named as in 'a-00001-of-00002.gguf'."
                )


def _check_offsets(file: _File) -> None:
    """A gap is refused too, as by llama.cpp: it is all that shows of a wrong type or shape."""
    alignment, end, is_exact = alignment_of(file.header.metadata), 0, True
    tensors = [info for info in file.header.tensors if 0 not in info.shape]
    for info in sorted(tensors, key=lambda info: info.offset):
        if info.offset % alignment:
            why = f"that is no multiple of the alignment, {alignment}"
        elif info.offset < end or (info.offset > end and is_exact):
            why = f"the tensors before it end at {end:,}"
        else:
            # The size of an unknown type is only known to be more than 0.
            is_exact, end = _size_of(info) > 0, info.offset + max(_size_of(info), 1)
            end += -end % alignment
            continue
        raise ValueError(
            f"{str(file.path)!r} is damaged. Its tensor {info.name!r} has the offset "
            f"{info.offset:,}, but {why}."
        )


def _check_meaning(files: list[_File], metadata: dict[str, Any]) -> None:
    """Any key may be a model's own, so those are refused that are known to change the weights."""
    label, infos = repr(str(files[0].path)), [i for file in files for i in file.header.tensors]
    quantized = {info.name for info in infos if info.type in _BLOCK_TYPES}
    version = metadata.get("general.quantization_version", _QUANTIZATION_VERSION)
    if quantized and not np.array_equal(version, _QUANTIZATION_VERSION):
        raise ValueError(
            f"{label} has general.quantization_version = {shown(version)}, but only the blocks of "
            f"version {_QUANTIZATION_VERSION} can be read."
        )
    if not is_for_llama_cpp(metadata):
        return
    if rotations := [key for key in metadata if ".hadamard." in key]:
        raise ValueError(
            f"{label} has the key {rotations[0]!r}, so its weights are right only for inputs that "
            f"are rotated. Such a file cannot be read."
        )
    for name, shape, *_ in infos:
        # Gemma 4 has longer ones, which are the model's own parameters.
        is_factor = name.startswith("blk.") and name.endswith(".scale") and math.prod(shape) == 1
        if is_factor and (weight := f"{name.removesuffix('.scale')}.weight") in quantized:
            raise ValueError(
                f"{label} has the tensor {name!r}, by which llama.cpp multiplies {weight!r}. "
                f"Such a second scale cannot be read."
            )


def _entry(file: _File, info: TensorInfo, size: int, renaming: Renaming) -> Entry:
    name, shape, number, offset = info
    place = Place(file.path, file.version, file.header.size + offset)
    if kind := _BLOCK_TYPES.get(number):
        row_size = shape[-1] // kind.length * kind.size
        return entry_for(from_blocks(partial(_read_rows, place, row_size, renaming), shape, kind))
    if (dtype := PLAIN_TYPES.get(number)) is None:
        type_name = OTHER_TYPES[number].name if number in OTHER_TYPES else f"number {number}"
        refusal = refusing(
            f"The tensor {shown(name)} has the GGUF type {type_name}, but of the quantized types "
            f"only {', '.join(kind.name for kind in _BLOCK_TYPES.values())} can be read."
        )
        return Entry(shape, FLOAT32, None, size, refusal, type_name)
    stored = Deferred(shape, dtype, partial(place.read, shape, dtype))
    if renaming.rows is None:
        return entry_for(stored)
    return entry_for(computed(shape, dtype, lambda: renaming.reordered(stored.part())))


def _read_rows(place: Place, size: int, renaming: Renaming, rows: np.ndarray) -> np.ndarray:
    rows = rows if renaming.rows is None else renaming.rows[rows]
    first, stop = int(rows.min()), int(rows.max()) + 1
    data = place.read((stop, size), np.dtype(np.uint8), (slice(first, stop), slice(0, size)))
    return data if (np.diff(rows) == 1).all() else data[rows - first]


def _checked_size(file: _File, info: TensorInfo) -> int:
    size, available = _size_of(info), file.version.size
    if size and (end := file.header.size + info.offset + size) > available:
        raise ValueError(
            f"{str(file.path)!r} is truncated. Its tensor {info.name!r} ends at byte {end:,}, but "
            f"it has {available:,}."
        )
    # One axis of length 0, or an unknown type, would let the others be anything.
    if not size and math.prod(filter(None, info.shape)) > 2**20 + 8 * available:
        raise ValueError(f"The tensor {info.name!r} has the shape {info.shape}, but no such bytes.")
    return size


def _size_of(info: TensorInfo) -> int:
    """It is 0 for an unknown type."""
    if info.type in PLAIN_TYPES:
        return math.prod(info.shape) * PLAIN_TYPES[info.type].itemsize
    if not (kind := _BLOCK_TYPES.get(info.type) or OTHER_TYPES.get(info.type)):
        return 0
    if not info.shape or info.shape[-1] % kind.length:
        raise ValueError(
            f"The tensor {info.name!r} has the shape {info.shape}, but rows of {kind.name} are a "
            f"multiple of {kind.length} long."
        )
    return math.prod(info.shape) // kind.length * kind.size
