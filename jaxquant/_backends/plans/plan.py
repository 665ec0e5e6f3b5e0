"""What every plan says, so that dispatch and backends need not know which one they have."""

import abc
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np

from jaxquant._backends.plans.factors import Factors
from jaxquant._types.groups import Shape

# A named tuple of arrays and `QParams`. A parameter has the rank of the array that it belongs to,
# and None is an absent operand.
Operands = TypeVar("Operands", bound=tuple[Any, ...])


class Result(NamedTuple):
    shape: Shape
    dtype: np.dtype


Results = tuple[Result | None, ...]


class Plan(abc.ABC, Generic[Operands]):
    """The static description of a call. Each kind is a frozen dataclass."""

    name: ClassVar[str]  # Of its primitive and its handler.
    # A product sums floats, so its form in JAX depends on the platform, and it can be "fused".
    is_product: ClassVar[bool] = False
    per_value: ClassVar[tuple[str, ...]] = "x", "random"  # Operands with an entry for each value.

    @abc.abstractmethod
    def results(self, operands: Operands) -> Results:
        """It reads only the operands' shapes and dtypes."""

    def spanning_batch(self, mapped: Collection[str]) -> Collection[str]:
        """The operands that need the full length of the axis that `vmap` puts before the `mapped`.

        The others may have length 1 there.
        """
        return self.per_value

    @abc.abstractmethod
    def factors(self, operands: Operands) -> Factors | None:
        """Along which axes a kernel can run on each shard. None if a shard is not enough."""

    def arrays(self, operands: Operands) -> list[Any]:
        """The operands and then the results, without those that are absent."""
        return [*jax.tree.leaves(operands), *filter(None, self.results(operands))]

    def with_random_bits(self) -> Self:
        """This plan, changed if need be so that its operand `random` holds bits and not keys."""
        return self


class CompoundPlan(Plan[Operands]):
    """Stands for calls of other plans, which run wherever no one kernel serves it."""

    is_product = True
    batched: ClassVar[tuple[str, ...]] = ()  # Under `vmap` it stays whole if only these are mapped.

    @abc.abstractmethod
    def apart(self, run: Callable[..., Sequence[Any]], operands: Operands) -> list[Any]:
        """Its results, by `run(plan, operands)` for each part."""

    def spanning_batch(self, mapped: Collection[str]) -> Collection[str]:
        return self.batched

    def factors(self, operands: Operands) -> None:
        return None


def slots(operands: tuple[Any, ...]) -> list[Any]:
    """Every array in order, with None for those that are absent."""
    return jax.tree.leaves(operands, is_leaf=lambda array: array is None)
