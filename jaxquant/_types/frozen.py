"""Freezes arrays within a pytree, so that no gradient, optimizer or weight decay changes them.

The leaves of a tree are what `jax.grad` differentiates and an optimizer updates, and also all that
Orbax stores and `jax.eval_shape` can stand in for. No dtype is exempt from the first two. So
`freeze` has two places for an array, and neither can do the other's job:

    in the structure   costs nothing, but is in no checkpoint       an adapter's base
    in the leaves      is in checkpoints, at a float for each bit   a quantizer's start

In the leaves, a number's bits become signs along a new axis, followed by the sign of a 1:

    | b0 | b1 | ... | b7 | + | x unit        an 8-bit number, with its low bit first

The gradient is zero, and all have one magnitude. So an optimizer does the same to each, up to its
sign, however long it runs. Decay ends at the smallest floats or at ±0, which keep their signs too.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Signs = tuple[jax.Array, ...]

# Steps that do not shrink with it round away: noise, and Adam's after `add_decayed_weights`.
_UNIT = 2.0**24
# Checkpoints of release 0.1 have hexadecimal digits in place of signs, from -8 to 7 units.
HEXADECIMAL_BITS, _MIDDLE = 4, 8


def freeze(tree: Any, place: Literal["leaves", "structure"], *, keeps_alive: bool = False) -> Any:
    """Returns a tuple of float leaves, or an object for a static field.

    JAX's caches keep structures for good, so these refer to their arrays weakly by default.
    """
    if place == "structure":
        return Static(tree, keeps_alive)
    return tuple(map(_as_signs, jax.tree.leaves(tree)))


def thaw(frozen: Static | Signs, like: Any = None) -> Any:
    """Returns the tree that was frozen. Leaves need `like` for its structure and dtypes."""
    if isinstance(frozen, Static):
        return frozen.tree()
    leaves, structure = jax.tree.flatten(like)
    arrays = [_from_digits(rows, leaf.dtype) for rows, leaf in zip(frozen, leaves, strict=True)]
    return jax.tree.unflatten(structure, arrays)


def is_intact(frozen: Signs, like: Any) -> jax.Array:
    """Whether leaves can still be read, which pruning or a sum of unlike trees prevents."""

    def is_clear(rows: jax.Array, leaf: Any) -> jax.Array:
        if _digit_bits(rows, leaf.dtype) == HEXADECIMAL_BITS:
            return jnp.all(jnp.abs(_in_units(rows) - jnp.round(_in_units(rows))) < 0.4)
        sizes = jnp.abs(rows)
        is_erased = ~jnp.any((rows != 0) | jnp.signbit(rows))
        return jnp.all(sizes.max(-1) <= 4 * sizes.min(-1)) & ~is_erased

    return jnp.all(jnp.stack(list(map(is_clear, frozen, jax.tree.leaves(like)))))


def opaque_zero(frozen: Signs) -> jax.Array:
    """Added to anything in a loss, it hides from XLA that the gradient of `frozen` is zero.

    XLA would fold plain SGD with decay into `x - rate * x`, which turns -0 into +0.
    """
    parts = [jnp.where(jnp.isnan(rows), rows, 0).sum(dtype=jnp.float32) for rows in frozen]
    return jnp.stack(parts).sum()


def is_readable(x: Any) -> bool:
    """Whether this process has all bits of an array."""
    if isinstance(x, jax.core.Tracer):
        return False
    return isinstance(x, np.ndarray) or (isinstance(x, jax.Array) and x.is_fully_addressable)


class Static:
    """Arrays in a tree's structure. To `jax.jit` they are constants, so they compare by bits."""

    def __init__(self, tree: Any, keeps_alive: bool) -> None:
        self._structure: Any
        leaves, self._structure = jax.tree.flatten(tree)
        self._references = [_reference(leaf, keeps_alive) for leaf in leaves]

    @property
    def _leaves(self) -> list[Any]:
        return [reference() for reference in self._references]

    def tree(self) -> Any:
        leaves = self._leaves
        if any(leaf is None for leaf in leaves):
            raise ValueError(
                "The base of an adapter was freed, since only its tree's structure was left. Keep "
                "the tree from `add_adapters`, or the quantized one that it was made from."
            )
        return jax.tree.unflatten(self._structure, leaves)

    def __reduce__(self) -> Any:
        return Static, (self.tree(), True)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static) or self._structure != other._structure:
            return False
        return all(map(_is_same, self._leaves, other._leaves))

    def __hash__(self) -> int:
        return hash(self._structure)

    def __repr__(self) -> str:
        return f"Frozen({[getattr(leaf, 'shape', None) for leaf in self._leaves]})"


def _reference(leaf: Any, keeps_alive: bool) -> Callable[[], Any]:
    has_memory = isinstance(leaf, np.ndarray | jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return weakref.ref(leaf) if has_memory and not keeps_alive else lambda: leaf


def _is_same(a: Any, b: Any) -> bool:
    """Only copies, as from a pickle, have their bytes read."""
    if a is b:
        return a is not None
    if not all(map(is_readable, (a, b))) or (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    is_placed_alike = getattr(a, "sharding", None) == getattr(b, "sharding", None)
    return is_placed_alike and np.asarray(a).tobytes() == np.asarray(b).tobytes()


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
