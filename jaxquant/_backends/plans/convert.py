"""The plans whose results each depend on one element."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import jax
import numpy as np

from jaxquant._backends.plans.factors import Factors, elementwise
from jaxquant._backends.plans.plan import Plan, Result, Results
from jaxquant._backends.plans.stored import Stored
from jaxquant._types.formats import CodeFormat, data_dtype, data_shape
from jaxquant._types.groups import Extents
from jaxquant._types.layout import check_whole_words
from jaxquant._types.names import FLOAT32
from jaxquant._types.params import QParams
from jaxquant._types.scheme import CONVENTIONS, Formula, Scheme, extents_of

# "values" are dequantized again, "levels" are `code - z` in float32, and "inside" is a mask.
Output = Literal["codes", "values", "levels", "inside"]


class Rounding(NamedTuple):
    mode: str = "nearest_even"
    # Whether `random` holds Threefry keys, of shape (*batch, 2), or the bits themselves.
    from_keys: bool = False


class CastOperands(NamedTuple):
    x: jax.Array
    random: jax.Array | None = None


@dataclass(frozen=True)
class CastPlan(Plan[CastOperands]):
    name = "cast"

    dtype: np.dtype
    rounding: Rounding
    overflow: str

    def results(self, operands: CastOperands) -> Results:
        return (Result(operands.x.shape, self.dtype),)

    def factors(self, operands: CastOperands) -> Factors | None:
        return elementwise(self.arrays(operands), operands.x.shape)

    def with_random_bits(self) -> Self:
        return replace(self, rounding=Rounding(self.rounding.mode))


class QuantizeOperands(NamedTuple):
    x: jax.Array
    params: QParams
    random: jax.Array | None = None


@dataclass(frozen=True)
class QuantizePlan(Plan[QuantizeOperands]):
    name = "quantize"

    format: CodeFormat
    extents: Extents
    formula: Formula
    rounding: Rounding
    output: Output

    @classmethod
    def for_scheme(
        cls, scheme: Scheme, ndim: int, output: Output, rounding: Rounding | None = None
    ) -> Self:
        formula, mode = CONVENTIONS[scheme.convention]
        extents = extents_of(scheme, ndim)
        return cls(scheme._code_format, extents, formula, rounding or Rounding(mode), output)

    @property
    def codes(self) -> CodeFormat | None:
        """The format of the result, if that holds codes."""
        return self.format if self.output == "codes" else None

    def results(self, operands: QuantizeOperands) -> Results:
        x = operands.x
        check_whole_words(self.format, x.shape)
        if self.output == "codes":
            return (Result(data_shape(self.format, x.shape), data_dtype(self.format)),)
        dtypes = {"values": x.dtype, "levels": FLOAT32, "inside": np.dtype(bool)}
        return (Result(x.shape, dtypes[self.output]),)

    def factors(self, operands: QuantizeOperands) -> Factors | None:
        return elementwise(self.arrays(operands), operands.x.shape, self.extents, self.codes)

    def with_random_bits(self) -> Self:
        return replace(self, rounding=Rounding(self.rounding.mode))


class TangentOperands(NamedTuple):
    tangent: jax.Array  # In float32, with the shape of `x`.
    x: jax.Array
    params: QParams
    random: jax.Array | None


@dataclass(frozen=True)
class TangentPlan(Plan[TangentOperands]):
    """`tangent` times a derivative of the values that `quantize` gives."""

    name = "tangent"
    per_value = "tangent", "x", "random"

    quantize: QuantizePlan
    by: Literal["input", "scale"]

    def results(self, operands: TangentOperands) -> Results:
        return (Result(operands.tangent.shape, FLOAT32),)

    def factors(self, operands: TangentOperands) -> Factors | None:
        return elementwise(self.arrays(operands), operands.x.shape, self.quantize.extents)

    def with_random_bits(self) -> Self:
        return replace(self, quantize=self.quantize.with_random_bits())


class DequantizeOperands(NamedTuple):
    data: jax.Array
    params: QParams
    bias: jax.Array | None = None


@dataclass(frozen=True)
class DequantizePlan(Plan[DequantizeOperands]):
    name = "dequantize"
    per_value = ("data",)

    stored: Stored
    dtype: np.dtype = FLOAT32
    fused: bool = False

    def results(self, operands: DequantizeOperands) -> Results:
        return (Result(self.stored.shape(operands.data), self.dtype),)

    def factors(self, operands: DequantizeOperands) -> Factors | None:
        shape = self.stored.shape(operands.data)
        return elementwise(self.arrays(operands), shape, self.stored.extents, self.stored.format)


class RequantizeOperands(NamedTuple):
    """All hold int32."""

    acc: jax.Array
    multiplier: jax.Array
    shift: jax.Array
    zero_point: jax.Array
    bias: jax.Array | None


@dataclass(frozen=True)
class RequantizePlan(Plan[RequantizeOperands]):
    name = "requantize"
    per_value = ("acc",)

    dtype: np.dtype
    rounding: str

    def results(self, operands: RequantizeOperands) -> Results:
        return (Result(operands.acc.shape, self.dtype),)

    def factors(self, operands: RequantizeOperands) -> Factors | None:
        return elementwise(self.arrays(operands), operands.acc.shape)
