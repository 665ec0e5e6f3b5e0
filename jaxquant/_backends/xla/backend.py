"""The backend that serves every plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from jax import lax

from jaxquant._backends.backend import Site
from jaxquant._backends.plans.calibrate import CalibratePlan, ExtremesPlan
from jaxquant._backends.plans.convert import (
    CastPlan,
    DequantizePlan,
    QuantizePlan,
    RequantizePlan,
    TangentPlan,
)
from jaxquant._backends.plans.plan import Operands, Plan
from jaxquant._backends.plans.products import (
    BinaryMatmulPlan,
    ConvolutionPlan,
    IntegerMatmulPlan,
    MatmulPlan,
    ProductOperands,
    ProductPlan,
)
from jaxquant._backends.xla.calibrate import calibrate, extremes
from jaxquant._backends.xla.cast import cast
from jaxquant._backends.xla.convolution import convolution
from jaxquant._backends.xla.dequantize import dequantize
from jaxquant._backends.xla.matmul import binary_matmul, integer_matmul, matmul
from jaxquant._backends.xla.picks import with_picks
from jaxquant._backends.xla.quantize import quantize
from jaxquant._backends.xla.requantize import requantize
from jaxquant._backends.xla.tangent import tangent
from jaxquant._backends.xla.target import Target

KINDS = {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu"}

# Those of products take a `Target` first.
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
        """In a form that suits any platform and any sharding."""
        target = (Target(),) if isinstance(plan, ProductPlan) else ()
        return IMPLEMENTATIONS[type(plan)](*target, plan, *operands)

    def lower(self, site: Site) -> Sequence[Any]:
        if isinstance(site.plan, ProductPlan):
            return site.trace(partial(_product, site))
        return site.trace(partial(self.evaluate, site.plan))

    def name_for(self, plan: Plan[Any], operands: Any) -> str:
        return "jax"


def _product(site: Site, operands: ProductOperands) -> Sequence[Any]:
    def on(platform: str, operands: ProductOperands) -> Sequence[Any]:
        target = Target(KINDS.get(platform), is_whole=site.devices_to_share_among == 1)
        # Or XLA decodes all of a model's weights first, and keeps them for the backward pass.
        x, data, params = lax.optimization_barrier((operands.x, operands.data, operands.params))
        operands = operands._replace(x=x, data=data, params=params)
        return IMPLEMENTATIONS[type(site.plan)](target, site.plan, *operands)

    if len(site.platforms) == 1:
        return on(site.platforms[0], operands)
    return lax.platform_dependent(operands, **{name: partial(on, name) for name in site.platforms})


XLA = XlaBackend()
