"""The rounding modes, on a magnitude whose low bits are to be dropped."""

import jax
import jax.numpy as jnp


def word_bits(words: jax.Array) -> int:
    return words.dtype.itemsize * 8


def round_shifted(
    magnitude: jax.Array,
    dropped: jax.Array,
    negative: jax.Array,
    mode: str,
    random: jax.Array | None,
    base: jax.Array | int = 0,
) -> jax.Array:
    """`base + magnitude / 2^dropped`, rounded to an integer. `dropped` may exceed the word size."""
    bits, word = word_bits(magnitude), magnitude.dtype.type
    dropped = dropped.astype(word)
    kept = magnitude >> dropped
    whole = base + kept
    # XLA defines a shift by the word size or more as 0, so only one of these counts.
    fraction = (magnitude << (bits - dropped)) | (magnitude >> (dropped - bits))
    half = word(1 << (bits - 1))
    inexact = (kept << dropped) != magnitude

    match mode:
        case "nearest_even":
            away = (fraction | (whole & 1)) > half
        case "nearest_away":
            away = fraction >= half
        case "toward_zero":
            return whole
        case "floor":
            away = inexact & negative
        case "ceil":
            away = inexact & ~negative
        case "to_odd":
            away = inexact & ((whole & 1) == 0)
        case "stochastic":
            assert random is not None
            away = (fraction >> (bits - 32)).astype(jnp.uint32) > ~random
    return whole + away.astype(word)


def overflows_to_infinity(mode: str, negative: jax.Array) -> jax.Array | bool:
    """Whether a finite value that rounds past the largest one becomes infinite."""
    if mode in ("floor", "ceil"):
        return negative if mode == "floor" else ~negative
    return mode not in ("toward_zero", "to_odd")
