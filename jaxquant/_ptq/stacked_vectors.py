"""Without a model, only shapes tell matrices from the biases and gains of stacked layers."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxquant._types.groups import Shape


def like_stacked_vectors(arrays: Mapping[str, Any]) -> list[str]:
    """The paths of the (layers, width) arrays beside a (layers, ..., width, ...) stack."""
    shapes = {path: _long(x.shape) for path, x in arrays.items()}
    sides = {(s[0], width) for s in shapes.values() if len(s) > 2 for width in s[1:]}
    return [path for path, shape in shapes.items() if shape in sides and shape[0] < shape[1]]


def beside_stacks(arrays: Mapping[str, Any], stacks: Iterable[Any]) -> list[str]:
    """The paths of the matrices that are no stacked vectors, as no stack has that many layers."""
    depths = {x.shape[0] for x in stacks}
    return [p for p, x in arrays.items() if len(_long(x.shape)) > 1 and x.shape[0] not in depths]


def _long(shape: Shape) -> Shape:
    return tuple(length for length in shape if length > 1)
