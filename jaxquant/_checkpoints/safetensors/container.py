"""The tensors of a safetensors file, as places in it.

The package checks the header. It cannot give NumPy 8-bit floats, so the bytes are read here.
"""

import dataclasses
import json
import math
import os
from io import BufferedReader
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from jaxquant._checkpoints.deferred import Deferred, Window, allocate
from jaxquant._files.stream import TENSOR_DTYPES, bytes_of
from jaxquant._types.groups import Shape
from jaxquant._types.names import DTYPES

DTYPE_CODES = {
    **{code: DTYPES[name] for name, code in TENSOR_DTYPES.items()},
    "C64": np.dtype("complex64"),
    "F8_E4M3": DTYPES["float8_e4m3fn"],
    "F8_E4M3FNUZ": DTYPES["float8_e4m3fnuz"],
    "F8_E5M2": DTYPES["float8_e5m2"],
    "F8_E5M2FNUZ": DTYPES["float8_e5m2fnuz"],
    "F8_E8M0": DTYPES["float8_e8m0fnu"],
}
# Rows shorter than this are read whole and then cut, which beats a call for each.
_SHORT_ROW_BYTES = 1 << 16
_PIECE_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a tensor starts. No file stays open, as a model may have hundreds."""

    path: Path
    version: tuple[int, int]
    offset: int

    def read(self, shape: Shape, dtype: np.dtype, window: Window) -> np.ndarray:
        result = allocate(tuple(span.stop - span.start for span in window), dtype)
        with self.path.open("rb") as file:
            if result.size:
                _read_window(file, self.offset, shape or (1,), window or (slice(0, 1),), result)
            if _version(file) != self.version:
                raise OSError(f"{str(self.path)!r} has changed since `load_checkpoint` opened it.")
        return result


@dataclasses.dataclass(frozen=True)
class Stored(Deferred):
    """A tensor as it lies in its file."""

    place: Place

    def viewed(self, dtype: DTypeLike, shape: Shape | None = None) -> "Stored":
        """The same bytes, by default with only the last axis changed."""
        dtype = np.dtype(dtype)
        if shape is None:
            shape = (*self.shape[:-1], self.shape[-1] * self.dtype.itemsize // dtype.itemsize)
        assert math.prod(shape) * dtype.itemsize == math.prod(self.shape) * self.dtype.itemsize
        return _stored(self.place, shape, dtype)


def open_tensors(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The file's tensors, none of which is read yet, and its metadata."""
    from safetensors import SafetensorError, safe_open

    with path.open("rb") as file:
        try:
            # It refuses a tensor whose shape disagrees with its bytes, or which overruns the file.
            with safe_open(path, framework="numpy"):
                length = int.from_bytes(file.read(8), "little")
        except SafetensorError as error:
            is_pointer = file.read(24) == b"version https://git-lfs."
            cause = "is a Git LFS pointer" if is_pointer else "is truncated"
            raise ValueError(f"{str(path)!r} {cause}, or is no safetensors file: {error}") from None
        header, version = json.loads(file.read(length)), _version(file)
    metadata = header.pop("__metadata__", None) or {}
    tensors = {}
    for name, record in header.items():
        if record["dtype"] not in DTYPE_CODES:
            raise ValueError(
                f"The tensor {name!r} of {str(path)!r} has the type {record['dtype']}, but only "
                f"{', '.join(DTYPE_CODES)} can be read."
            )
        place = Place(path, version, 8 + length + record["data_offsets"][0])
        tensors[name] = _stored(place, tuple(record["shape"]), DTYPE_CODES[record["dtype"]])
    return tensors, metadata


def _stored(place: Place, shape: Shape, dtype: np.dtype) -> Stored:
    return Stored(shape, dtype, lambda window: place.read(shape, dtype, window), place)


def _version(file: BufferedReader) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _read_window(
    file: BufferedReader, offset: int, shape: Shape, window: Window, result: np.ndarray
) -> None:
    row_bytes = math.prod(shape[1:]) * result.itemsize
    offset += window[0].start * row_bytes
    file.seek(offset)
    if result.shape[1:] == shape[1:]:
        file.readinto(bytes_of(result))
    elif row_bytes >= _SHORT_ROW_BYTES:
        for i, row in enumerate(result):
            _read_window(file, offset + i * row_bytes, shape[1:], window[1:], row)
    else:
        rows = np.empty((min(_PIECE_BYTES // row_bytes, len(result)), *shape[1:]), result.dtype)
        for first in range(0, len(result), len(rows)):
            piece = result[first : first + len(rows)]
            file.readinto(bytes_of(rows[: len(piece)]))
            piece[...] = rows[(slice(len(piece)), *window[1:])]
