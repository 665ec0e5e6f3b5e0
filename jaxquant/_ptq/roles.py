"""Which arrays of a model are weights, and which of their axes are which, from their use."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jaxquant._interpret.interpreter import Use
from jaxquant._types.groups import Shape


class Roles(NamedTuple):
    """A weight's axes, as those of a stack of (out, in) matrices."""

    stack: tuple[int, ...]
    outputs: tuple[int, ...]
    inputs: tuple[int, ...]
    is_multiplied: bool
    is_table: bool  # Rows of it are looked up.

    @property
    def order(self) -> tuple[int, ...]:
        return *self.stack, *self.outputs, *self.inputs

    def as_matrices(self, shape: Shape) -> Shape:
        sides = (math.prod(shape[axis] for axis in side) for side in (self.outputs, self.inputs))
        return *(shape[axis] for axis in self.stack), *sides


def find_roles(uses: Mapping[int, list[Use]]) -> dict[int, Roles]:
    """For the arrays that are weights, from the uses of each."""
    return {key: roles for key, own in uses.items() if (roles := _roles(own))}


def is_state(uses: list[Use]) -> bool:
    """Whether the model writes to it, as to a cache."""
    return any(use.primitive in ("dynamic_update_slice", "scatter") for use in uses)


def _roles(uses: list[Use]) -> Roles | None:
    if is_state(uses):
        return None
    for use in sorted(uses, key=lambda use: use.kind != "product"):
        shape = use.leaf.shape
        inputs = _long(use.inputs, shape)
        if use.primitive != "conv_general_dilated":
            inputs = tuple(sorted(inputs))  # `einsum` lists them by their letters.
        outputs = _long((axis for axis in use.outputs if axis not in inputs), shape)
        if use.kind != "dequantized" and inputs and outputs:
            stack = tuple(axis for axis in range(len(shape)) if axis not in inputs + outputs)
            is_table = any(other.kind == "lookup" and other.inputs for other in uses)
            return Roles(stack, outputs, inputs, use.kind == "product", is_table)
    return None


def _long(axes: Iterable[int], shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis in axes if shape[axis] > 1)
