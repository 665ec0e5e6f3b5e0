"""Finds and replaces whole nodes of a pytree, by the paths that its leaves have."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxquant._arguments.paths import Keys, check_depth, children, is_leaf, unboxed, with_children
from jaxquant._arguments.ties import is_stateful


def is_checkpoint(params: Any) -> bool:
    """A `Checkpoint` is no pytree, as it reads each tensor only when that is asked for."""
    return isinstance(params, Mapping) and hasattr(type(params), "shapes")


def read_whole(params: Any) -> Any:
    return dict(params) if is_checkpoint(params) else params


def find_nodes(tree: Any, is_wanted: Callable[[Any], bool]) -> dict[Keys, Any]:
    found: dict[Keys, Any] = {}
    map_nodes(found.setdefault, tree, is_wanted)
    return found


def map_nodes(
    function: Callable[[Keys, Any], Any],
    tree: Any,
    is_wanted: Callable[[Any], bool],
    *,
    shares_rest: bool = True,
) -> Any:
    """A layer that NNX shares is visited once, and stays shared.

    With `shares_rest`, the parts in which nothing changes are not copied.
    """
    # Each entry holds its node, so that no other can take its id.
    seen: dict[int, tuple[Any, Any]] = {}

    def rebuilt(node: Any, keys: Keys) -> Any:
        check_depth(keys)
        if is_wanted(node):
            return function(keys, node)
        if is_leaf(node):
            return node
        if id(node) in seen:
            return seen[id(node)][1]
        is_box = unboxed(node) is not node
        pairs = [(old, rebuilt(old, keys if is_box else (*keys, k))) for k, old in children(node)]
        is_kept = shares_rest and all(old is new for old, new in pairs)
        new = node if is_kept else with_children(node, [new for _, new in pairs])
        if is_stateful(node):
            seen[id(node)] = node, new
        return new

    return rebuilt(tree, ())
