"""The parts that involve no floats: packing and `requantize`."""

import math
from fractions import Fraction

import numpy as np


def pack(codes, bits, dense=False):
    """The bytes that hold codes of `bits` bits, as a little-endian stream along each row."""
    stored = bits if dense else next(width for width in (2, 4, 6, 8, 16, 32) if width >= bits)
    if stored >= 8:
        return np.atleast_1d(codes).astype(f"<u{stored // 8}", order="C").view(np.uint8)
    stream = (np.atleast_1d(codes)[..., None] >> np.arange(stored) & 1).astype(np.uint8)
    rows = stream.reshape(*stream.shape[:-2], stream.shape[-2] * stored)
    return np.packbits(rows, axis=-1, bitorder="little")


def fixed_point_multiplier(real):
    fraction, shift = math.frexp(real)
    multiplier = math.floor(Fraction(fraction) * 2**31 + Fraction(1, 2))
    if multiplier == 2**31:
        multiplier, shift = 2**30, shift + 1
    return (multiplier, shift) if shift >= -31 else (0, 0)


def requantize(acc, dtype, multiplier, shift, zero_point=0, bias=0, rounding="double"):
    """Every product here fits int64."""
    shift, a = np.int64(shift), _clamp(np.int64(acc) + bias, np.int32)
    if rounding == "double":
        high = _ties_up(_clamp(a << np.maximum(shift, 0), np.int32) * multiplier, 31)
        y = _ties_away(high, np.maximum(-shift, 0))
    else:
        y = (_ties_up if rounding == "single_up" else _ties_away)(a * multiplier, 31 - shift)
    return _clamp(y + zero_point, dtype).astype(dtype)


def _ties_up(n, shift):
    return (n + (1 << shift >> 1)) >> shift


def _ties_away(n, shift):
    return np.sign(n) * _ties_up(np.abs(n), shift)


def _clamp(n, dtype):
    return np.clip(n, np.iinfo(dtype).min, np.iinfo(dtype).max)
