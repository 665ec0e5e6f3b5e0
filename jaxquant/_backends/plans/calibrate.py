"""The plans that reduce each group."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxquant._backends.plans.convert import QuantizeOperands, QuantizePlan
from jaxquant._backends.plans.factors import Factors, by_groups
from jaxquant._backends.plans.plan import Plan, Result, Results
from jaxquant._types.formats import CodeFormat, IntFormat, integer_dtype, largest_value
from jaxquant._types.groups import Extents, group_shape
from jaxquant._types.names import FLOAT32
from jaxquant._types.params import QParams
from jaxquant._types.scheme import Scheme


class ExtremesOperands(NamedTuple):
    x: jax.Array


@dataclass(frozen=True)
class ExtremesPlan(Plan[ExtremesOperands]):
    """Gives each group's finite (low, high), or (inf, -inf) if it has none."""

    name = "extremes"

    extents: Extents

    def results(self, operands: ExtremesOperands) -> Results:
        return (Result(group_shape(operands.x.shape, self.extents), FLOAT32),) * 2

    def factors(self, operands: ExtremesOperands) -> Factors | None:
        return by_groups(self.arrays(operands), operands.x.shape, self.extents)


class CalibrateOperands(NamedTuple):
    x: jax.Array
    tensor_scale: jax.Array | None = None
    random: jax.Array | None = None


@dataclass(frozen=True)
class CalibratePlan(Plan[CalibrateOperands]):
    """Gives (scale, zero point, the output of `quantize` under those two)."""

    name = "calibrate"

    format: CodeFormat
    extents: Extents
    symmetric: bool
    largest: float  # What a symmetric group's largest magnitude maps to.
    scale_dtype: np.dtype
    scale_rule: str
    quantize: QuantizePlan | None = None
    # Whether a group with NaN or inf gets the scale NaN, and the zero point of a group of zeros.
    marks_nonfinite: bool = False

    @classmethod
    def for_scheme(
        cls, scheme: Scheme, extents: Extents, quantize: QuantizePlan | None = None
    ) -> Self:
        format = scheme._code_format
        scales = scheme.scale_dtype, scheme.scale_rule
        return cls(format, extents, scheme.symmetric, largest_value(format), *scales, quantize)

    @property
    def has_zero_point(self) -> bool:
        return isinstance(self.format, IntFormat) and not (self.symmetric and self.format.signed)

    def results(self, operands: CalibrateOperands) -> Results:
        groups = group_shape(operands.x.shape, self.extents)
        scale = Result(groups, self.scale_dtype)
        zero_point = Result(groups, integer_dtype(self.format)) if self.has_zero_point else None
        if self.quantize is None:
            return scale, zero_point, None
        params = QParams(scale, zero_point)
        return scale, zero_point, *self.quantize.results(QuantizeOperands(operands.x, params))

    def factors(self, operands: CalibrateOperands) -> Factors | None:
        codes = self.quantize.codes if self.quantize else None
        return by_groups(self.arrays(operands), operands.x.shape, self.extents, codes)

    def with_random_bits(self) -> Self:
        return replace(self, quantize=self.quantize and self.quantize.with_random_bits())
