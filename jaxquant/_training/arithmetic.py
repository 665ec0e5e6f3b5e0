"""A float weight stays one under arithmetic with other parameters, with scalars and with masks."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxquant._interpret.interpreter import Site
from jaxquant._interpret.tracked import Tracked, Value, has_origin, is_data, long_axes, values_of
from jaxquant._types.declined import DeclinedError


def through_arithmetic(site: Site, operands: Sequence[Any]) -> Sequence[Value]:
    """The results of any primitive, tracked if no data went into them."""
    has_own_derivative = site.name in ("custom_jvp_call", "custom_vjp_call")
    if has_own_derivative and any(map(_is_matrix, operands)) and any(map(is_data, operands)):
        raise DeclinedError("its function has a derivative of its own")
    results = site.bind(*map(values_of, operands))
    if any(map(has_origin, operands)):
        operands = _without_selectors(site, operands)
    if any(map(is_data, operands)):
        return results
    return [_made_of(y, list(filter(has_origin, operands))) for y in results]


def _without_selectors(site: Site, operands: Sequence[Any]) -> Sequence[Any]:
    """A mask that prunes a weight may come from anywhere, and so may a choice of experts."""
    if site.name == "select_n":
        return operands[1:]
    if site.name == "gather" and len(long_axes(site.eqn.params["slice_sizes"])) > 1:
        return operands[:1]  # Rows of an embedding are no weights.
    if site.name == "mul":
        wholes = [w for w in operands if _is_matrix(w) and w.shape == site.result.shape]
        return wholes if wholes and not wholes[0].is_repeated else operands
    return operands


def _made_of(y: jax.Array, sources: list[Tracked]) -> Tracked:
    grows = y.size > sum(w.size for w in sources)
    # A row of stacked gains does not become a matrix by being broadcast.
    if not (own := list(filter(_is_matrix, sources)) if grows else sources):
        return Tracked(y)
    largest = max(own, key=lambda w: w.size)
    are_joined = y.size == sum(w.size for w in own)
    origins = dict.fromkeys(o for w in (own if are_joined else [largest]) for o in w.origins)
    return Tracked(y, tuple(origins), is_repeated=grows or largest.is_repeated)


def _is_matrix(value: Any) -> bool:
    return has_origin(value) and sum(length > 1 for length in value.shape) > 1
