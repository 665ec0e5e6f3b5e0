"""Small floats, packed blocks and stochastic rounding, beside the fastest of several jnp forms."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxquant as jq
from benchmarks.cases import COPY, OURS, Case, Contest, Scope
from benchmarks.contenders import jitted, memory_copy, on_torch, tree_bytes
from benchmarks.data import normal, square

BLOCK = 32
BLOCK_AXES = {"last axis": 1, "first axis": 0}
PRESETS = ("mxfp8", "mxfp4", "nvfp4", "nf4")
FLOAT4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def beside_copy(entries: dict[str, Any], moved: int, tolerance: float = 0.01) -> Contest:
    return Contest(entries | {COPY: memory_copy(moved)}, tolerance, moved)


def float4_by_comparisons(x: jax.Array) -> jax.Array:
    code = jnp.signbit(x).astype(jnp.uint8) << 3
    for index, (low, high) in enumerate(pairwise(FLOAT4_MAGNITUDES)):
        # Ties go to the even code.
        code += (jnp.greater_equal if index % 2 else jnp.greater)(jnp.abs(x), (low + high) / 2)
    return lax.bitcast_convert_type(code.astype(jnp.uint4), jnp.float4_e2m1fn)


def cast_contest(dtype: str, size: int) -> Contest:
    x = normal(*square(size))
    largest = float(jnp.finfo(dtype).max)
    forms = [lambda x: x.astype(dtype), lambda x: x.clip(-largest, largest).astype(dtype)]
    entries: dict[str, Any] = {OURS: jitted(lambda x: jq.cast(x, dtype), x)}
    if dtype == "float4_e2m1fn":
        forms.append(float4_by_comparisons)
        # JAX unpacks a 4-bit result to a byte a value as it leaves `jit`. No cast avoids that.
        entries["fp4 zeros"] = jitted(jnp.zeros_like, x.astype(jnp.dtype(dtype)), values=None)
    entries["jnp"] = [jitted(form, x) for form in forms]
    if dtype.startswith("float8"):
        entries["torch"] = on_torch(lambda torch, x: partial(x.to, getattr(torch, dtype)), x)
    return beside_copy(entries, x.nbytes + x.size)


def packed_float4_contest(size: int) -> Contest:
    """The same conversion into bytes, which leave `jit` as they are."""
    x = normal(*square(size))

    def plain(convert: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(convert(x).reshape(len(x), -1, 2), jnp.uint8)

    forms = [lambda x: x.astype(jnp.float4_e2m1fn), float4_by_comparisons]
    entries = {
        OURS: jitted(lambda x: jq.quantize(x, "float4_e2m1fn", 1.0).data, x),
        "jnp": [jitted(partial(plain, form), x) for form in forms],
    }
    return beside_copy(entries, x.nbytes + x.size // 2)


def in_blocks(x: jax.Array, axis: int) -> jax.Array:
    """Splits `axis` in two, of which the second runs within a block."""
    return x.reshape(*x.shape[:axis], -1, BLOCK, *x.shape[axis + 1 :])


def unpack_by_stacking(data: jax.Array) -> jax.Array:
    signed = lax.bitcast_convert_type(data, jnp.int8)
    return jnp.stack([signed << 4 >> 4, signed >> 4], axis=-1)


def unpack_by_shifting(dtype: Any, data: jax.Array) -> jax.Array:
    """Reads words of `dtype`, and moves each code to the top and back down with its sign."""
    bits = jnp.iinfo(dtype).bits
    parts = data if bits == 8 else data.reshape(len(data), -1, bits // 8)
    words = lax.bitcast_convert_type(parts, dtype)
    return words[..., None] << jnp.arange(bits - 4, -1, -4, dtype) >> bits - 4


def unpack_by_table(data: jax.Array) -> jax.Array:
    every_byte = np.arange(256, dtype=np.uint8)
    return unpack_by_stacking(every_byte).astype(jnp.float32)[data]


UNPACKERS = [
    unpack_by_stacking,
    partial(unpack_by_shifting, jnp.int8),
    partial(unpack_by_shifting, jnp.int32),
    unpack_by_table,
    partial(lax.bitcast_convert_type, new_dtype=jnp.int4),
]


def pack_by_slicing(codes: jax.Array) -> jax.Array:
    return (codes[:, ::2] & 15 | codes[:, 1::2] << 4).astype(jnp.uint8)


def pack_by_words(codes: jax.Array) -> jax.Array:
    pairs = lax.bitcast_convert_type(codes.reshape(len(codes), -1, 2), jnp.uint16)
    return (pairs & 15 | pairs >> 4 & 240).astype(jnp.uint8)


def largest_magnitude(blocks: jax.Array, axis: int) -> jax.Array:
    return jnp.abs(blocks).max(axis, keepdims=True)


def largest_magnitude_by_halving(blocks: jax.Array, axis: int) -> jax.Array:
    largest = jnp.abs(blocks)
    while largest.shape[axis] > 1:
        largest = jnp.maximum(*jnp.split(largest, 2, axis))
    return largest


def dequantize_contest(axis: int, size: int) -> Contest:
    x = normal(*square(size))
    q = jq.quantize(x, jq.Scheme("int4", axis=axis, block_size=BLOCK))

    def plain(unpack: Callable[..., jax.Array], data: jax.Array, scale: jax.Array) -> jax.Array:
        codes = in_blocks(unpack(data).reshape(x.shape), axis).astype(jnp.float32)
        return (codes * jnp.expand_dims(scale, axis + 1)).reshape(x.shape)

    entries = {
        OURS: jitted(jq.dequantize, q),
        "jnp": [jitted(partial(plain, unpack), q.data, q.scale) for unpack in UNPACKERS],
    }
    if axis == 0:
        along_last = jq.quantize(x, jq.Scheme("int4", block_size=BLOCK))
        entries["ours, last axis"] = jitted(jq.dequantize, along_last, values=None)
    return beside_copy(entries, q.nbytes + x.nbytes)


def calibrate_contest(bits: int, axis: int, size: int) -> Contest:
    x = normal(*square(size))
    high = 2 ** (bits - 1) - 1

    def ours(axis: int, x: jax.Array) -> jq.QArray:
        return jq.quantize(x, jq.Scheme(f"int{bits}", axis=axis, block_size=BLOCK))

    def plain(largest: Any, pack: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        blocks = in_blocks(x, axis)
        scale = largest(blocks, axis + 1) / high
        scale = jnp.where(scale == 0, 1, scale)
        codes = jnp.clip(jnp.round(blocks / scale), -high - 1, high).astype(jnp.int8)
        return pack(codes.reshape(x.shape)), scale

    packers = [pack_by_slicing, pack_by_words] if bits == 4 else [lambda codes: codes]
    forms = product([largest_magnitude, largest_magnitude_by_halving], packers)
    entries = {
        OURS: jitted(partial(ours, axis), x, values=lambda q: (q.data, q.scale)),
        "jnp": [jitted(partial(plain, *form), x) for form in forms],
    }
    if axis == 0:
        entries["ours, last axis"] = jitted(partial(ours, 1), x, values=None)
    return beside_copy(entries, tree_bytes(x, jax.eval_shape(partial(ours, axis), x)))


def stochastic_cast_contest(size: int) -> Contest:
    arguments = normal(*square(size)), jax.random.key(0)

    def ours(x: jax.Array, key: jax.Array) -> jax.Array:
        return jq.cast(x, jnp.bfloat16, rounding="stochastic", key=key)

    def plain(dtype: Any, x: jax.Array, key: jax.Array) -> jax.Array:
        noise = jax.random.bits(key, x.shape, dtype) & 0xFFFF
        bits = (lax.bitcast_convert_type(x, jnp.uint32) + noise) >> 16
        return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)

    forms = [jitted(partial(plain, dtype), *arguments) for dtype in (jnp.uint16, jnp.uint32)]
    return beside_copy({OURS: jitted(ours, *arguments), "jnp": forms}, 6 << size)


def stochastic_quantize_contest(size: int) -> Contest:
    arguments = normal(*square(size)), np.float32(0.03), jax.random.key(0)

    def ours(x: jax.Array, scale: jax.Array, key: jax.Array) -> jax.Array:
        return jq.quantize(x, "int8", scale, rounding="stochastic", key=key).data

    def plain(x: jax.Array, scale: jax.Array, key: jax.Array) -> jax.Array:
        codes = jnp.floor(x / scale + jax.random.uniform(key, x.shape))
        return jnp.clip(codes, -128, 127).astype(jnp.int8)

    entries = {OURS: jitted(ours, *arguments), "jnp": jitted(plain, *arguments)}
    # The two use their random bits differently, so codes may differ by one.
    return beside_copy(entries, 5 << size, tolerance=0.05)


def preset_contest(operation: str, preset: str, size: int) -> Contest:
    x = normal(*square(size))
    quantize = partial(jq.quantize, scheme=preset)
    q = quantize(x)
    call = (jq.dequantize, q) if operation == "dequantize" else (quantize, x)
    return beside_copy({OURS: jitted(*call, values=None)}, x.nbytes + q.nbytes)


def cases(scope: Scope) -> Iterator[Case]:
    for size in scope.sizes or (20, 24):
        for dtype in ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"):
            yield Case(f"cast float32 to {dtype}", size, partial(cast_contest, dtype, size))
        yield Case("float32 to packed float4", size, partial(packed_float4_contest, size))
        for along, axis in BLOCK_AXES.items():
            name = f"dequantize int4 blocks, {along}"
            yield Case(name, size, partial(dequantize_contest, axis, size))
            for bits in (8, 4):
                name = f"calibrate and quantize int{bits} blocks, {along}"
                yield Case(name, size, partial(calibrate_contest, bits, axis, size))
        yield Case("stochastic cast to bfloat16", size, partial(stochastic_cast_contest, size))
        yield Case("stochastic quantize to int8", size, partial(stochastic_quantize_contest, size))
        for operation, preset in product(("dequantize", "calibrate and quantize"), PRESETS):
            contest = partial(preset_contest, operation, preset, size)
            yield Case(f"{operation} {preset}", size, contest)
