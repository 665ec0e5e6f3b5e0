"""The plans that multiply inputs of shape (*batch, *rows, K) by quantized weights."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._backends.plans.plan import Plan, Result, Results
from jaxquant._backends.plans.stored import Stored
from jaxquant._types.groups import Shape
from jaxquant._types.levels import IntegerLevels
from jaxquant._types.params import QParams
from jaxquant._types.scheme import Formula


class MatrixAxes(NamedTuple):
    batch: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]


class Weights(NamedTuple):
    """Stored codes seen as matrices. Their axes are (*batch, *rows, *more batch, *columns).

    A batch axis may have length 1, and then serves every batch of the inputs.
    """

    stored: Stored
    row_axes: int
    inner_batch_axes: int
    column_axes: int
    sums_rows: bool  # Whether K runs down the rows, as in an (in, out) matrix.
    choices: int = 0  # The length of the last batch axis, if `picks` choose along it.

    def axes(self, ndim: int) -> MatrixAxes:
        columns = ndim - self.column_axes
        inner = columns - self.inner_batch_axes
        rows = inner - self.row_axes
        batch = *range(rows), *range(inner, columns)
        return MatrixAxes(batch, tuple(range(rows, inner)), tuple(range(columns, ndim)))

    def summed_and_free(self, ndim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        _, rows, columns = self.axes(ndim)
        return (rows, columns) if self.sums_rows else (columns, rows)

    def product_shape(self, x: Any, data: Any) -> Shape:
        shape = self.stored.shape(data)
        _, free = self.summed_and_free(len(shape))
        return (*x.shape[:-1], math.prod(shape[axis] for axis in free))


class ProductOperands(NamedTuple):
    x: jax.Array
    # If `x` holds codes: a float32 scale and an int32 zero point for each block of each row.
    x_params: QParams
    data: jax.Array
    params: QParams
    # Shaped like the batch axes of `x`: which matrix each of them meets.
    picks: jax.Array | None = None


NO_PARAMS = QParams(None)


@dataclass(frozen=True)
class ProductPlan(Plan[ProductOperands]):
    weights: Weights
    dtype: np.dtype
    precision: Any

    def results(self, operands: ProductOperands) -> Results:
        return (Result(self.weights.product_shape(operands.x, operands.data), self.dtype),)

    def spanning_batch(self, mapped: Collection[str]) -> Collection[str]:
        inputs = {"x", "x_params", "picks"}
        # The two levels of a quantized scale must keep their shapes in step.
        return inputs if inputs.issuperset(mapped) else {*inputs, *mapped, "data"}


@dataclass(frozen=True)
class MatmulPlan(ProductPlan):
    """Sums in floats. `x` holds values, or fp8 codes with one scale a row."""

    name = "matmul"


@dataclass(frozen=True)
class IntegerMatmulPlan(ProductPlan):
    """Sums in integers. If `dtype` is int32 there are no scales, and the result is those sums.

    `x` holds integer codes, or values that are first quantized to symmetric int8 by `formula`.
    A block of those that holds NaN or inf gets the scale NaN.
    """

    name = "integer_matmul"

    block: int  # Of `x`.
    input_bits: int = 8
    formula: Formula = "divide"
    levels: IntegerLevels | None = None  # For weights whose codes are no integers.


@dataclass(frozen=True)
class BinaryMatmulPlan(ProductPlan):
    """Counts the bits that differ. `x` holds packed bits, as the (N, K) weights do.

    A bit of `x` stands for minus or plus its scale, and one of the weights for `unit` times theirs.
    """

    name = "binary_matmul"

    block: int  # Of `x`.
    unit: float


class Window(NamedTuple):
    """A convolution along one spatial axis."""

    size: int
    stride: int
    padding: tuple[int, int]
    input_dilation: int
    dilation: int

    def output_length(self, length: int) -> int:
        padded = max((length - 1) * self.input_dilation + 1, 0) + sum(self.padding)
        reach = max((self.size - 1) * self.dilation + 1, 0)
        return max((padded - reach) // self.stride + 1, 0) if padded else 0


@dataclass(frozen=True)
class ConvolutionPlan(ProductPlan):
    """`x` is (*batch, images, *spatial, channels), and K runs over (*window, channels).

    If `x` holds integer codes, the sums are integers. Its parameters are then for each `block` of
    each pixel's channels, or for each image, and `block` is K.
    """

    name = "convolution"

    windows: tuple[Window, ...]
    depthwise: bool = False  # K is then just the window, and output n reads channel n.
    block: int | None = None
    levels: IntegerLevels | None = None

    def results(self, operands: ProductOperands) -> Results:
        *shape, outputs = self.weights.product_shape(operands.x, operands.data)
        for axis, window in enumerate(self.windows, -len(self.windows)):
            shape[axis] = window.output_length(shape[axis])
        return (Result((*shape, outputs), self.dtype),)
