"""The static description of a call, which both backends read.

A plan's `results` takes anything with a shape and a dtype for each operand, in the backends'
order. Parameters have the rank of the array they belong to, and None is an absent one.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxquant._types.formats import (
    CodeFormat,
    IntFormat,
    data_dtype,
    data_shape,
    integer_dtype,
    is_packed,
    storage_bits,
)
from jaxquant._types.groups import Extents, Shape, group_shape

ROUNDINGS = ("nearest_even", "nearest_away", "toward_zero", "floor", "ceil", "to_odd", "stochastic")
_FLOAT32 = np.dtype(np.float32)


class Result(NamedTuple):
    shape: Shape
    dtype: np.dtype


Results = tuple[Result | None, ...]


class Rounding(NamedTuple):
    mode: str = "nearest_even"
    # Whether `random` holds Threefry keys, of shape (*batch, 2), or the bits themselves.
    from_keys: bool = False


class CastPlan(NamedTuple):
    """(x, random) -> y"""

    dtype: np.dtype
    rounding: Rounding
    overflow: str

    def results(self, x: Any, random: Any) -> Results:
        return (Result(x.shape, self.dtype),)


class QuantizePlan(NamedTuple):
    """(x, scale, zero_point, tensor_scale, random) -> output"""

    format: CodeFormat
    extents: Extents
    # "divide", "reciprocal" or "fused"; or "minmax", whose `zero_point` is a float32 minimum.
    formula: str
    rounding: Rounding
    # "codes"; "values", dequantized again; "levels", `code - z` in float32; or "inside", a mask.
    output: str

    def results(self, x: Any, *_: Any) -> Results:
        if self.output == "codes":
            return (Result(data_shape(self.format, x.shape), data_dtype(self.format)),)
        dtypes = {"values": x.dtype, "levels": _FLOAT32, "inside": np.dtype(bool)}
        return (Result(x.shape, dtypes[self.output]),)


class TangentPlan(NamedTuple):
    """(tangent, x, scale, zero_point, tensor_scale, random) -> a derivative times `tangent`

    Both are float32, with the shape of `x`. The derivative is that of the values of `quantize`,
    whose `output` is here "by_input" or "by_scale".
    """

    quantize: QuantizePlan

    def results(self, tangent: Any, *_: Any) -> Results:
        return (Result(tangent.shape, _FLOAT32),)


class ExtremesPlan(NamedTuple):
    """(x) -> (low, high): each group's finite extremes, or (inf, -inf) if it has none"""

    extents: Extents

    def results(self, x: Any) -> Results:
        return (Result(group_shape(x.shape, self.extents), _FLOAT32),) * 2


class CalibratePlan(NamedTuple):
    """(x, tensor_scale, random) -> (scale, zero_point, the output of `then`)"""

    format: CodeFormat
    extents: Extents
    symmetric: bool
    largest: float  # What a symmetric group's largest magnitude maps to.
    scale_dtype: np.dtype
    scale_rule: str
    then: QuantizePlan | None = None

    @property
    def has_zero_point(self) -> bool:
        return isinstance(self.format, IntFormat) and not (self.symmetric and self.format.signed)

    def results(self, x: Any, *_: Any) -> Results:
        groups = group_shape(x.shape, self.extents)
        return (
            Result(groups, self.scale_dtype),
            Result(groups, integer_dtype(self.format)) if self.has_zero_point else None,
            self.then.results(x)[0] if self.then else None,
        )


class Stored(NamedTuple):
    """How to read a `data` operand."""

    format: CodeFormat
    extents: Extents
    padding: int  # How many more codes would fit in the last byte of a packed row.

    def shape(self, data: Any) -> Shape:
        if not is_packed(self.format):
            return data.shape
        return (*data.shape[:-1], data.shape[-1] * 8 // storage_bits(self.format) - self.padding)


class DequantizePlan(NamedTuple):
    """(data, scale, zero_point, tensor_scale, bias) -> y"""

    stored: Stored
    dtype: np.dtype
    fused: bool = False

    def results(self, data: Any, *_: Any) -> Results:
        return (Result(self.stored.shape(data), self.dtype),)


class RequantizePlan(NamedTuple):
    """(acc, multiplier, shift, zero_point, bias), all int32 -> codes"""

    dtype: np.dtype
    rounding: str

    def results(self, acc: Any, *_: Any) -> Results:
        return (Result(acc.shape, self.dtype),)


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


class MatmulPlan(NamedTuple):
    """(x, data, scale, zero_point, tensor_scale) -> y"""

    weights: Weights
    dtype: np.dtype
    precision: Any

    def results(self, x: Any, data: Any, *_: Any) -> Results:
        return (Result(self.weights.product_shape(x, data), self.dtype),)


class IntegerMatmulPlan(NamedTuple):
    """(x, x_scale, x_zero_point, data, scale, zero_point) -> y

    The weights have one row axis and one column axis. Parameters have an entry for every block of
    K in every row of `x` or every output. With float32 scales `y` is float32. Without them K is
    one block, and `y` holds the int32 sums.
    """

    weights: Weights
    block: int

    def results(self, x: Any, x_scale: Any, x_zero_point: Any, data: Any, *_: Any) -> Results:
        dtype = np.dtype(np.int32) if x_scale is None else _FLOAT32
        return (Result(self.weights.product_shape(x, data), dtype),)


def taking_bits(plan: Any) -> Any:
    """The plan, changed if need be so that its last operand holds random bits instead of keys."""
    match plan:
        case CastPlan() | QuantizePlan():
            return plan._replace(rounding=Rounding(plan.rounding.mode))
        case TangentPlan():
            return TangentPlan(taking_bits(plan.quantize))
        case CalibratePlan():
            return plan._replace(then=taking_bits(plan.then))
    return plan
