"""A product of checked operands: which of them is the weights, and whether it goes by shards."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._arguments.shardings import split_leaves
from jaxquant._ops.products.activations import (
    Activations,
    InputBlocks,
    with_activations,
    without_integer_kernel,
)
from jaxquant._ops.products.carried import in_stored_basis, split_activations
from jaxquant._ops.products.contraction import Axes, Operand, contracting_as_stored, lengths
from jaxquant._ops.products.explicit import automatically, product_by_shards
from jaxquant._ops.products.operands import (
    binary_unit,
    broadcast_batch,
    contracting_block,
    has_integer_steps,
)
from jaxquant._ops.products.planning import Options, Routed
from jaxquant._ops.products.unfused import dense_product
from jaxquant._ops.products.weights import times_weights
from jaxquant._types.names import FLOAT32, FLOAT_NAMES
from jaxquant._types.qarray import QArray

# The binary kernel takes this many outputs at once, however few there are.
_BINARY_PANEL = 128


class Contraction(NamedTuple):
    """Its result is (*batch, *free of a, *free of b). Batch axes of length 1 broadcast."""

    a_axes: Axes
    b_axes: Axes
    dtype: np.dtype | None
    precision: Any
    out_sharding: Any = None


@partial(jax.jit, static_argnums=2)
def contract(a: Operand, b: Operand, how: Contraction, activations: Activations) -> Routed:
    if how.dtype is None:
        how = how._replace(dtype=result_dtype(a, b))
    if how.dtype == np.int32:
        _check_int32_sums(a, how.a_axes, b, how.b_axes)
    left = _weights_are_left(a, how.a_axes, b, how.b_axes)
    (x, x_axes), (q, q_axes) = ((a, how.a_axes), (b, how.b_axes))[:: -1 if left else 1]
    assert isinstance(q, QArray)
    x_axes, q_axes = contracting_as_stored(x_axes, q, q_axes)
    x, q = in_stored_basis(x, x_axes, q, q_axes)
    q, activations = split_activations(q, q_axes.contracting, activations)
    product = partial(_product, how, left, x_axes, q_axes)
    return with_activations(product, x, x_axes, q, activations)


def _product(
    how: Contraction,
    left: bool,
    x_axes: Axes,
    q_axes: Axes,
    blocks: InputBlocks | None,
    x: Operand,
    q: Any,
) -> Routed:
    """`left` says whether the weights `q` are the operand `a`."""
    assert how.dtype is not None
    options = Options(how.dtype, how.precision, blocks)
    x = broadcast_batch(x, x_axes, q, q_axes)

    def in_order(x: Operand, q: Operand) -> tuple[Operand, Axes, Operand, Axes]:
        return (q, q_axes, x, x_axes) if left else (x, x_axes, q, q_axes)

    def on_one_shard(a: Any, b: Any) -> Routed:
        if not left:
            return times_weights(a, x_axes, b, q_axes, options)
        y, route = times_weights(b, x_axes, a, q_axes, options)
        batch, middle = len(x_axes.batch), len(x_axes.batch) + len(x_axes.free)
        return y.transpose(*range(batch), *range(middle, y.ndim), *range(batch, middle)), route

    if how.out_sharding is None and not split_leaves(x, q):
        return on_one_shard(*in_order(x, q)[::2])
    q = broadcast_batch(q, q_axes, x, x_axes)
    if by_shards := product_by_shards(on_one_shard, *in_order(x, q)):
        y, route = by_shards
        return y if how.out_sharding is None else jax.reshard(y, how.out_sharding), route

    def dense(x: Operand, q: QArray) -> jax.Array:
        x = without_integer_kernel(x, x_axes, blocks)
        return dense_product(*in_order(x, q), options, how.out_sharding)

    return automatically("matmul", lambda *pair: on_one_shard(*in_order(*pair)[::2]), dense, x, q)


def _weights_are_left(a: Operand, a_axes: Axes, b: Operand, b_axes: Axes) -> bool:
    """By role and not by size, so that a long prompt takes the path of a short one."""
    if not (isinstance(a, QArray) and isinstance(b, QArray)):
        return isinstance(a, QArray)
    if binary_unit(a, a_axes) and binary_unit(b, b_axes):
        # Either can serve, with the same result. In `table @ queries.T` it had better be the table.
        m, n = (math.prod(lengths(x.shape, axes.free)) for x, axes in [(a, a_axes), (b, b_axes)])
        return n < min(m, _BINARY_PANEL)
    a_bits, b_bits = a._layout.format.bits, b._layout.format.bits
    if a_bits != b_bits:
        return a_bits < b_bits
    return bool(a_axes.free) and not b_axes.free


def result_dtype(a: Operand, b: Operand) -> np.dtype:
    dtypes = [x.dtype for x in (a, b) if not isinstance(x, QArray)] or [a.dtype, b.dtype]
    return dtypes[0] if len(set(dtypes)) == 1 and dtypes[0].name in FLOAT_NAMES else FLOAT32


def _check_int32_sums(a: Any, a_axes: Axes, b: Any, b_axes: Axes) -> None:
    if not (has_integer_steps(a) and has_integer_steps(b)):
        raise TypeError(
            "`preferred_element_type` is int32, which needs two QArrays of integer formats, with "
            "no offset or permutation. A float operand is never quantized implicitly."
        )
    if contracting_block(a, a_axes) or contracting_block(b, b_axes):
        raise ValueError(
            "`preferred_element_type` is int32, but a scale or zero point varies along a "
            "contracting axis, so no single sum exists. Use per-tensor scales, or scales along the "
            "other axes."
        )
