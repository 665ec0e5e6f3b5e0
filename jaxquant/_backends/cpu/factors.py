"""The axes along which a product may be cut into shards.

A *factor* is one axis of the product, which several arrays share. With weights stored as (N, K):

    x       (*batch, *rows, K)          data    (*batch, N, bytes of K)
    y       (*batch, *rows, N)          scale   (*batch, N, blocks of K)

Where N or K stands for several stored axes, only the first of them can be cut. The axis
that picks choose along stays whole, and so do the images and the K of a convolution.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxquant._backends.plans.products import (
    BinaryMatmulPlan,
    ConvolutionPlan,
    IntegerMatmulPlan,
    ProductOperands,
    ProductPlan,
)
from jaxquant._types.groups import Shape, align_extents
from jaxquant._types.names import is_float
from jaxquant._types.params import leaves_of
from jaxquant._types.qarray import QArray


class Factors(NamedTuple):
    # For each operand and then the result: each axis's factor, or None if it stays whole.
    axes: Sequence[Sequence[int | None]]
    # For each factor: shards hold whole pieces, and a piece has whole blocks and whole bytes.
    pieces: Sequence[int]
    # Factors that may also be cut unevenly, since what XLA pads them with is never read back.
    paddable: Sequence[int]
    summed: int
    data: int  # Which operand holds the weights' codes.

    def without_cutting_sums(self) -> "Factors":
        pieces = [1 if factor == self.summed else n for factor, n in enumerate(self.pieces)]
        return self._replace(pieces=pieces)


def of_product(plan: ProductPlan, operands: ProductOperands) -> Factors:
    x, x_params, data, params, picks = operands
    inputs, stored = jax.tree.leaves((x, x_params)), jax.tree.leaves((data, params))
    weights, shape = plan.weights, plan.weights.stored.shape(data)
    batch, rows, columns = weights.axes(len(shape))
    # The weights' axes number the first factors. Two more stand in for an N or K that has no axis.
    row = _first_long_axis(shape, rows, len(shape))
    column = _first_long_axis(shape, columns, len(shape) + 1)
    summed, free = (row, column) if weights.sums_rows else (column, row)
    x_rows = range(len(shape) + 2, len(shape) + 1 + x.ndim - len(batch))
    leading = [*batch, *x_rows]
    kept = batch if picks is None else batch[:-1]
    of_weights = [a if a in (*kept, row, column) else None for a in range(len(shape))]
    of_inputs, whole = [*leading, summed], []
    if isinstance(plan, ConvolutionPlan):
        of_inputs, whole = [*leading, free if plan.depthwise else summed], [summed, *x_rows[1:]]

    named: list[Sequence[int | None]] = [
        *(of_inputs for _ in inputs),
        *(of_weights for _ in stored),
    ]
    named += [[*leading, free]] if picks is None else [batch, [*leading, free]]
    shapes = [
        array.shape
        for array in (*jax.tree.leaves(operands), *plan.results(operands))
        if array is not None
    ]
    axes = [
        [factor if n > 1 and factor not in whole else None for factor, n in zip(*pair, strict=True)]
        for pair in zip(named, shapes, strict=True)
    ]

    pieces, paddable = [], []
    extents = align_extents(weights.stored.extents, len(shape))
    for factor in range(x_rows.stop):
        lengths = {s[a.index(factor)] for a, s in zip(axes, shapes, strict=True) if factor in a}
        count = math.gcd(*lengths) or 1
        if factor in of_weights and shape[factor] > 1:
            count = math.gcd(count, _pieces(shape[factor], extents[factor]))
        if factor == len(shape) - 1 and weights.stored.ends_within_a_byte(data):
            count = 1
        if any(_is_ragged(leaf, factor - len(shape)) for leaf in leaves_of(params)):
            count = 1
        if factor == summed:
            count = math.gcd(count, _pieces_of_inputs(plan, x))
        elif lengths == {count}:
            paddable.append(factor)
        pieces.append(count)
    return Factors(axes, pieces, paddable, summed, len(inputs))


def _first_long_axis(shape: Shape, axes: Sequence[int], default: int) -> int:
    return next((axis for axis in axes if shape[axis] > 1), default)


def _is_ragged(parameter: Any, axis: int) -> bool:
    """Whether quantized scales or offsets end within a run or a byte there."""
    return isinstance(parameter, QArray) and axis in dict(parameter._layout.ragged)


def _pieces_of_inputs(plan: ProductPlan, x: Any) -> int:
    if isinstance(plan, BinaryMatmulPlan):
        return _pieces(8 * x.shape[-1], plan.block)
    if not isinstance(plan, IntegerMatmulPlan):
        return x.shape[-1]
    # A kernel that finds a row's scale must see all of it.
    return (
        1 if is_float(x.dtype) and plan.block >= x.shape[-1] else _pieces(x.shape[-1], plan.block)
    )


def _pieces(length: int, block: int | None) -> int:
    """Parameters that serve the whole axis serve any part of it. A short last block stays last."""
    if block is None or block >= length:
        return length
    return 1 if length % block else length // block
