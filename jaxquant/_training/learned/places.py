"""Where a tree's quantizers stand. A weight that stands at several places stays one weight.

`jit` and optimizers take one array at two places for two arrays, and would train them apart. So
the first place holds the quantizer, and the others a reference to it that has no leaves.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxquant._arguments.paths import (
    Keys,
    check_depth,
    children,
    is_leaf,
    is_variable,
    path_of,
    unboxed,
    with_children,
)
from jaxquant._arguments.ties import is_stateful
from jaxquant._training.learned.quantizer import STATIC, NotAnArray, Quantizer
from jaxquant._training.learned.variables import (
    as_the_weight_was,
    with_variables,
    without_variables,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tied(NotAnArray):
    tie: str = dataclasses.field(metadata=STATIC)


def ready_to_train(tree: Any) -> Any:
    """From a tree that has a quantizer wherever its weight was."""
    places: dict[int, list[Keys]] = {}
    for keys, node in _found(tree, _is_new).items():
        places.setdefault(id(unboxed(node)), []).append(keys)

    def placed(keys: Keys, node: Any) -> Any:
        first, *others = places[id(quantizer := unboxed(node))]
        if keys != first:
            return Tied(path_of(first))
        quantizer = dataclasses.replace(quantizer, tie=path_of(first) if others else None)
        return with_variables(quantizer, node) if is_variable(node) else quantizer

    return _mapped(placed, tree, _is_new, shares_rest=True)


def quantizers_of(tree: Any) -> dict[Keys, Quantizer]:
    return {keys: without_variables(node) for keys, node in _found(tree, _is_quantizer).items()}


def with_results(tree: Any, results: dict[Keys, Any], *, shares_rest: bool) -> Any:
    """`tree` with the result of each quantizer at its own place, and at those that refer to it.

    With `shares_rest`, the parts that hold no quantizer are not copied.
    """
    quantizers = _found(tree, _is_quantizer)
    results = {keys: as_the_weight_was(results[keys], q) for keys, q in quantizers.items()}

    def result(keys: Keys, node: Any) -> Any:
        if isinstance(node, Quantizer):
            return results[keys]
        owners = [place for place, other in quantizers.items() if other.tie == node.tie]
        if not owners:
            raise ValueError(
                f"The weight at {path_of(keys)!r} is tied to the one at {node.tie!r}, which `tree` "
                f"lacks. Pass the whole tree that `add_quantizers` gave."
            )
        # A tree may hold two copies of a model, and then the nearer one is meant.
        return results[max(owners, key=lambda place: _common_depth(place, keys))]

    return _mapped(result, tree, lambda node: isinstance(node, Quantizer | Tied), shares_rest)


def _is_quantizer(node: Any) -> bool:
    return isinstance(node, Quantizer)


def _is_new(node: Any) -> bool:
    return _is_quantizer(unboxed(node) if is_variable(node) else node)


def _common_depth(one: Keys, other: Keys) -> int:
    return sum(one[:depth] == other[:depth] for depth in range(1, len(other)))


def _found(tree: Any, is_wanted: Callable[[Any], bool]) -> dict[Keys, Any]:
    found: dict[Keys, Any] = {}
    _mapped(found.setdefault, tree, is_wanted, shares_rest=True)
    return found


def _mapped(
    function: Callable[[Keys, Any], Any],
    tree: Any,
    is_wanted: Callable[[Any], bool],
    shares_rest: bool,
) -> Any:
    """A layer that NNX shares is visited once, and stays shared."""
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
        pairs = [(child, rebuilt(child, (*keys, key))) for key, child in children(node)]
        is_kept = shares_rest and all(old is new for old, new in pairs)
        new = node if is_kept else with_children(node, [new for _, new in pairs])
        if is_stateful(node):
            seen[id(node)] = node, new
        return new

    return rebuilt(tree, ())
