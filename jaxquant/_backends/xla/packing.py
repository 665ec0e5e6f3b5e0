"""Codes to and from their stored form: a little-endian bit stream along the last axis."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.xla.blocks import check_whole_shards
from jaxquant._plans.stored import Stored
from jaxquant._types.formats import (
    CodeFormat,
    data_dtype,
    data_shape,
    integer_dtype,
    is_packed,
    storage_bits,
)


def pack(codes: jax.Array, format: CodeFormat) -> jax.Array:
    if not is_packed(format):
        return codes.astype(data_dtype(format))
    bits = storage_bits(format)
    fields = codes.astype(jnp.uint8) & ((1 << bits) - 1)
    return _regroup(fields, bits, 8, data_shape(format, codes.shape)[-1])


def unpack(data: jax.Array, stored: Stored) -> jax.Array:
    """One code an element, in the format's `integer_dtype`."""
    if not is_packed(stored.format):
        return data
    bits = storage_bits(stored.format)
    fields = _regroup(data, 8, bits, stored.shape(data)[-1])
    # Up and down again extends the sign, where the dtype has one.
    return (fields << (8 - bits)).astype(integer_dtype(stored.format)) >> (8 - bits)


def _regroup(fields: jax.Array, old_bits: int, new_bits: int, length: int) -> jax.Array:
    """Cuts each row's bit stream into `length` fields of another width."""
    word_bits = math.lcm(old_bits, new_bits)
    old_count, new_count = word_bits // old_bits, word_bits // new_bits
    *rows, old_length = fields.shape
    words = (old_length + old_count - 1) // old_count
    check_whole_shards(fields, len(rows), words, f"runs of {word_bits} bits")
    if padding := words * old_count - old_length:
        fields = jnp.pad(fields, [(0, 0)] * len(rows) + [(0, padding)])

    grouped = fields.reshape(*rows, words, old_count)

    def share(i: int) -> jax.Array:
        """The bits that old field `i` gives to each new one. A shift of 8 or more leaves none."""
        above = i * old_bits - np.arange(0, word_bits, new_bits).reshape(*[1] * fields.ndim, -1)
        up, down = (np.clip(shift, 0, 8).astype(np.uint8) for shift in (above, -above))
        return grouped[..., i : i + 1] << up >> down

    cut = functools.reduce(operator.or_, map(share, range(old_count))) & ((1 << new_bits) - 1)
    stream = cut.reshape(*rows, words * new_count)
    return stream if stream.shape[-1] == length else lax.slice_in_dim(stream, 0, length, axis=-1)
