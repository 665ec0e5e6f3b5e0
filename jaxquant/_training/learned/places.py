"""Where a tree's quantizers stand. A weight that stands at several places stays one weight.

`jit` and optimizers take one array at two places for two arrays, and would train them apart. So
the first place holds the quantizer, and the others a reference to it that has no leaves.

Flax NNX keeps each weight in a `Variable`, and its optimizer takes only arrays for their values. So
a quantizer takes the place of the `Variable`, and has one around each of its leaves.
"""

import dataclasses
from typing import Any

import jax

from jaxquant._arguments.nodes import find_nodes, map_nodes
from jaxquant._arguments.paths import Keys, is_variable, path_of, unboxed, with_children
from jaxquant._training.learned.quantizer import STATIC, NotAnArray, Quantizer
from jaxquant._types.adapter import nearest


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tied(NotAnArray):
    tie: str = dataclasses.field(metadata=STATIC)


def ready_to_train(tree: Any) -> Any:
    """From a tree that has a quantizer wherever its weight was."""
    places: dict[int, list[Keys]] = {}
    for keys, node in find_nodes(tree, _is_new).items():
        places.setdefault(id(unboxed(node)), []).append(keys)

    def placed(keys: Keys, node: Any) -> Any:
        first, *others = places[id(quantizer := unboxed(node))]
        if keys != first:
            return Tied(path_of(first))
        quantizer = dataclasses.replace(quantizer, tie=path_of(first) if others else None)
        return _with_variables(quantizer, node) if is_variable(node) else quantizer

    return map_nodes(placed, tree, _is_new)


def quantizers_of(tree: Any) -> dict[Keys, Quantizer]:
    if not (found := find_nodes(tree, _is_quantizer)):
        raise ValueError(
            f"`tree` must come from `jaxquant.add_quantizers`, but is a {type(tree).__name__} "
            f"that holds no quantizer."
        )
    return {keys: jax.tree.map(unboxed, q, is_leaf=is_variable) for keys, q in found.items()}


def with_results(tree: Any, results: dict[Keys, Any], *, shares_rest: bool) -> Any:
    """`tree` with the result of each quantizer at its own place, and at those that refer to it.

    With `shares_rest`, the parts that hold no quantizer are not copied.
    """
    quantizers = find_nodes(tree, _is_quantizer)
    results = {keys: _boxed_like_weight(results[keys], q) for keys, q in quantizers.items()}

    def result(keys: Keys, node: Any) -> Any:
        if isinstance(node, Quantizer):
            return results[keys]
        owners = [place for place, other in quantizers.items() if other.tie == node.tie]
        if not owners:
            raise ValueError(
                f"The weight at {path_of(keys)!r} is tied to the one at {node.tie!r}, which `tree` "
                f"lacks. Pass the whole tree that `add_quantizers` gave."
            )
        return results[nearest(owners, keys)]

    return map_nodes(
        result, tree, lambda node: isinstance(node, Quantizer | Tied), shares_rest=shares_rest
    )


def _with_variables(quantizer: Quantizer, variable: Any) -> Any:
    """Only the first leaf has the weight's shape, so only it keeps metadata such as a sharding."""
    (first, *others), structure = jax.tree.flatten(quantizer)
    leaves = [with_children(variable, [first]), *map(type(variable), others)]
    return jax.tree.unflatten(structure, leaves)


def _boxed_like_weight(result: Any, quantizer: Quantizer) -> Any:
    first = jax.tree.leaves(quantizer, is_variable)[0]
    return with_children(first, [result]) if is_variable(first) else result


def _is_quantizer(node: Any) -> bool:
    return isinstance(node, Quantizer)


def _is_new(node: Any) -> bool:
    return _is_quantizer(unboxed(node) if is_variable(node) else node)
