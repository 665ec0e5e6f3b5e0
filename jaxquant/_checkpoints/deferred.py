"""Arrays that are read when they are asked for, and only as far as they are."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from jax.typing import DTypeLike

from jaxquant._types.groups import Shape

# One slice for each axis, with its start and stop spelled out.
Window = tuple[slice, ...]

# XLA's CPU client takes a buffer over as it is if it is aligned so, and otherwise copies it.
_ALIGNMENT = 64
# Repacking makes several passes, so it works on pieces that stay in the cache.
_PIECE_BYTES = 1 << 18


@dataclasses.dataclass(frozen=True)
class Deferred:
    """An array in a file, or one that is computed from such an array."""

    shape: Shape
    dtype: np.dtype
    read: Callable[[Window], np.ndarray]  # Gives memory that nothing else uses.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def part(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        """The values at `index`, by default all."""
        index = (*index, *[slice(None)] * (self.ndim - len(index)))
        pairs = zip(index, self.shape, strict=True)
        return self.read(tuple(slice(*item.indices(length)[:2]) for item, length in pairs))

    def cropped(self, shape: Shape) -> "Deferred":
        """Without the padding at the ends of its axes."""
        return Deferred(shape, self.dtype, self.read)

    def converted(
        self,
        convert: Callable[[np.ndarray], np.ndarray],
        source_tile: tuple[int, int] = (1, 1),
        tile: tuple[int, int] | None = None,
        *,
        dtype: DTypeLike | None = None,
        transposes: bool = False,
    ) -> "Deferred":
        """This stack of matrices in another layout.

        Each `source_tile` of a matrix becomes one `tile` of the result, in the same place or, if
        it `transposes`, mirrored. `convert` does that for a grid of tiles.
        """
        height, width = tile = tile or source_tile
        dtype = np.dtype(dtype or self.dtype)
        step = -1 if transposes else 1
        grid = [length // n for length, n in zip(self.shape[-2:], source_tile, strict=True)][::step]

        def source_of(rows: range, columns: range) -> Window:
            spans = zip((rows, columns)[::step], source_tile, strict=True)
            return tuple(slice(span.start * n, span.stop * n) for span, n in spans)

        def read(window: Window) -> np.ndarray:
            rows, columns = map(_tiles_under, window[-2:], tile)
            source = self.read((*window[:-2], *source_of(rows, columns)))
            shape = (*source.shape[:-2], len(rows) * height, len(columns) * width)
            in_place = not transposes and (shape, dtype) == (source.shape, source.dtype)
            result = source if in_place else allocate(shape, dtype)
            # An odd count, since a stride that is a power of two uses a fraction of the cache.
            count = _PIECE_BYTES // max(height * shape[-1] * dtype.itemsize, 1) | 1
            for matrix in np.ndindex(shape[:-2]):
                for first in range(0, len(rows), count):
                    last = first + count
                    piece = source[matrix][source_of(range(first, last), range(len(columns)))]
                    result[matrix][first * height : last * height] = convert(
                        np.ascontiguousarray(piece)
                    )
            return result[..., _within_tiles(window[-2], height), _within_tiles(window[-1], width)]

        return Deferred((*self.shape[:-2], grid[0] * height, grid[1] * width), dtype, read)

    def transposed(self) -> "Deferred":
        return self.converted(np.transpose, transposes=True)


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


def _tiles_under(span: slice, tile: int) -> range:
    return range(span.start // tile, -(-span.stop // tile))


def _within_tiles(span: slice, tile: int) -> slice:
    return slice(span.start % tile, span.start % tile + span.stop - span.start)
