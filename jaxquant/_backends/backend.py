"""What a backend is given, and how it declines."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.interpreters import mlir

from jaxquant._backends.plans.plan import Plan, slots

# Takes a plan and its operands, and returns its results.
Run = Callable[[Any, Any], Sequence[Any]]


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
    export_kernels: bool

    @property
    def arrays(self) -> list[Any]:
        """The operands and then the results, with None for those that are absent."""
        return [*slots(self.operands), *self.plan.results(self.operands)]

    @property
    def devices_to_share_among(self) -> int:
        """Among how many devices XLA may cut an array. Within a manual axis it is cut already."""
        context = self.context.module_context.axis_context
        if isinstance(context, mlir.SPMDAxisContext):
            sizes = context.mesh.shape.items()
            return math.prod(size for axis, size in sizes if axis not in context.manual_axes)
        return context.num_devices

    @property
    def platforms(self) -> tuple[str, ...]:
        """Those that it is lowered for, such as "cpu" and "cuda". Only an export has several."""
        return tuple(self.context.module_context.platforms)

    @property
    def is_exported(self) -> bool:
        return self.context.module_context.lowering_parameters.for_export

    @property
    def has_symbolic_shapes(self) -> bool:
        arrays = *self.context.avals_in, *self.context.avals_out
        return any(jax.export.is_symbolic_dim(n) for array in arrays for n in array.shape)

    def check_can_call_kernels(
        self, platform: str, devices: str, *, needs_shapes: bool = True
    ) -> None:
        if self.is_exported and not self.export_kernels:
            raise NoKernelError("an exported program keeps the kernels under `export_kernels`")
        if len(self.platforms) > 1:
            raise NoKernelError("the program is exported for several platforms")
        if needs_shapes and self.has_symbolic_shapes:
            raise NoKernelError("its shapes are symbolic")
        if self.platforms != (platform,):
            raise NoKernelError(f"the kernels run on {devices}")

    def trace(self, function: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
        """Lowers the call as `function(operands)`."""
        structure = jax.tree.structure(self.operands)

        def on_leaves(*leaves: Any) -> list[Any]:
            return jax.tree.leaves(function(jax.tree.unflatten(structure, leaves)))

        return mlir.lower_fun(on_leaves)(self.context, *self.values)


class Backend(Protocol):
    def lower(self, site: Site) -> Sequence[Any]:
        """The results in MLIR. Raises `NoKernelError`, with nothing emitted, to decline."""

    def name_for(self, plan: Plan[Any], operands: Any) -> str:
        """What would run a plan for operands of these shapes on the default device."""
