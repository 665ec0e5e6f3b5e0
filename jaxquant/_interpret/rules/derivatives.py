"""Functions with a derivative of their own, which must be kept."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxquant._interpret.interpreter import Site, rule
from jaxquant._interpret.tangents import result_tangents
from jaxquant._interpret.tracked import Value
from jaxquant._types.declined import DeclinedError


@rule("custom_jvp_call", "custom_vjp_call")
def _custom_derivative(site: Site, *values: Value, call_jaxpr: Any, **_: Any) -> list[jax.Array]:
    def evaluate(*values: Value) -> list[jax.Array]:
        results = site.interpreter.evaluate(call_jaxpr, *values)
        return [site.dequantized(y, "its function has a derivative of its own") for y in results]

    if site.handler.unrolls:
        return evaluate(*values)
    if site.eqn.effects:
        raise DeclinedError("its function has side effects and a derivative of its own")
    call = jax.custom_jvp(evaluate)

    def jvp(values: Sequence[Value], tangents: Sequence[Any]) -> tuple[Any, Any]:
        return call(*values), result_tangents(site.interpreter, site.bind, values, tangents)

    call.defjvp(jvp, symbolic_zeros=True)
    return call(*values)
