"""Codes have no tangent, so a derivative by the values that were written into them cannot go on.

It must not pass for zero: reverse mode refuses it, and in forward mode it is NaN.
"""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxquant._ops.convert.custom_tangent import with_tangent


def lost_tangent(scale: jax.Array, d_values: jax.Array) -> jax.Array:
    """The tangent of an array's scales, which stand in for its values."""
    lost = _lost.bind(d_values.astype(jnp.float32)).sum()
    return (jnp.zeros_like(scale, jnp.float32) + lost).astype(scale.dtype)


def losing_tangent(scale: jax.Array, values: jax.Array) -> jax.Array:
    """`scale`, of an array into which `values` were written."""

    def tangent(primals: Any, tangents: Any) -> jax.Array | None:
        d_scale, d_values = tangents
        if d_values is None:
            return d_scale
        lost = lost_tangent(primals[0], d_values)
        return lost if d_scale is None else d_scale + lost

    return with_tangent(tangent, scale, values)


def _nan_unless_zero(tangent: jax.Array) -> jax.Array:
    return jnp.where(tangent == 0, tangent, jnp.nan)


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(
        "A gradient cannot reach the values that were written into a QArray, which holds only "
        "their codes. Put the write, all that reads it and any second derivative into one "
        "`jaxquant.quantized(fn)`, or apply `jax.lax.stop_gradient` to the QArray."
    )


_lost = Primitive("jaxquant_lost_tangent")
_lost.def_impl(_nan_unless_zero)
_lost.def_abstract_eval(lambda tangent: tangent)
ad.deflinear2(_lost, _refuse)
batching.primitive_batchers[_lost] = lambda tangents, axes: (_lost.bind(*tangents), *axes)
mlir.register_lowering(_lost, mlir.lower_fun(_nan_unless_zero, multiple_results=False))
