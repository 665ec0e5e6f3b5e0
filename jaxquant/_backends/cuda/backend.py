"""A table from plans to launches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxquant._backends.backend import Call, Code, NoKernelError, Run
from jaxquant._backends.cuda import convert
from jaxquant._backends.cuda.launch import Launch, on_gpu
from jaxquant._backends.cuda.library import why_no_handler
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
from jaxquant._backends.xla.inputs import input_rounding, input_values
from jaxquant._backends.xla.precision import allows_bfloat16
from jaxquant._types.names import FLOAT32, is_float

Start = Callable[[Launch], Sequence[jax.Array]]
_LEFT_TO_XLA = "XLA's own code serves it on a GPU"


@dataclass(frozen=True)
class CudaBackend:
    # The tests start the same launches on an emulator, whose platform is the CPU.
    start: Start = on_gpu
    platform: str = "cuda"
    name = "cuda"

    def code(self, call: Call) -> Code:
        if self.start is on_gpu and (failure := why_no_handler()):
            raise NoKernelError(failure)
        if type(call.plan) not in _LAUNCHES:
            raise NoKernelError(_LEFT_TO_XLA)
        lengths = (length for array in jax.tree.leaves(call.operands) for length in array.shape)
        if any(map(jax.export.is_symbolic_dim, lengths)):
            raise NoKernelError("its shapes are symbolic")
        code = partial(_LAUNCHES[type(call.plan)], self.start, call.run, call.plan)
        jax.eval_shape(code, call.operands)  # A launch declines as it is put together.
        return code


def _product(start: Start, run: Run, plan: ProductPlan, operands: ProductOperands) -> Sequence[Any]:
    """Few rows leave the tensor cores idle, so quantized inputs are multiplied as their values."""
    x, x_params = operands[:2]
    if plan.dtype == np.int32:
        raise NoKernelError("the kernels have no integer sums")
    if isinstance(plan, IntegerMatmulPlan) and is_float(x.dtype):
        x = x if allows_bfloat16(plan.precision, x.dtype) else x.astype(FLOAT32)
        x = run(input_rounding(plan, "values"), CalibrateOperands(x))[-1]
    else:
        x = input_values(plan, x, x_params)
    floats = operands._replace(x=x, x_params=NO_PARAMS)
    return start(matmul(plan, floats))


def _calibrate(
    start: Start, run: Run, plan: CalibratePlan, operands: CalibrateOperands
) -> Sequence[Any]:
    if plan.quantize is None:
        raise NoKernelError(_LEFT_TO_XLA)
    if convert.group_length(plan, operands) > convert.LONGEST_GROUP:
        return calibrate_then_quantize(run, plan, operands)
    result, *params = start(convert.calibrate(plan, operands))
    return *params, result


def _one_launch(launch: Callable[[Any, Any], Launch]) -> Callable[..., Sequence[Any]]:
    return lambda start, _, plan, operands: start(launch(plan, operands))


_LAUNCHES: dict[type[Plan[Any]], Callable[[Start, Run, Any, Any], Sequence[Any]]] = {
    QuantizePlan: _one_launch(convert.quantize),
    DequantizePlan: _one_launch(convert.dequantize),
    CalibratePlan: _calibrate,
    MatmulPlan: _product,
    IntegerMatmulPlan: _product,
}
