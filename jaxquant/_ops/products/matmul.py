"""`matmul` and `dot_general`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxquant._arguments.arrays import as_source
from jaxquant._arguments.dtypes import as_dtype
from jaxquant._ops.products.activations import Activations, check_activations
from jaxquant._ops.products.contract import Contraction, Operand, contract
from jaxquant._ops.products.contraction import axes_from, check_dimension_numbers
from jaxquant._types.names import FLOAT32, FLOAT_NAMES
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import SchemeLike

_SUMS = (*FLOAT_NAMES, "int32")


def matmul(
    a: ArrayLike | QArray,
    b: ArrayLike | QArray,
    *,
    preferred_element_type: DTypeLike | None = None,
    activations: SchemeLike | None = None,
) -> jax.Array:
    """Multiplies arrays or `QArray`s, as `a @ b` does, with NumPy's rules for shapes.

    Sums are in float32, at JAX's default precision. The product is differentiable in the float
    operand and, as `dequantize` is, in the scales.

    Args:
      a, b: Arrays or `QArray`s.
      preferred_element_type: The result's dtype. For two integer `QArray`s with per-tensor or
        per-axis scales, int32 returns their exact sums.
      activations: Quantizes a float operand beside a `QArray`. A name runs along the contracting
        axis, with the groups that it has in a `Recipe`. `"int8"` means symmetric blocks of 32,
        which one kernel quantizes and multiplies. A `Scheme` gives the result of
        `quantize(x, scheme) @ q`. A row with NaN or ±inf gives NaN. The derivative is
        straight-through. Weights to which `quantize_model` gave a setting keep their own.

    Returns:
      The product, by default in the float operand's dtype.

    Example:
      >>> w = jq.QArray.from_codes([[1, 2], [3, 4]], "int4", scale=0.5)
      >>> (jnp.array([1.0, 10.0]) @ w).tolist()
      [15.5, 21.0]
      >>> jq.matmul(w, w.T, preferred_element_type="int32").tolist()
      [[5, 11], [11, 25]]
      >>> jq.matmul([127.0, 10.25], w, activations="int8").tolist()
      [78.5, 147.0]
    """
    return _matmul(
        as_source("a", a),
        as_source("b", b),
        check_result_dtype(preferred_element_type, _SUMS),
        check_activations(activations),
    )


def dot_general(
    lhs: ArrayLike | QArray,
    rhs: ArrayLike | QArray,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    activations: SchemeLike | None = None,
) -> jax.Array:
    """Contracts arrays or `QArray`s, as `jax.lax.dot_general` does, with the numerics of `matmul`.

    Two plain arrays go to JAX's own function unchanged, so this can stand in for it in a layer
    whose weights may or may not be quantized.

    Args:
      lhs, rhs: Arrays or `QArray`s.
      dimension_numbers: `((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))`.
      precision, out_sharding: As in JAX.
      preferred_element_type, activations: As in `matmul`.

    Returns:
      An array with the batch axes, the free axes of `lhs` and then those of `rhs`.

    Example:
      >>> w = jq.QArray.from_codes([[1, 2], [3, 4]], "int4", scale=0.5)
      >>> jq.dot_general(jnp.array([1.0, 10.0]), w, (((0,), (1,)), ((), ()))).tolist()
      [10.5, 21.5]
    """
    setting = check_activations(activations)
    if not isinstance(lhs, QArray) and not isinstance(rhs, QArray):
        options = dimension_numbers, precision, preferred_element_type
        return lax.dot_general(lhs, rhs, *options, out_sharding=out_sharding)
    a, b = as_source("lhs", lhs), as_source("rhs", rhs)
    axes = check_dimension_numbers(dimension_numbers, a.shape, b.shape)
    dtype = check_result_dtype(preferred_element_type, _SUMS)
    how = Contraction(*axes, dtype, check_precision(precision), out_sharding)
    return contract(a, b, how, setting)[0]


def check_precision(precision: Any) -> Any:
    """None stands for JAX's default at the time of tracing."""
    if precision is None:
        return jax.default_matmul_precision.value or "default"
    # The kernels have one precision, so only this call would tell of a misspelled one.
    vector = jax.ShapeDtypeStruct((1,), FLOAT32)
    jax.eval_shape(partial(lax.dot, precision=precision), vector, vector)
    return tuple(precision) if isinstance(precision, list) else precision


def check_result_dtype(dtype: Any, choices: Sequence[str] = FLOAT_NAMES) -> np.dtype | None:
    return None if dtype is None else as_dtype("preferred_element_type", dtype, choices)


@partial(jax.jit, static_argnums=2)
def _matmul(a: Operand, b: Operand, dtype: np.dtype | None, activations: Activations) -> jax.Array:
    if not isinstance(a, QArray) and not isinstance(b, QArray):
        return jnp.matmul(a, b, preferred_element_type=dtype)
    mismatch = f"Operands of shapes {a.shape} and {b.shape} cannot be multiplied"
    if not a.ndim or not b.ndim:
        raise ValueError(f"{mismatch}: each needs at least one axis.")
    if (k := b.shape[-min(b.ndim, 2)]) != a.shape[-1]:
        raise ValueError(f"{mismatch}: the contracting axes have lengths {a.shape[-1]} and {k}.")

    # Leading axes that only one operand has are free axes. The others pair up from the right.
    paired = max(min(a.ndim, b.ndim) - 2, 0)
    a_axes = axes_from(range(a.ndim - 2 - paired, a.ndim - 2), [a.ndim - 1], a.ndim)
    b_axes = axes_from(range(b.ndim - 2 - paired, b.ndim - 2), [max(b.ndim - 2, 0)], b.ndim)
    for i, j in zip(a_axes.batch, b_axes.batch, strict=True):
        if a.shape[i] != b.shape[j] and 1 not in (a.shape[i], b.shape[j]):
            raise ValueError(f"{mismatch}: their batch axes do not broadcast.")
    y, _ = contract(a, b, Contraction(a_axes, b_axes, dtype, check_precision(None)), activations)

    # Each axis of `y` goes where it stood in its operand, counted from the right.
    places = [axis - a.ndim for axis in a_axes.batch + a_axes.free]
    places += [axis - b.ndim for axis in b_axes.free]
    return y.transpose(np.argsort(places))
