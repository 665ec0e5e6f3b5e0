"""Where a tensor lies in its file, and how to read a window of it."""

import dataclasses
import math
import os
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxquant._io.deferred import Window, allocate
from jaxquant._io.native.stream import bytes_of
from jaxquant._types.groups import Shape

# Rows shorter than this are read whole and then cut, which beats a call for each.
_SHORT_ROW_BYTES = 1 << 16
_PIECE_BYTES = 1 << 20


class Version(NamedTuple):
    """What tells a file from one that has taken its place."""

    size: int
    inode: int
    # Archives and copies set the first time as they like, but cannot set the second.
    written_ns: int
    changed_ns: int


def version_of(status: os.stat_result) -> Version:
    return Version(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a tensor starts. No file stays open, as a model may have hundreds."""

    path: Path
    version: Version
    offset: int

    def read(self, shape: Shape, dtype: np.dtype, window: Window) -> np.ndarray:
        result = allocate(tuple(span.stop - span.start for span in window), dtype)
        with self.path.open("rb") as file:
            if result.size:
                _read_window(file, self.offset, shape or (1,), window or (slice(0, 1),), result)
            if version_of(os.fstat(file.fileno())) != self.version:
                raise OSError(f"{str(self.path)!r} has changed since `load_checkpoint` opened it.")
        return result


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
