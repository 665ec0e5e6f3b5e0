"""Lowers a call of a plan for each platform: to that platform's kernels, or to plain JAX."""

import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import mlir

from jaxquant._backends import partitioner
from jaxquant._backends.backend import Backend, Call, CustomCall, NoKernelError
from jaxquant._backends.choice import Choice, current_choice
from jaxquant._backends.parts import for_shards
from jaxquant._backends.plans.plan import CompoundPlan, Plan
from jaxquant._backends.xla import backend as xla

_logger = logging.getLogger("jaxquant")


@dataclass(frozen=True)
class Lowering:
    """A call in a program that is being lowered."""

    plan: Plan[Any]
    operands: Any  # Their abstract values.
    choice: Choice
    run: Callable[..., Sequence[Any]]  # `dispatch.run`, under that choice.
    context: Any  # JAX's.
    values: Sequence[Any]  # The operands that are present, in MLIR.

    @property
    def devices(self) -> int:
        """Among how many XLA may shard an array. Along a manual axis it is sharded already."""
        context = self.context.module_context.axis_context
        if isinstance(context, mlir.SPMDAxisContext):
            sizes = context.mesh.shape.items()
            return math.prod(size for axis, size in sizes if axis not in context.manual_axes)
        return context.num_devices

    @property
    def is_exported(self) -> bool:
        return self.context.module_context.lowering_parameters.for_export

    @property
    def lengths(self) -> list[Any]:
        arrays = *self.context.avals_in, *self.context.avals_out
        return [length for array in arrays for length in array.shape]

    def trace(self, function: Callable[[Any], Sequence[Any]]) -> Sequence[Any]:
        """Lowers the call as `function(operands)`."""
        structure = jax.tree.structure(self.operands)

        def on_leaves(*leaves: Any) -> list[Any]:
            return jax.tree.leaves(function(jax.tree.unflatten(structure, leaves)))

        return mlir.lower_fun(on_leaves)(self.context, *self.values)


def lower(lowering: Lowering, platforms: Sequence[str]) -> Sequence[Any]:
    """The call's results in MLIR. Only an export has several platforms."""
    plan, choice = lowering.plan, lowering.choice
    if isinstance(plan, CompoundPlan):
        if (
            len(platforms) == lowering.devices == 1
            and choice.backends
            and 0 not in lowering.lengths
        ):
            with contextlib.suppress(NoKernelError):
                return _typed(lowering, _to_kernels(lowering, platforms[0]))
        return lowering.trace(partial(plan.apart, lowering.run))
    if len(platforms) > 1 and (plan.is_product or choice.export_kernels):
        branches = {name: partial(lowering.run, plan, platform=name) for name in platforms}
        return lowering.trace(partial(lax.platform_dependent, **branches))
    platform = platforms[0]
    if not choice.backends:
        _logger.debug("%s runs on jax: it was asked for", plan.name)
        if plan.is_product:
            without_fusion("the backend 'jax' leaves that to XLA", choice)
    elif 0 in lowering.lengths:
        _logger.debug("%s runs on jax: an array is empty", plan.name)
    else:
        try:
            return _typed(lowering, _to_kernels(lowering, platform))
        except NoKernelError as reason:
            without_kernel(plan.name, str(reason), choice)
    return lowering.trace(
        partial(xla.evaluate, plan, platform=platform, is_local=lowering.devices == 1)
    )


def without_kernel(name: str, reason: str, choice: Choice | None = None) -> None:
    """Logs that a call is about to run in JAX, which `strict=True` forbids."""
    choice = choice or current_choice()
    if choice.strict and choice.backends:
        message = f"No kernel serves this {name} (strict=True): {reason}."
        raise NotImplementedError(message) from None
    _logger.debug("%s runs on jax: %s", name, reason)


def without_fusion(reason: str, choice: Choice | None = None) -> None:
    """Logs that a product is about to expand its weights, which `strict="fused"` forbids."""
    if (choice or current_choice()).strict == "fused":
        raise NotImplementedError(f"This product is not fused (strict='fused'): {reason}.")
    _logger.debug("matmul is not fused: %s", reason)


def _typed(lowering: Lowering, results: Sequence[Any]) -> list[Any]:
    """XLA would let a bare custom call be `unreduced`, and so add up the devices' copies."""
    pairs = zip(results, lowering.context.avals_out, strict=True)
    return [lower_with_sharding_in_types(lowering.context, *pair) for pair in pairs]


def _to_kernels(lowering: Lowering, platform: str) -> Sequence[Any]:
    plan, backend = lowering.plan, lowering.choice.backend_for(platform)
    if lowering.is_exported and not lowering.choice.export_kernels:
        raise NoKernelError("an exported program keeps the kernels under `export_kernels`")
    if backend is None:
        raise NoKernelError(f"the backend {lowering.choice.name!r} has no kernels for {platform}")
    is_symbolic = any(map(jax.export.is_symbolic_dim, lowering.lengths))
    if is_symbolic and lowering.devices > 1:
        raise NoKernelError("its shapes are symbolic")

    run = partial(lowering.run, platform=platform)
    code = backend.code(
        Call(plan, lowering.operands, run, bool(lowering.choice.strict), lowering.is_exported)
    )
    if lowering.devices > 1:
        if in_parts := for_shards(plan, lowering.operands):
            return lowering.trace(partial(in_parts, run, plan))
        results = _per_shard(lowering, backend, code)
    elif isinstance(code, CustomCall):
        results = jax.ffi.ffi_lowering(code.target)(
            lowering.context, *lowering.values, **code.attributes
        )
    else:
        results = lowering.trace(code)
    _logger.debug("%s runs on %s", plan.name, backend.name)
    return results


def _per_shard(lowering: Lowering, backend: Backend, code: Any) -> Sequence[Any]:
    factors = lowering.plan.factors(lowering.operands)
    if factors is None:
        raise NoKernelError(
            "it may be sharded, and its last block or byte is short or a group may span shards"
        )
    if not isinstance(code, CustomCall):
        if lowering.is_exported:
            raise NoKernelError(
                "it may be sharded, and its shards are not known until it is loaded"
            )
        # A shard's shapes may take another kernel, or none.
        on_shard = partial(lowering.run, lowering.plan, platform=backend.platform)
        code = partitioner.Traced(on_shard, lowering.plan, lowering.operands, backend.platform)
    return partitioner.placeholder(lowering.context, lowering.values, factors, code)
