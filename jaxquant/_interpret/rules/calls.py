"""Primitives that call a jaxpr once."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend import core

from jaxquant._interpret.interpreter import Handler, Interpreter, Site, Use, rule
from jaxquant._interpret.passes import Pass
from jaxquant._interpret.product import PRODUCTS
from jaxquant._interpret.rules.sharding import constrained
from jaxquant._interpret.tracked import Value, has_origin, is_data

# JAX keeps the jaxpr of a jitted function, so with this it is compiled only once here too.
_JITTED: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Uses:
    """Static, so that a jitted call returns them from its cache too."""

    uses: tuple[Use, ...]


@rule("jit", needs_axes=False)
def _jit(
    site: Site,
    *values: Value,
    jaxpr: Any,
    name: str,
    in_shardings: Sequence[Any],
    out_shardings: Sequence[Any],
    donated_invars: Sequence[bool],
    **_: Any,
) -> Sequence[Value]:
    if _is_reparametrization(site.eqn, values):
        return site.handler.other(site, values)
    if not site.handler.is_stateless:
        results = site.interpreter.evaluate(jaxpr, *map(constrained, values, in_shardings))
        return list(map(constrained, results, out_shardings))
    donated = tuple(i for i, is_donated in enumerate(donated_invars) if is_donated)
    options = name, site.handler, site.interpreter.within, in_shardings, out_shardings, donated
    known = _JITTED.setdefault(jaxpr, {})
    if options not in known:
        known[options] = _jitted(weakref.ref(jaxpr), *options)
    results, found = known[options](*values)
    site.interpreter.uses.update(dict.fromkeys(found.uses))
    return results


def _is_reparametrization(eqn: Any, operands: Sequence[Any]) -> bool:
    """Whether a call turns one float weight into another of its shape, as a quantizer does.

    Such a call is not entered, since the tables and masks within it would be taken for data.
    """
    shapes = [operand.shape for operand in operands if has_origin(operand)]
    keeps_shape = len(shapes) == 1 and shapes == [result.aval.shape for result in eqn.outvars]
    return keeps_shape and not any(map(is_data, operands)) and not _has_product(eqn)


def _has_product(eqn: Any) -> bool:
    inner = (each for jaxpr in core.jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
    return eqn.primitive.name in PRODUCTS or any(map(_has_product, inner))


def _jitted(
    jaxpr: weakref.ref,
    name: str,
    handler: Handler,
    within: Pass,
    ins: Any,
    outs: Any,
    donated: tuple[int, ...],
) -> Callable[..., tuple[list[Value], _Uses]]:
    def call(*values: Value) -> tuple[list[Value], _Uses]:
        interpreter = Interpreter(handler, within=within)
        results = interpreter.evaluate(jaxpr(), *map(constrained, values, ins))
        return list(map(constrained, results, outs)), _Uses(tuple(interpreter.uses))

    call.__name__ = name
    return jax.jit(call, donate_argnums=donated)


@rule("closed_call", needs_axes=False)
def _call(site: Site, *values: Value, call_jaxpr: Any) -> Sequence[Value]:
    return site.interpreter.evaluate(call_jaxpr, *values)


@rule("remat2", needs_axes=False)
def _checkpoint(
    site: Site, *values: Value, jaxpr: Any, prevent_cse: Any, policy: Any, differentiated: bool
) -> Sequence[Value]:
    call = partial(site.interpreter.evaluate, jaxpr)
    if site.handler.unrolls:
        return call(*values)
    prevents = any(jax.tree.leaves(prevent_cse))
    return jax.checkpoint(call, prevent_cse=prevents, policy=policy)(*values)
