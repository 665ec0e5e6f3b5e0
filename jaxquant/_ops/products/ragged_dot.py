"""`ragged_dot`."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxquant._arguments.arrays import as_array, as_source, saturated_int32
from jaxquant._arguments.shardings import split_leaves
from jaxquant._backends.xla.precision import BFLOAT16, allows_bfloat16
from jaxquant._ops.convert.dequantize import source_values
from jaxquant._ops.products.activations import (
    Activations,
    check_activations,
)
from jaxquant._ops.products.carried import in_stored_basis, split_activations
from jaxquant._ops.products.contract import Contraction, Operand, result_dtype
from jaxquant._ops.products.contraction import Axes
from jaxquant._ops.products.explicit import automatically
from jaxquant._ops.products.gathered import contract_gathered
from jaxquant._ops.products.matmul import check_precision, check_result_dtype
from jaxquant._ops.products.planning import Routed
from jaxquant._types.names import FLOAT32
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import SchemeLike


def ragged_dot(
    lhs: Any,
    rhs: Any,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: jax.Array | None = None,
    out_sharding: Any = None,
    *,
    activations: SchemeLike | None = None,
) -> jax.Array:
    """Multiplies groups of rows each by its own matrix, as `jax.lax.ragged_dot` does.

    It has the numerics of `matmul`, and a kernel never reads the matrix of an empty group. Two
    plain arrays go to JAX's own function unchanged.

    Args:
      lhs: An array or `QArray` of shape (m, k).
      rhs: An array or `QArray` of shape (groups, k, n).
      group_sizes: How many of the next rows of `lhs` each matrix multiplies.
      precision, preferred_element_type, out_sharding: As in JAX.
      group_offset: It must be None if either operand is a `QArray`.
      activations: As in `matmul`.

    Returns:
      An array of shape (m, n). Rows that no group covers are zeros.

    Example:
      >>> experts = jq.QArray.from_codes([[[1], [2]], [[3], [4]]], "int8", scale=0.5)
      >>> jq.ragged_dot(jnp.ones((3, 2)), experts, [2, 1]).tolist()
      [[1.5], [1.5], [3.5]]
    """
    setting = check_activations(activations)
    sizes: Any = as_array("group_sizes", group_sizes)
    if not isinstance(lhs, QArray) and not isinstance(rhs, QArray):
        options = precision, preferred_element_type, group_offset, out_sharding
        return lax.ragged_dot(lhs, rhs, sizes, *options)
    x: Any = as_source("lhs", lhs)
    q: Any = as_source("rhs", rhs)
    if group_offset is not None:
        raise ValueError("`group_offset` must be None for a QArray. Slice the groups instead.")
    if (x.ndim, q.ndim) != (2, 3) or x.shape[1] != q.shape[1] or sizes.shape != q.shape[:1]:
        raise ValueError(
            f"`lhs`, `rhs` and `group_sizes` must have the shapes (m, k), (groups, k, n) and "
            f"(groups,), but have {x.shape}, {q.shape} and {sizes.shape}."
        )
    if sizes.dtype.kind not in "iu":
        raise TypeError(f"`group_sizes` must hold integers, but holds {sizes.dtype}.")
    dtype = check_result_dtype(preferred_element_type) or result_dtype(x, q)
    axes = Axes((0,), (), (1,)), Axes((0,), (2,), (1,))
    how = Contraction(*axes, dtype, check_precision(precision), out_sharding)
    if not isinstance(q, QArray) or not len(sizes):
        return _dense(how, x, q, sizes)
    return contract_ragged(x, q, sizes, how, setting)[0]


@partial(jax.jit, static_argnums=3)
def contract_ragged(
    x: Operand, q: QArray, sizes: jax.Array, how: Contraction, activations: Activations
) -> Routed:
    """The one batch axis of `x` is the ragged one, and that of `q` counts the groups."""
    x, q = in_stored_basis(x, how.a_axes, q, how.b_axes)
    q, activations = split_activations(q, how.b_axes.contracting, activations)

    def fused(x: Operand, q: QArray, sizes: jax.Array) -> Routed:
        rows = jnp.arange(x.shape[how.a_axes.batch[0]], dtype=jnp.int32)
        ends = jnp.cumsum(saturated_int32(sizes), dtype=jnp.int32)
        # Rows that are left over join the last group that has any.
        clamped = jnp.minimum(rows, ends[-1] - 1)
        groups = jnp.searchsorted(ends, clamped, "right", method="compare_all")
        y, route = contract_gathered(
            x, q, groups, how._replace(out_sharding=None), activations, True
        )
        return jnp.where(jnp.expand_dims(rows < ends[-1], range(1, y.ndim)), y, 0), route

    if how.out_sharding is None and not split_leaves(x, q, sizes):
        return fused(x, q, sizes)
    return automatically("ragged_dot", fused, partial(_dense, how), x, q, sizes)


def _dense(how: Contraction, x: Operand, q: Operand, sizes: Any) -> jax.Array:
    contracting = (how.a_axes.contracting, how.b_axes.contracting), ((), ())
    numbers = lax.RaggedDotDimensionNumbers(contracting, how.a_axes.batch, how.b_axes.batch)
    dtype = BFLOAT16 if allows_bfloat16(how.precision, x.dtype) else FLOAT32
    x, w = (source_values(operand).astype(dtype) for operand in (x, q))
    options = numbers, how.precision, FLOAT32
    y = lax.ragged_dot_general(x, w, sizes, *options, out_sharding=how.out_sharding)
    return y.astype(how.dtype)
