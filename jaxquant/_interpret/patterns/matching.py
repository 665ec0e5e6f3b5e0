"""The handler that runs attention on its fused kernel too, and the rule that does so."""

import dataclasses
import os
import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util

from jaxquant._interpret.fused import Fused
from jaxquant._interpret.interpreter import Site, Use, rule
from jaxquant._interpret.passes import Pass
from jaxquant._interpret.patterns.attention import Attention, find_attention
from jaxquant._interpret.patterns.epilogue import EPILOGUE, find_epilogues
from jaxquant._interpret.patterns.graph import Graph, variables
from jaxquant._interpret.patterns.operands import fused_attention
from jaxquant._interpret.patterns.siblings import SIBLINGS, with_siblings
from jaxquant._interpret.patterns.terms import leaves
from jaxquant._interpret.tracked import Leaf, Value, has_axes
from jaxquant._types.declined import DeclinedError

# It is never bound. Its parameter `jaxpr` holds the equations that it stands for.
_ATTENTION = core.Primitive("attention")
_WITH_ATTENTION: weakref.WeakKeyDictionary[Any, Sequence[Any]] = weakref.WeakKeyDictionary()
_WITH_ALL_GROUPS: weakref.WeakKeyDictionary[Any, Sequence[Any]] = weakref.WeakKeyDictionary()
_HAS_ATTENTION: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Matching(Fused):
    def equations(self, jaxpr: Any, within: Pass) -> Sequence[Any]:
        # A derivative that the function takes itself needs the weights.
        return _with_all_groups(jaxpr) if within is Pass.VALUES else jaxpr.eqns

    def enters(self, eqn: Any) -> bool:
        return eqn.primitive in (EPILOGUE, SIBLINGS) or has_attention(eqn)


def with_attention(jaxpr: Any) -> Sequence[Any]:
    """Its equations, with one for each attention, for a handler that wants each product alone."""
    if jaxpr not in _WITH_ATTENTION:
        groups = _attentions(graph := Graph(jaxpr), jaxpr)
        _WITH_ATTENTION[jaxpr] = graph.replaced(groups) if groups else jaxpr.eqns
    return _WITH_ATTENTION[jaxpr]


def has_attention(eqn: Any) -> bool:
    if eqn.primitive is _ATTENTION:
        return True
    for jaxpr in core.jaxprs_in_params(eqn.params):
        if jaxpr not in _HAS_ATTENTION:
            _HAS_ATTENTION[jaxpr] = any(map(has_attention, _with_all_groups(jaxpr)))
        if _HAS_ATTENTION[jaxpr]:
            return True
    return False


def _with_all_groups(jaxpr: Any) -> Sequence[Any]:
    if jaxpr not in _WITH_ALL_GROUPS:
        groups = _attentions(graph := Graph(jaxpr), jaxpr)
        groups |= find_epilogues(graph, {eqn for eqns in groups.values() for eqn in eqns})
        _WITH_ALL_GROUPS[jaxpr] = with_siblings(graph.replaced(groups) if groups else jaxpr.eqns)
    return _WITH_ALL_GROUPS[jaxpr]


def _attentions(graph: Graph, jaxpr: Any) -> dict[Any, list[Any]]:
    return {_standing_for(eqns, match, graph, jaxpr): eqns for eqns, match in find_attention(graph)}


def _standing_for(eqns: list[Any], match: Attention | str, graph: Graph, outer: Any) -> Any:
    read = [atom for eqn in eqns for atom in eqn.invars]
    read += match.atoms if isinstance(match, Attention) else []
    made = {variable for eqn in eqns for variable in eqn.outvars}
    inputs = [variable for variable in dict.fromkeys(variables(read)) if variable not in made]
    debug_info = outer.debug_info.with_unknown_names()
    body = graph.as_written(eqns)
    jaxpr = core.Jaxpr((), inputs, eqns[-1].outvars, body, frozenset(), debug_info)
    _WITH_ATTENTION[jaxpr] = _WITH_ALL_GROUPS[jaxpr] = body
    parameters = {"jaxpr": jaxpr, "match": match}
    return eqns[-1].replace(primitive=_ATTENTION, invars=inputs, params=parameters)


@rule(_ATTENTION.name, needs_axes=False)
def _attention(site: Site, *values: Value, jaxpr: Any, match: Attention | str) -> Value:
    given = dict(zip(jaxpr.invars, values, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else given.get(atom, atom)

    try:
        if isinstance(match, str):
            raise DeclinedError(match)
        if any(map(has_axes, values)) and not isinstance(site.handler, Matching):
            raise DeclinedError("the handler must see the products of its weights")
        if any(
            any(v.aval.sharding.spec) for eqn in jaxpr.eqns for v in (*eqn.invars, *eqn.outvars)
        ):
            raise DeclinedError("its arrays are sharded explicitly")
        y, backend = fused_attention(match, read)
        if jax.typeof(y).update(weak_type=False) != site.result.update(weak_type=False):
            raise DeclinedError("its result has another type than its operands give it")
    except DeclinedError as reason:
        _report(site, None, str(reason))
        return site.interpreter.evaluate(jaxpr, *values)[0]
    _report(site, kernel := f"attention on {backend}", None)
    sides = (match.depth, match.positions), (match.positions, match.value_depth)
    for term, factors in zip((match.key, match.value), sides, strict=True):
        if has_axes(cache := read(term.atom)):
            axes = ([a for a, axis in enumerate(term.axes) if f in leaves(axis)] for f in factors)
            site.report(cache, "product", kernel, None, *axes)
    return y


def _report(site: Site, kernel: str | None, reason: str | None) -> None:
    source = os.path.basename(source_info_util.summarize(site.eqn.source_info))
    place = Leaf(-1, source, (), 0)
    site.interpreter.uses[Use(place, site.name, "attention", kernel, reason)] = None
