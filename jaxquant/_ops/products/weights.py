"""An operand times the weights: which plan serves it, and how their axes fit that plan."""

import dataclasses
import itertools
import logging
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._arguments.shardings import as_varying_as
from jaxquant._backends.plans.products import (
    BinaryMatmulPlan,
    IntegerMatmulPlan,
    MatmulPlan,
    ProductOperands,
    ProductPlan,
    Weights,
)
from jaxquant._backends.xla.matmul import LONGEST_INTEGER_SUM
from jaxquant._backends.xla.precision import as_summed, operand_dtype, sum_dtype
from jaxquant._ops.convert.decode import with_plain_scales
from jaxquant._ops.convert.dequantize import source_values
from jaxquant._ops.convert.floats import to_float
from jaxquant._ops.moves.codes import assemble
from jaxquant._ops.moves.reshape import reshapes_in_place
from jaxquant._ops.products.activations import InputBlocks, without_integer_kernel
from jaxquant._ops.products.contraction import (
    Axes,
    as_matrices,
    as_rows,
    axes_from,
    in_stored_order,
    lengths,
)
from jaxquant._ops.products.inputs import quantized_by
from jaxquant._ops.products.operands import (
    binary_unit,
    broadcast,
    broadcast_batch,
    has_integer_codes,
    has_integer_steps,
    input_block,
    input_operands,
    steps_of,
    summed_block,
    weight_operands,
)
from jaxquant._ops.products.route import note_copy, note_dequantizing, run_fused
from jaxquant._types.formats import storage_bits
from jaxquant._types.levels import IntegerLevels, integer_levels
from jaxquant._types.names import FLOAT32, VALUE_DTYPES
from jaxquant._types.params import QParams
from jaxquant._types.permuted import PermutedQArray
from jaxquant._types.qarray import QArray
from jaxquant._types.rotated import RotatedQArray
from jaxquant._types.scheme import CONVENTIONS

_logger = logging.getLogger("jaxquant")
# Fewer are quantized again by each product in less time than one more call takes.
_FEWEST_SHARED_INPUTS = 1 << 14
# The binary kernel takes this many outputs at once, however few there are.
_BINARY_PANEL = 128


class Options(NamedTuple):
    dtype: np.dtype
    precision: Any
    blocks: InputBlocks | None  # How a float operand is to be quantized.


def times_weights(
    x: jax.Array | QArray, x_axes: Axes, q: QArray, q_axes: Axes, options: Options
) -> jax.Array:
    """The product, with the axes (*batch, *free of x, *free of q)."""
    if isinstance(q, PermutedQArray):
        return _times_permuted(x, x_axes, q, q_axes, options)
    if isinstance(q, RotatedQArray):
        note_dequantizing("matmul", "its weights are rotated, and it does not sum their inputs")
        return _dense(x, x_axes, q, q_axes, options)
    if isinstance(x, QArray) and _gains_by_swapping(x, x_axes, q, q_axes):
        y = times_weights(broadcast_batch(q, q_axes, x, x_axes), q_axes, x, x_axes, options)
        batch, middle = len(q_axes.batch), len(q_axes.batch) + len(q_axes.free)
        return y.transpose(*range(batch), *range(middle, y.ndim), *range(batch, middle))
    order = in_stored_order(x_axes, q, q_axes)
    weights = as_matrices(q, order.weights)
    if weights is None:
        return _rearranged(x, x_axes, q, q_axes, options)

    y = run_fused(*planned(x, order.x, q, order.weights, weights, options))
    y = y.reshape(*y.shape[:-1], *lengths(q.shape, order.weights.free)).transpose(order.restore)
    return to_float(y, options.dtype)


def planned(
    x: jax.Array | QArray, x_axes: Axes, q: QArray, q_axes: Axes, weights: Weights, options: Options
) -> tuple[ProductPlan, ProductOperands]:
    """For axes in their stored order."""
    data, params = weight_operands(q)
    arguments = x, x_axes, q, q_axes, weights, options
    plan: ProductPlan | None = _binary_plan(*arguments) or _integer_plan(*arguments)
    if plan is None:
        plan = MatmulPlan(weights, options.dtype, options.precision)
        x = without_integer_kernel(x, x_axes, options.blocks)
    elif options.blocks and options.blocks.is_shared and x.size >= _FEWEST_SHARED_INPUTS:
        assert not isinstance(x, QArray)
        x = as_rows(x, x_axes)
        x_axes = axes_from(range(len(x_axes.batch)), [x.ndim - 1], x.ndim)
        x = quantized_by(options.blocks.scheme, x, x_axes)
    if plan.dtype == np.int32:
        params = QParams(None, params.zero_point)
    # This makes the cotangent of a replicated `x` a sum over the shards.
    inputs = input_operands(plan, x, x_axes)
    rows, x_params = jax.tree.map(lambda leaf: as_varying_as(leaf, q), inputs)
    return plan, ProductOperands(rows, x_params, data, params)


def _gains_by_swapping(x: QArray, x_axes: Axes, q: QArray, q_axes: Axes) -> bool:
    """As in `table @ queries.T`. Of two binary operands, either can serve as the weights."""
    rows, outputs = (
        math.prod(lengths(a.shape, axes.free)) for a, axes in [(x, x_axes), (q, q_axes)]
    )
    are_binary = binary_unit(x, x_axes) and binary_unit(q, q_axes)
    return bool(are_binary) and outputs < min(rows, _BINARY_PANEL)


def _binary_plan(
    x: jax.Array | QArray, x_axes: Axes, q: QArray, q_axes: Axes, weights: Weights, options: Options
) -> BinaryMatmulPlan | None:
    unit = binary_unit(q, q_axes)
    if not (unit and isinstance(x, QArray) and binary_unit(x, x_axes)):
        return None
    dtype = options.dtype if options.dtype in VALUE_DTYPES else FLOAT32
    block = summed_block(x, x_axes) or max(x.shape[x_axes.contracting[0]], 1)
    return BinaryMatmulPlan(weights, dtype, options.precision, block, unit)


def _integer_plan(
    x: jax.Array | QArray, x_axes: Axes, q: QArray, q_axes: Axes, weights: Weights, options: Options
) -> IntegerMatmulPlan | None:
    dtype, precision, blocks = options
    k = math.prod(lengths(q.shape, q_axes.contracting))
    if dtype == np.int32:
        assert isinstance(x, QArray)
        return IntegerMatmulPlan(weights, dtype, precision, max(k, 1), x._layout.format.bits)
    if not (blocks or has_integer_steps(x, bits=8)):
        return None

    levels = integer_levels(q._layout.format, may_round=bool(blocks and blocks.is_named))
    if blocks:
        block, formula = blocks.size, CONVENTIONS[blocks.convention].formula
    else:
        assert isinstance(x, QArray)
        block, formula = input_block(x, x_axes) or k, "divide"
    if not can_sum_integers(q, q_axes, levels, block):
        return None
    dtype = dtype if dtype in VALUE_DTYPES else FLOAT32
    return IntegerMatmulPlan(weights, dtype, precision, block, formula=formula, levels=levels)


def can_sum_integers(q: QArray, axes: Axes, levels: IntegerLevels | None, block: int) -> bool:
    """For int8 inputs that have a scale for each `block` of K."""
    k, weights_block = math.prod(lengths(q.shape, axes.contracting)), summed_block(q, axes)
    # One lane of a kernel takes this many codes, under one scale.
    lane = 16 if storage_bits(q._layout.format) <= 2 else 8
    obstacles = {
        "its weights have no int8 levels": not (levels or has_integer_codes(q, bits=8)),
        f"its blocks are no multiples of {lane}": any(
            n and n < k and n % lane for n in (block, weights_block)
        ),
        "its sums could wrap": not 0 < min(k, block, weights_block or k) <= LONGEST_INTEGER_SUM,
    }
    if reason := next((reason for reason, holds in obstacles.items() if holds), None):
        _logger.debug("matmul sums in floats: %s", reason)
    return not reason


def _times_permuted(
    x: jax.Array | QArray, x_axes: Axes, q: PermutedQArray, q_axes: Axes, options: Options
) -> jax.Array:
    """Permutes the input if the permuted axis is summed, and otherwise the result."""
    axis, sources = q._permutation.index(q.ndim - 1), q.sources.ravel()
    if axis in q_axes.batch or len(sources) != q.shape[axis]:
        note_dequantizing("matmul", "its matrices are permuted each in their own way")
        return _dense(x, x_axes, q, q_axes, options)
    if axis in q_axes.free:
        y = times_weights(x, x_axes, q.unpermuted, q_axes, options)
        return y.take(jnp.argsort(sources), q_axes.free.index(axis) - len(q_axes.free), mode="clip")
    if options.blocks and not options.blocks.is_named:
        # A scheme's blocks are those of the input as it is given.
        x, options = (
            without_integer_kernel(x, x_axes, options.blocks),
            options._replace(blocks=None),
        )
    x = source_values(x).take(
        sources, x_axes.contracting[q_axes.contracting.index(axis)], mode="clip"
    )
    return times_weights(x, x_axes, q.unpermuted, q_axes, options)


def _rearranged(
    x: jax.Array | QArray, x_axes: Axes, q: QArray, q_axes: Axes, options: Options
) -> jax.Array:
    """For codes that do not lie as a batch of matrices."""
    if (kept := _without_short_axes(q, q_axes, q_axes.free)) is not None:
        y = times_weights(x, x_axes, *kept, options)
        return y.reshape(*y.shape[: y.ndim - len(kept[1].free)], *lengths(q.shape, q_axes.free))
    if (kept := _without_short_axes(q, q_axes, q_axes.contracting)) and (
        inputs := _without_short_axes(x, x_axes, x_axes.contracting)
    ):
        return times_weights(*inputs, *kept, options)
    if (axis := _stacking_axis(q, q_axes)) is not None:
        stack = broadcast(x, (q.shape[axis], *x.shape))
        stack_axes = axes_from(
            (0, *(a + 1 for a in x_axes.batch)), [a + 1 for a in x_axes.contracting], stack.ndim
        )
        matrix_axes = axes_from((axis, *q_axes.batch), q_axes.contracting, q.ndim)
        y = times_weights(stack, stack_axes, q, matrix_axes, options)
        return jnp.moveaxis(y, 0, q_axes.free.index(axis) - len(q_axes.free))

    reason = "the summed axes are neither the first nor the last ones stored"
    if has_integer_steps(x) and has_integer_steps(q):
        note_copy(reason)
        if q_axes.contracting or q_axes.free:
            return times_weights(x, x_axes, *_as_unpacked_matrices(q, q_axes), options)
    else:
        note_dequantizing("matmul", reason)
    return _dense(x, x_axes, q, q_axes, options)


def _dense(
    x: jax.Array | QArray, x_axes: Axes, q: QArray, q_axes: Axes, options: Options
) -> jax.Array:
    x = without_integer_kernel(x, x_axes, options.blocks)
    w = q if options.dtype == np.int32 else source_values(q)
    return dense_product(x, x_axes, broadcast_batch(w, q_axes, x, x_axes), q_axes, options)


def _without_short_axes(x: Any, axes: Axes, among: tuple[int, ...]) -> tuple[Any, Axes] | None:
    """An axis of length 1 may be stored anywhere, and so part the axes that belong together."""
    kept = [axis for axis in range(x.ndim) if x.shape[axis] != 1 or axis not in among]
    shape = lengths(x.shape, kept)
    if len(kept) in (x.ndim, x.ndim - len(among)):
        return None
    if isinstance(x, QArray) and not reshapes_in_place(x, shape):
        return None
    parts = (tuple(kept.index(axis) for axis in part if axis in kept) for part in axes)
    return x.reshape(shape), Axes(*parts)


def _stacking_axis(q: QArray, axes: Axes) -> int | None:
    """A free axis along which whole matrices are stacked, so that it can serve as a batch axis."""
    free, summed = lengths(q._permutation, axes.free), lengths(q._permutation, axes.contracting)
    if summed and free and min(free) < min(summed):
        return q._permutation.index(min(free))
    return None


def _as_unpacked_matrices(q: QArray, axes: Axes) -> tuple[QArray, Axes]:
    order = tuple(q._permutation[axis] - q.ndim for axis in itertools.chain(*axes))
    moved = dataclasses.replace(q, _layout=q._layout._replace(order=order))
    moved = with_plain_scales(moved)
    codes = moved.codes
    scheme = dataclasses.replace(moved.scheme, format=codes.dtype.name)
    summed = range(q.ndim - len(axes.contracting), q.ndim)
    return assemble(codes, scheme, moved.params, q.dtype), axes_from(
        range(len(axes.batch)), summed, q.ndim
    )


def dense_product(
    a: jax.Array | QArray,
    a_axes: Axes,
    b: jax.Array | QArray,
    b_axes: Axes,
    options: Options,
    out_sharding: Any = None,
) -> jax.Array:
    """XLA's own product, of operands that are dequantized whole."""
    numbers = (a_axes.contracting, b_axes.contracting), (a_axes.batch, b_axes.batch)
    if options.dtype == np.int32:
        return lax.dot_general(steps_of(a), steps_of(b), numbers, out_sharding=out_sharding)
    x, w = source_values(a), source_values(b)
    inputs = next((side.dtype for side in (a, b) if not isinstance(side, QArray)), options.dtype)
    dtype = operand_dtype(options.precision, inputs, options.dtype)
    y = lax.dot_general(
        x.astype(dtype),
        w.astype(dtype),
        numbers,
        options.precision,
        sum_dtype(dtype),
        out_sharding=out_sharding,
    )
    return as_summed(y, dtype).astype(options.dtype)
