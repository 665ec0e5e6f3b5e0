"""Arrays that belong to a pytree without being its leaves, so that nothing can train them."""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


class Frozen:
    """`jax.grad` refuses integer leaves, and weight decay shrinks float ones."""

    def __init__(self, tree: Any) -> None:
        self._structure: Any
        self._leaves, self._structure = jax.tree.flatten(tree)

    @property
    def tree(self) -> Any:
        return jax.tree.unflatten(self._structure, self._leaves)

    def thaw(self) -> Any:
        """The tree to compute with. XLA must not fold constants that may expand to floats."""
        return jax.lax.optimization_barrier(self.tree)


class Static:
    """What a tree's structure has of a `Frozen`.

    JAX's caches keep structures for good, so this keeps the arrays alive only as their `owner`.
    To `jax.jit` the arrays are constants, so two are equal only if they have the same bits.
    """

    def __init__(self, frozen: Frozen, owner: bool) -> None:
        self._structure = frozen._structure
        self._references = [_reference(leaf, owner) for leaf in frozen._leaves]

    @property
    def _leaves(self) -> list[Any]:
        return [reference() for reference in self._references]

    def frozen(self) -> Frozen:
        leaves = self._leaves
        if any(leaf is None for leaf in leaves):
            raise ValueError(
                "The base of an adapter was freed, since only its tree's structure was left. Keep "
                "the tree from `add_adapters`, or the quantized one that it was made from."
            )
        return Frozen(jax.tree.unflatten(self._structure, leaves))

    def __reduce__(self) -> Any:
        return Static, (self.frozen(), True)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Static) or self._structure != other._structure:
            return False
        return all(map(_is_same, self._leaves, other._leaves))

    def __hash__(self) -> int:
        return hash(self._structure)

    def __repr__(self) -> str:
        return f"Frozen({[getattr(leaf, 'shape', None) for leaf in self._leaves]})"


def _reference(leaf: Any, owner: bool) -> Callable[[], Any]:
    has_memory = isinstance(leaf, np.ndarray | jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return weakref.ref(leaf) if has_memory and not owner else lambda: leaf


def _is_same(a: Any, b: Any) -> bool:
    """Only copies, as from a pickle, have their bytes read."""
    if a is b:
        return a is not None
    if not all(map(is_readable, (a, b))) or (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    is_placed_alike = getattr(a, "sharding", None) == getattr(b, "sharding", None)
    return is_placed_alike and np.asarray(a).tobytes() == np.asarray(b).tobytes()


def is_readable(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer):
        return False
    return isinstance(x, np.ndarray) or (isinstance(x, jax.Array) and x.is_fully_addressable)
