"""Puts the leaves of a file into a tree of the caller's own classes."""

from typing import Any

import jax

from jaxquant._arguments.paths import Keys, is_stored_leaf, leaves_with_keys, listed, path_of
from jaxquant._arguments.ties import with_leaves_and_ties
from jaxquant._files.arrays import host_bits
from jaxquant._files.callables import holds_arrays, is_function
from jaxquant._types.suspect import warn

# Stands where a function was saved.
OMITTED = object()


def fill(like: Any, loaded: Any) -> Any:
    found = dict(leaves_with_keys(loaded))
    wanted = list(leaves_with_keys(like, is_leaf=is_stored_leaf))
    expected = {keys for keys, _ in wanted}
    missing = [keys for keys, leaf in wanted if keys not in found and not callable(leaf)]
    extra = [keys for keys, leaf in found.items() if keys not in expected and leaf is not OMITTED]
    if missing or extra:
        raise ValueError(
            f"`like` does not have the structure of the file. Only in `like`: "
            f"{listed(map(path_of, missing))}. Only in the file: {listed(map(path_of, extra))}."
        )
    leaves = [_fitted(keys, own, found.get(keys, OMITTED)) for keys, own in wanted]
    # By their bits, since a file of version 1 has a copy for each use of a layer.
    return with_leaves_and_ties(like, leaves, _have_same_bits, is_stored_leaf)


def _fitted(keys: Keys, own: Any, stored: Any) -> Any:
    if stored is OMITTED and callable(own):
        if not is_function(own) and holds_arrays(own):
            warn(
                f"The {type(own).__name__} at {path_of(keys)!r} is no pytree, so its arrays are "
                f"those of `like`, and not from the file."
            )
        return own
    if _kind(own) != _kind(stored):
        raise ValueError(
            f"At {path_of(keys)!r}, `like` has {_kind(own)}, but the file has {_kind(stored)}."
        )
    return stored


def _have_same_bits(one: Any, other: Any) -> bool:
    def contents(leaf: Any) -> Any:
        parts, structure = jax.tree.flatten(leaf)
        return structure, [(a.dtype, a.shape, a.tobytes()) for a in map(host_bits, parts)]

    return one is other or contents(one) == contents(other)


def _kind(leaf: Any) -> str:
    if leaf is OMITTED or callable(leaf):
        return "a function"
    return f"the shape {tuple(getattr(leaf, 'shape', ()))}"
