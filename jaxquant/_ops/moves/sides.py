"""Which stored axes of a weight are a stack, and which are the two sides of its matrices."""

import dataclasses
import math

import jax

from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray


def sides_of(q: QArray | jax.Array) -> tuple[Shape, Shape, Shape]:
    """The lengths of the stack, of the outputs and of the inputs, which make the stored shape."""
    stored = q._layout.stored_shape(q.data.shape) if isinstance(q, QArray) else q.shape
    if isinstance(q, QArray) and q._layout.sides:
        outputs, inputs = q._layout.sides
        stack = stored[: len(stored) - len(outputs + inputs)]
        # A reshape or a slice may have outdated them.
        if stack + outputs + inputs == stored:
            return stack, outputs, inputs
    count = _stacked_axes(stored)
    return stored[:count], stored[count : count + 1], stored[count + 1 :]


def with_sides(q: QArray, stack: int, outputs: int) -> QArray:
    """`q`, whose stored axes are this many of a stack, this many outputs, and then inputs.

    Most weights need no record, and then stay of one pytree type with other arrays of their scheme.
    """
    stored = q._layout.stored_shape(q.data.shape)
    sides = stored[stack : stack + outputs], stored[stack + outputs :]
    if sides_of(q)[1:] == sides:
        return q
    return dataclasses.replace(q, _layout=q._layout._replace(sides=sides))


def _stacked_axes(shape: Shape) -> int:
    """Layers and experts are fewer than their matrices' rows and columns, unlike filters."""

    def is_stack(count: int) -> bool:
        shorter = min(shape[count], math.prod(shape[count + 1 :]))
        return shorter > 1 and max(shape[:count], default=0) <= shorter

    return max(filter(is_stack, range(len(shape) - 1)), default=0)
