"""The plans that multiply by quantized weights."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._plans.plan import Plan, Result, Results
from jaxquant._plans.stored import Stored
from jaxquant._types.groups import Shape
from jaxquant._types.names import FLOAT32
from jaxquant._types.params import QParams


class Weights(NamedTuple):
    """Stored codes seen as matrices: batch axes, then `row_axes`, then `column_axes`.

    They multiply inputs of shape (*batch, *rows, K). A batch axis of the weights may have length 1.
    """

    stored: Stored
    row_axes: int
    column_axes: int
    sums_rows: bool  # Whether K runs down the rows, as in an (in, out) matrix.

    def matrix_shape(self, data: Any) -> Shape:
        shape = self.stored.shape(data)
        columns = len(shape) - self.column_axes
        rows = columns - self.row_axes
        return (*shape[:rows], math.prod(shape[rows:columns]), math.prod(shape[columns:]))

    def product_shape(self, x: Any, data: Any) -> Shape:
        return (*x.shape[:-1], self.matrix_shape(data)[-1 if self.sums_rows else -2])


class MatmulOperands(NamedTuple):
    x: jax.Array
    data: jax.Array
    params: QParams


@dataclass(frozen=True)
class MatmulPlan(Plan[MatmulOperands]):
    name = "matmul"

    weights: Weights
    dtype: np.dtype
    precision: Any

    def results(self, operands: MatmulOperands) -> Results:
        return (Result(self.weights.product_shape(operands.x, operands.data), self.dtype),)

    def spanning_batch(self, mapped: Collection[str]) -> Collection[str]:
        return ("x",) if set(mapped) == {"x"} else ("x", "data")


class IntegerMatmulOperands(NamedTuple):
    """Parameters have an entry for every block of K, in every row of `x` or every output."""

    x: jax.Array
    x_scale: jax.Array | None
    x_zero_point: jax.Array | None
    data: jax.Array
    scale: jax.Array | None
    zero_point: jax.Array | None


@dataclass(frozen=True)
class IntegerMatmulPlan(Plan[IntegerMatmulOperands]):
    """The weights have one row axis and one column axis.

    With float32 scales the result is float32. Without them K is one block, and it holds int32 sums.
    """

    name = "integer_matmul"

    weights: Weights
    block: int
    input_bits: int

    def results(self, operands: IntegerMatmulOperands) -> Results:
        dtype = np.dtype(np.int32) if operands.x_scale is None else FLOAT32
        return (Result(self.weights.product_shape(operands.x, operands.data), dtype),)

    def spanning_batch(self, mapped: Collection[str]) -> Collection[str]:
        inputs = {"x", "x_scale", "x_zero_point"}
        return inputs if inputs.issuperset(mapped) else IntegerMatmulOperands._fields
