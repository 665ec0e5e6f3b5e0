"""Arrays that belong to a pytree without being its leaves, so that nothing can train them."""

from typing import Any

import jax
import numpy as np


class Frozen:
    """For a static field. `jax.grad` refuses integer leaves, and weight decay shrinks float ones.

    To `jax.jit` the arrays are constants, so two are equal only if they have the same bits.
    """

    def __init__(self, tree: Any) -> None:
        self._structure: Any
        self._leaves, self._structure = jax.tree.flatten(tree)

    @property
    def tree(self) -> Any:
        return jax.tree.unflatten(self._structure, self._leaves)

    def thaw(self) -> Any:
        """The tree to compute with. XLA must not fold constants that may expand to floats."""
        return jax.lax.optimization_barrier(self.tree)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Frozen) or self._structure != other._structure:
            return False
        return all(map(_is_same, self._leaves, other._leaves))

    def __hash__(self) -> int:
        return hash(tuple(leaf.shape for leaf in self._leaves))

    def __repr__(self) -> str:
        return f"Frozen({jax.tree.map(jax.typeof, self.tree)})"


def _is_same(a: Any, b: Any) -> bool:
    """Only copies, as from a pickle, have their bytes read."""
    if a is b:
        return True
    if not all(map(_is_readable, (a, b))) or (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    is_placed_alike = getattr(a, "sharding", None) == getattr(b, "sharding", None)
    return is_placed_alike and np.asarray(a).tobytes() == np.asarray(b).tobytes()


def _is_readable(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer):
        return False
    return isinstance(x, np.ndarray) or (isinstance(x, jax.Array) and x.is_fully_addressable)
