"""The backend that serves every plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxquant._backends.backend import Site
from jaxquant._backends.xla.calibrate import calibrate, extremes
from jaxquant._backends.xla.cast import cast
from jaxquant._backends.xla.convolution import convolution
from jaxquant._backends.xla.dequantize import dequantize
from jaxquant._backends.xla.matmul import binary_matmul, integer_matmul, matmul
from jaxquant._backends.xla.picks import with_picks
from jaxquant._backends.xla.quantize import quantize
from jaxquant._backends.xla.requantize import requantize
from jaxquant._backends.xla.tangent import tangent
from jaxquant._backends.xla.weights import after_input
from jaxquant._plans.calibrate import CalibratePlan, ExtremesPlan
from jaxquant._plans.convert import (
    CastPlan,
    DequantizePlan,
    QuantizePlan,
    RequantizePlan,
    TangentPlan,
)
from jaxquant._plans.plan import Operands, Plan
from jaxquant._plans.products import (
    BinaryMatmulPlan,
    ConvolutionPlan,
    IntegerMatmulPlan,
    MatmulPlan,
    ProductPlan,
)

IMPLEMENTATIONS: dict[type[Plan[Any]], Callable[..., Sequence[Any]]] = {
    CastPlan: cast,
    QuantizePlan: quantize,
    TangentPlan: tangent,
    DequantizePlan: dequantize,
    RequantizePlan: requantize,
    ExtremesPlan: extremes,
    CalibratePlan: calibrate,
    MatmulPlan: with_picks(matmul),
    IntegerMatmulPlan: with_picks(integer_matmul),
    BinaryMatmulPlan: with_picks(binary_matmul),
    ConvolutionPlan: convolution,
}


@dataclass(frozen=True)
class XlaBackend:
    def evaluate(self, plan: Plan[Operands], operands: Operands) -> Sequence[Any]:
        return IMPLEMENTATIONS[type(plan)](plan, *operands)

    def lower(self, site: Site) -> Sequence[Any]:
        def evaluate(operands: Any) -> Sequence[Any]:
            if isinstance(site.plan, ProductPlan):
                devices = getattr(site.context.module_context.axis_context, "num_devices", None)
                operands = after_input(operands, is_whole=devices == 1)
            return self.evaluate(site.plan, operands)

        return site.trace(evaluate)

    def name_for(self, plan: Plan[Any], operands: Any) -> str:
        return "jax"


XLA = XlaBackend()
