"""Plain JAX, which serves every plan on every platform."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from jaxquant._backends.plans.attention import AttentionPlan
from jaxquant._backends.plans.calibrate import CalibratePlan, ExtremesPlan
from jaxquant._backends.plans.convert import (
    CastPlan,
    DequantizePlan,
    QuantizeOperands,
    QuantizePlan,
    RequantizePlan,
    TangentPlan,
)
from jaxquant._backends.plans.epilogue import EpilogueOperands, EpiloguePlan
from jaxquant._backends.plans.joint import JointOperands, JointPlan
from jaxquant._backends.plans.plan import CompoundPlan, Operands, Plan
from jaxquant._backends.plans.products import (
    BinaryMatmulPlan,
    ConvolutionPlan,
    IntegerMatmulPlan,
    MatmulPlan,
    ProductOperands,
    ProductPlan,
)
from jaxquant._backends.xla.attention import attention
from jaxquant._backends.xla.calibrate import calibrate, extremes
from jaxquant._backends.xla.cast import cast
from jaxquant._backends.xla.convolution import convolution
from jaxquant._backends.xla.dequantize import dequantize
from jaxquant._backends.xla.gather import gathering
from jaxquant._backends.xla.matmul import binary_matmul, integer_matmul, matmul
from jaxquant._backends.xla.quantize import quantize
from jaxquant._backends.xla.requantize import requantize
from jaxquant._backends.xla.tangent import tangent
from jaxquant._backends.xla.target import Target
from jaxquant._backends.xla.weights import Decoder
from jaxquant._types.params import QParams

KINDS = {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu"}


def _product(
    multiply: Callable[[Any, jax.Array, QParams, Decoder], jax.Array],
    target: Target,
    plan: ProductPlan,
    *arrays: Any,
) -> tuple[jax.Array]:
    x, x_params, data, params, indices = operands = ProductOperands(*arrays)
    # Or XLA decodes all of a model's weights first, and keeps them for the backward pass.
    x, data, params = lax.optimization_barrier((x, data, params))

    def times(data: jax.Array, params: QParams) -> jax.Array:
        w = Decoder.of(plan.weights, data, params, plan.levels, target)
        return multiply(plan, x, x_params, w).astype(plan.dtype)

    product = partial(gathering, plan.weights, indices, times, data, params)
    return (target.isolated(product, x, plan.results(operands)[0]),)


def _apart(kind: Any, target: Target, plan: CompoundPlan[Any], *arrays: Any) -> list[jax.Array]:
    return plan.apart(partial(_evaluate, target), kind(*arrays))


def _quantize(target: Target, plan: QuantizePlan, *arrays: Any) -> tuple[jax.Array]:
    return quantize(plan, *QuantizeOperands(*arrays), target)


# Those of products and of `QuantizePlan` take a `Target` first.
IMPLEMENTATIONS: dict[type[Plan[Any]], Callable[..., Sequence[Any]]] = {
    CastPlan: cast,
    QuantizePlan: _quantize,
    TangentPlan: tangent,
    DequantizePlan: dequantize,
    RequantizePlan: requantize,
    ExtremesPlan: extremes,
    CalibratePlan: calibrate,
    MatmulPlan: partial(_product, matmul),
    IntegerMatmulPlan: partial(_product, integer_matmul),
    BinaryMatmulPlan: partial(_product, binary_matmul),
    ConvolutionPlan: partial(_product, convolution),
    JointPlan: partial(_apart, JointOperands),
    EpiloguePlan: partial(_apart, EpilogueOperands),
    AttentionPlan: attention,
}


def evaluate(
    plan: Plan[Operands], operands: Operands, platform: str = "", is_local: bool = False
) -> Sequence[Any]:
    """The plan's results, by default in a form that suits any platform and any sharding."""
    return _evaluate(Target(KINDS.get(platform), is_local), plan, operands)


def _evaluate(target: Target, plan: Plan[Operands], operands: Operands) -> Sequence[Any]:
    takes_target = plan.is_product or isinstance(plan, QuantizePlan)
    return IMPLEMENTATIONS[type(plan)](*([target] if takes_target else []), plan, *operands)
