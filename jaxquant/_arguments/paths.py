"""Paths such as "layers/0/weight", by which rules, files and reports name a pytree's leaves."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

from jaxquant._types.qarray import QArray

Keys = tuple[Hashable, ...]

_MOST_LISTED = 20


def is_qarray(node: Any) -> bool:
    return isinstance(node, QArray)


def is_leaf(node: Any) -> bool:
    return is_qarray(node) or jax.tree_util.all_leaves([node])


def unboxed(node: Any) -> Any:
    """What is inside a node whose only child is `.value`, such as a Flax `Param`.

    People write `layer.kernel` for such a weight, so its box is no part of the path.
    """
    while not is_leaf(node):
        entries = _entries(node)
        if [entry for entry, _ in entries] != [GetAttrKey("value")]:
            break
        node = entries[0][1]
    return node


def children(node: Any) -> list[tuple[Hashable, Any]]:
    """The keys and subtrees one level down, in JAX's order."""
    return [(_plain_key(entry), child) for entry, child in _entries(node)]


def leaves_with_keys(tree: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """The leaves in JAX's order, where a `QArray` is one leaf."""
    tree = unboxed(tree)
    if is_leaf(tree):
        yield keys, tree
        return
    for key, child in children(tree):
        yield from leaves_with_keys(child, (*keys, key))


def with_leaves(tree: Any, leaves: Iterable[Any]) -> Any:
    """A tree like `tree`, from leaves in the order of `leaves_with_keys`."""
    return jax.tree.unflatten(jax.tree.structure(tree, is_leaf=is_qarray), leaves)


def path_of(keys: Keys) -> str:
    return "/".join(map(str, keys))


def listed(paths: Iterable[str]) -> str:
    """Paths for an error message."""
    shown = list(map(repr, paths))
    if len(shown) > _MOST_LISTED:
        return f"{', '.join(shown[:_MOST_LISTED])} and {len(shown) - _MOST_LISTED} more"
    return ", ".join(shown) or "none"


def _entries(node: Any) -> list[tuple[Any, Any]]:
    flat = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return [(path[0], child) for path, child in flat]


def _plain_key(entry: Any) -> Hashable:
    if isinstance(entry, DictKey | FlattenedIndexKey):
        return entry.key
    if isinstance(entry, SequenceKey):
        return entry.idx
    return entry.name if isinstance(entry, GetAttrKey) else str(entry)
