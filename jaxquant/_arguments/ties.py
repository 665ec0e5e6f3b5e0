"""Arrays and layers that stand at several places in a tree, which `jax.tree.map` would untie."""

import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import numpy as np

from jaxquant._arguments.paths import (
    Keys,
    children,
    is_leaf,
    is_quantized,
    is_stored_leaf,
    leaves_with_keys,
    path_of,
    with_children,
)
from jaxquant._types.suspect import warn


def identity(array: Any) -> Hashable:
    """Equal for two arrays only if they are one. It holds for as long as the array lives."""
    if is_quantized(array):
        parts, structure = jax.tree.flatten(array)
        return structure, *map(identity, parts)
    # The tied weights of a torch `state_dict` are two objects over the same memory.
    if type(array) is np.ndarray:
        return array.ctypes.data, array.shape, array.strides, array.dtype
    return id(array)


def once_per_array(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `functools.cache`, for a function whose first argument is an array."""
    calls: dict[Hashable, tuple[Any, Any]] = {}

    def cached(array: Any, *others: Hashable) -> Any:
        if (key := (identity(array), others)) not in calls:
            calls[key] = array, function(array, *others)
        return calls[key][1]

    return cached


def with_leaves_and_ties(
    tree: Any,
    leaves: Iterable[Any],
    same: Callable[[Any, Any], bool] = operator.is_,
    is_leaf: Callable[[Any], bool] = is_leaf,
) -> Any:
    """A tree like `tree`, from leaves in the order of `leaves_with_keys`.

    A layer that `tree` holds twice is one layer in the result too, if its leaves are the `same` at
    both places.
    """
    remaining = iter(leaves)
    # Each entry holds its node, so that no other can take its id.
    first_seen: dict[int, tuple[Any, Keys, Any]] = {}
    untied: list[tuple[Keys, Keys]] = []

    def rebuilt(node: Any, keys: Keys) -> Any:
        if is_leaf(node):
            return next(remaining)
        new = with_children(node, [rebuilt(child, (*keys, key)) for key, child in children(node)])
        if not is_stateful(node):
            return new
        _, first_keys, first = first_seen.setdefault(id(node), (node, keys, new))
        if first is new or all(map(same, _leaves(first), _leaves(new))):
            return first
        untied.append((first_keys, keys))
        return new

    result = rebuilt(tree, ())
    if untied:
        one, other = map(path_of, untied[0])
        warn(f"{one!r} and {other!r} were tied, but get different values and are tied no longer.")
    return result


def is_stateful(node: Any) -> bool:
    """Whether it is an object that changes in place, as in Flax NNX, and not plain structure."""
    is_frozen = getattr(getattr(type(node), "__dataclass_params__", None), "frozen", False)
    return not (is_frozen or node is None or isinstance(node, dict | list | tuple))


def _leaves(tree: Any) -> list[Any]:
    return [leaf for _, leaf in leaves_with_keys(tree, is_leaf=is_stored_leaf)]
