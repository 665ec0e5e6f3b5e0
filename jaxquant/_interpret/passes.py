"""Tells the products of values from those of derivatives, in a function that takes its own.

Only values are rounded as activations, just as when the derivative is taken from outside. JAX
names each equation after the transformations that made it, and puts the product of a tangent
right after that of its value.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxquant._interpret.product import PRODUCTS

# What JAX may put between the product of a value and those of its tangents.
_BETWEEN = {"add_any", "broadcast_in_dim", "convert_element_type", "pvary", "reshape", "transpose"}


class Pass(enum.Enum):
    VALUES = enum.auto()
    TANGENTS = enum.auto()  # Forward mode, in which values and tangents alternate.
    FORWARD = enum.auto()  # The first half of reverse mode.
    BACKWARD = enum.auto()


class Phase(NamedTuple):
    """Of one equation."""

    within: Pass
    # The positions of those operands of a product that, as weights, may multiply a derivative.
    with_derivative: tuple[int, ...]


def phases(eqns: Sequence[Any], outer: Pass) -> list[Phase]:
    names = [str(eqn.source_info.name_stack) for eqn in eqns]
    is_reversed = any("transpose(" in name for name in names)
    passes = [_pass_of(name, outer, is_reversed) for name in names]
    is_first = _repeated_products(eqns) if set(passes) != {Pass.VALUES} else {}

    def is_value(index: int, position: int) -> bool:
        if passes[index] in (Pass.VALUES, Pass.BACKWARD):
            return passes[index] is Pass.VALUES
        # A product that stands alone may be a tangent's, as after `jax.linearize`.
        return is_first.get((index, position), passes[index] is Pass.FORWARD)

    return [
        Phase(within, tuple(position for position in (0, 1) if not is_value(index, position)))
        for index, within in enumerate(passes)
    ]


def _pass_of(name: str, outer: Pass, is_reversed: bool) -> Pass:
    if "transpose(" in name:
        return Pass.BACKWARD
    if outer is Pass.BACKWARD:
        return Pass.FORWARD if "rematted_computation" in name else Pass.BACKWARD
    if "jvp(" in name:
        return Pass.FORWARD if is_reversed else Pass.TANGENTS
    return outer


def _repeated_products(eqns: Sequence[Any]) -> dict[tuple[int, int], bool]:
    """For products in a row that share the operand at a position, whether each is the first."""
    is_first: dict[tuple[int, int], bool] = {}
    # By the shared operand: the first product, and what has been made of its result.
    rows: dict[tuple[int, int], tuple[int, set[int]]] = {}
    for index, eqn in enumerate(eqns):
        if eqn.primitive.name not in {*PRODUCTS, *_BETWEEN}:
            rows.clear()
        inputs, outputs = list(map(id, eqn.invars)), set(map(id, eqn.outvars))
        for _, made in rows.values():
            made.update(() if made.isdisjoint(inputs) else outputs)
        for position, operand in enumerate(inputs[:2] if eqn.primitive.name in PRODUCTS else ()):
            first, made = rows.get((position, operand), (index, outputs))
            if made.isdisjoint(outputs):
                is_first[first, position], is_first[index, position] = True, False
            else:
                rows[position, operand] = index, set(outputs)
    return is_first
