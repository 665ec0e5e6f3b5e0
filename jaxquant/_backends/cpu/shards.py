"""Views of a call's arrays that XLA may cut into shards, whatever their sharding turns out to be.

XLA cuts all arrays of a call alike along every axis but the last, and the sharding is chosen only
after lowering. So along each such axis, the arrays must either be equally long, or all have lengths
that the number of devices divides. The last axis holds just the codes that share a byte.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxquant._backends.backend import NoKernelError, Site
from jaxquant._backends.plans.calibrate import CalibratePlan, ExtremesPlan
from jaxquant._backends.plans.convert import DequantizePlan, QuantizePlan, TangentPlan
from jaxquant._backends.plans.plan import Plan, slots
from jaxquant._types.formats import is_packed, storage_bits
from jaxquant._types.groups import Extents, Shape, align_extents


class View(NamedTuple):
    """An array is reshaped, and then broadcast. One that ends up a scalar is never cut."""

    reshaped: Shape
    shape: Shape


class Cuttable(NamedTuple):
    views: list[View]  # Of the operands that are present, and then of the results.
    pieces: Shape  # For each axis but the last: shards hold whole pieces of every array.
    extents: Extents


class _Axis(NamedTuple):
    pieces: int
    extent: int
    lengths: list[int]  # For each array.


class Grid(NamedTuple):
    """How the arrays of a call line up."""

    shape: Shape  # Of the values.
    extents: Extents = ()
    packed: int | None = None  # Which of the arrays holds packed codes, if any,
    bits: int = 8  # and how wide they are.
    # Calibration reads the groups from the extents, which must then stay as they are.
    may_regroup: bool = True


def elementwise_grid(plan: Plan[Any], arrays: Sequence[Any]) -> Grid:
    return Grid(arrays[0].shape)


def quantize_grid(plan: QuantizePlan, arrays: Sequence[Any]) -> Grid:
    if plan.output == "codes" and is_packed(plan.format):
        return Grid(arrays[0].shape, plan.extents, len(arrays) - 1, storage_bits(plan.format))
    return Grid(arrays[0].shape, plan.extents)


def tangent_grid(plan: TangentPlan, arrays: Sequence[Any]) -> Grid:
    return Grid(arrays[0].shape, plan.quantize.extents)


def dequantize_grid(plan: DequantizePlan, arrays: Sequence[Any]) -> Grid:
    format, extents, _ = plan.stored
    if is_packed(format):
        return Grid(arrays[-1].shape, extents, 0, storage_bits(format))
    return Grid(arrays[-1].shape, extents)


def extremes_grid(plan: ExtremesPlan | CalibratePlan, arrays: Sequence[Any]) -> Grid:
    return Grid(arrays[0].shape, plan.extents, may_regroup=False)


def calibrate_grid(plan: CalibratePlan, arrays: Sequence[Any]) -> Grid:
    if plan.quantize is None:
        return extremes_grid(plan, arrays)
    return quantize_grid(plan.quantize, arrays)._replace(may_regroup=False)


def cuttable(grid: Grid, site: Site, devices: int) -> Cuttable:
    arrays, operands = site.arrays, slots(site.operands)
    shape, extents, packed, bits, regroup = grid
    if not shape:
        raise NoKernelError("a scalar has no axis to be cut along")
    unit = 8 // math.gcd(bits, 8)
    blocks = [
        extent if extent and extent < length else 1
        for length, extent in zip(shape, align_extents(extents, len(shape)), strict=True)
    ]
    if any(n % b for n, b in zip(shape, blocks, strict=True)) or shape[-1] % unit:
        raise NoKernelError("its last block or byte is short")
    if blocks[-1] > 1 and blocks[-1] % unit:
        raise NoKernelError("its blocks end within a byte")

    present = [i for i, array in enumerate(arrays) if array is not None]
    cut = [i for i in present if i in (0, packed) or i >= len(operands) or arrays[i].size > 1]
    shapes = [shape if i == packed else arrays[i].shape for i in cut]
    axes = []
    for axis, (length, block) in enumerate(zip(shape, blocks, strict=True)):
        step = unit if axis == len(shape) - 1 else 1
        lengths = [s[axis] // step if s[axis] == length else s[axis] for s in shapes]
        axes += _cuttable_axes(length // step, block // step, lengths, devices, regroup, block > 1)

    views = dict.fromkeys(present, View((), ()))
    for column, i in enumerate(cut):
        last = unit * bits // 8 if i == packed else unit if shapes[column][-1] == shape[-1] else 1
        reshaped = [axis.lengths[column] for axis in axes]
        spread = [max(n, axis.pieces) for n, axis in zip(reshaped, axes, strict=True)]
        if i >= len(operands) and spread != reshaped:
            raise NoKernelError("a group may span shards")
        views[i] = View((*reshaped, last), (*spread, last))
    extents = (*(axis.extent for axis in axes), None if blocks[-1] > 1 else 1)
    return Cuttable(list(views.values()), tuple(axis.pieces for axis in axes), extents)


def _cuttable_axes(
    length: int, block: int, lengths: list[int], devices: int, regroup: bool, is_blocked: bool
) -> list[_Axis]:
    def plain(length: int, lengths: list[int]) -> _Axis:
        # A parameter that serves the whole axis needs a copy for each device, and no more.
        pieces = devices if regroup and length % devices == 0 else length
        return _Axis(pieces, length // pieces, lengths)

    if not is_blocked:
        return [plain(length, lengths)]
    count = length // block
    if count % devices == 0:
        return [_Axis(count, block, lengths)]
    within = [block if n == length else 1 for n in lengths]
    return [plain(count, [min(n, count) for n in lengths]), plain(block, within)]
