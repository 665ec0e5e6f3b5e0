"""One JAX primitive for each kind of plan. Its backend is settled when it is lowered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import compress, zip_longest
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from jaxquant._backends.backend import Call, NoKernelError
from jaxquant._backends.choice import Choice, current_choice
from jaxquant._backends.lowering import Lowering, lower
from jaxquant._backends.plans.joint import JointOperands, JointPlan
from jaxquant._backends.plans.plan import CompoundPlan, Operands, Plan
from jaxquant._backends.xla.backend import IMPLEMENTATIONS, evaluate


@dataclass(frozen=True)
class _Call:
    """A primitive's only parameter."""

    plan: Plan[Any]
    structure: Any  # Of the operands, whose leaves the primitive takes.
    choice: Choice
    platform: str | None  # Given only for a call that is made while another is lowered.

    def operands(self, leaves: Sequence[Any]) -> Any:
        return self.structure.unflatten(leaves)

    def bind(self, *leaves: Any) -> Sequence[Any]:
        return _PRIMITIVES[type(self.plan)].bind(*leaves, call=self)


def run(
    plan: Plan[Operands],
    operands: Operands,
    choice: Choice | None = None,
    platform: str | None = None,
) -> tuple[Any, ...]:
    """The plan's results, by default from the backend that the caller chose."""
    leaves, structure = jax.tree.flatten(operands)
    outputs = iter(_Call(plan, structure, choice or current_choice(), platform).bind(*leaves))
    return tuple(result and next(outputs) for result in plan.results(operands))


def backend_name(plan: Plan[Operands], operands: Operands) -> str:
    """What would run a plan for operands of these shapes on the default device."""
    is_cuda = "cuda" in jax.devices()[0].client.platform_version.lower()
    backend = current_choice().backend_for("cuda" if is_cuda else jax.default_backend())
    if backend is None:
        return "jax"
    try:
        backend.code(Call(plan, operands, evaluate, strict=True))
    except NoKernelError:
        return "jax"
    return backend.name


def define_jvp(kind: type[Plan[Any]], tangent_of: Callable[[Any, Any, Any], Any]) -> None:
    """`tangent_of(plan, operands, tangents)` gives the first result's, or a list. None is zero."""

    def rule(leaves: Any, tangents: Any, *, call: _Call) -> Any:
        nonzero = call.operands([None if type(t) is ad.Zero else t for t in tangents])
        results = call.bind(*leaves)
        found = tangent_of(call.plan, call.operands(leaves), nonzero)
        pairs = zip_longest(results, found if isinstance(found, list) else [found])
        return results, [
            ad.Zero(jax.typeof(y).to_tangent_aval()) if d is None else d for y, d in pairs
        ]

    ad.primitive_jvps[_PRIMITIVES[kind]] = rule


def define_transpose(kind: type[Plan[Any]], cotangent_of: Callable[..., jax.Array]) -> None:
    """For a plan that is linear in its first operand.

    `cotangent_of(plan, operands, *cotangents)` finds that operand's abstract value in its place.
    """

    def rule(cotangents: Any, linear: Any, *others: Any, call: _Call) -> Any:
        operands = call.operands([linear.aval, *others])
        first = cotangent_of(call.plan, operands, *map(ad.instantiate_zeros, cotangents))
        return [first] + [None] * len(others)

    ad.primitive_transposes[_PRIMITIVES[kind]] = rule


def _lower(context: Any, *values: Any, call: _Call) -> Sequence[Any]:
    operands, run_another = call.operands(context.avals_in), partial(run, choice=call.choice)
    platforms = [call.platform] if call.platform else context.module_context.platforms
    return lower(
        Lowering(call.plan, operands, call.choice, run_another, context, values), platforms
    )


def _result_types(*leaves: Any, call: _Call) -> Sequence[Any]:
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty and all(leaf.sharding.mesh.empty for leaf in leaves):
        results = call.plan.results(call.operands(leaves))
        return [jax.core.ShapedArray(*result) for result in results if result]
    return _traced_types(leaves, call, mesh)


@lru_cache(maxsize=4096)
def _traced_types(leaves: tuple[Any, ...], call: _Call, mesh: Any) -> Sequence[Any]:
    """Tracing is slow, but it is the public way to get shardings and varying axes right."""
    return jax.make_jaxpr(partial(evaluate, call.plan))(call.operands(leaves)).out_avals


def _batch(leaves: Any, axes: Any, *, call: _Call) -> Any:
    paths = jax.tree.leaves_with_path(call.operands(range(len(leaves))))
    names = [path[0].name for path, _ in paths]
    mapped = {
        i: jnp.moveaxis(leaves[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }
    if isinstance(call.plan, CompoundPlan) and any(
        names[i] not in call.plan.batched for i in mapped
    ):
        apart = partial(call.plan.apart, partial(run, choice=call.choice))
        products = jax.vmap(lambda *own: apart(call.operands(own)), tuple(axes))(*leaves)
        return products, [0] * len(products)
    example = next(iter(mapped.values()))
    spanning = call.plan.spanning_batch({names[i] for i in mapped})

    def with_batch(index: int, x: jax.Array) -> jax.Array:
        if index in mapped:
            return mapped[index]
        return _broadcast_like(x, example) if names[index] in spanning else x[None]

    outputs = call.bind(*map(with_batch, range(len(leaves)), leaves))
    return outputs, [0] * len(outputs)


def _broadcast_like(x: jax.Array, example: jax.Array) -> jax.Array:
    """Repeats `x` along a new leading axis that is as long, and as sharded, as `example`'s."""
    sharding = jax.typeof(example).sharding
    if sharding.spec[0] is None:
        return jnp.broadcast_to(x, (len(example), *x.shape))
    spec = jax.P(sharding.spec[0], *jax.typeof(x).sharding.spec)
    return jnp.broadcast_to(x, (len(example), *x.shape), out_sharding=sharding.update(spec=spec))


def _used_products(used: list[bool], *others: Any) -> tuple[list[bool], Any]:
    """Of a `JointPlan`, since XLA cannot drop a part of a call."""
    eqn = others[-1]  # Newer versions of JAX pass more before it.
    if all(used) or not any(used):
        return [used[0]] * len(eqn.invars), eqn if used[0] else None
    call = eqn.params["call"]
    each = call.operands(range(len(eqn.invars))).apart()
    kept, structure = jax.tree.flatten(JointOperands.of(list(compress(each, used))))
    eqn = eqn.replace(
        invars=[eqn.invars[i] for i in kept],
        outvars=list(compress(eqn.outvars, used)),
        params={"call": replace(call, structure=structure)},
    )
    return [i in kept for i in range(call.structure.num_leaves)], eqn


def _primitive(name: str) -> Primitive:
    primitive = Primitive(f"jaxquant_{name}")
    primitive.multiple_results = True
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(_result_types)
    batching.primitive_batchers[primitive] = _batch
    mlir.register_lowering(primitive, _lower)
    return primitive


_PRIMITIVES = {kind: _primitive(kind.name) for kind in IMPLEMENTATIONS}
partial_eval.dce_rules[_PRIMITIVES[JointPlan]] = _used_products
