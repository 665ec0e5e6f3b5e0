"""Narrow fields between a byte each and their two packed forms.

A *stream* is how a `QArray` packs: field after field, from the lowest bit of the first byte.
GGUF has *planes*. In each run of `width` bytes, the lowest fields of all bytes come first, then
the next lowest. With 4 bits and a width of 16:

    byte 0   | field 16 | field 0  |
    byte 1   | field 17 | field 1  |
    ...
    byte 15  | field 31 | field 15 |

NumPy is slow along short axes. So all arrays here are flat, arithmetic runs over whole 64-bit
words, and a run of bytes moves as one item. Lengths are multiples of 8 fields.
"""

import functools

import numpy as np


def from_planes(data: np.ndarray, bits: int, width: int, shift: int) -> np.ndarray:
    """A byte for each field, with the field from bit `shift` up."""
    if bits == 8:
        return data
    if (bits, width) == (1, 1):
        return np.unpackbits(data, bitorder="little") * (1 << shift)
    mask = (1 << bits) - 1 << shift
    words, mask = (data, mask) if data.size % 8 else (data.view("<u8"), _in_each(8, mask))
    planes = np.empty((8 // bits, words.size), words.dtype)
    for plane, distance in zip(planes, range(-shift, 8 - shift, bits), strict=True):
        (np.left_shift if distance < 0 else np.right_shift)(words, abs(distance), plane)
    planes &= mask
    return (
        _runs(planes.ravel(), width)
        .take(_interleaving(len(planes), data.size // width))
        .view(np.uint8)
    )


@functools.lru_cache(maxsize=16)
def _interleaving(planes: int, runs: int) -> np.ndarray:
    """Takes a run from each plane in turn. NumPy gathers runs faster than it copies by strides."""
    return np.arange(planes * runs).reshape(planes, runs).T.ravel()


def to_planes(fields: np.ndarray, bits: int, width: int) -> np.ndarray:
    planes = 8 // bits
    data = np.zeros(fields.size // planes, np.uint8)
    for plane in range(planes):
        data |= _runs(fields, width)[plane::planes].copy().view(np.uint8) * (1 << plane * bits)
    return data


def to_stream(fields: np.ndarray, bits: int, out: np.ndarray) -> None:
    """Closes the gaps between fields, then between pairs, then between fours. Spoils `fields`."""
    if bits == 1:
        fields, bits = np.packbits(fields, bitorder="little"), 8
    while bits <= 4:
        pairs = fields.view("<u2")
        pairs |= pairs >> 8 - bits
        fields, bits = pairs.astype(np.uint8), 2 * bits
    if bits == 8:
        out[:] = fields
        return
    words = fields.view("<u8")
    upper = np.empty_like(words)
    for count in 1, 2, 4:
        np.bitwise_and(words, _in_each(16 * count, (1 << bits * count) - 1) << 8 * count, upper)
        words ^= upper
        upper >>= (8 - bits) * count
        words |= upper
    # Whole words move seven times faster than parts. Each covers the unused bytes of the last.
    np.ndarray(len(words) - 1, "<u8", out, strides=(bits,))[:] = words[:-1]
    out[-bits:] = fields[-8:][:bits]


def _in_each(lane_bits: int, value: int) -> int:
    """A word that has `value` in each of its lanes."""
    return value * ((1 << 64) - 1) // ((1 << lane_bits) - 1)


def _runs(data: np.ndarray, width: int) -> np.ndarray:
    return data.view(f"V{width}")
