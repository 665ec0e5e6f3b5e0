"""How a product runs: on which kernel, or why on none. `explain` shows it."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import jax

from jaxquant._backends.dispatch import backend_name, run
from jaxquant._backends.lowering import without_fusion, without_kernel
from jaxquant._backends.plans.products import ConvolutionPlan, ProductOperands, ProductPlan


@jax.tree_util.register_static
@dataclass(frozen=True)
class Route:
    """Static, so that a jitted product returns it from its cache too."""

    plan: ProductPlan | None = None  # None if the weights are dequantized.
    # Of its operands.
    structure: Any = None
    shapes: tuple[jax.ShapeDtypeStruct, ...] = ()
    reason: str | None = None  # Why they are dequantized, or copied.

    @property
    def kernel(self) -> str | None:
        if self.plan is None:
            return None
        sums_integers = isinstance(self.plan, ConvolutionPlan) and self.plan.block
        backend = backend_name(self.plan, self.structure.unflatten(self.shapes))
        return f"{'integer_' if sums_integers else ''}{self.plan.name} on {backend}"


_route: ContextVar[Route] = ContextVar("route")


def with_route(product: Callable[..., jax.Array]) -> Callable[..., tuple[jax.Array, Route]]:
    @wraps(product)
    def routed(*arguments: Any) -> tuple[jax.Array, Route]:
        token = _route.set(Route())
        try:
            return product(*arguments), _route.get()
        finally:
            _route.reset(token)

    return routed


def run_fused(plan: ProductPlan, operands: ProductOperands) -> jax.Array:
    (y,) = run(plan, operands)
    leaves, structure = jax.tree.flatten(operands)
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    _note(plan=plan, structure=structure, shapes=shapes)
    return y


def note_copy(reason: str) -> None:
    without_fusion(reason := f"it copies the weights' codes, since {reason}")
    _note(reason=reason)


def note_dequantizing(name: str, reason: str) -> None:
    without_kernel(name, reason)
    without_fusion(reason)
    _note(reason=reason)


def _note(**fields: Any) -> None:
    # A derivative is traced later, when nobody asks.
    if route := _route.get(None):
        _route.set(replace(route, **fields))
