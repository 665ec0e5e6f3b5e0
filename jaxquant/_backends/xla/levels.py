"""What the codes of a float format or a codebook stand for, in operations that XLA vectorizes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.xla.dequantize import look_up
from jaxquant._backends.xla.target import Target
from jaxquant._types.formats import (
    Codebook,
    CodeFormat,
    FloatFormat,
    IntFormat,
    special_codes,
    storage_bits,
)
from jaxquant._types.levels import IntegerLevels, code_values
from jaxquant._types.names import DTYPE_FORMATS, FLOAT32, NATIVE_FP8, VALUE_DTYPES

NATIVE_FLOATS = {DTYPE_FORMATS[dtype]: dtype for dtype in (*NATIVE_FP8, *VALUE_DTYPES)}


def code_levels(
    codes: jax.Array, format: FloatFormat | Codebook, table: IntegerLevels | None, target: Target
) -> jax.Array:
    """In float32. A `table` stands in for a codebook's own values."""
    if isinstance(format, FloatFormat):
        dtype = NATIVE_FLOATS.get(format)
        # A CPU has no instructions for fp8.
        if dtype and (format.bits > 8 or target.platform != "cpu"):
            return lax.bitcast_convert_type(codes.astype(f"uint{format.bits}"), dtype).astype(
                FLOAT32
            )
        if _fits_float16(format, target):
            return _through_float16(codes, format)
    values = np.array(table.levels, np.float32) * table.unit if table else code_values(format)
    if is_looked_up(format, target):
        return look_up(np.append(values, np.float32(np.nan)), codes)
    return _selected(values, codes, storage_bits(format))


def is_looked_up(format: CodeFormat, target: Target) -> bool:
    """Whether `code_levels` gathers from a table. Short ones are quicker to select from."""
    if isinstance(format, IntFormat):
        return False
    if isinstance(format, FloatFormat) and _fits_float16(format, target):
        return False
    return len(code_values(format)) > (4 if target.platform == "gpu" else 16)


def _fits_float16(format: FloatFormat, target: Target) -> bool:
    if target.platform is None:
        return False  # A TPU may flush the subnormals of float16.
    has_room = format.exponent_bits < 5 or (format.exponent_bits, format.specials) == (5, "ieee")
    is_in_range = abs(15 - format.bias) <= 100
    return has_room and is_in_range and format.mantissa_bits <= 10 and format.specials != "fnuz"


def _through_float16(codes: jax.Array, format: FloatFormat) -> jax.Array:
    """With its fields in those of a float16, a code has its value, apart from the bias."""
    codes, sign = codes.astype(jnp.int32), 1 << (format.bits - 1)
    magnitude, specials = codes & (sign - 1), special_codes(format)
    bits = magnitude << (10 - format.mantissa_bits) | (codes & sign) << (16 - format.bits)
    if specials.largest < sign - 1 and format.exponent_bits < 5:
        is_infinite = magnitude == (specials.infinity or -1)
        special = jnp.where(is_infinite, bits & 0x8000 | 0x7C00, 0x7E00)
        bits = jnp.where(magnitude > specials.largest, special, bits)
    halves = lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16)
    return halves.astype(FLOAT32) * np.float32(2.0 ** (15 - format.bias))


def _selected(values: np.ndarray, codes: jax.Array, code_bits: int) -> jax.Array:
    """`values[codes]`, a bit of the codes at a time. A code past the end gives NaN."""
    width = max(len(values) - 1, 1).bit_length()
    entries: list[Any] = [*values, *[np.float32(np.nan)] * ((1 << width) - len(values))]
    for bit in range(width):
        is_set = codes & (1 << bit) != 0
        entries = [
            jnp.where(is_set, b, a) for a, b in zip(entries[::2], entries[1::2], strict=True)
        ]
    return entries[0] if width == code_bits else jnp.where(codes >> width == 0, entries[0], np.nan)
