"""Functions with a derivative of their own, which must be kept."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxquant._interpret.interpreter import Interpreter, Settings, Site, rule
from jaxquant._interpret.weight import Value, Weight
from jaxquant._types.declined import DeclinedError


@rule("custom_jvp_call", "custom_vjp_call")
def _custom_derivative(site: Site, *values: Value, call_jaxpr: Any, **_: Any) -> list[jax.Array]:
    if site.interpreter.settings.observe:
        return [site.dequantized(y, "") for y in site.interpreter.evaluate(call_jaxpr, *values)]
    if site.eqn.effects:
        raise DeclinedError("its function has side effects and a derivative of its own")

    @jax.custom_jvp
    def call(*values: Value) -> list[jax.Array]:
        results = site.interpreter.evaluate(call_jaxpr, *values)
        return [site.dequantized(y, "its function has a derivative of its own") for y in results]

    def jvp(values: Sequence[Value], tangents: Sequence[Any]) -> tuple[Any, Any]:
        return call(*values), _result_tangents(site, values, tangents)

    call.defjvp(jvp, symbolic_zeros=True)
    return call(*values)


def _result_tangents(site: Site, values: Sequence[Value], tangents: Sequence[Any]) -> list[Any]:
    """Traces the function's own derivative on floats, and evaluates that on the weights."""
    moved = {
        i: _tangent(value, tangent)
        for i, (value, tangent) in enumerate(zip(values, tangents, strict=True))
        if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangent))
    }

    def derivative(floats: list[jax.Array], tangents: dict[int, jax.Array]) -> Any:
        def call(varied: dict[int, jax.Array]) -> Sequence[jax.Array]:
            return site.bind(*(varied.get(i, x) for i, x in enumerate(floats)))

        return jax.jvp(call, ({i: floats[i] for i in tangents},), (tangents,))[1]

    floats = [jax.eval_shape(Weight.values, v) if isinstance(v, Weight) else v for v in values]
    jaxpr, interpreter = jax.make_jaxpr(derivative)(floats, moved), Interpreter(Settings())
    results = interpreter.evaluate(jaxpr, *values, *moved.values())
    return [y.values() if isinstance(y, Weight) else y for y in results]


def _tangent(value: Value, tangent: Any) -> jax.Array:
    """That of a weight's values, from those of its scales."""
    if not isinstance(value, Weight):
        return tangent

    def instantiated(leaf: Any) -> Any:
        if not isinstance(leaf, SymbolicZero):
            return leaf
        return (np if leaf.dtype == jax.float0 else jnp).zeros(leaf.shape, leaf.dtype)

    return jax.jvp(Weight.values, (value,), (jax.tree.map(instantiated, tangent),))[1]
