"""Plain JAX, which serves every plan on every platform."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from jaxquant._backends.plans.attention import AttentionPlan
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
    ProductPlan,
)
from jaxquant._backends.xla.attention import attention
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
    AttentionPlan: attention,
}


def evaluate(
    plan: Plan[Operands], operands: Operands, platform: str = "", is_local: bool = False
) -> Sequence[Any]:
    """The plan's results, by default in a form that suits any platform and any sharding."""
    if not plan.is_product:
        return IMPLEMENTATIONS[type(plan)](plan, *operands)
    if platform and isinstance(plan, ProductPlan):
        operands = _behind_a_barrier(operands)
    return IMPLEMENTATIONS[type(plan)](Target(KINDS.get(platform), is_local), plan, *operands)


def _behind_a_barrier(operands: Any) -> Any:
    """Or XLA decodes all of a model's weights first, and keeps them for the backward pass."""
    x, data, params = lax.optimization_barrier((operands.x, operands.data, operands.params))
    return operands._replace(x=x, data=data, params=params)
