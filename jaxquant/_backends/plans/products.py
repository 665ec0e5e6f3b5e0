"""The plans that multiply inputs of shape (*batch, *rows, K) by quantized weights."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._backends.plans.factors import Factors, piece_count, whole_pieces
from jaxquant._backends.plans.plan import Plan, Result, Results
from jaxquant._backends.plans.stored import Stored
from jaxquant._types.groups import Shape
from jaxquant._types.levels import IntegerLevels
from jaxquant._types.names import is_float
from jaxquant._types.params import QParams, leaves_of
from jaxquant._types.qarray import QArray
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
    choices: int = 0  # The length of the last batch axis, if `indices` gather along it.

    def axes(self, ndim: int) -> MatrixAxes:
        columns = ndim - self.column_axes
        inner = columns - self.inner_batch_axes
        rows = inner - self.row_axes
        batch = *range(rows), *range(inner, columns)
        return MatrixAxes(batch, tuple(range(rows, inner)), tuple(range(columns, ndim)))

    def contracting_and_free(self, ndim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        _, rows, columns = self.axes(ndim)
        return (rows, columns) if self.sums_rows else (columns, rows)

    def product_shape(self, x: Any, data: Any) -> Shape:
        shape = self.stored.shape(data)
        _, free = self.contracting_and_free(len(shape))
        return (*x.shape[:-1], math.prod(shape[axis] for axis in free))


class ProductOperands(NamedTuple):
    x: jax.Array
    # If `x` holds codes: a float32 scale and an int32 zero point for each block of each row.
    x_params: QParams
    data: jax.Array
    params: QParams
    # Shaped like the batch axes of `x`: which matrix each of them gathers.
    indices: jax.Array | None = None


NO_PARAMS = QParams(None)


@dataclass(frozen=True)
class ProductPlan(Plan[ProductOperands]):
    is_product = True

    weights: Weights
    dtype: np.dtype
    precision: Any
    block: int | None = None  # If `x` holds integer codes: how many along K share their parameters.
    levels: IntegerLevels | None = None  # They stand in for weights' codes that are no integers.

    def results(self, operands: ProductOperands) -> Results:
        return (Result(self.weights.product_shape(operands.x, operands.data), self.dtype),)

    def spanning_batch(self, mapped: Collection[str]) -> Collection[str]:
        inputs = {"x", "x_params", "indices"}
        # The two levels of a quantized scale must keep their shapes in step.
        return inputs if inputs.issuperset(mapped) else {*inputs, *mapped, "data"}

    def factors(self, operands: ProductOperands) -> Factors:
        """Of several axes for N or K only the first can be cut. Gathered matrices stay whole."""
        x, x_params, data, params, indices = operands
        stored, ndim = self.weights.stored, data.ndim
        shape, batch = stored.shape(data), self.weights.axes(ndim).batch
        # The weights' axes number the first factors. Two more stand in for an N or K without one.
        k, n = (
            next((axis for axis in axes if shape[axis] > 1), ndim + i)
            for i, axes in enumerate(self.weights.contracting_and_free(ndim))
        )
        rows = range(ndim + 2, ndim + 1 + x.ndim - len(batch))
        of_rows, of_inputs, of_weights = self._cut_factors(rows, k, n)
        cut = *(batch if indices is None else batch[:-1]), *of_weights
        inputs, weights = jax.tree.leaves((x, x_params)), jax.tree.leaves((data, params))
        axes = [
            *([*batch, *of_rows, of_inputs] for _ in inputs),
            *([axis if axis in cut else None for axis in range(ndim)] for _ in weights),
            *([] if indices is None else [batch]),
            [*batch, *of_rows, n],
        ]

        pieces = whole_pieces(shape, stored.extents, stored.format)
        pieces = {axis: count for axis, count in pieces.items() if axis in cut}
        pieces[k] = math.gcd(pieces.get(k, 0), self._input_pieces(x))
        for parameter in leaves_of(params):
            if isinstance(parameter, QArray):  # It may end within a block or a byte of its own.
                pieces |= {ndim + axis: 1 for axis, _ in parameter._layout.ragged}
        return Factors.of(self.arrays(operands), axes, pieces, k, len(inputs))

    def _cut_factors(self, rows: range, k: int, n: int) -> tuple[Any, int | None, tuple[int, ...]]:
        """Those of the input's rows, that of its last axis, and those of a matrix."""
        return rows, k, (k, n)

    def _input_pieces(self, x: Any) -> int:
        return x.shape[-1]


@dataclass(frozen=True)
class MatmulPlan(ProductPlan):
    """Sums in floats. `x` holds values, or fp8 codes with one scale a row."""

    name = "matmul"


@dataclass(frozen=True, kw_only=True)
class IntegerMatmulPlan(ProductPlan):
    """Sums in integers. If `dtype` is int32 there are no scales, and the result is those sums.

    `x` holds integer codes, or values that are first quantized to symmetric int8 by `formula`.
    A block of those that holds NaN or inf gets the scale NaN.
    """

    name = "integer_matmul"

    block: int
    input_bits: int = 8
    formula: Formula = "divide"

    def _input_pieces(self, x: Any) -> int:
        # A kernel that finds a row's scale must see all of it.
        finds_row_scale = is_float(x.dtype) and self.block >= x.shape[-1]
        return 1 if finds_row_scale else piece_count(x.shape[-1], self.block)


@dataclass(frozen=True, kw_only=True)
class BinaryMatmulPlan(ProductPlan):
    """Counts the bits that differ. `x` holds packed bits, as the (N, K) weights do.

    A bit of `x` stands for minus or plus its scale, and one of the weights for `unit` times theirs.
    """

    name = "binary_matmul"

    block: int
    unit: float

    def _input_pieces(self, x: Any) -> int:
        return piece_count(8 * x.shape[-1], self.block)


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


@dataclass(frozen=True, kw_only=True)
class ConvolutionPlan(ProductPlan):
    """`x` is (*batch, images, *spatial, channels), and K runs over (*window, channels).

    If `x` holds integer codes, the sums are integers. Its parameters are then for each `block` of
    each pixel's channels, or for each image, and `block` is K.
    """

    name = "convolution"

    windows: tuple[Window, ...]
    depthwise: bool = False  # K is then just the window, and output n reads channel n.

    def results(self, operands: ProductOperands) -> Results:
        *shape, outputs = self.weights.product_shape(operands.x, operands.data)
        for axis, window in enumerate(self.windows, -len(self.windows)):
            shape[axis] = window.output_length(shape[axis])
        return (Result((*shape, outputs), self.dtype),)

    def _cut_factors(self, rows: range, k: int, n: int) -> tuple[Any, int | None, tuple[int, ...]]:
        """Each image stays whole, and so does K."""
        return (rows[0], *(None for _ in self.windows)), n if self.depthwise else None, (n,)
