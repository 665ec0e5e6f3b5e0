"""Sharded calls that no single kernel can serve, built from plans that one can."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxquant._backends.backend import Run
from jaxquant._backends.xla.calibrate import calibrate
from jaxquant._backends.xla.matmul import dense_matmul
from jaxquant._backends.xla.random import bits_from_keys
from jaxquant._plans.calibrate import CalibrateOperands, CalibratePlan
from jaxquant._plans.convert import DequantizeOperands, DequantizePlan, QuantizeOperands
from jaxquant._plans.plan import Plan
from jaxquant._plans.products import MatmulOperands, MatmulPlan
from jaxquant._types.params import QParams


def with_bits_drawn(run: Run, plan: Plan[Any], operands: Any) -> Sequence[Any]:
    """A kernel does not know where its shard lies, and so which random bits are its own."""
    bits = bits_from_keys(operands.random, operands.x)
    return run(plan.with_random_bits(), operands._replace(random=bits))


def calibrate_then_quantize(
    run: Run, plan: CalibratePlan, operands: CalibrateOperands
) -> Sequence[Any]:
    """XLA reduces across shards, and the kernel quantizes each of them."""
    x, tensor_scale, random = operands
    scale, zero_point, _ = calibrate(replace(plan, quantize=None), x, tensor_scale, None)
    params = QParams(scale, zero_point, tensor_scale)
    return scale, zero_point, *run(plan.quantize, QuantizeOperands(x, params, random))


def dequantize_then_multiply(run: Run, plan: MatmulPlan, operands: MatmulOperands) -> Sequence[Any]:
    """The kernel dequantizes each shard, and XLA sums across them."""
    x, data, params = operands
    (w,) = run(DequantizePlan(plan.weights.stored), DequantizeOperands(data, params))
    return (dense_matmul(plan, x, w.reshape(plan.weights.matrix_shape(data))),)
