"""Weights that are still being trained, which are followed to their products to swap those."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxquant._products.contraction import Axes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FloatWeight:
    """An array that is made of a model's parameters and of scalars alone."""

    values: jax.Array
    # Of the matrix that it comes from. A gain or a bias has none.
    path: str | None = dataclasses.field(metadata={"static": True})


class Loop(NamedTuple):
    step: jax.Array
    length: int | None  # None for `while`.


class Place(NamedTuple):
    """Tells apart all the times that the equations of a program run."""

    equations: tuple[int, ...] = ()  # Their ids, from the outermost call inwards.
    loops: tuple[Loop, ...] = ()


class Product(NamedTuple):
    """What is linear in an input (M, K) and in a weight (N, K), with a result (M, N)."""

    x: Axes
    w: Axes
    y: Axes  # Its `summed` axes are N.
    # None for a batch of plain matrix products. Otherwise JAX's, with its parameters as pairs.
    primitive: Any = None
    parameters: tuple[tuple[str, Any], ...] = ()
    window: tuple[int, ...] = ()  # A filter's taps, which are summed whichever way it is used.

    def bind(self, *operands: jax.Array) -> jax.Array:
        return self.primitive.bind(*operands, **dict(self.parameters))


# Takes the weight's path, the place, the product, its operands (the input first) and the result's
# type. None leaves the product alone.
Swap = Callable[[str, Place, Product, Sequence[jax.Array], Any], jax.Array | None]


def plain(value: Any) -> Any:
    return value.values if isinstance(value, FloatWeight) else value


def has_path(value: Any) -> bool:
    return isinstance(value, FloatWeight) and value.path is not None


def is_data(value: Any) -> bool:
    return not isinstance(value, FloatWeight) and jnp.size(value) != 1


def derived(results: Sequence[jax.Array], operands: Sequence[Any]) -> Sequence[Any]:
    """The results of a primitive, as weights if no data went into them."""
    weights = [operand for operand in operands if isinstance(operand, FloatWeight)]
    if not weights or any(map(is_data, operands)):
        return results
    largest = max(weights, key=lambda w: (w.path is not None, w.values.size))
    return [FloatWeight(result, largest.path) for result in results]
