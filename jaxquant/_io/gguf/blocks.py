"""Between GGUF's blocks and the leaves of a `QArray`. Bits move, and no value is computed."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxquant._io.deferred import Deferred, Window, allocate
from jaxquant._io.gguf.bits import to_stream
from jaxquant._io.gguf.types import BlockType, Fields
from jaxquant._io.weights import groups_of, qarray
from jaxquant._types.formats import data_dtype
from jaxquant._types.groups import Shape
from jaxquant._types.names import FLOAT32
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme

# From the numbers of rows to their bytes.
ReadRows = Callable[[np.ndarray], np.ndarray]

# So many values are read at a time, and so many repacked, to stay in the outer and inner caches.
_BAND, _CHUNK = 1 << 23, 1 << 19


def from_blocks(
    read_rows: ReadRows, shape: Shape, kind: BlockType, tensor_scale: Deferred | None
) -> QArray:
    """A `QArray` with `Deferred` leaves, each of which reads its own field of the rows it needs."""
    *leading, length = shape

    def leaf(field: str, dtype: np.dtype) -> Any:
        if field not in _widths(kind):
            return None
        size = length // kind.length * _widths(kind)[field][1]

        def read(window: Window) -> np.ndarray:
            wanted = np.arange(math.prod(leading)).reshape(leading)[window[:-1]]
            stream = allocate((wanted.size, size), np.dtype(np.uint8))
            for band in _slices(wanted.size if size else 0, _BAND, length):
                blocks = read_rows(wanted.reshape(-1)[band]).reshape(-1, kind.size)
                out = stream[band].reshape(len(blocks), -1)
                # The other fields are small enough as they are.
                for chunk in _slices(len(blocks), _CHUNK if field == "q" else _BAND, kind.length):
                    _repack(blocks[chunk], kind, field, out[chunk].reshape(-1))
            return stream.reshape(*wanted.shape, size).view(dtype)[..., window[-1]]

        return Deferred((*leading, size // dtype.itemsize), dtype, read)

    def level(scheme: Scheme, shape: Shape, field: str, *parameters: Any) -> QArray:
        data = leaf(field, data_dtype(scheme._code_format))
        return qarray(scheme, shape, FLOAT32, data, *parameters)

    scheme, subs = kind.scheme, kind.scheme.scale_scheme
    scale, offset = (leaf(field, (subs or scheme).scale_dtype) for field in "dm")
    if subs:
        scale = level(subs, groups_of(scheme, shape), "s", scale)
        offset = offset and level(subs, groups_of(scheme, shape), "n", offset)
    return level(scheme, shape, "q", scale, offset, tensor_scale)


def to_blocks(fields: Fields, kind: BlockType) -> np.ndarray:
    """The blocks, one a row, from fields whose signed items are in two's complement."""
    count, widths = fields["q"].size // kind.length, _widths(kind)
    blocks = np.empty((count, kind.size), np.uint8)
    for chunk in _slices(count, _CHUNK, kind.length):
        items = {}
        for field, (bits, _) in widths.items():
            stored = fields[field].reshape(count, -1)[chunk].reshape(-1)
            items[field] = stored + kind.biases.get(field, 0) & (1 << bits) - 1
        for index, part in enumerate(kind.parts):
            place = _place(blocks[chunk], kind, index)
            place[:] = part.pack(items).view(place.dtype)
    return blocks


@functools.cache
def _widths(kind: BlockType) -> dict[str, tuple[int, int]]:
    """The bits in each field's items, and the bytes that it takes in a block."""
    scheme, subs = kind.scheme, kind.scheme.scale_scheme
    bits, [groups] = scheme._code_format.bits, groups_of(scheme, (kind.length,))
    scale_bytes = subs.scale_dtype.itemsize if subs else groups * scheme.scale_dtype.itemsize
    widths = {"q": (bits, kind.length * bits // 8), "d": (8, scale_bytes)}
    if subs:
        widths["s"] = subs._code_format.bits, groups * subs._code_format.bits // 8
    if scheme.offset:
        widths |= {twin: widths[field] for field, twin in ("dm", "sn") if field in widths}
    return widths


def _slices(count: int, values: int, length: int) -> Iterator[slice]:
    """Cuts `count` rows of `length` into runs of about so many values."""
    step = -(-values // max(length, 1))
    return (slice(start, start + step) for start in range(0, count, step))


def _place(blocks: np.ndarray, kind: BlockType, index: int) -> np.ndarray:
    """A view of one part, with an item for each block."""
    start, size = sum(part.size for part in kind.parts[:index]), kind.parts[index].size
    return np.ndarray(len(blocks), f"V{size}", blocks, start, (kind.size,))


def _repack(blocks: np.ndarray, kind: BlockType, field: str, out: np.ndarray) -> None:
    items, *others = (
        part.unpack(_place(blocks, kind, index).copy().view(np.uint8), field)
        for index, part in enumerate(kind.parts)
        if field in part.fields
    )
    for more in others:
        items |= more
    bits = _widths(kind)[field][0]
    if bias := kind.biases.get(field):
        if kind.scheme.narrow_range and items.max() > 2 * bias:
            raise ValueError(f"A damaged {kind.name} tensor holds the code {items.max()}.")
        items -= bias
        items &= (1 << bits) - 1
    to_stream(items, bits, out)
