"""Weights that are still being trained, which are followed to their products to swap those."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxquant._ops.products.contraction import Axes

PRODUCTS = "dot_general", "ragged_dot_general", "conv_general_dilated"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FloatWeight:
    """An array that is made of a model's parameters, of scalars and of masks."""

    values: jax.Array
    # Of the matrices that it comes from: several once they are joined, and none for a gain.
    paths: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    # Whether a broadcast or a gather has made more of it, as of learned queries for a batch.
    is_repeated: bool = dataclasses.field(default=False, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loop:
    step: jax.Array
    length: int | None = dataclasses.field(metadata={"static": True})  # None for `while`.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Place:
    """Tells apart all the times that the equations of a program run."""

    # Their ids, from the outermost call inwards.
    equations: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})
    loops: tuple[Loop, ...] = ()
    state: Any = None  # The swap's own arrays, since `shard_map` cannot close over them.


class Product(NamedTuple):
    """What is linear in an input (M, K) and in a weight (N, K), with a result (M, N)."""

    x: Axes
    w: Axes
    y: Axes  # Its `summed` axes are N.
    # None for a batch of plain matrix products. Otherwise JAX's, with its parameters as pairs.
    primitive: Any = None
    parameters: tuple[tuple[str, Any], ...] = ()
    window: tuple[int, ...] = ()  # A filter's taps, which are summed whichever way it is used.
    precision: Any = "default"

    def bind(self, *operands: jax.Array) -> jax.Array:
        return self.primitive.bind(*operands, **dict(self.parameters))


# Takes the weight's paths, the place, the product, its operands (the input first) and the result's
# type. None leaves the product alone.
Swap = Callable[[tuple[str, ...], Place, Product, Sequence[jax.Array], Any], jax.Array | None]


def plain(value: Any) -> Any:
    return value.values if isinstance(value, FloatWeight) else value


def has_path(value: Any) -> bool:
    return isinstance(value, FloatWeight) and bool(value.paths)


def is_matrix(value: Any) -> bool:
    return has_path(value) and sum(length > 1 for length in value.values.shape) > 1


def is_data(value: Any) -> bool:
    return not isinstance(value, FloatWeight) and jnp.size(value) != 1


def is_reparametrization(eqn: Any, operands: Sequence[Any]) -> bool:
    """Whether a call turns one weight into another of its shape, as a learned quantizer does.

    Such a call is not entered, since the tables and masks within it would be taken for data.
    """
    shapes = [operand.values.shape for operand in operands if has_path(operand)]
    keeps_shape = len(shapes) == 1 and shapes == [result.aval.shape for result in eqn.outvars]
    return keeps_shape and not any(map(is_data, operands)) and not _has_product(eqn)


def _has_product(eqn: Any) -> bool:
    inner = (each for jaxpr in core.jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
    return eqn.primitive.name in PRODUCTS or any(map(_has_product, inner))


def derived(results: Sequence[jax.Array], operands: Sequence[Any]) -> Sequence[Any]:
    """The results of a primitive, as weights if no data went into them."""
    if any(map(is_data, operands)):
        return results
    sources = [operand for operand in operands if has_path(operand)]

    def weight(result: jax.Array) -> FloatWeight:
        grows = result.size > sum(w.values.size for w in sources)
        # A row of stacked gains does not become a matrix by being broadcast.
        own = list(filter(is_matrix, sources)) if grows else sources
        if not own:
            return FloatWeight(result)
        largest = max(own, key=lambda w: w.values.size)
        are_joined = result.size == sum(w.values.size for w in own)
        paths = [path for w in (own if are_joined else [largest]) for path in w.paths]
        return FloatWeight(result, tuple(dict.fromkeys(paths)), grows or largest.is_repeated)

    return list(map(weight, results))
