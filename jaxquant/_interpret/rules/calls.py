"""Primitives that call a jaxpr once."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from jaxquant._interpret.float_weight import derived, is_reparametrization, plain
from jaxquant._interpret.interpreter import Interpreter, Settings, Site, Use, call_rule
from jaxquant._interpret.passes import Pass
from jaxquant._interpret.rules.sharding import constrained
from jaxquant._interpret.weight import Value

# JAX keeps the jaxpr of a jitted function, so with this it is compiled only once here too.
_JITTED: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Uses:
    """Static, so that a jitted call returns them from its cache too."""

    uses: tuple[Use, ...]


@call_rule("jit")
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
    if site.interpreter.settings.observe:
        return site.interpreter.evaluate(jaxpr, *values)
    if site.interpreter.settings.swap:
        if is_reparametrization(site.eqn, values):
            return derived(site.bind(*map(plain, values)), values)
        # Each call has its own place, and so its own random bits.
        results = site.interpreter.evaluate(jaxpr, *map(constrained, values, in_shardings))
        return list(map(constrained, results, out_shardings))
    donated = tuple(i for i, is_donated in enumerate(donated_invars) if is_donated)
    settings, within = site.interpreter.settings, site.interpreter.within
    options = name, settings, within, in_shardings, out_shardings, donated
    known = _JITTED.setdefault(jaxpr, {})
    if options not in known:
        known[options] = _jitted(weakref.ref(jaxpr), *options)
    results, found = known[options](*values)
    site.interpreter.uses.update(dict.fromkeys(found.uses))
    return results


def _jitted(
    jaxpr: weakref.ref,
    name: str,
    settings: Settings,
    within: Pass,
    ins: Any,
    outs: Any,
    donated: tuple[int, ...],
) -> Callable[..., tuple[list[Value], _Uses]]:
    def call(*values: Value) -> tuple[list[Value], _Uses]:
        interpreter = Interpreter(settings, within=within)
        results = interpreter.evaluate(jaxpr(), *map(constrained, values, ins))
        return list(map(constrained, results, outs)), _Uses(tuple(interpreter.uses))

    call.__name__ = name
    return jax.jit(call, donate_argnums=donated)


@call_rule("closed_call")
def _call(site: Site, *values: Value, call_jaxpr: Any) -> Sequence[Value]:
    return site.interpreter.evaluate(call_jaxpr, *values)


@call_rule("remat2")
def _checkpoint(
    site: Site, *values: Value, jaxpr: Any, prevent_cse: Any, policy: Any, differentiated: bool
) -> Sequence[Value]:
    call = partial(site.interpreter.evaluate, jaxpr)
    if site.interpreter.settings.observe:
        return call(*values)
    prevents = any(jax.tree.leaves(prevent_cse))
    return jax.checkpoint(call, prevent_cse=prevents, policy=policy)(*values)
