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


def as_words(data: jax.Array, run: int) -> jax.Array:
    """Cuts rows of bytes into runs of this many, each in the widest integers that make it up."""
    size = math.gcd(run, 4)
    runs = in_runs(data, data.ndim - 1, run)
    runs = runs if size == 1 else runs.reshape(*runs.shape[:-1], run // size, size)
    return lax.bitcast_convert_type(runs, np.dtype(f"uint{8 * size}"))


def in_runs(array: jax.Array, axis: int, length: int) -> jax.Array:
    """Cuts an axis in two, of which the second has this length. Zeros fill the last run."""
    if missing := -array.shape[axis] % length:
        array = jnp.pad(array, [(0, missing * (i == axis)) for i in range(array.ndim)])
    count = array.shape[axis] // length
    return array.reshape(*array.shape[:axis], count, length, *array.shape[axis + 1 :])


def field(words: jax.Array, index: int, format: CodeFormat) -> jax.Array:
    """One of the codes in each run of `as_words`, as int32."""
    bits = storage_bits(format)
    window, low = _window(words, index * bits, bits)
    return _top_field(window << (32 - bits - low), format)


def run_bytes(data: jax.Array, format: CodeFormat) -> int:
    """The length of a run for `fields`."""
    bits = storage_bits(format)
    return math.gcd(data.shape[-1], 4) if 8 % bits == 0 else math.lcm(bits, 8) // 8


def fields(words: jax.Array, format: CodeFormat) -> jax.Array:
    """All the codes in each run, as int32. A vector of them takes a load and two shifts."""
    bits, width = storage_bits(format), 8 * words.dtype.itemsize
    ends = np.arange(bits, width * words.shape[-1] + 1, bits).reshape(*[1] * (words.ndim - 1), -1)

    def share(i: int) -> jax.Array:
        """What word `i` gives to the top of each field. A shift by 32 leaves nothing."""
        word, above = words[..., i : i + 1].astype(jnp.uint32), 32 + i * width - ends
        up, down = (np.clip(shift, 0, 32).astype(np.uint32) for shift in (above, -above))
        return word << up >> down if down.any() else word << up

    return _top_field(functools.reduce(operator.or_, map(share, range(words.shape[-1]))), format)


def _window(words: jax.Array, start: int, length: int) -> tuple[jax.Array, int]:
    """A uint32 that has these bits of each run, and where they start in it."""
    width = 8 * words.dtype.itemsize
    first, low = divmod(start, width)
    window, *others = (
        lax.index_in_dim(words, i, -1, keepdims=False).astype(jnp.uint32)
        for i in range(first, -(-(start + length) // width))
    )
    if not others:
        return window, low
    shifted = (word << (i * width - low) for i, word in enumerate(others, 1))
    return functools.reduce(operator.or_, shifted, window >> low), 0


def _top_field(words: jax.Array, format: CodeFormat) -> jax.Array:
    is_signed = integer_dtype(format).kind == "i"
    words = words.astype(jnp.int32) if is_signed else words
    return (words >> (32 - storage_bits(format))).astype(jnp.int32)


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
