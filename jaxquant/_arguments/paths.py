"""Paths such as "layers/0/weight", by which rules, files and reports name a pytree's leaves."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

from jaxquant._types.adapter import Adapted
from jaxquant._types.qarray import QArray
from jaxquant._types.stand_in import StandIn

Keys = tuple[Hashable, ...]

_MOST_LISTED = 20
# Python's stack, and its JSON, have room for a little more.
_DEEPEST = 256


def is_qarray(node: Any) -> bool:
    return isinstance(node, QArray)


def is_adapted(node: Any) -> bool:
    return isinstance(node, Adapted)


def is_quantized(node: Any) -> bool:
    """Whether it is a weight that only `quantized` can hand to a model."""
    return isinstance(node, QArray | StandIn)


def is_leaf(node: Any) -> bool:
    return is_quantized(node) or jax.tree_util.all_leaves([node])


def is_stored_leaf(node: Any) -> bool:
    """A file holds an adapter's factors, and not its base."""
    return is_leaf(node) and not is_adapted(node)


def unboxed(node: Any) -> Any:
    """What is inside a node whose only child is `.value`, such as a Flax `Param`.

    People write `layer.kernel` for such a weight, so its box is no part of the path.
    """
    for _ in range(_DEEPEST):
        entries = [] if is_leaf(node) else _entries(node)
        if [entry for entry, _ in entries] != [GetAttrKey("value")]:
            return node
        node = entries[0][1]
    raise _too_deep(("value",) * _DEEPEST)


def is_variable(node: Any) -> bool:
    """Whether it is a box of Flax NNX, whose optimizer takes only arrays for their values."""
    return hasattr(type(node), "get_metadata") and unboxed(node) is not node


def check_depth(keys: Keys) -> None:
    if len(keys) > _DEEPEST:
        raise _too_deep(keys)


def children(node: Any) -> list[tuple[Hashable, Any]]:
    """The keys and subtrees one level down, in JAX's order."""
    return [(_plain_key(entry), child) for entry, child in _entries(node)]


def with_children(node: Any, subtrees: Iterable[Any]) -> Any:
    """A new node like `node`, from subtrees in the order of `children`."""
    if type(node) not in (dict, defaultdict):
        return jax.tree.unflatten(_one_level(node)[1], subtrees)
    items = dict(zip(_ordered_keys(node), subtrees, strict=True))
    return items if type(node) is dict else defaultdict(node.default_factory, items)


def leaves_with_keys(
    tree: Any, keys: Keys = (), is_leaf: Callable[[Any], bool] = is_leaf
) -> Iterator[tuple[Keys, Any]]:
    """The leaves in JAX's order, where a `QArray` is one leaf."""
    check_depth(keys)
    tree = unboxed(tree)
    if is_leaf(tree):
        yield keys, tree
        return
    for key, child in children(tree):
        yield from leaves_with_keys(child, (*keys, key), is_leaf)


def path_of(keys: Keys) -> str:
    return "/".join(map(str, keys))


def listed(paths: Iterable[str]) -> str:
    """Paths for an error message."""
    shown = list(map(repr, paths))
    if len(shown) > _MOST_LISTED:
        return f"{', '.join(shown[:_MOST_LISTED])} and {len(shown) - _MOST_LISTED} more"
    return ", ".join(shown) or "none"


def listed_by_remark(remarks: Iterable[tuple[str, str]]) -> str:
    """From (path, remark), an indented line for each remark with all its paths."""
    paths = defaultdict(list)
    for path, remark in remarks:
        paths[remark].append(path)
    return "".join(f"  {listed(own)}: {remark}.\n" for remark, own in paths.items())


def _too_deep(keys: Keys) -> ValueError:
    return ValueError(
        f"The tree contains itself, or is more than {_DEEPEST} levels deep, along the path "
        f"{path_of((*keys[:8], '...'))!r}."
    )


def _entries(node: Any) -> list[tuple[Any, Any]]:
    if type(node) in (dict, defaultdict):
        return [(DictKey(key), node[key]) for key in _ordered_keys(node)]
    return [(path[0], child) for path, child in _one_level(node)[0]]


def _ordered_keys(node: dict[Any, Any]) -> list[Any]:
    # JAX sorts keys too, but refuses those that do not compare, such as 0 and "a".
    with contextlib.suppress(TypeError):
        return sorted(node)
    return list(node)


def _one_level(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    # JAX must never follow a cycle: it does not give back the stack that it runs out of.
    return jax.tree.flatten_with_path(node, lambda path, _: bool(path), is_leaf_takes_path=True)


def _plain_key(entry: Any) -> Hashable:
    if isinstance(entry, DictKey | FlattenedIndexKey):
        return entry.key
    if isinstance(entry, SequenceKey):
        return entry.idx
    return entry.name if isinstance(entry, GetAttrKey) else str(entry)
