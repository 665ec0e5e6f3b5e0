"""Which arguments of a traced program reach its products, through any arithmetic."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

from jaxquant._types.groups import Shape

_PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
# These put values side by side, as a multimodal model does with its tokens and its images.
_JOINS = ("concatenate", "select_n", "scatter", "dynamic_update_slice")
# What goes into these is an angle or an exponent, and no factor of what follows.
_ENDS = ("sin", "cos", "exp", "exp2")
# Of calls, loops and branches, whose bodies take the last of their operands.
_BODIES = ("jaxpr", "call_jaxpr", "body_jaxpr")


class Flow(NamedTuple):
    """What an array is made of."""

    shape: Shape
    # Arguments, by number. One that only shifts or scales an activation is not among them.
    sources: frozenset[int] = frozenset()
    has_data: bool = False
    is_activation: bool = False  # Whether a product of data went into it.


class Flows:
    """The first `count` arguments of `closed` are parameters. A loop counts as its first round."""

    def __init__(self, closed: Any, count: int) -> None:
        # The operands of each product, in both orders.
        self.operands: list[tuple[Flow, Flow]] = []
        arguments = [
            Flow(aval.shape, frozenset([i]), i >= count and _is_data(aval))
            for i, aval in enumerate(closed.in_avals)
        ]
        self.results = self._follow(closed, arguments)

    def _follow(self, jaxpr: Any, arguments: Sequence[Flow]) -> list[Flow]:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        flows = dict(zip(reversed(jaxpr.invars), reversed(arguments), strict=False))

        def read(atom: Any) -> Flow:
            shape = getattr(atom.aval, "shape", ())
            if isinstance(atom, core.Literal) or atom not in flows:
                return Flow(shape, has_data=math.prod(shape) > 1)
            if not _is_float(atom.aval):
                return Flow(shape, has_data=flows[atom].has_data)
            return flows[atom]._replace(shape=shape)

        for eqn in jaxpr.eqns:
            results = self._results(eqn, list(map(read, eqn.invars)))
            flows.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _results(self, eqn: Any, operands: list[Flow]) -> list[Flow]:
        name = eqn.primitive.name
        bodies = eqn.params.get("branches") or [eqn.params[k] for k in _BODIES if k in eqn.params]
        results = [self._follow(body, operands) for body in bodies]
        if results and len(results[0]) == len(eqn.outvars):
            return [_joined(alternatives) for alternatives in zip(*results, strict=True)]
        flow = _joined(operands)
        if name in _PRODUCTS:
            self.operands += [(operands[0], operands[1]), (operands[1], operands[0])]
            flow = Flow((), has_data=flow.has_data, is_activation=flow.has_data)
        elif name in _ENDS:
            flow = flow._replace(sources=frozenset())
        elif name == "gather":
            flow = flow._replace(has_data=True)
        elif flow.is_activation and name not in _JOINS:
            flow = _joined([operand for operand in operands if operand.is_activation])
        return [flow] * len(eqn.outvars)


def _joined(flows: Sequence[Flow]) -> Flow:
    return Flow(
        (),
        frozenset().union(*(flow.sources for flow in flows)),
        any(flow.has_data for flow in flows),
        any(flow.is_activation for flow in flows),
    )


def _is_data(aval: Any) -> bool:
    """One float is a setting, such as a temperature."""
    return aval.size > 1 or not _is_float(aval)


def _is_float(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.floating)
