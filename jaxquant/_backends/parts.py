"""Calls that no single kernel can serve, built from plans that one can."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jaxquant._backends.backend import Run
from jaxquant._backends.plans.calibrate import CalibrateOperands, CalibratePlan
from jaxquant._backends.plans.convert import QuantizeOperands
from jaxquant._backends.plans.plan import Plan
from jaxquant._backends.plans.products import ProductPlan
from jaxquant._backends.xla.calibrate import calibrate
from jaxquant._backends.xla.random import bits_from_keys
from jaxquant._types.names import FLOAT32
from jaxquant._types.params import QParams


def for_shards(plan: Plan[Any], operands: Any) -> Callable[[Run, Any, Any], Sequence[Any]] | None:
    """How to build a call that may be sharded from others, if its shards cannot run as they are."""
    if isinstance(plan, ProductPlan) and plan.dtype.itemsize < 4:
        return _sum_then_narrow
    if plan.with_random_bits() != plan:
        return _with_bits_drawn
    if isinstance(plan, CalibratePlan) and plan.quantize and not plan.factors(operands):
        return calibrate_then_quantize
    return None


def _with_bits_drawn(run: Run, plan: Plan[Any], operands: Any) -> Sequence[Any]:
    """A kernel does not know where its shard lies, and so which random bits are its own."""
    bits = bits_from_keys(operands.random, operands.x)
    return run(plan.with_random_bits(), operands._replace(random=bits))


def calibrate_then_quantize(
    run: Run, plan: CalibratePlan, operands: CalibrateOperands
) -> Sequence[Any]:
    """XLA reduces groups that are long or span shards, and the kernel quantizes them."""
    x, tensor_scale, random = operands
    scale, zero_point, _ = calibrate(replace(plan, quantize=None), x, tensor_scale, None)
    params = QParams(scale, zero_point, tensor_scale)
    return scale, zero_point, *run(plan.quantize, QuantizeOperands(x, params, random))


def _sum_then_narrow(run: Run, plan: Any, operands: Any) -> Sequence[Any]:
    """The shards' parts of a product's sums must be added in float32."""
    (y,) = run(replace(plan, dtype=FLOAT32), operands)
    return (y.astype(plan.dtype),)
