"""One JAX primitive for each operation, lowered to a kernel or to the pure function."""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxquant._backends import Choice, current_choice, use_backend, warn_of_missing_kernels
from jaxquant._native import calls, lowering, shards
from jaxquant._native.library import library
from jaxquant._pure.random import bits_from_keys
from jaxquant._types.plans import taking_bits

_logger = logging.getLogger("jaxquant")

# Takes a plan and its operands, and returns its results.
_Function = Callable[..., Sequence[Any]]


class _Call(NamedTuple):
    """A primitive's only parameter."""

    plan: Any
    present: tuple[bool, ...]  # Which of the plan's operands are not None.
    backend: Choice

    def fill(self, operands: Sequence[Any]) -> list[Any]:
        remaining = iter(operands)
        return [next(remaining) if present else None for present in self.present]


class Operation:
    """Calls `pure(plan, *operands)`, or the kernel of the same name.

    Under `vmap`, every operand gains a leading axis. `mapped` is told which operands are mapped,
    and names those that need the batch's full length. For the others it may be 1.

    Where a sharded call cannot run on a kernel, `in_parts(plan)` may offer a function like `pure`
    that builds it from other operations, which can.
    """

    def __init__(
        self,
        pure: _Function,
        mapped: Callable[[list[bool]], Collection[int]] = lambda _: (0,),
        in_parts: Callable[[Any], _Function | None] = lambda _: None,
    ) -> None:
        self._name = pure.__name__
        self._pure = pure
        self._mapped = mapped
        self._in_parts = in_parts
        self._primitive = Primitive(f"jaxquant_{self._name}")
        self._primitive.multiple_results = True
        self._primitive.def_impl(self._run_eagerly)
        self._primitive.def_abstract_eval(self._result_types)
        batching.primitive_batchers[self._primitive] = self._batch
        mlir.register_lowering(self._primitive, self._lower)
        self._jitted = jax.jit(self._primitive.bind, static_argnames="call")

    def __call__(self, plan: Any, *operands: Any) -> tuple[Any, ...]:
        call = _Call(plan, tuple(x is not None for x in operands), current_choice())
        outputs = iter(self._primitive.bind(*_present(operands), call=call))
        return tuple(result and next(outputs) for result in plan.results(*operands))

    def define_jvp(self, tangent_of: Callable[..., Any]) -> None:
        """`tangent_of(plan, operands, tangents)` gives the one result's. None stands for zero."""

        def rule(operands: Any, tangents: Any, *, call: _Call) -> Any:
            nonzero = call.fill([None if type(t) is ad.Zero else t for t in tangents])
            outputs = self._primitive.bind(*operands, call=call)
            return outputs, [tangent_of(call.plan, call.fill(operands), nonzero)]

        ad.primitive_jvps[self._primitive] = rule

    def define_transpose(self, cotangent_of: Callable[..., Any]) -> None:
        """For an operation that is linear in its first operand, whose dtype `cotangent_of` gets."""

        def rule(cotangents: Any, *operands: Any, call: _Call) -> Any:
            linear, *others = call.fill(operands)
            cotangent = ad.instantiate_zeros(cotangents[0])
            first = cotangent_of(call.plan, cotangent, linear.aval.dtype, *others)
            return [first] + [None] * (len(operands) - 1)

        ad.primitive_transposes[self._primitive] = rule

    def _run_eagerly(self, *operands: Any, call: _Call) -> Any:
        with jax.disable_jit(False):
            return self._jitted(*operands, call=call)

    def _result_types(self, *operands: Any, call: _Call) -> Sequence[Any]:
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty and all(operand.sharding.mesh.empty for operand in operands):
            results = _present(call.plan.results(*call.fill(operands)))
            return [jax.core.ShapedArray(*result) for result in results]
        return self._traced_types(operands, call, mesh)

    @lru_cache(maxsize=1024)  # noqa: B019 - operations live as long as the process
    def _traced_types(self, operands: tuple[Any, ...], call: _Call, mesh: Any) -> Sequence[Any]:
        """Tracing is slow, but it is the public way to get shardings and varying axes right."""
        return jax.make_jaxpr(partial(_run, self._pure, call))(*operands).out_avals

    def _batch(self, operands: Any, axes: Any, *, call: _Call) -> Any:
        moved = [
            x if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in zip(operands, axes, strict=True)
        ]
        example = next(x for x, axis in zip(moved, axes, strict=True) if axis is not None)
        is_mapped = [axis is not None for axis in call.fill(axes)]
        full_length = self._mapped(is_mapped)

        def with_batch(index: int, x: Any) -> Any:
            if x is None or is_mapped[index]:
                return x
            return _broadcast_like(x, example) if index in full_length else x[None]

        batched = [with_batch(*entry) for entry in enumerate(call.fill(moved))]
        outputs = self._primitive.bind(*_present(batched), call=call)
        return outputs, [0] * len(outputs)

    def _lower(self, ctx: Any, *values: Any, call: _Call) -> Any:
        operands = call.fill(ctx.avals_in)
        arrays = [*operands, *call.plan.results(*operands)]

        def lower(function: _Function) -> Any:
            return mlir.lower_fun(partial(_run, function, call))(ctx, *values)

        if call.backend.name == "jax":
            reason = "it was asked for"
        elif any(0 in array.shape for array in _present(arrays)):
            reason = "an array is empty"
        elif reason := _obstacle(ctx, call) or calls.obstacle(call.plan, arrays) or "":
            without_kernel(self._name, reason, call.backend)
        elif (devices := _devices_to_share_among(ctx.module_context.axis_context)) == 1:
            return lowering.call(self._name, self._attributes(call, arrays), ctx, values)
        elif taking_bits(call.plan) != call.plan:
            return lower(self._with_bits_drawn)
        elif not isinstance(views := shards.cuttable(call.plan, operands, devices), str):
            attributes = self._attributes(call, arrays)
            return lowering.call_per_shard(self._name, attributes, ctx, values, views)
        elif parts := self._in_parts(call.plan):
            _logger.debug("%s runs in parts: it may be sharded, and %s", self._name, views)
            return lower(parts)
        else:
            reason = f"it may be sharded, and {views}"
            without_kernel(self._name, reason, call.backend)
        _logger.debug("%s runs on jax: %s", self._name, reason)
        return lower(self._pure)

    def _with_bits_drawn(self, plan: Any, *operands: Any) -> Sequence[Any]:
        """A kernel does not know where its shard lies, and so which random bits are its own."""
        return self(taking_bits(plan), *operands[:-1], bits_from_keys(operands[-1], operands[0]))

    def _attributes(self, call: _Call, arrays: Sequence[Any]) -> calls.Attributes:
        builds = library().builds
        build = builds.get(call.backend.name) or list(builds.values())[-1]
        _logger.debug("%s runs on %s: backend %r", self._name, build, call.backend.name)
        return {"build": build, **calls.attributes(call.plan, arrays)}


def _run(function: _Function, call: _Call, *operands: Any) -> list[Any]:
    with use_backend(call.backend.name, strict=call.backend.strict):
        return _present(function(call.plan, *call.fill(operands)))


def without_kernel(name: str, reason: str, backend: Choice | None = None) -> None:
    """Notes that a call is about to run in JAX, which `strict=True` forbids."""
    backend = backend or current_choice()
    if backend.strict and backend.name != "jax":
        raise NotImplementedError(f"No kernel serves this {name} (strict=True): {reason}.")


def _obstacle(ctx: Any, call: _Call) -> str | None:
    """Why the program that is being lowered cannot call a kernel, or None if it can."""
    module = ctx.module_context
    if module.lowering_parameters.for_export:
        return "an exported program must not depend on the kernel library"
    if tuple(module.platforms) != ("cpu",):
        return "the kernels run on CPUs"
    if library().failure:
        if not call.backend.strict:
            warn_of_missing_kernels()
        return library().failure
    return None


def _devices_to_share_among(context: Any) -> int:
    """Among how many devices XLA may cut an array. Within a manual axis it is cut already."""
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape.items()
        return math.prod(size for axis, size in sizes if axis not in context.manual_axes)
    return context.num_devices


def _present(values: Sequence[Any]) -> list[Any]:
    return [value for value in values if value is not None]


def _broadcast_like(x: jax.Array, example: jax.Array) -> jax.Array:
    """Repeats `x` along a new leading axis that is as long, and as sharded, as `example`'s."""
    sharding = jax.typeof(example).sharding
    if sharding.spec[0] is None:
        return jnp.broadcast_to(x, (len(example), *x.shape))
    spec = jax.P(sharding.spec[0], *jax.typeof(x).sharding.spec)
    return jnp.broadcast_to(x, (len(example), *x.shape), out_sharding=sharding.update(spec=spec))
