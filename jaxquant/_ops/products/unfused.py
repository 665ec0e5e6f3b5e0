"""Products that copy or dequantize all their weights, which `strict` may forbid."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxquant._backends.lowering import without_fusion, without_kernel
from jaxquant._backends.xla.precision import after_dot, operand_dtype, sum_dtype
from jaxquant._ops.convert.dequantize import source_values
from jaxquant._ops.products.contraction import Axes, Operand
from jaxquant._ops.products.operands import steps_of
from jaxquant._ops.products.planning import Options, Route, Routed
from jaxquant._types.qarray import QArray


def copying(reason: str, product: Callable[[], Routed]) -> Routed:
    without_fusion(reason := f"it copies the weights' codes, since {reason}")
    y, route = product()
    return y, replace(route, reason=reason)


def dequantizing(name: str, reason: str, product: Callable[[], jax.Array]) -> Routed:
    without_kernel(name, reason)
    without_fusion(reason)
    return product(), Route(reason=reason)


def dense_product(
    a: Operand, a_axes: Axes, b: Operand, b_axes: Axes, options: Options, out_sharding: Any = None
) -> jax.Array:
    """XLA's own product, of operands that are dequantized whole."""
    numbers = (a_axes.contracting, b_axes.contracting), (a_axes.batch, b_axes.batch)
    if options.dtype == np.int32:
        return lax.dot_general(steps_of(a), steps_of(b), numbers, out_sharding=out_sharding)
    dtype = operand_dtype(options.precision, input_dtype(a, b, options.dtype), options.dtype)
    x, w = (source_values(side).astype(dtype) for side in (a, b))
    sums = sum_dtype(dtype)
    y = lax.dot_general(x, w, numbers, options.precision, sums, out_sharding=out_sharding)
    return after_dot(y, dtype).astype(options.dtype)


def input_dtype(a: Operand, b: Operand, result: np.dtype) -> np.dtype:
    """What decides the precision: the float operand's dtype, or failing that the result's."""
    return next((side.dtype for side in (a, b) if not isinstance(side, QArray)), result)
