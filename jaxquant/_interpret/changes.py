"""A traced function works on copies of its arguments. What it changes in them is carried back."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from jaxquant._arguments.paths import children, is_leaf
from jaxquant._types.suspect import warn


def carry_back(tree: Any, changes: Mapping[int, Any] | None) -> None:
    """Sets the leaves at these positions. None stands for a change of the tree's structure."""
    if changes is None:
        return _warn_of_loss()
    places = list(_places(tree)) if changes else []
    for position, value in changes.items():
        try:
            _assign(*places[position], value)
        except (AttributeError, TypeError):
            return _warn_of_loss()
    return None


def _assign(node: Any, key: Any, value: Any) -> None:
    if isinstance(node, Mapping) or not isinstance(key, str):
        node[key] = value
    else:
        # A box such as a Flax `Variable` has a setter for its field.
        getattr(node, f"set_{key}", partial(setattr, node, key))(value)


def _places(node: Any) -> Iterator[tuple[Any, Any]]:
    for key, child in children(node):
        yield from [(node, key)] if is_leaf(child) else _places(child)


def _warn_of_loss() -> None:
    warn(
        "The function adds or replaces parts of its arguments, but works on copies of them, so "
        "the change is lost. Return what it changes, as under `jax.jit`."
    )
