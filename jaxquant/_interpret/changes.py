"""A traced function works on copies of its arguments. What it changes in them is carried back."""

import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxquant._arguments.paths import children, is_leaf, unboxed
from jaxquant._arguments.ties import is_stateful

_REMOVED, _ALL_ITEMS = object(), object()
_PLAIN = jax.Array, bool, int, float, str


class Edit(NamedTuple):
    node: int  # Its place among the nodes of the arguments.
    key: Hashable


class Changes(NamedTuple):
    edits: Sequence[Edit]
    values: Sequence[Any]  # One for each edit.
    # The structure that nodes must have afterwards, where the function has changed it.
    structures: Mapping[int, Any]
    refusal: str | None = None  # Why the call cannot be completed.


class Original:
    """Stands in a changed value for a part of the arguments, which was only moved there."""

    def __init__(self, part: Any) -> None:
        self.part = part


class Snapshot:
    """The copy of a tree, before a function changes it."""

    def __init__(self, tree: Any, copy: Any) -> None:
        pairs = list(_side_by_side(tree, copy))
        # The box that a model expects around an adapted weight is not in the tree itself.
        self._boxes = {id(box) for part, box in pairs if is_leaf(part) and not is_leaf(box)}
        self._originals = {id(own): (own, part) for part, own in pairs}
        self._nodes = [own for part, own in pairs if not is_leaf(part)]
        self._before = [(self._entries(node), *_state(node)) for node in self._nodes]

    def changes(self) -> Changes:
        found: dict[Edit, Any] = {}
        structures, refusal = {}, None
        for index, node in enumerate(self._nodes):
            entries, subtrees, structure = self._before[index]
            edits = _differences(entries, self._entries(node))
            found |= {Edit(index, key): value for key, value in edits.items()}
            now = _state(node)
            if now[1] != structure:
                structures[index] = now[1]
            elif not (edits or _is_same(subtrees, now[0])):
                refusal = _cannot_carry(node)
        values = jax.tree.map(self._original, list(found.values()), is_leaf=self._is_known)
        return Changes(list(found), values, structures, refusal)

    def _is_known(self, part: Any) -> bool:
        return id(part) in self._originals

    def _original(self, part: Any) -> Any:
        return Original(self._originals[id(part)][1]) if self._is_known(part) else part

    def _entries(self, node: Any) -> dict[Hashable, Any]:
        def content(part: Any) -> Any:
            return unboxed(part) if id(part) in self._boxes else part

        if isinstance(node, list):
            return {_ALL_ITEMS: list(map(content, node))}
        return {key: content(part) for key, part in _entries(node).items()}


def carry_back(tree: Any, changes: Changes) -> None:
    """Does to `tree` what the function did to its copy."""
    if changes.refusal:
        raise TypeError(changes.refusal)
    if not (changes.edits or changes.structures):
        return
    nodes = [node for node, _ in _side_by_side(tree, tree) if not is_leaf(node)]
    entries = {index: _entries(nodes[index]) for index in {edit.node for edit in changes.edits}}
    for (index, key), value in zip(changes.edits, changes.values, strict=True):
        try:
            if key not in entries[index] or value is not entries[index][key]:
                _assign(nodes[index], key, value)
        except (AttributeError, TypeError) as error:
            raise TypeError(_cannot_carry(nodes[index])) from error
    for index, structure in changes.structures.items():
        if _state(nodes[index])[1] != structure:
            raise TypeError(_cannot_carry(nodes[index]))


def _side_by_side(tree: Any, copy: Any) -> Iterator[tuple[Any, Any]]:
    yield tree, copy
    if not is_leaf(tree):
        for (_, part), (_, own) in zip(children(tree), children(copy), strict=True):
            yield from _side_by_side(part, own)


def _one_level(node: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(node, lambda part: part is not node)


def _state(node: Any) -> tuple[list[Any], Any]:
    """The subtrees and the structure of an object. Of a plain container, its entries say all."""
    return ([], None) if isinstance(node, dict | list | tuple) else _one_level(node)


def _entries(node: Any) -> dict[Hashable, Any]:
    """What can be set: a mapping's items, or an object's attributes, be they static or not."""
    if isinstance(node, Mapping):
        return dict(children(node))
    named: dict[Hashable, Any] = {key: x for key, x in children(node) if isinstance(key, str)}
    attributes = vars(node) if is_stateful(node) and type(node).__dictoffset__ else {}
    # A private object that is no pytree is a framework's record, which its `__setattr__` keeps.
    return named | {
        name: x
        for name, x in attributes.items()
        if not name.startswith("_") or isinstance(x, _PLAIN) or not is_leaf(x)
    }


def _differences(before: Mapping[Hashable, Any], after: Mapping[Hashable, Any]) -> dict[Any, Any]:
    changed = {key: x for key, x in after.items() if not _is_same(before.get(key, _REMOVED), x)}
    return dict.fromkeys([key for key in before if key not in after], _REMOVED) | changed


def _is_same(old: Any, new: Any) -> bool:
    """A node may wrap its children anew each time that it is flattened."""
    if old is new:
        return True
    if type(old) is not type(new) or is_leaf(old):
        return False
    (olds, structure), (news, other) = _one_level(old), _one_level(new)
    return structure == other and all(map(_is_same, olds, news))


def _assign(node: Any, key: Any, value: Any) -> None:
    if key is _ALL_ITEMS:
        node[:] = value
    elif value is _REMOVED:
        # A node that stands at two places is edited twice.
        if key in _entries(node):
            (operator.delitem if isinstance(node, Mapping) else delattr)(node, key)
    elif isinstance(node, Mapping):
        node[key] = value  # type: ignore[index]
    elif key == "value" and hasattr(type(node), "set_value"):
        node.set_value(value)  # A box, such as a Flax `Variable`.
    else:
        setattr(node, key, value)


def _cannot_carry(node: Any) -> str:
    return (
        f"The function changes a {type(node).__name__} among its arguments, of which it has a "
        f"copy, in a way that cannot be carried back. Return what it changes, as under `jax.jit`."
    )
