"""Puts the leaves of a file into a tree of the caller's own classes."""

from collections.abc import Iterator
from typing import Any

from jaxquant._arguments.paths import (
    Keys,
    children,
    is_leaf,
    leaves_with_keys,
    listed,
    path_of,
    with_leaves,
)

# Stands where a function was saved.
OMITTED = object()


def fill(like: Any, loaded: Any) -> Any:
    found, wanted = dict(_stored_leaves(loaded)), list(leaves_with_keys(like))
    expected = {keys for keys, _ in wanted}
    missing = [keys for keys, leaf in wanted if keys not in found and not callable(leaf)]
    extra = [keys for keys, leaf in found.items() if keys not in expected and leaf is not OMITTED]
    if missing or extra:
        raise ValueError(
            f"`like` does not have the structure of the file. Only in `like`: "
            f"{listed(map(path_of, missing))}. Only in the file: {listed(map(path_of, extra))}."
        )
    return with_leaves(like, [_fitted(keys, own, found.get(keys, OMITTED)) for keys, own in wanted])


def _stored_leaves(tree: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if is_leaf(tree):
        yield keys, tree
        return
    # JAX would sort a dict, but the keys of another class need not be comparable.
    for key, child in tree.items() if isinstance(tree, dict) else children(tree):
        yield from _stored_leaves(child, (*keys, key))


def _fitted(keys: Keys, own: Any, stored: Any) -> Any:
    if stored is OMITTED and callable(own):
        return own
    if _kind(own) != _kind(stored):
        raise ValueError(
            f"At {path_of(keys)!r}, `like` has {_kind(own)}, but the file has {_kind(stored)}."
        )
    return stored


def _kind(leaf: Any) -> str:
    if leaf is OMITTED or callable(leaf):
        return "a function"
    return f"the shape {tuple(getattr(leaf, 'shape', ()))}"
