"""What precedes the tensors in a GGUF file. All of it is little-endian.

    "GGUF" | version u32 | tensors u64 | keys u64
    for each key:     name | type u32 | value
    for each tensor:  name | axes u32 | lengths u64, last axis first | type u32 | offset u64

A string is its length as u64, then UTF-8. An array is its items' type as u32, their count as u64,
then the items. The tensors start at the next multiple of the alignment.

The `gguf` package's reader takes seconds over a large vocabulary, and trusts declared counts.
"""

import mmap
import struct
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxquant._io.text import shown
from jaxquant._types.groups import Shape

_MAGIC, _VERSION = b"GGUF", 3
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_STRING, _ARRAY = 8, 9
_NUMBERS = {
    **dict(enumerate(map(np.dtype, ["u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f4", "?"]))),
    **dict(enumerate(map(np.dtype, ["<u8", "<i8", "<f8"]), start=10)),
}
_NUMBER_TYPES = {dtype: number for number, dtype in _NUMBERS.items()}
# Nearly all numbers have these types, and become Python's. Others keep theirs as NumPy scalars.
_PLAIN = ("uint32", "float32", "bool")
# A vocabulary of 262,144 tokens with its merges takes a fifth of the bytes and of the items.
MOST_HEADER_BYTES = 100_000_000
MOST_ITEMS = 4_000_000  # The strings and the arrays in all arrays. Numbers cost only their bytes.
MOST_KEYS = MOST_TENSORS = 100_000
LONGEST_NAME = 65_535  # Of a key or a tensor, in bytes.
_DEEPEST_ARRAY = 8
MOST_AXES = 4
# These describe one file of several, and not the model.
SPLIT_KEYS = "split.no", "split.count", "split.tensors.count"


class TensorInfo(NamedTuple):
    name: str
    shape: Shape
    type: int
    offset: int  # From the start of the tensors.


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: list[TensorInfo]
    size: int  # With its padding.


def alignment_of(metadata: Mapping[str, Any]) -> int:
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int | np.uint32) or int(alignment).bit_count() != 1:
        raise ValueError(f"'general.alignment' must be a power of two, but is {shown(alignment)}.")
    return int(alignment)


def parse_header(data: bytes | mmap.mmap) -> Header:
    if data[:24] == b"version https://git-lfs.":
        raise ValueError("It is a Git LFS pointer, and not the file that it points to.")
    if data[:4] != _MAGIC:
        raise ValueError(f"It starts with {data[:4]!r}, and not with {_MAGIC!r}.")
    cursor = _Cursor(data, len(_MAGIC))
    if (version := cursor.integer(_U32)) not in (2, _VERSION):
        if version and not version % 2**24:
            raise ValueError("It is big-endian, and only little-endian files can be read.")
        raise ValueError(f"It has version {version}, and only 2 and 3 can be read.")
    tensor_count = cursor.count("tensors", 24, MOST_TENSORS)
    key_count = cursor.count("keys", 13, MOST_KEYS)
    metadata = {}
    for _ in range(key_count):
        if (key := cursor.name()) in metadata:
            raise ValueError(f"It has the key {shown(key)} twice.")
        metadata[key] = cursor.value(key)
    tensors = [cursor.tensor() for _ in range(tensor_count)]
    return Header(metadata, tensors, cursor.position + -cursor.position % alignment_of(metadata))


class _Cursor:
    """Reads on, and holds each declared size against what is left of the file, and the limits."""

    def __init__(self, data: bytes | mmap.mmap, position: int) -> None:
        self.data, self.position, self.items_left = data, position, MOST_ITEMS

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise ValueError(
                f"Its header needs {self.position:,} bytes or more, but the file has "
                f"{len(self.data):,}."
            )
        if self.position > MOST_HEADER_BYTES:
            raise ValueError(
                f"Its header needs {self.position:,} bytes or more, but may have only "
                f"{MOST_HEADER_BYTES:,}."
            )
        return self.data[start : self.position]

    def integer(self, format: struct.Struct) -> int:
        return format.unpack(self.take(format.size))[0]

    def count(self, things: str, least_size: int, most: int = MOST_HEADER_BYTES) -> int:
        count = self.integer(_U64)
        if count * least_size > len(self.data) - self.position:
            raise ValueError(
                f"It declares {count:,} {things}, but has only {len(self.data):,} bytes."
            )
        if count > most:
            raise ValueError(f"It declares {count:,} {things}, but may have only {most:,}.")
        return count

    def name(self) -> str:
        return self.text(self.count("bytes of a name", 1, LONGEST_NAME))

    def text(self, size: int) -> str:
        # Some vocabularies have tokens that are not UTF-8. This keeps their bytes.
        return self.take(size).decode(errors="surrogateescape")

    def value(self, key: str) -> Any:
        kind = self.integer(_U32)
        item = self.items(shown(key), kind, 1, depth=0)[0]
        return item.item() if kind in _NUMBERS and item.dtype.name in _PLAIN else item

    def items(self, key: str, kind: int, count: int, depth: int) -> Any:
        if kind in _NUMBERS:
            return np.frombuffer(self.take(count * _NUMBERS[kind].itemsize), _NUMBERS[kind])
        self.items_left -= count
        if self.items_left < 0:
            raise ValueError(f"With the key {key} it has over {MOST_ITEMS:,} strings and arrays.")
        if kind == _STRING:
            return [self.text(self.integer(_U64)) for _ in range(count)]
        if kind != _ARRAY:
            raise ValueError(f"The key {key} has the unknown type {kind}.")
        if depth == _DEEPEST_ARRAY:
            raise ValueError(f"The key {key} nests more than {depth} arrays.")
        return [
            self.items(key, self.integer(_U32), self.count(f"items in {key}", 1), depth + 1)
            for _ in range(count)
        ]

    def tensor(self) -> TensorInfo:
        name, ndim = self.name(), self.integer(_U32)
        if ndim > MOST_AXES:
            raise ValueError(
                f"The tensor {shown(name)} has {ndim} axes, and GGUF allows {MOST_AXES}."
            )
        shape = tuple(self.integer(_U64) for _ in range(ndim))[::-1]
        return TensorInfo(name, shape, self.integer(_U32), self.integer(_U64))


def header_bytes(metadata: Mapping[str, Any], tensors: Collection[TensorInfo]) -> bytes:
    """The header, without its padding."""
    parts = [_MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))]
    for key, value in metadata.items():
        kind, data = _encoded(key, value)
        parts += [_string(key), _U32.pack(kind), data]
    for name, shape, kind, offset in tensors:
        fields = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)
        parts += [_string(name), fields]
    return b"".join(parts)


def _string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return _U64.pack(len(data)) + data


def _encoded(key: str, value: Any) -> tuple[int, bytes]:
    if isinstance(value, str):
        return _STRING, _string(value)
    if isinstance(value, list | tuple) and (
        all(isinstance(item, str) for item in value)
        or all(isinstance(item, list | tuple | np.ndarray) for item in value)
    ):
        items = [_encoded(key, item) for item in value]
        head = _U32.pack(items[0][0] if items else _STRING) + _U64.pack(len(items))
        return _ARRAY, head + b"".join(data for _, data in items)
    numbers = _as_numbers(value)
    if numbers is None or numbers.ndim > 1 or numbers.dtype not in _NUMBER_TYPES:
        raise TypeError(
            f"GGUF's metadata holds strings, bools, numbers and lists of one of these, but "
            f"{key!r} is {value!r:.80}."
        )
    kind = _NUMBER_TYPES[numbers.dtype]
    if numbers.ndim:
        return _ARRAY, _U32.pack(kind) + _U64.pack(len(numbers)) + numbers.tobytes()
    return kind, numbers.tobytes()


def _as_numbers(value: Any) -> np.ndarray | None:
    """Python's numbers take the types that llama.cpp expects of nearly every key."""
    try:
        numbers = np.asarray(value)
    except ValueError:
        return None
    items = value if isinstance(value, list | tuple) else [value]
    if any(hasattr(item, "dtype") for item in items):
        return numbers
    if numbers.dtype.kind == "f":
        with np.errstate(over="ignore"):
            narrow = numbers.astype(np.float32)
        return narrow if (np.isinf(narrow) == np.isinf(numbers)).all() else numbers
    if numbers.dtype.kind == "i":
        for dtype in [np.int32] if numbers.ndim else [np.uint32, np.int32]:
            if (numbers.astype(dtype) == numbers).all():
                return numbers.astype(dtype)
    return numbers
