"""Between GGUF's blocks and the leaves of a `QArray`. Bits move, and no value is computed."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxquant._checkpoints.gguf.bits import to_stream
from jaxquant._checkpoints.gguf.types import BlockType, Fields
from jaxquant._types.formats import data_dtype, data_shape
from jaxquant._types.groups import Shape, group_shape
from jaxquant._types.layout import layout_for
from jaxquant._types.names import FLOAT32
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, extents_of

# So many values at a time stay in the cache.
_CHUNK = 1 << 18


def from_blocks(data: np.ndarray, kind: BlockType, shape: Shape) -> QArray:
    blocks, widths = data.reshape(-1, kind.size), _widths(kind)
    streams = {
        field: np.empty((len(blocks), size), np.uint8) for field, (_, size) in widths.items()
    }
    for chunk in _chunks(len(blocks), kind):
        for field, items in _unpacked(blocks[chunk], kind).items():
            bits = widths[field][0]
            if bias := kind.biases.get(field):
                _check_range(items, kind)
                items -= bias
                items &= (1 << bits) - 1
            to_stream(items, bits, out=streams[field][chunk].reshape(-1))

    scheme = kind.scheme
    if scheme.scale_scheme is None:
        return _qarray(scheme, shape, streams["q"], streams["d"], streams.get("m"))
    groups = _groups(scheme, shape)
    scale, offset = _qarray(scheme.scale_scheme, groups, streams["s"], streams["d"]), None
    if scheme.offset:
        offset = _qarray(scheme.scale_scheme, groups, streams["n"], negated(streams["m"]))
    return _qarray(scheme, shape, streams["q"], scale, offset)


def to_blocks(fields: Fields, kind: BlockType) -> np.ndarray:
    """The blocks, one a row, from fields whose signed items are in two's complement."""
    count, widths = fields["q"].size // kind.length, _widths(kind)
    blocks = np.empty((count, kind.size), np.uint8)
    for chunk in _chunks(count, kind):
        items = {}
        for field, (bits, _) in widths.items():
            stored = fields[field].reshape(count, -1)[chunk].reshape(-1)
            items[field] = stored + kind.biases.get(field, 0) & (1 << bits) - 1
        for part, place in zip(kind.parts, _places(blocks[chunk], kind), strict=True):
            place[:] = part.pack(items).view(place.dtype)
    return blocks


def negated(halves: np.ndarray) -> np.ndarray:
    """For the bytes of float16s."""
    return (halves.view("<u2") ^ 0x8000).view(np.uint8)


def _widths(kind: BlockType) -> dict[str, tuple[int, int]]:
    """The bits in each field's items, and the bytes that it takes in a block."""
    scheme, subs = kind.scheme, kind.scheme.scale_scheme
    bits = scheme._code_format.bits
    widths = {"q": (bits, kind.length * bits // 8), "d": (8, (subs or scheme).scale_dtype.itemsize)}
    if subs:
        bits = subs._code_format.bits
        widths["s"] = bits, _groups(scheme, (kind.length,))[0] * bits // 8
    if scheme.offset:
        widths |= {twin: widths[field] for field, twin in ("dm", "sn") if field in widths}
    return widths


def _chunks(count: int, kind: BlockType) -> Iterator[slice]:
    step = _CHUNK // kind.length
    return (slice(start, start + step) for start in range(0, count, step))


def _places(blocks: np.ndarray, kind: BlockType) -> Iterator[np.ndarray]:
    """A view of each part, with one item for each block."""
    start = 0
    for part in kind.parts:
        yield blocks[:, start : start + part.size].view(f"V{part.size}")[:, 0]
        start += part.size


def _unpacked(blocks: np.ndarray, kind: BlockType) -> Fields:
    fields: Fields = {}
    for part, place in zip(kind.parts, _places(blocks, kind), strict=True):
        for field, items in part.unpack(place.copy().view(np.uint8)).items():
            if field in fields:
                items |= fields[field]
            fields[field] = items
    return fields


def _check_range(items: np.ndarray, kind: BlockType) -> None:
    if kind.scheme.narrow_range and items.max() > 2 * kind.biases["q"]:
        raise ValueError(f"It holds the code {items.max()}, which {kind.name} does not have.")


def _groups(scheme: Scheme, shape: Shape) -> Shape:
    return group_shape(shape, extents_of(scheme, len(shape)))


def _qarray(scheme: Scheme, shape: Shape, codes: Any, scale: Any, offset: Any = None) -> QArray:
    """The codes come as bytes, and so do parameters that are not `QArray`s."""
    format = scheme._code_format
    scale, offset = (
        leaf.view(scheme.scale_dtype).reshape(_groups(scheme, shape))
        if isinstance(leaf, np.ndarray)
        else leaf
        for leaf in (scale, offset)
    )
    data = codes.view(data_dtype(format)).reshape(data_shape(format, shape))
    return QArray(data, scale, offset, None, layout_for(scheme, shape, FLOAT32))
