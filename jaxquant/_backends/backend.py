"""What a backend is given, and how it declines."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.interpreters import mlir

from jaxquant._plans.plan import Plan, slots

# Takes a plan and its operands, and returns its results.
Run = Callable[[Any, Any], tuple[Any, ...]]


class NoKernelError(Exception):
    """No kernel serves a call. The message says why."""


class Site(NamedTuple):
    """One call of a plan, in a program that is being lowered."""

    plan: Plan[Any]
    operands: Any  # Their abstract values.
    context: Any  # JAX's.
    values: Sequence[Any]  # The operands that are present, in MLIR.
    run: Run  # Runs another plan, under the caller's choice of backend.
    strict: bool

    @property
    def arrays(self) -> list[Any]:
        """The operands and then the results, with None for those that are absent."""
        return [*slots(self.operands), *self.plan.results(self.operands)]

    def trace(self, function: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
        """Lowers the call as `function(operands)`."""
        structure = jax.tree.structure(self.operands)

        def on_leaves(*leaves: Any) -> list[Any]:
            return jax.tree.leaves(function(jax.tree.unflatten(structure, leaves)))

        return mlir.lower_fun(on_leaves)(self.context, *self.values)


class Backend(Protocol):
    def lower(self, site: Site) -> Sequence[Any]:
        """The results in MLIR. Raises `NoKernelError`, with nothing emitted, to decline."""

    def name_for(self, plan: Plan[Any], arrays: Sequence[Any]) -> str:
        """What would run a product of such arrays on the default device: a build, or "jax"."""
