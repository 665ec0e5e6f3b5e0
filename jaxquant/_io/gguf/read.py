"""Reads a GGUF file, or the parts of a split one."""

import math
import mmap
import os
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxquant._io.checkpoint import Entries, Entry, entry_for, refusing
from jaxquant._io.deferred import Deferred, Place, Stored, Version, computed, version_of
from jaxquant._io.gguf.blocks import from_blocks
from jaxquant._io.gguf.header import SPLIT_KEYS, Header, TensorInfo, alignment_of, parse_header
from jaxquant._io.gguf.llama import Renaming, check_architecture, is_for_llama_cpp, to_transformers
from jaxquant._io.gguf.types import (
    BLOCK_TYPES,
    F8_E4M3,
    NVFP4,
    OTHER_TYPES,
    PLAIN_TYPES,
    READ_ONLY_TYPES,
)
from jaxquant._io.text import shown
from jaxquant._io.weights import qarray
from jaxquant._types.names import FLOAT32
from jaxquant._types.scheme import Scheme

_BLOCK_TYPES = {kind.number: kind for kind in (*BLOCK_TYPES, *READ_ONLY_TYPES)}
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
    places: dict[str, tuple[TensorInfo, Place]] = {}
    for file in files:
        for info in file.header.tensors:
            _check_size(file, info)
            if info.name in places:
                raise ValueError(f"{str(file.path)!r} repeats the tensor {info.name!r}.")
            places[info.name] = info, Place(file.path, file.version, file.header.size + info.offset)
        _check_offsets(file)
    scaled = [info for info, _ in places.values() if info.type in (NVFP4, F8_E4M3)]
    factors = {info.name: _take_factor(info, places) for info in scaled}
    _check_meaning(repr(str(paths[0])), [info for info, _ in places.values()], metadata)
    entries = {}
    for name, (info, place) in places.items():
        renaming = to_transformers(name, info.shape, metadata) if names else Renaming(name)
        entries[renaming.name] = _entry(info, place, renaming, factors.get(name))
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


def _check_meaning(label: str, infos: list[TensorInfo], metadata: dict[str, Any]) -> None:
    """Any key may be a model's own, so those are refused that are known to change the weights."""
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
        is_factor = re.fullmatch(r"(blk\..*|output)\.scale", name) and math.prod(shape) == 1
        if is_factor and (weight := f"{name.removesuffix('.scale')}.weight") in quantized:
            raise ValueError(
                f"{label} has the tensor {name!r}, by which llama.cpp multiplies {weight!r}. "
                f"Such a second scale cannot be read."
            )


def _take_factor(weight: TensorInfo, places: dict[str, tuple[TensorInfo, Place]]) -> Deferred:
    """Removes the tensor by which llama.cpp multiplies `weight`: one float, or one an expert."""
    ones = (1,) * len(weight.shape)
    if (name := f"{weight.name.removesuffix('.weight')}.scale") not in places:
        return computed(ones, FLOAT32, lambda: np.ones(1, FLOAT32))
    info, place = places.pop(name)
    shape = ones if math.prod(info.shape) == 1 else (*weight.shape[:-2], *ones[-2:])
    if PLAIN_TYPES.get(info.type, object) != FLOAT32 or math.prod(info.shape) != math.prod(shape):
        raise ValueError(
            f"The tensor {name!r} must be one float32 for each matrix of {weight.name!r}, but has "
            f"the type number {info.type} and the shape {info.shape}."
        )
    return place.tensor(shape, FLOAT32)


def _entry(info: TensorInfo, place: Place, renaming: Renaming, factor: Deferred | None) -> Entry:
    name, shape, number, _ = info

    def plain(dtype: Any) -> Deferred:
        stored = place.tensor(shape, dtype)
        if renaming.rows is None:
            return stored
        return computed(shape, dtype, lambda: renaming.reordered(stored.part()))

    if kind := _BLOCK_TYPES.get(number):
        rows = place.tensor((math.prod(shape[:-1]), shape[-1] // kind.length * kind.size), np.uint8)
        return entry_for(from_blocks(partial(_read_rows, rows, renaming), shape, kind, factor))
    if number == F8_E4M3:
        scheme = Scheme("float8_e4m3fn", axis=tuple(range(len(shape) - 2)))
        return entry_for(qarray(scheme, shape, FLOAT32, plain(np.uint8), factor))
    if number not in PLAIN_TYPES:
        type_name = OTHER_TYPES[number].name if number in OTHER_TYPES else f"number {number}"
        refusal = refusing(
            f"The tensor {shown(name)} has the GGUF type {type_name}, but of the quantized types "
            f"only F8_E4M3, {', '.join(kind.name for kind in _BLOCK_TYPES.values())} can be read."
        )
        return Entry(shape, FLOAT32, None, _size_of(info), refusal, type_name)
    return entry_for(plain(PLAIN_TYPES[number]))


def _read_rows(stored: Stored, renaming: Renaming, rows: np.ndarray) -> np.ndarray:
    rows = rows if renaming.rows is None else renaming.rows[rows]
    first, stop = int(rows.min()), int(rows.max()) + 1
    data = stored.part((slice(first, stop),))
    return data if (np.diff(rows) == 1).all() else data[rows - first]


def _check_size(file: _File, info: TensorInfo) -> None:
    size, available = _size_of(info), file.version.size
    if size and (end := file.header.size + info.offset + size) > available:
        raise ValueError(
            f"{str(file.path)!r} is truncated. Its tensor {info.name!r} ends at byte {end:,}, but "
            f"it has {available:,}."
        )
    # One axis of length 0, or an unknown type, would let the others be anything.
    if not size and math.prod(filter(None, info.shape)) > 2**20 + 8 * available:
        raise ValueError(f"The tensor {info.name!r} has the shape {info.shape}, but no such bytes.")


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
