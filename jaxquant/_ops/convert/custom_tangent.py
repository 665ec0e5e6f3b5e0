"""Gives a value a derivative that its computation lacks.

It is a primitive, since JAX 0.10 drops the rule of a `custom_jvp` when it differentiates a `scan`,
and a second derivative would then be zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# From the arguments and their tangents, to a tangent. None stands for zero.
Tangent = Callable[[Any, Any], jax.Array | None]


def with_tangent(tangent_of: Tangent, y: jax.Array, *others: Any) -> jax.Array:
    """`y`, with the tangent `tangent_of((y, *others), tangents)`. It must close over no tracer."""
    leaves, structure = jax.tree.flatten((y, *others))

    def of_leaves(leaves: Sequence[Any], tangents: Sequence[Any]) -> jax.Array | None:
        return tangent_of(*(jax.tree.unflatten(structure, own) for own in (leaves, tangents)))

    return _custom_tangent.bind(*leaves, tangent_of=of_leaves)


def _value(y: Any, *_: Any, tangent_of: Tangent) -> Any:
    return y


def _jvp(leaves: Sequence[Any], tangents: Sequence[Any], *, tangent_of: Tangent) -> Any:
    given = [None if type(d) is ad.Zero or d.dtype == jax.float0 else d for d in tangents]
    y, d_y = _custom_tangent.bind(*leaves, tangent_of=tangent_of), tangent_of(leaves, given)
    return y, ad.Zero(jax.typeof(y).to_tangent_aval()) if d_y is None else d_y


def _batch(leaves: Sequence[Any], axes: Sequence[int | None], *, tangent_of: Tangent) -> Any:
    y = jax.vmap(lambda y, *_: y, tuple(axes))(*leaves) if axes[0] is None else leaves[0]
    axes = axes[0] or 0, *axes[1:]

    def mapped(leaves: Sequence[Any], tangents: Sequence[Any]) -> jax.Array | None:
        return jax.vmap(tangent_of, (axes, axes), axes[0])(tuple(leaves), tuple(tangents))

    return _custom_tangent.bind(y, *leaves[1:], tangent_of=mapped), axes[0]


_custom_tangent = Primitive("jaxquant_custom_tangent")
_custom_tangent.def_impl(_value)
_custom_tangent.def_abstract_eval(_value)
ad.primitive_jvps[_custom_tangent] = _jvp
batching.primitive_batchers[_custom_tangent] = _batch
mlir.register_lowering(_custom_tangent, lambda _, y, *others, tangent_of: [y])
