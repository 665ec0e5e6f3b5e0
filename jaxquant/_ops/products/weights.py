"""An operand times the weights: brings both into a form that has a plan, and runs it."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.shardings import as_varying_as
from jaxquant._backends.dispatch import run
from jaxquant._backends.plans.joint import as_one_call
from jaxquant._backends.plans.products import (
    MatmulPlan,
    ProductOperands,
    ProductPlan,
)
from jaxquant._ops.convert.decode import with_plain_scales
from jaxquant._ops.convert.dequantize import source_values
from jaxquant._ops.convert.floats import to_float
from jaxquant._ops.moves.codes import assemble
from jaxquant._ops.moves.reshape import reshapes_in_place
from jaxquant._ops.products.activations import InputBlocks, without_integer_kernel
from jaxquant._ops.products.contraction import (
    Axes,
    Operand,
    as_rows,
    axes_from,
    in_stored_order,
    lengths,
)
from jaxquant._ops.products.inputs import quantized_by
from jaxquant._ops.products.operands import (
    broadcast,
    broadcast_batch,
    has_integer_steps,
    input_operands,
    weight_operands,
)
from jaxquant._ops.products.planning import Options, Route, Routed, plan_product
from jaxquant._ops.products.unfused import copying, dense_product, dequantizing
from jaxquant._types.params import QParams
from jaxquant._types.qarray import QArray

# Fewer are quantized again by each product in less time than one more call takes.
_FEWEST_SHARED_INPUTS = 1 << 14


def times_weights(x: Operand, x_axes: Axes, q: QArray, q_axes: Axes, options: Options) -> Routed:
    """The product, with the axes (*batch, *free of x, *free of q)."""
    return times_each(x, x_axes, [q], [q_axes], options)[0]


def times_each(
    x: Operand, x_axes: Axes, weights: Sequence[QArray], axes: Sequence[Axes], options: Options
) -> list[Routed]:
    """Products that have the same plan and take `x` in the same form are one call."""
    results: dict[int, Routed] = {}
    calls: dict[Any, dict[int, ProductOperands]] = defaultdict(dict)
    orders = [in_stored_order(x_axes, *pair) for pair in zip(weights, axes, strict=True)]
    for i, (q, order) in enumerate(zip(weights, orders, strict=True)):
        plan = plan_product(x, order.x, q, order.weights, options)
        if isinstance(plan, str):
            results[i] = _without_a_plan(plan, x, x_axes, q, axes[i], options)
        else:
            operands = product_operands(plan, x, order.x, q, options.blocks)
            calls[plan, order.x, jax.typeof(operands.x)][i] = operands
    for (plan, *_), each in calls.items():
        for i, y in zip(each, run(*as_one_call(plan, [*each.values()])), strict=True):
            free = lengths(weights[i].shape, orders[i].weights.free)
            y = y.reshape(*y.shape[:-1], *free).transpose(orders[i].restore)
            results[i] = to_float(y, options.dtype), Route.of(plan, each[i])
    return [results[i] for i in range(len(weights))]


def product_operands(
    plan: ProductPlan, x: Any, x_axes: Axes, q: QArray, blocks: InputBlocks | None
) -> ProductOperands:
    data, params = weight_operands(q)
    if plan.dtype == np.int32:
        params = QParams(None, params.zero_point)
    if isinstance(plan, MatmulPlan):
        x = without_integer_kernel(x, x_axes, blocks)
    elif blocks and blocks.is_shared and x.size >= _FEWEST_SHARED_INPUTS:
        x = as_rows(x, x_axes)
        x_axes = axes_from(range(len(x_axes.batch)), [x.ndim - 1], x.ndim)
        x = quantized_by(blocks.scheme, x, x_axes)
    # This makes the cotangent of a replicated `x` a sum over the shards.
    inputs = jax.tree.map(lambda leaf: as_varying_as(leaf, q), input_operands(plan, x, x_axes))
    return ProductOperands(inputs[0], inputs[1], data, params)


def _without_a_plan(
    reason: str, x: Operand, x_axes: Axes, q: QArray, q_axes: Axes, options: Options
) -> Routed:
    """Moves the input or views the weights anew, and only failing that copies the weights."""

    def dense() -> jax.Array:
        rounded = without_integer_kernel(x, x_axes, options.blocks)
        w = broadcast_batch(q if options.dtype == np.int32 else source_values(q), q_axes, x, x_axes)
        return dense_product(rounded, x_axes, w, q_axes, options)

    move = _permuting if q._input.transform else _as_a_batch_of_matrices
    if moved := move(x, x_axes, q, q_axes, options):
        return moved
    if not (has_integer_steps(x) and has_integer_steps(q)):
        return dequantizing("matmul", reason, dense)
    if not (q_axes.contracting or q_axes.free):
        return copying(reason, lambda: (dense(), Route()))
    matrices = _as_unpacked_matrices(q, q_axes)
    return copying(reason, partial(times_weights, x, x_axes, *matrices, options))


def _permuting(x: Any, x_axes: Axes, q: Any, q_axes: Axes, options: Options) -> Routed | None:
    """Permutes the input if the permuted axis is contracted, and otherwise the result."""
    axis = q._permutation.index(q.ndim - 1)
    if q._input.rotated or axis in q_axes.batch or q.sources.size != q.shape[axis]:
        return None
    sources = q.sources.ravel()
    if axis in q_axes.free:
        y, route = times_weights(x, x_axes, q.unpermuted, q_axes, options)
        place = q_axes.free.index(axis) - len(q_axes.free)
        return y.take(jnp.argsort(sources), place, mode="clip"), route
    if options.blocks and not options.blocks.is_named:
        # A scheme's blocks are those of the input as it is given.
        x = without_integer_kernel(x, x_axes, options.blocks)
        options = options._replace(blocks=None)
    place = x_axes.contracting[q_axes.contracting.index(axis)]
    x = source_values(x).take(sources, place, mode="clip")
    return times_weights(x, x_axes, q.unpermuted, q_axes, options)


def _as_a_batch_of_matrices(
    x: Operand, x_axes: Axes, q: QArray, q_axes: Axes, options: Options
) -> Routed | None:
    """Drops axes of length 1, or takes a free axis for a batch axis. Neither moves any codes."""
    if (kept := _without_short_axes(q, q_axes, q_axes.free)) is not None:
        y, route = times_weights(x, x_axes, *kept, options)
        leading = y.shape[: y.ndim - len(kept[1].free)]
        return y.reshape(*leading, *lengths(q.shape, q_axes.free)), route
    if (kept := _without_short_axes(q, q_axes, q_axes.contracting)) and (
        inputs := _without_short_axes(x, x_axes, x_axes.contracting)
    ):
        return times_weights(*inputs, *kept, options)
    if (axis := _stacking_axis(q, q_axes)) is None:
        return None
    stack = broadcast(x, (q.shape[axis], *x.shape))
    batch, free, contracting = (tuple(a + 1 for a in axes) for axes in x_axes)
    matrix_axes = axes_from((axis, *q_axes.batch), q_axes.contracting, q.ndim)
    y, route = times_weights(stack, Axes((0, *batch), free, contracting), q, matrix_axes, options)
    return jnp.moveaxis(y, 0, q_axes.free.index(axis) - len(q_axes.free)), route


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
    free, contracting = (
        lengths(q._permutation, axes.free),
        lengths(q._permutation, axes.contracting),
    )
    if contracting and free and min(free) < min(contracting):
        return q._permutation.index(min(free))
    return None


def _as_unpacked_matrices(q: QArray, axes: Axes) -> tuple[QArray, Axes]:
    order = tuple(q._permutation[axis] - q.ndim for axis in itertools.chain(*axes))
    moved = dataclasses.replace(q, _layout=q._layout._replace(order=order))
    moved = with_plain_scales(moved)
    codes = moved.codes
    scheme = dataclasses.replace(moved.scheme, format=codes.dtype.name)
    contracting = range(q.ndim - len(axes.contracting), q.ndim)
    return assemble(codes, scheme, moved.params, q.dtype), axes_from(
        range(len(axes.batch)), contracting, q.ndim
    )
