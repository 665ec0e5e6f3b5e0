"""Arrays that are read when they are asked for, and only as far as they are."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jaxquant._io.native.stream import bytes_of
from jaxquant._types.groups import Shape

# One slice for each axis, with its start and stop spelled out.
Window = tuple[slice, ...]
Tile = tuple[int, int]
Convert = Callable[[np.ndarray], np.ndarray]

# XLA's CPU client takes a buffer over as it is if it is aligned so, and otherwise copies it.
_ALIGNMENT = 64
# Repacking makes several passes, so it works on pieces that stay in the cache.
_PIECE_BYTES = 1 << 18
# A transposition reads its source in bands, each of which fills this much of every row.
_BAND_BYTES = 1 << 9
# Rows shorter than this are read whole and then cut, which beats a call for each.
_SHORT_ROW_BYTES = 1 << 16
_ROWS_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Deferred:
    """An array in a file, or one that is computed from such an array."""

    shape: Shape
    dtype: np.dtype
    read: Callable[[Window], np.ndarray]  # Gives memory that nothing else uses.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def part(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        """The values at `index`, by default all."""
        index = (*index, *[slice(None)] * (self.ndim - len(index)))
        pairs = zip(index, self.shape, strict=True)
        return self.read(tuple(slice(*item.indices(length)[:2]) for item, length in pairs))

    def cropped(self, shape: Shape) -> Deferred:
        """Without the padding at the ends of its axes."""
        return Deferred(shape, self.dtype, self.read)

    def converted(
        self,
        convert: Convert,
        source_width: int = 1,
        width: int | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> Deferred:
        """This stack of matrices, with `width` values for each tile of `source_width` in a row.

        `convert` takes some rows of whole tiles, and may overwrite them.
        """
        width = width or source_width
        dtype = np.dtype(self.dtype if dtype is None else dtype)

        def read(window: Window) -> np.ndarray:
            tiles = _tiles_under(window[-1], width)
            source = self.read((*window[:-1], _span(tiles, source_width)))
            shape = (*source.shape[:-1], len(tiles) * width)
            fits = (width, dtype.itemsize) == (source_width, source.itemsize)
            result = source.view(dtype) if fits else allocate(shape, dtype)
            # `ColumnOrder` works on up to eight rows at once.
            count = 8 * (_PIECE_BYTES // (8 * shape[-1] * dtype.itemsize or 1) or 1)
            for matrix in np.ndindex(shape[:-2]):
                for rows in _runs(range(shape[-2]), count):
                    piece = (*matrix, _span(rows, 1))
                    result[piece] = convert(np.ascontiguousarray(source[piece]))
            return result[..., _within_tiles(window[-1], width)]

        return Deferred((*self.shape[:-1], self.shape[-1] // source_width * width), dtype, read)

    def transposed(
        self,
        convert: Convert = np.transpose,
        source_tile: Tile = (1, 1),
        tile: Tile = (1, 1),
        *,
        dtype: DTypeLike | None = None,
    ) -> Deferred:
        """Like `converted`, but the `source_tile` at (i, j) becomes the `tile` at (j, i)."""
        (source_height, source_width), (height, width) = source_tile, tile
        dtype = np.dtype(self.dtype if dtype is None else dtype)
        across = _BAND_BYTES // (width * dtype.itemsize)
        # An odd count, since a stride that is a power of two uses a fraction of the cache.
        down = _PIECE_BYTES // (_BAND_BYTES * height) | 1

        def read(window: Window) -> np.ndarray:
            rows, columns = _tiles_under(window[-2], height), _tiles_under(window[-1], width)
            stack = tuple(span.stop - span.start for span in window[:-2])
            result = allocate((*stack, len(rows) * height, len(columns) * width), dtype)
            for band in _runs(columns, across):
                source = self.read(
                    (*window[:-2], _span(band, source_height), _span(rows, source_width))
                )
                target = result[..., _span(band, width, columns.start)]
                for matrix in np.ndindex(stack):
                    for run in _runs(range(len(rows)), down):
                        piece = np.ascontiguousarray(source[matrix][:, _span(run, source_width)])
                        target[matrix][_span(run, height)] = convert(piece)
            return result[..., _within_tiles(window[-2], height), _within_tiles(window[-1], width)]

        *stack, rows, columns = self.shape
        shape = (*stack, columns // source_width * height, rows // source_height * width)
        return Deferred(shape, dtype, read)


def computed(shape: Shape, dtype: DTypeLike, compute: Callable[[], np.ndarray]) -> Deferred:
    """For small arrays, which are computed whole whatever part is asked for."""
    return Deferred(shape, np.dtype(dtype), lambda window: copied(compute().reshape(shape)[window]))


def allocate(shape: Shape, dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def copied(array: np.ndarray) -> np.ndarray:
    result = allocate(array.shape, array.dtype)
    result[...] = array
    return result


def _runs(items: range, count: int) -> Iterator[range]:
    return (items[first : first + count] for first in range(0, len(items), count))


def _span(tiles: range, tile: int, origin: int = 0) -> slice:
    return slice((tiles.start - origin) * tile, (tiles.stop - origin) * tile)


def _tiles_under(span: slice, tile: int) -> range:
    return range(span.start // tile, -(-span.stop // tile))


def _within_tiles(span: slice, tile: int) -> slice:
    return slice(span.start % tile, span.start % tile + span.stop - span.start)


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

    def tensor(self, shape: Shape, dtype: DTypeLike) -> Stored:
        dtype = np.dtype(dtype)
        return Stored(shape, dtype, functools.partial(self._read, shape, dtype), self)

    def _read(self, shape: Shape, dtype: np.dtype, window: Window) -> np.ndarray:
        result = allocate(tuple(span.stop - span.start for span in window), dtype)
        with self.path.open("rb") as file:
            if result.size:
                _read_window(file, self.offset, shape or (1,), window or (slice(0, 1),), result)
            if version_of(os.fstat(file.fileno())) != self.version:
                raise OSError(f"{str(self.path)!r} has changed since `load_checkpoint` opened it.")
        return result


@dataclasses.dataclass(frozen=True)
class Stored(Deferred):
    """A tensor as it lies in its file."""

    place: Place

    def viewed(self, dtype: DTypeLike, shape: Shape | None = None) -> Stored:
        """The same bytes, by default with only the last axis changed."""
        dtype = np.dtype(dtype)
        if shape is None:
            shape = (*self.shape[:-1], self.shape[-1] * self.dtype.itemsize // dtype.itemsize)
        assert math.prod(shape) * dtype.itemsize == self.nbytes
        return self.place.tensor(shape, dtype)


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
        rows = np.empty((min(_ROWS_BYTES // row_bytes, len(result)), *shape[1:]), result.dtype)
        for first in range(0, len(result), len(rows)):
            piece = result[first : first + len(rows)]
            file.readinto(bytes_of(rows[: len(piece)]))
            piece[...] = rows[(slice(len(piece)), *window[1:])]
