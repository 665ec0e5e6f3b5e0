"""`scales=`: parameters that were learned by hand, at the paths of their arrays."""

from collections.abc import Iterator
from typing import Any

from jaxquant._arguments.paths import Keys, check_depth, children, is_leaf, listed, path_of, unboxed
from jaxquant._arguments.ties import identity
from jaxquant._types.params import QParams
from jaxquant._types.scheme import Scheme


def scales_with_paths(node: Any, keys: Keys = ()) -> Iterator[tuple[str, Any]]:
    """The leaves, where a `QParams` is one."""
    check_depth(keys)
    node = unboxed(node)
    if isinstance(node, QParams) or is_leaf(node):
        yield path_of(keys), node
        return
    for key, child in children(node):
        yield from scales_with_paths(child, (*keys, key))


def given_scales(
    scales: Any, leaves: list[tuple[str, Any]], schemes: dict[int, Scheme]
) -> dict[int, Any]:
    positions = {leaves[i][0]: i for i in sorted(schemes)}
    by_path = dict(scales_with_paths(scales))
    if strays := [path for path in by_path if path not in positions]:
        raise ValueError(
            f"`scales` has parameters at {listed(strays)}, but the paths of the arrays that "
            f"`rules` quantizes are {listed(positions)}."
        )
    return {positions[path]: own for path, own in by_path.items()}


def sources_of_scales(
    given: dict[int, Any], leaves: list[tuple[str, Any]], schemes: dict[int, Scheme]
) -> dict[int, int | None]:
    """Whose scales each array takes. Tied ones share them, unless each was given others."""
    ties = {i: (identity(leaves[i][1]), scheme) for i, scheme in schemes.items()}
    first: dict[Any, int] = {}
    own = {i: first.setdefault((ties[i], identity(scales)), i) for i, scales in given.items()}
    shared = {ties[i]: i for i in reversed(first.values())}
    return {i: own.get(i, shared.get(tie)) for i, tie in ties.items()}
