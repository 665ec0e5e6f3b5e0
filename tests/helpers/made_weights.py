"""Random `QArray`s that are put together in NumPy, with the values that they stand for."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import reference

import jaxquant as jq
from jaxquant._types.layout import layout_for


class Made(NamedTuple):
    q: jq.QArray
    values: np.ndarray  # In float32, rounded as the contract says.
    sizes: np.ndarray  # |level * scale| + |offset|

    @property
    def T(self):  # noqa: N802
        return Made(self.q.T, self.values.T, self.sizes.T)


def made(rng, shape, scheme, codes=None):
    """`scheme` must name one axis, or none. Padding bits are ones, which must never count."""
    scheme = jq.Scheme(scheme) if isinstance(scheme, str) else scheme
    axis, block = scheme.axis, scheme.block_size
    if block is None:  # `axis` is then the one that keeps its length.
        groups = [n if i == axis else 1 for i, n in enumerate(shape)]
    else:
        groups = list(shape)
        groups[axis] = -(-shape[axis] // block)

    def parameter():
        if scheme.scale_scheme:
            return made(rng, groups, replace(scheme.scale_scheme, axis=axis))[:2]
        values = rng.uniform(0.1, 2, groups) * rng.choice([-1, 1], groups)
        return (stored := values.astype(scheme.scale_dtype)), np.float32(stored)

    def spread(values):
        return (
            values if block is None else values.repeat(block, axis).take(range(shape[axis]), axis)
        )

    if isinstance(scheme.format, jq.Codebook):
        bits = (len(scheme.format.values) - 1).bit_length()
        codes = rng.integers(len(scheme.format.values), size=shape) if codes is None else codes
        levels, is_signed = np.float32(scheme.format.values)[codes], False
    elif trellis := reference.TRELLISES.get(scheme.format):
        bits, is_signed = trellis.bits, False
        codes = rng.integers(1 << bits, size=shape) if codes is None else codes
        levels = np.float32(trellis.decode(codes))
    else:
        bits, is_signed = int(scheme.format.lstrip("uint")), scheme.format[0] == "i"
        low = -(1 << bits - 1) * is_signed
        codes = rng.integers(low, low + (1 << bits), shape) if codes is None else codes
        levels = np.float32(codes)
    bits += 0 if scheme.dense or scheme.format in reference.TRELLISES else bits % 2
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(*shape[:-1], -1)
    data = ~np.packbits(1 - stream, axis=-1, bitorder="little")
    data = data.view(np.int8) if bits == 8 and is_signed else data

    scale, scales = parameter()
    offset, offsets = parameter() if scheme.offset else (None, np.zeros(groups, np.float32))
    scaled, offsets = levels * spread(scales), spread(offsets)
    q = jq.QArray(data, scale, offset, None, layout_for(scheme, tuple(shape), np.dtype("float32")))
    return Made(q, scaled + offsets, np.abs(scaled) + np.abs(offsets))
