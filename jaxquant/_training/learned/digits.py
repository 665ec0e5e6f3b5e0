"""Arrays that no optimizer changes, though they lie among the float leaves that it updates.

`jax.grad` refuses integer leaves, weight decay shrinks float ones, and checkpoints leave static
fields out. So each number's bits become hexadecimal digits along a new axis, and then their unit:

    | d0 | d1 | d2 | d3 | 1 | x unit        a 16-bit number, with its low digit first

The gradient is zero, and decay shrinks the unit with the digits. What error is left is rounded off.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Digits = tuple[jax.Array, ...]

_BITS, _MIDDLE = 4, 8  # Digits run from -8 to 7, which halves their error.
# Far above a step that Adam takes without a gradient, as under `add_decayed_weights` before it.
_UNIT = 4096.0


def freeze(tree: Any) -> Digits:
    return tuple(map(_as_digits, jax.tree.leaves(tree)))


def thaw(frozen: Digits, like: Any) -> Any:
    """`like` has the structure and dtypes of the tree that was frozen."""
    leaves, structure = jax.tree.flatten(like)
    arrays = [_from_digits(rows, leaf.dtype) for rows, leaf in zip(frozen, leaves, strict=True)]
    return jax.tree.unflatten(structure, arrays)


@jax.jit
def is_intact(frozen: Digits) -> jax.Array:
    errors = [jnp.abs(digits - jnp.round(digits)).max() for digits in map(_in_units, frozen)]
    return jnp.all(jnp.stack(errors) < 0.4)


def _as_digits(x: jax.Array) -> jax.Array:
    words = lax.bitcast_convert_type(x, _unsigned(x.dtype))[..., None]
    digits = ((words >> _shifts(words)) & 15).astype(jnp.float32) - _MIDDLE
    return jnp.concatenate([digits, jnp.ones_like(words, jnp.float32)], -1) * _UNIT


def _from_digits(rows: jax.Array, dtype: np.dtype) -> jax.Array:
    digits = (jnp.round(_in_units(rows)) + _MIDDLE).astype(_unsigned(dtype))
    return lax.bitcast_convert_type((digits << _shifts(digits)).sum(-1, digits.dtype), dtype)


def _in_units(rows: jax.Array) -> jax.Array:
    rows = lax.stop_gradient(rows).astype(jnp.float32)
    return rows[..., :-1] / rows[..., -1:]


def _shifts(words: jax.Array) -> np.ndarray:
    shifts = np.arange(0, 8 * words.dtype.itemsize, _BITS, dtype=words.dtype)
    return shifts[(None,) * (words.ndim - 1)]


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"uint{8 * dtype.itemsize}")
