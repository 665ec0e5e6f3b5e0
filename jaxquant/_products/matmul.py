"""`matmul` and `dot_general`."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxquant._arguments.arrays import as_source
from jaxquant._arguments.dtypes import as_dtype
from jaxquant._arguments.shardings import split_leaves
from jaxquant._backends.dispatch import without_kernel
from jaxquant._convert.dequantize import source_values
from jaxquant._convert.floats import to_float
from jaxquant._products.contraction import Axes, axes_from, check_dimension_numbers
from jaxquant._products.explicit import product_by_shards
from jaxquant._products.float_product import dense_product, float_product
from jaxquant._products.integer_product import (
    common_block,
    has_integer_codes,
    integer_product,
    steps_of,
    summed_block,
)
from jaxquant._types.names import FLOAT32, FLOAT_NAMES
from jaxquant._types.qarray import QArray
from jaxquant._views.codes import broadcast_to

Operand = jax.Array | QArray


def matmul(
    a: ArrayLike | QArray, b: ArrayLike | QArray, *, preferred_element_type: DTypeLike | None = None
) -> jax.Array:
    """`a @ b` with NumPy's rules for shapes, where either operand or both may be a `QArray`.

    A float operand is never quantized. Sums are in float32, and the result has the float operand's
    dtype. For two integer `QArray`s with per-tensor or per-axis scales,
    `preferred_element_type=int32` returns their exact sums. It is differentiable in the float
    operand and, as `dequantize` is, in the scales.

    >>> w = jq.QArray.from_codes([[1, 2], [3, 4]], "int4", scale=0.5)
    >>> (jnp.array([1.0, 10.0]) @ w).tolist()
    [15.5, 21.0]
    >>> jq.matmul(w, w.T, preferred_element_type="int32").tolist()
    [[5, 11], [11, 25]]
    """
    return _matmul(
        as_source("a", a), as_source("b", b), _check_result_dtype(preferred_element_type)
    )


def dot_general(
    lhs: ArrayLike | QArray,
    rhs: ArrayLike | QArray,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
) -> jax.Array:
    """`jax.lax.dot_general` for `QArray`s, with the numerics of `matmul`.

    `precision=None` means the highest. Two plain arrays go to JAX's own function unchanged, so
    this can stand in for it in a layer whose weights may or may not be quantized.

    >>> w = jq.QArray.from_codes([[1, 2], [3, 4]], "int4", scale=0.5)
    >>> jq.dot_general(jnp.array([1.0, 10.0]), w, (((0,), (1,)), ((), ()))).tolist()
    [10.5, 21.5]
    """
    if not isinstance(lhs, QArray) and not isinstance(rhs, QArray):
        options = dimension_numbers, precision, preferred_element_type
        return lax.dot_general(lhs, rhs, *options, out_sharding=out_sharding)
    a, b = as_source("lhs", lhs), as_source("rhs", rhs)
    axes = check_dimension_numbers(dimension_numbers, a.shape, b.shape)
    dtype = _check_result_dtype(preferred_element_type)
    return _contract(a, b, *axes, dtype, _check_precision(precision), out_sharding)


def _check_precision(precision: Any) -> Any:
    if precision is None:
        return "highest"
    # The kernels have one precision, so only this call would tell of a misspelled one.
    vector = jax.ShapeDtypeStruct((1,), FLOAT32)
    jax.eval_shape(partial(lax.dot, precision=precision), vector, vector)
    return tuple(precision) if isinstance(precision, list) else precision


def _check_result_dtype(dtype: Any) -> np.dtype | None:
    choices = (*FLOAT_NAMES, "int32")
    return None if dtype is None else as_dtype("preferred_element_type", dtype, choices)


@partial(jax.jit, static_argnums=2)
def _matmul(a: Operand, b: Operand, dtype: np.dtype | None) -> jax.Array:
    if not isinstance(a, QArray) and not isinstance(b, QArray):
        return jnp.matmul(a, b, precision="highest", preferred_element_type=dtype)
    mismatch = f"Operands of shapes {a.shape} and {b.shape} cannot be multiplied"
    if not a.ndim or not b.ndim:
        raise ValueError(f"{mismatch}: each needs at least one axis.")
    if (terms := b.shape[-min(b.ndim, 2)]) != a.shape[-1]:
        raise ValueError(f"{mismatch}: the summed axes have lengths {a.shape[-1]} and {terms}.")

    # Leading axes that only one operand has are free axes. The others pair up from the right.
    paired = max(min(a.ndim, b.ndim) - 2, 0)
    a_axes = axes_from(range(a.ndim - 2 - paired, a.ndim - 2), [a.ndim - 1], a.ndim)
    b_axes = axes_from(range(b.ndim - 2 - paired, b.ndim - 2), [max(b.ndim - 2, 0)], b.ndim)
    for i, j in zip(a_axes.batch, b_axes.batch, strict=True):
        if a.shape[i] != b.shape[j] and 1 not in (a.shape[i], b.shape[j]):
            raise ValueError(f"{mismatch}: their batch axes do not broadcast.")
    y = _contract(a, b, a_axes, b_axes, dtype, "highest", None)

    # Each axis of `y` goes where it stood in its operand, counted from the right.
    places = [axis - a.ndim for axis in a_axes.batch + a_axes.free]
    places += [axis - b.ndim for axis in b_axes.free]
    return y.transpose(np.argsort(places))


@partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _contract(
    a: Operand,
    b: Operand,
    a_axes: Axes,
    b_axes: Axes,
    dtype: np.dtype | None,
    precision: Any,
    out_sharding: Any,
) -> jax.Array:
    """The product, as (*batch, *free of a, *free of b). Batch axes of length 1 broadcast."""
    dtype = _result_dtype(a, b) if dtype is None else dtype
    if dtype == np.int32:
        _check_sums_exist(a, a_axes, b, b_axes)
    if out_sharding is not None or split_leaves(a, b):
        a, b = _broadcast_batch(a, a_axes, b, b_axes), _broadcast_batch(b, b_axes, a, a_axes)

        def on_one_shard(a: Operand, b: Operand) -> jax.Array:
            return _contract(a, b, a_axes, b_axes, dtype, precision, None)

        if (y := product_by_shards(on_one_shard, a, a_axes, b, b_axes)) is not None:
            return y if out_sharding is None else jax.reshard(y, out_sharding)
        without_kernel("matmul", "its sums or its `out_sharding` span explicit shards")
        if dtype == np.int32:
            numbers = (a_axes.summed, b_axes.summed), (a_axes.batch, b_axes.batch)
            return lax.dot_general(steps_of(a), steps_of(b), numbers, out_sharding=out_sharding)
        x, w = source_values(a), source_values(b)
        return dense_product(x, a_axes, w, b_axes, dtype, precision, out_sharding=out_sharding)

    if isinstance(b, QArray) and not (isinstance(a, QArray) and _size(a) > _size(b)):
        return _times_weights(a, a_axes, b, b_axes, dtype, precision)
    assert isinstance(a, QArray)
    y = _times_weights(b, b_axes, a, a_axes, dtype, precision)
    batch, middle = len(b_axes.batch), len(b_axes.batch) + len(b_axes.free)
    return y.transpose(*range(batch), *range(middle, y.ndim), *range(batch, middle))


def _times_weights(
    x: Operand, x_axes: Axes, q: QArray, q_axes: Axes, dtype: np.dtype, precision: Any
) -> jax.Array:
    x = _broadcast_batch(x, x_axes, q, q_axes)
    if isinstance(x, QArray) and has_integer_codes(x) and has_integer_codes(q):
        if dtype == np.int32:
            return integer_product(x, x_axes, q, q_axes, None)
        if block := common_block(x, x_axes, q, q_axes):
            return to_float(integer_product(x, x_axes, q, q_axes, block), dtype)
    values = source_values(x)
    values = values if values.dtype.name in FLOAT_NAMES else to_float(values)
    return float_product(values, x_axes, q, q_axes, dtype, precision)


def _size(q: QArray) -> int:
    """A symbolic length is that of a batch of inputs, and counts for nothing."""
    return math.prod(length for length in q.shape if isinstance(length, int))


def _result_dtype(a: Operand, b: Operand) -> np.dtype:
    dtypes = [x.dtype for x in (a, b) if not isinstance(x, QArray)] or [a.dtype, b.dtype]
    return dtypes[0] if len(set(dtypes)) == 1 and dtypes[0].name in FLOAT_NAMES else FLOAT32


def _check_sums_exist(a: Any, a_axes: Axes, b: Any, b_axes: Axes) -> None:
    if not (has_integer_codes(a) and has_integer_codes(b)):
        raise TypeError(
            "`preferred_element_type` is int32, which needs two QArrays of integer formats. A "
            "float operand is never quantized implicitly."
        )
    if summed_block(a, a_axes) or summed_block(b, b_axes):
        raise ValueError(
            "`preferred_element_type` is int32, but a scale or zero point varies along a summed "
            "axis, so no single sum exists. Use per-tensor scales, or scales along the other axes."
        )


def _broadcast_batch(x: Operand, x_axes: Axes, other: Operand, other_axes: Axes) -> Operand:
    for axis, other_axis in zip(x_axes.batch, other_axes.batch, strict=True):
        if x.shape[axis] == 1 and (length := other.shape[other_axis]) != 1:
            shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
            x = broadcast_to(x, shape) if isinstance(x, QArray) else jnp.broadcast_to(x, shape)
    return x
