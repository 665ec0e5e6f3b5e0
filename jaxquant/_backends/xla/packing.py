"""Codes to and from their stored form: a little-endian bit stream along the last axis."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.plans.stored import Stored
from jaxquant._backends.xla.blocks import check_whole_shards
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
    bits, lanes, rows = storage_bits(format), lane_count(format), codes.ndim - 1
    _check_whole_runs(codes, lanes, format)
    runs = in_runs(codes.astype(jnp.uint8) & ((1 << bits) - 1), rows, lanes)
    starts = np.arange(0, lanes * bits, 8).reshape(*[1] * codes.ndim, -1)

    def share(i: int) -> jax.Array:
        """The bits that code `i` gives to each byte. A shift of 8 or more leaves none."""
        above = i * bits - starts
        up, down = (np.clip(shift, 0, 8).astype(np.uint8) for shift in (above, -above))
        return runs[..., i : i + 1] << up >> down

    return joined(
        functools.reduce(operator.or_, map(share, range(lanes))),
        data_shape(format, codes.shape)[-1],
    )


def unpack(data: jax.Array, stored: Stored) -> jax.Array:
    """One code an element, in the format's `integer_dtype`."""
    format = stored.format
    if not is_packed(format):
        return data
    lanes = lane_count(format)
    _check_whole_runs(data, lanes * storage_bits(format) // 8, format)
    codes = fields(as_words(data, lanes, format), format).astype(integer_dtype(format))
    return joined(codes, stored.shape(data)[-1])


def lane_count(format: CodeFormat) -> int:
    """The fewest codes that fill whole bytes. Each place in such a run is a lane."""
    return 8 // math.gcd(storage_bits(format), 8)


def as_words(data: jax.Array, count: int, format: CodeFormat) -> jax.Array:
    """Cuts rows into runs of `count` codes, in the widest integers that make one up."""
    length = count * storage_bits(format) // 8
    size, runs = math.gcd(length, 4), in_runs(data, data.ndim - 1, length)
    runs = runs if size == 1 else runs.reshape(*runs.shape[:-1], length // size, size)
    return lax.bitcast_convert_type(runs, np.dtype(f"uint{8 * size}"))


def joined(runs: jax.Array, length: int) -> jax.Array:
    """Undoes `in_runs` for the last axis."""
    stream = lax.collapse(runs, runs.ndim - 2)
    return stream if stream.shape[-1] == length else lax.slice_in_dim(stream, 0, length, axis=-1)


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


def fields_by_iota(words: jax.Array, format: CodeFormat) -> jax.Array:
    """`fields` for runs of one word. A CPU unrolls shifts that it computes, but not a table's."""
    bits = storage_bits(format)
    places = lax.broadcasted_iota(jnp.uint32, (*words.shape[:-1], 32 // bits), words.ndim - 1)
    return _top_field(words << (32 - bits - bits * places), format)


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


def _check_whole_runs(array: jax.Array, length: int, format: CodeFormat) -> None:
    units = f"runs of {lane_count(format) * storage_bits(format)} bits"
    check_whole_shards(array, array.ndim - 1, -(-array.shape[-1] // length), units)
