"""Arrays that no optimizer changes, though they lie among the float leaves that it updates.

`jax.grad` refuses integer leaves, weight decay shrinks float ones, and checkpoints leave static
fields out. So each number's bits become signs along a new axis, and then the sign of a 1:

    | b0 | b1 | ... | b7 | + | x unit        an 8-bit number, with its low bit first

The gradient is zero, and all have one magnitude. So an optimizer does the same to each, up to its
sign, however long it runs. Decay ends at the smallest floats or at ±0, which keep their signs too.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Digits = tuple[jax.Array, ...]

# Steps that do not shrink with it round away: noise, and Adam's after `add_decayed_weights`.
_UNIT = 2.0**24
# Checkpoints of release 0.1 have hexadecimal digits, from -8 to 7 units.
HEXADECIMAL_BITS, _MIDDLE = 4, 8


def freeze(tree: Any) -> Digits:
    return tuple(map(_as_signs, jax.tree.leaves(tree)))


def thaw(frozen: Digits, like: Any) -> Any:
    """`like` has the structure and dtypes of the tree that was frozen."""
    leaves, structure = jax.tree.flatten(like)
    arrays = [_from_digits(rows, leaf.dtype) for rows, leaf in zip(frozen, leaves, strict=True)]
    return jax.tree.unflatten(structure, arrays)


def is_intact(frozen: Digits, like: Any) -> jax.Array:
    def is_clear(rows: jax.Array, leaf: Any) -> jax.Array:
        if _digit_bits(rows, leaf.dtype) == HEXADECIMAL_BITS:
            return jnp.all(jnp.abs(_in_units(rows) - jnp.round(_in_units(rows))) < 0.4)
        sizes = jnp.abs(rows)
        is_erased = ~jnp.any((rows != 0) | jnp.signbit(rows))
        return jnp.all(sizes.max(-1) <= 4 * sizes.min(-1)) & ~is_erased

    return jnp.all(jnp.stack(list(map(is_clear, frozen, jax.tree.leaves(like)))))


def opaque_zero(frozen: Digits) -> jax.Array:
    """Added to anything in a loss, it hides from XLA that the gradient of `frozen` is zero.

    XLA would fold plain SGD with decay into `x - rate * x`, which turns -0 into +0.
    """
    parts = [jnp.where(jnp.isnan(rows), rows, 0).sum(dtype=jnp.float32) for rows in frozen]
    return jnp.stack(parts).sum()


def _as_signs(x: jax.Array) -> jax.Array:
    words = lax.bitcast_convert_type(x, _unsigned(x.dtype))[..., None]
    bits = jnp.concatenate([(words >> _shifts(words, 1)) & 1, jnp.ones_like(words)], -1)
    return (2 * bits.astype(jnp.float32) - 1) * _UNIT


def _from_digits(rows: jax.Array, dtype: np.dtype) -> jax.Array:
    if (bits := _digit_bits(rows, dtype)) == HEXADECIMAL_BITS:
        digits = jnp.round(_in_units(rows)) + _MIDDLE
    else:
        digits = jnp.signbit(rows[..., :-1]) == jnp.signbit(rows[..., -1:])
    digits = digits.astype(_unsigned(dtype))
    return lax.bitcast_convert_type((digits << _shifts(digits, bits)).sum(-1, digits.dtype), dtype)


def _digit_bits(rows: jax.Array, dtype: np.dtype) -> int:
    return 8 * dtype.itemsize // (rows.shape[-1] - 1)


def _in_units(rows: jax.Array) -> jax.Array:
    rows = lax.stop_gradient(rows).astype(jnp.float32)
    return rows[..., :-1] / rows[..., -1:]


def _shifts(words: jax.Array, bits: int) -> np.ndarray:
    shifts = np.arange(0, 8 * words.dtype.itemsize, bits, dtype=words.dtype)
    return shifts[(None,) * (words.ndim - 1)]


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"uint{8 * dtype.itemsize}")
