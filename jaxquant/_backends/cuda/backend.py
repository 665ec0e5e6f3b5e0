"""A table from plans to launches."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxquant._backends.backend import NoKernelError, Run, Site
from jaxquant._backends.cuda import convert
from jaxquant._backends.cuda.launch import Launch, on_gpu
from jaxquant._backends.cuda.library import why_no_cuda, why_no_handler
from jaxquant._backends.cuda.matmul import matmul
from jaxquant._backends.parts import calibrate_then_quantize
from jaxquant._backends.plans.calibrate import CalibrateOperands, CalibratePlan
from jaxquant._backends.plans.convert import DequantizePlan, QuantizePlan
from jaxquant._backends.plans.plan import Plan
from jaxquant._backends.plans.products import (
    NO_PARAMS,
    IntegerMatmulPlan,
    MatmulPlan,
    ProductOperands,
    ProductPlan,
)
from jaxquant._backends.xla.backend import XLA
from jaxquant._backends.xla.matmul import input_rounding, input_values
from jaxquant._backends.xla.precision import allows_bfloat16
from jaxquant._types.names import FLOAT32, is_float

_logger = logging.getLogger("jaxquant")


@dataclass(frozen=True)
class CudaBackend:
    # The tests start the same launches on an emulator.
    start: Callable[[Launch], Sequence[jax.Array]] = on_gpu

    def lower(self, site: Site) -> Sequence[Any]:
        if self.start is on_gpu:
            site.check_can_call_kernels("cuda", "NVIDIA GPUs")
            if failure := why_no_handler():
                raise NoKernelError(failure)
        if site.devices_to_share_among > 1:
            raise NoKernelError("it may be sharded. On several GPUs, the kernels need `shard_map`")
        results = site.trace(partial(self._evaluate, site.run, site.plan))
        _logger.debug("%s runs on cuda", site.plan.name)
        return results

    def name_for(self, plan: Plan[Any], operands: Any) -> str:
        if self.start is on_gpu and why_no_cuda():
            return "jax"
        try:
            jax.eval_shape(partial(self._evaluate, XLA.evaluate, plan), operands)
        except NoKernelError:
            return "jax"
        return "cuda"

    def _evaluate(self, run: Run, plan: Plan[Any], operands: Any) -> Sequence[Any]:
        match plan:
            case MatmulPlan() | IntegerMatmulPlan():
                floats = operands._replace(x=_inputs(run, plan, operands), x_params=NO_PARAMS)
                return self.start(matmul(plan, floats, getattr(plan, "levels", None)))
            case QuantizePlan():
                return self.start(convert.quantize(plan, operands))
            case DequantizePlan():
                return self.start(convert.dequantize(plan, operands))
            case CalibratePlan(quantize=QuantizePlan()):
                if convert.group_length(plan, operands) > convert.LONGEST_GROUP:
                    return calibrate_then_quantize(run, plan, operands)
                result, *params = self.start(convert.calibrate(plan, operands))
                return *params, result
        raise NoKernelError("XLA's own code serves it on a GPU")


def _inputs(run: Run, plan: ProductPlan, operands: ProductOperands) -> jax.Array:
    """Few rows leave the tensor cores idle, so quantized inputs are multiplied as their values."""
    x, x_params = operands[:2]
    if plan.dtype == np.int32:
        raise NoKernelError("the kernels have no integer sums")
    if not (isinstance(plan, IntegerMatmulPlan) and is_float(x.dtype)):
        return input_values(plan, x, x_params)
    x = x if allows_bfloat16(plan.precision, x.dtype) else x.astype(FLOAT32)
    return run(input_rounding(plan, "values"), CalibrateOperands(x))[-1]
