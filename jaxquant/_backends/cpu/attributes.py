"""Turns a plan into the attributes that ffi/handlers/attributes.h reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxquant._backends.backend import NoKernelError
from jaxquant._backends.plans.calibrate import CalibratePlan, ExtremesPlan
from jaxquant._backends.plans.convert import (
    CastPlan,
    DequantizePlan,
    QuantizePlan,
    RequantizePlan,
    Rounding,
    TangentPlan,
)
from jaxquant._backends.plans.epilogue import EpiloguePlan
from jaxquant._backends.plans.products import (
    BinaryMatmulPlan,
    ConvolutionPlan,
    IntegerMatmulPlan,
    MatmulPlan,
    Weights,
)
from jaxquant._backends.plans.stored import Stored, runs_of, stored_operands
from jaxquant._types.formats import (
    SPECIALS,
    BoolFormat,
    Codebook,
    FloatFormat,
    Format,
    IntFormat,
    PowerOfTwoFormat,
    Trellis,
    codebook_edges,
    storage_bits,
)
from jaxquant._types.groups import Extents
from jaxquant._types.levels import IntegerLevels
from jaxquant._types.names import DTYPE_FORMATS
from jaxquant._types.params import QParams
from jaxquant._types.qarray import QArray

Attributes = dict[str, Any]


def array_formats(arrays: Sequence[Any]) -> Attributes:
    if any(array is not None and array.dtype.itemsize > 4 for array in arrays):
        raise NoKernelError("the kernels have no 64-bit types")
    formats = [None if array is None else DTYPE_FORMATS[array.dtype] for array in arrays]
    return {"formats": np.concatenate([_row(format) for format in formats])}


def cast(plan: CastPlan) -> Attributes:
    return {**_rounding(plan.rounding), "overflow": plan.overflow}


def quantize(plan: QuantizePlan) -> Attributes:
    return {
        **_target(plan.format, plan.extents),
        **_rounding(plan.rounding),
        "formula": plan.formula,
        "output": plan.output,
    }


def tangent(plan: TangentPlan) -> Attributes:
    return {**quantize(plan.quantize), "output": f"by_{plan.by}"}


def dequantize(plan: DequantizePlan) -> Attributes:
    return {**_stored(plan.stored), "fused": np.int64(plan.fused)}


def requantize(plan: RequantizePlan) -> Attributes:
    return {"rounding": plan.rounding, **extents_attribute(())}


def extremes(plan: ExtremesPlan) -> Attributes:
    return extents_attribute(plan.extents)


def calibrate(plan: CalibratePlan) -> Attributes:
    return {
        **(quantize(plan.quantize) if plan.quantize else _target(plan.format, plan.extents)),
        "symmetric": np.int64(plan.symmetric),
        "largest": np.array([plan.largest], np.float32),
        "scale_rule": plan.scale_rule,
        **({"marks_nonfinite": np.int64(1)} if plan.marks_nonfinite else {}),
    }


def matmul(plan: MatmulPlan) -> Attributes:
    return _weights(plan.weights)


def integer_matmul(plan: IntegerMatmulPlan) -> Attributes:
    if max(plan.input_bits, plan.weights.stored.format.bits) > 8:
        raise NoKernelError("the integer kernel takes codes of up to 8 bits")
    return {**_weights(plan.weights), **_integers(plan.block, plan.formula, plan.levels)}


def binary_matmul(plan: BinaryMatmulPlan) -> Attributes:
    levels = _levels(IntegerLevels((-1, 1), plan.unit))
    return {**_weights(plan.weights), **levels, "block": np.int64(plan.block)}


def convolution(plan: ConvolutionPlan) -> Attributes:
    windows = [(w.size, w.stride, w.padding[0], w.input_dilation, w.dilation) for w in plan.windows]
    return {
        **_weights(plan.weights),
        **(_integers(plan.block, "divide", plan.levels) if plan.block else {}),
        "window": np.array(windows, np.int64).ravel(),
        "depthwise": np.int64(plan.depthwise),
        "integers": np.int64(bool(plan.block)),
    }


def epilogue(plan: EpiloguePlan) -> Attributes:
    return convolution(plan.convolution)


def first_levels(params: QParams) -> Attributes:
    """For a product's scales and offsets: their format, padding and runs, if they are codes."""

    def row(parameter: Any) -> np.ndarray:
        if not isinstance(parameter, QArray):
            return np.append(_row(None), [0, 0, 0])
        (stored, _, _), runs = stored_operands(parameter), runs_of(parameter)
        assert runs, "`weight_operands` dequantizes any other"
        return np.append(_row(stored.format), [stored.padding, *runs])

    return {"first_levels": np.concatenate([row(params.scale), row(params.zero_point)])}


def _integers(block: int, formula: str, table: IntegerLevels | None) -> Attributes:
    return {"block": np.int64(block), "formula": formula, **(_levels(table) if table else {})}


def _levels(table: IntegerLevels) -> Attributes:
    levels = np.array([*table.levels, *[0] * (16 - len(table.levels))], np.int8)
    return {"levels": levels, "unit": np.array([table.unit], np.float32)}


def _rounding(rounding: Rounding) -> Attributes:
    return {"rounding": rounding.mode, "from_keys": np.int64(rounding.from_keys)}


def extents_attribute(extents: Extents) -> Attributes:
    # 0 is a whole axis. The leading 1 changes nothing, and keeps the attribute from being empty.
    return {"extents": np.array([1, *(extent or 0 for extent in extents)], np.int64)}


def _codes(format: Format, extents: Extents) -> Attributes:
    described = {"code_format": _row(format), **extents_attribute(extents)}
    if isinstance(format, Codebook):
        described.update(entries=np.array(format.values, np.float32), edges=codebook_edges(format))
    elif isinstance(format, Trellis):
        described["table"] = np.array(format.table, np.int8)
    return described


def _target(format: Format, extents: Extents) -> Attributes:
    if isinstance(format, Trellis):
        raise NoKernelError("the kernels only read trellis codes")
    return _codes(format, extents)


def _stored(stored: Stored) -> Attributes:
    return {**_codes(stored.format, stored.extents), "padding": np.int64(stored.padding)}


def _weights(weights: Weights) -> Attributes:
    return {
        **_stored(weights.stored),
        "axis_counts": np.array(
            [weights.row_axes, weights.inner_batch_axes, weights.column_axes], np.int64
        ),
        "is_kn": np.int64(weights.sums_rows),
        **({"choices": np.int64(weights.choices)} if weights.choices else {}),
    }


def _row(format: Format | None) -> np.ndarray:
    """A format as six integers: its kind, its storage width, and what that kind needs."""
    row = np.zeros(6, np.int64)
    match format:
        case None:
            return row
        case BoolFormat():
            row[0] = 1
        case IntFormat():
            row[0], row[2:5] = 2, (format.signed, format.low, format.high)
        case FloatFormat():
            layout = format.exponent_bits, format.mantissa_bits, format.bias
            row[0], row[2:] = 3, (*layout, SPECIALS.index(format.specials))
        case PowerOfTwoFormat():
            row[0] = 4
        case Codebook():
            row[0] = 5
        case Trellis():
            row[0] = 6
    row[1] = storage_bits(format)
    return row
