"""Two integer `QArray`s, multiplied with exact int32 sums."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._backends.dispatch import define_jvp, run
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.matmul import integer_matmul, steps
from jaxquant._convert.floats import to_float
from jaxquant._plans.products import IntegerMatmulOperands, IntegerMatmulPlan, Weights
from jaxquant._plans.stored import Stored, stored_operands
from jaxquant._products.contraction import Axes, as_matrices, as_rows, in_stored_order, lengths
from jaxquant._types.formats import IntFormat, storage_bits
from jaxquant._types.names import DTYPE_FORMATS
from jaxquant._types.qarray import QArray

# This many products of 8-bit steps cannot wrap an int32.
_LONGEST_BLOCK = 1 << 15
# The kernel takes codes eight at a time.
_BLOCK_MULTIPLE = 8


def has_integer_codes(q: Any) -> bool:
    return isinstance(q, QArray) and isinstance(q._layout.format, IntFormat)


def summed_block(q: QArray, axes: Axes) -> int | None:
    """How many neighbouring terms of a sum share their parameters. None if all of them do."""
    leaves = jax.tree.leaves(q.params)
    varying = [axis for axis in axes.summed if any(leaf.shape[axis] != 1 for leaf in leaves)]
    if not varying:
        return None
    if len(axes.summed) > 1:
        return 1
    return _block_sizes(q)[varying[0]]


def common_block(x: QArray, x_axes: Axes, q: QArray, q_axes: Axes) -> int | None:
    """The block within which a float product can be summed in int32, or None if there is none."""
    if max(x._layout.format.bits, q._layout.format.bits) > 8:
        return None
    blocks = {summed_block(x, x_axes), summed_block(q, q_axes)} - {None}
    if len(blocks) > 1 or any(block and block % _BLOCK_MULTIPLE for block in blocks):
        return None
    terms = math.prod(lengths(q.shape, q_axes.summed))
    block = blocks.pop() if blocks else terms
    return block if terms and block and block <= _LONGEST_BLOCK else None


def integer_product(
    x: QArray, x_axes: Axes, q: QArray, q_axes: Axes, block: int | None
) -> jax.Array:
    """The int32 sums, or with a `block` the float32 product: (*batch, *free of x, *free of q)."""
    order = in_stored_order(x_axes, q, q_axes)
    terms = max(math.prod(lengths(q.shape, q_axes.summed)), 1)
    count = -(-terms // block) if block else 1
    free = lengths(q.shape, order.weights.free)
    inputs = as_rows(x.codes, order.x), *_per_block(x, order.x, count, scaled=bool(block))

    def one_free_axis(rows: jax.Array) -> jax.Array:
        return rows.reshape(*rows.shape[: len(q_axes.batch)], math.prod(free), rows.shape[-1])

    params = jax.tree.map(one_free_axis, _per_block(q, order.weights, count, scaled=bool(block)))
    stored, data, _ = stored_operands(q)
    weights = as_matrices(q, stored, order.weights)
    is_matrix = weights is not None and weights.row_axes == weights.column_axes == 1
    if weights is None or not is_matrix or storage_bits(stored.format) in (2, 6):
        data = one_free_axis(as_rows(q.codes, order.weights))
        unpacked: Any = DTYPE_FORMATS[data.dtype]
        weights = Weights(Stored(unpacked, (), 0), 1, 1, sums_rows=False)
    elif weights.sums_rows:
        params = jax.tree.map(jnp.matrix_transpose, params)

    plan = IntegerMatmulPlan(weights, block or terms, x._layout.format.bits)
    (y,) = run(plan, IntegerMatmulOperands(*inputs, data, *params))
    return y.reshape(*y.shape[:-1], *free).transpose(order.restore)


def steps_of(q: Any) -> jax.Array:
    """`code - zero_point` in int32."""
    return steps(Blocks(q.shape, _block_sizes(q)), q.codes, q.params.zero_point)


def _per_block(q: QArray, axes: Axes, count: int, *, scaled: bool) -> tuple[Any, Any]:
    """The scale, if it is wanted, and the zero point, both as (*batch, *free, count)."""
    params = q.params
    scale = to_float(params.scale) if scaled else None
    if scale is not None and params.tensor_scale is not None:
        scale *= params.tensor_scale
    shape = (*lengths(q.shape, axes.batch + axes.free), count)

    def spread(leaf: jax.Array) -> jax.Array:
        for axis in axes.batch + axes.free:
            if leaf.shape[axis] not in (1, q.shape[axis]):
                repeated = jnp.repeat(leaf, _block_sizes(q)[axis], axis)
                leaf = lax.slice_in_dim(repeated, 0, q.shape[axis], axis=axis)
        return jnp.broadcast_to(as_rows(leaf, axes), shape)

    return jax.tree.map(spread, (scale, params.zero_point))


def _block_sizes(q: QArray) -> tuple[int, ...]:
    return tuple(q._layout.blocks.get(axis - q.ndim, 1) for axis in q._permutation)


def _tangent(plan: IntegerMatmulPlan, operands: Any, tangents: Any) -> jax.Array:
    """The product is linear in each of the two scales."""
    terms = [
        integer_matmul(plan, *[*operands[:i], tangent, *operands[i + 1 :]])[0]
        for i, tangent in enumerate(tangents)
        if tangent is not None
    ]
    return sum(terms[1:], terms[0])


define_jvp(IntegerMatmulPlan, _tangent)
