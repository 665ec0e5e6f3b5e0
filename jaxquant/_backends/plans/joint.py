"""The plan that multiplies one input by several weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax

from jaxquant._backends.plans.plan import CompoundPlan, Plan, Results
from jaxquant._backends.plans.products import ProductOperands, ProductPlan
from jaxquant._types.params import QParams


class JointOperands(NamedTuple):
    x: jax.Array
    x_params: QParams
    weights: tuple[tuple[Any, ...], ...]  # For each, the other fields of `ProductOperands`.

    @classmethod
    def of(cls, each: Sequence[ProductOperands]) -> Self:
        return cls(each[0].x, each[0].x_params, tuple(operands[2:] for operands in each))

    def apart(self) -> list[ProductOperands]:
        return [ProductOperands(self.x, self.x_params, *own) for own in self.weights]


@dataclass(frozen=True)
class JointPlan(CompoundPlan[JointOperands]):
    """Each result has the bits that `each` gives it."""

    name = "joint_matmul"
    batched = "x", "x_params"  # Weights that are not mapped would be repeated.

    each: ProductPlan

    def results(self, operands: JointOperands) -> Results:
        return tuple(self.each.results(own)[0] for own in operands.apart())

    def apart(self, run: Callable[..., Sequence[Any]], operands: JointOperands) -> list[Any]:
        return [run(self.each, own)[0] for own in operands.apart()]


def as_one_call(plan: ProductPlan, each: Sequence[ProductOperands]) -> tuple[Plan[Any], Any]:
    """For operands that have the same input."""
    return (plan, each[0]) if len(each) == 1 else (JointPlan(plan), JointOperands.of(each))
