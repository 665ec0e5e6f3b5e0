"""Products that share an operand, as those of queries, keys and values do, run as one call."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from jax.extend import core, source_info_util

from jaxquant._interpret.fused import Fused
from jaxquant._interpret.interpreter import Site, rule
from jaxquant._interpret.patterns.graph import MOVES, variables
from jaxquant._interpret.rules.products import as_product
from jaxquant._interpret.tracked import Value

# It is never bound. Its parameter `eqns` holds the products that it stands for.
SIBLINGS = core.Primitive("siblings")
SIBLINGS.multiple_results = True
_MOST_SIBLINGS = 4  # As many as a kernel's call takes.
_HOISTED = *MOVES, "convert_element_type", "slice"
_KNOWN = {"dimension_numbers", "precision", "preferred_element_type"}


def with_siblings(eqns: Sequence[Any]) -> Sequence[Any]:
    """Each group runs where its first product did, after the moves of the others' weights."""
    # The order of the equations tells the products of values from those of tangents.
    if any("jvp(" in str(eqn.source_info.name_stack) for eqn in eqns):
        return eqns
    makers = {variable: eqn for eqn in eqns for variable in eqn.outvars}
    places: dict[Any, float] = {eqn: place for place, eqn in enumerate(eqns)}
    casts: dict[Hashable, Any] = {}  # Each layer may cast the input for itself.
    same: dict[Any, Any] = {}
    groups: dict[Any, list[Any]] = {}  # By their first equations.
    latest: dict[Hashable, Any] = {}  # The first equation of the last group that reads a variable.
    for eqn in eqns:
        inputs = [same.get(variable, variable) for variable in variables(eqn.invars)]
        if eqn.primitive.name == "convert_element_type" and inputs:
            (cast,) = eqn.outvars
            same[cast] = casts.setdefault((*inputs, cast.aval), cast)
        given = {name for name, value in eqn.params.items() if value is not None}
        if eqn.primitive.name != "dot_general" or len(inputs) < 2 or given - _KNOWN:
            continue
        for shared, other in inputs, inputs[::-1]:
            first = latest.get(shared)
            has_room = first and first.ctx == eqn.ctx and len(groups[first]) < _MOST_SIBLINGS
            if has_room and (moves := _moves_for(other, places[first], makers, places)) is not None:
                places |= dict.fromkeys(moves, places[first] - 0.5) | {eqn: places[first]}
                groups[first].append(eqn.replace(invars=inputs))
                break
        else:
            groups[eqn] = [eqn.replace(invars=inputs)]
            latest |= dict.fromkeys(inputs, eqn)

    joined = {first: _standing_for(group) for first, group in groups.items() if len(group) > 1}
    later = {makers[eqn.outvars[0]] for first in joined for eqn in groups[first][1:]}
    return [
        joined.get(eqn, eqn) for eqn in sorted(eqns, key=places.__getitem__) if eqn not in later
    ]


def _moves_for(
    variable: Any, place: float, makers: Mapping[Any, Any], places: Mapping[Any, float]
) -> list[Any] | None:
    """What must be hoisted for it to be ready at `place`. None if that is more than moves."""
    moves = []
    while (eqn := makers.get(variable)) and places[eqn] >= place:
        if eqn.primitive.name not in _HOISTED or len(variables(eqn.invars)) != 1:
            return None
        moves.append(eqn)
        (variable,) = variables(eqn.invars)
    return moves


def _standing_for(eqns: Sequence[Any]) -> Any:
    return eqns[0].replace(
        primitive=SIBLINGS,
        invars=[variable for eqn in eqns for variable in eqn.invars],
        outvars=[eqn.outvars[0] for eqn in eqns],
        params={"eqns": tuple(eqns)},
        source_info=eqns[0].source_info.replace(name_stack=source_info_util.new_name_stack()),
    )


@rule(SIBLINGS.name, needs_axes=False)
def _siblings(site: Site, *values: Value, eqns: Sequence[Any]) -> list[Value]:
    handler = site.handler
    assert isinstance(handler, Fused)
    sites = [site._replace(eqn=eqn, shares_input=True) for eqn in eqns]
    pairs = list(zip(values[::2], values[1::2], strict=True))
    products = [as_product(own, *pair) for own, pair in zip(sites, pairs, strict=True)]
    alike = defaultdict(list)
    for i, (own, product) in enumerate(zip(sites, products, strict=True)):
        alike[handler.joint_key(own, product) or i].append(i)
    results: dict[int, Value] = {}
    for group in alike.values():
        with sites[first := group[0]].located():
            if len(group) == 1:
                ys = sites[first].apply(*pairs[first])
            else:
                ys = handler.jointly([sites[i] for i in group], [products[i] for i in group])
        results.update(zip(group, ys, strict=True))
    return [results[i] for i in range(len(eqns))]
