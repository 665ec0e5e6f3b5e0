"""Rows of codes in little-endian bit streams, with the first code in the lowest bits."""

import math

import numpy as np


def unpack(stream: np.ndarray, bits: int, length: int) -> np.ndarray:
    """A byte for each of the first `length` codes of each row."""
    count, size = tile_of(bits)
    tiles = padded(stream.view(np.uint8), size).reshape(len(stream), -1, size)
    codes = np.empty((*tiles.shape[:2], count), np.uint8)
    for i in range(count):
        byte, shift = divmod(i * bits, 8)
        code = tiles[..., byte] >> shift
        if shift + bits > 8:
            code |= tiles[..., byte + 1] << (8 - shift)
        codes[..., i] = code & ((1 << bits) - 1)
    return codes.reshape(len(stream), -1)[:, :length]


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """The low `bits` of each byte, with rows padded to whole bytes."""
    count, size = tile_of(bits)
    tiles = padded(codes & ((1 << bits) - 1), count).reshape(len(codes), -1, count)
    stream = np.zeros((*tiles.shape[:2], size), np.uint8)
    for i in range(count):
        byte, shift = divmod(i * bits, 8)
        stream[..., byte] |= tiles[..., i] << shift
        if shift + bits > 8:
            stream[..., byte + 1] |= tiles[..., i] >> (8 - shift)
    return stream.reshape(len(codes), -1)[:, : bytes_for(codes.shape[1], bits)]


def tile_of(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and those bytes."""
    return 8 // math.gcd(bits, 8), bits // math.gcd(bits, 8)


def bytes_for(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def padded(array: np.ndarray, multiple: int, axis: int = -1) -> np.ndarray:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths) if widths[axis][1] else array


def top_bits(count: int, bits: int) -> np.ndarray:
    """A row to XOR with, which turns codes that are offset by half their range into signed ones."""
    return pack(np.full((1, count), 1 << (bits - 1), np.uint8), bits)


def swap_fields(stream: np.ndarray, width: int) -> np.ndarray:
    """Transposes, in place, the tile of `width`-bit fields in each byte of 8 / `width` rows.

    With 4 bits:   row 0  [a0 a1] [a2 a3]   becomes   [a0 b0] [a2 b2]
                   row 1  [b0 b1] [b2 b3]             [a1 b1] [a3 b3]

    A byte then holds one column, so that moving columns is moving bytes.
    """
    for shift, mask in (4, 0x0F), (2, 0x33), (1, 0x55):
        if shift >= width:
            pairs = stream.reshape(-1, 2, shift // width * stream.shape[1])
            upper, lower = pairs[:, 0], pairs[:, 1]
            difference = upper >> shift
            difference ^= lower
            difference &= mask
            lower ^= difference
            # NumPy multiplies bytes several times faster than it shifts them left.
            difference *= 1 << shift
            upper ^= difference
    return stream


class ColumnOrder:
    """Puts the codes of each row in another order, without unpacking them."""

    def __init__(self, sources: np.ndarray, bits: int) -> None:
        self.width = math.gcd(bits, 8)
        self.rows, parts = tile_of(bits)
        row_bytes = bytes_for(len(sources), bits)
        fields = np.arange(row_bytes * self.rows)
        fields[: len(sources) * parts] = (sources[:, None] * parts + np.arange(parts)[None]).ravel()
        # After `swap_fields`, field f is byte f // rows of row f % rows.
        places = fields % self.rows * row_bytes + fields // self.rows
        self.places = places.reshape(row_bytes, self.rows).T.ravel()

    def __call__(self, stream: np.ndarray) -> np.ndarray:
        swapped = swap_fields(padded(stream, self.rows, axis=0), self.width)
        moved = swapped.reshape(-1, len(self.places)).take(self.places, axis=1)
        return swap_fields(moved.reshape(swapped.shape), self.width)[: len(stream)]
