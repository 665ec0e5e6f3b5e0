"""Conversions, as launches of ffi/cuda/convert.h and calibrate.h."""

import math
from typing import Any

import numpy as np

from jaxquant._backends.backend import NoKernelError
from jaxquant._backends.cuda.formats import code_type, element_type, value_type
from jaxquant._backends.cuda.groups import run_length
from jaxquant._backends.cuda.launch import Field, Launch, template
from jaxquant._backends.plans.calibrate import CalibrateOperands, CalibratePlan
from jaxquant._backends.plans.convert import (
    DequantizeOperands,
    DequantizePlan,
    QuantizeOperands,
    QuantizePlan,
)
from jaxquant._types.formats import Codebook, CodeFormat, IntFormat, codebook_edges, storage_bits
from jaxquant._types.groups import Extents, Shape, align_extents
from jaxquant._types.params import QParams, leaves_of

_THREADS = 256
_OCTETS = 4  # That a thread loads at once, which is enough to keep the memory busy.
_LARGEST_TEAM = 1024
LONGEST_GROUP = 8 * _OCTETS * _LARGEST_TEAM  # That one pass can calibrate and quantize.


def quantize(plan: QuantizePlan, operands: QuantizeOperands) -> Launch:
    x, params, _ = operands
    (result,) = plan.results(operands)
    scale, zero_point = element_type(params.scale), element_type(params.zero_point)
    kernel = template("quantize", _quantizer(plan, x), scale, zero_point, _OCTETS)
    job = _job(x, result, plan.format, x.shape, plan.extents, params)
    return Launch(kernel, _blocks(x.shape), _THREADS, job)


def dequantize(plan: DequantizePlan, operands: DequantizeOperands) -> Launch:
    data, params, bias = operands
    (result,), (format, extents, _) = plan.results(operands), plan.stored
    shape = plan.stored.shape(data)
    types = map(element_type, (params.scale, params.zero_point, bias))
    kernel = template(
        "dequantize", value_type(result), code_type(format), *types, plan.fused, _OCTETS
    )
    job = _job(data, result, format, shape, extents, params, bias)
    return Launch(kernel, _blocks(shape), _THREADS, job)


def calibrate(plan: CalibratePlan, operands: CalibrateOperands) -> Launch:
    x, tensor_scale, _ = operands
    scale, zero_point, result = plan.results(operands)
    assert plan.quantize is not None
    assert scale is not None
    params = QParams(scale, zero_point, tensor_scale)
    job = _job(x, result, plan.format, x.shape, plan.extents, params, largest=plan.largest)
    octets = group_length(plan, operands) // 8
    if x.size % (8 * octets):
        raise NoKernelError("its last group is short")
    # Two neighbouring octets fill a sector of memory.
    team = max(1 << (-(-octets // _OCTETS) - 1).bit_length(), min(octets, 2))
    kernel = template(
        "calibrate",
        _quantizer(plan.quantize, x),
        element_type(scale),
        element_type(zero_point),
        plan.symmetric,
        plan.scale_rule == "ceil",
        plan.marks_nonfinite,
        team,
        -(-octets // team),
    )
    threads = max(team, _THREADS)
    return Launch(kernel, (-(-math.prod(scale.shape) * team // threads),), threads, job)


def group_length(plan: CalibratePlan, operands: CalibrateOperands) -> int:
    scale, shape = plan.results(operands)[0], operands.x.shape
    assert scale is not None
    return run_length(scale.shape, shape, align_extents(plan.extents, len(shape)))


def _quantizer(plan: QuantizePlan, x: Any) -> str:
    if plan.rounding.mode != "nearest_even" or plan.formula not in ("divide", "reciprocal"):
        raise NoKernelError("the kernels round to nearest even, by the conventions onnx and torch")
    if plan.output not in ("codes", "values"):
        raise NoKernelError("the kernels have no derivatives")
    options = plan.formula == "reciprocal", plan.output == "values"
    return template("Quantizer", value_type(x), code_type(plan.format), *options)


def _blocks(shape: Shape) -> tuple[int]:
    return (-(-math.prod(shape) // (8 * _OCTETS * _THREADS)),)


def _job(
    source: Any,
    result: Any,
    format: CodeFormat,
    shape: Shape,
    extents: Extents,
    params: QParams,
    bias: Any = None,
    largest: float = 0.0,
) -> list[Field]:
    """A `ConvertJob`."""
    size = math.prod(shape)
    if size % 8 or shape[-1] * storage_bits(format) % 8:
        raise NoKernelError("the kernels take whole bytes, and values in eights")
    if size >= 1 << 34:
        raise NoKernelError("the kernels take fewer than 2^34 values")
    job: list[Field] = [source, result]
    for parameter in *leaves_of(params), bias:
        groups = (1,) * len(shape) if parameter is None else parameter.shape
        length = run_length(groups, shape, align_extents(extents, len(shape)))
        if length % 8:
            raise NoKernelError("its groups are no runs of a multiple of 8 neighbours")
        job += parameter, length // 8
    limits = (format.low, format.high) if isinstance(format, IntFormat) else (0, 0)
    return [*job, *_codebook(format), size // 8, *limits, largest]


def _codebook(format: CodeFormat) -> list[Field]:
    """Its entries and their lower edges, padded so that no value takes a code that it lacks."""
    if not isinstance(format, Codebook):
        return [None, None]
    entries = np.array(format.values, np.float32)
    padding = 0, (1 << storage_bits(format)) - len(entries)
    return [
        np.pad(entries, padding, constant_values=np.nan),
        np.pad(codebook_edges(format)[:-1], padding, constant_values=np.inf),
    ]
