"""What each kind of plan needs to reach its handler in ffi/handlers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxquant._backends import parts
from jaxquant._backends.backend import Run
from jaxquant._backends.cpu import attributes, factors, shards
from jaxquant._backends.plans.calibrate import CalibratePlan, ExtremesPlan
from jaxquant._backends.plans.convert import (
    CastPlan,
    DequantizePlan,
    QuantizePlan,
    RequantizePlan,
    TangentPlan,
)
from jaxquant._backends.plans.plan import Plan
from jaxquant._backends.plans.products import (
    BinaryMatmulPlan,
    ConvolutionPlan,
    IntegerMatmulPlan,
    MatmulPlan,
)


class Handler(NamedTuple):
    attributes: Callable[[Any], attributes.Attributes]
    # For a call that may be sharded: how its arrays line up, so that each shard can be a call,
    grid: Callable[[Any, Sequence[Any]], shards.Grid]
    # and failing that, perhaps a way to build it from other plans.
    in_parts: Callable[[Any], Callable[[Run, Any, Any], Sequence[Any]] | None] = lambda _: None


class ProductHandler(NamedTuple):
    attributes: Callable[[Any], attributes.Attributes]
    factors: Callable[[Any, Any], factors.Factors]  # Takes the plan and its operands.


HANDLERS: dict[type[Plan[Any]], Handler | ProductHandler] = {
    CastPlan: Handler(attributes.cast, shards.elementwise_grid),
    QuantizePlan: Handler(attributes.quantize, shards.quantize_grid),
    TangentPlan: Handler(attributes.tangent, shards.tangent_grid),
    DequantizePlan: Handler(attributes.dequantize, shards.dequantize_grid),
    RequantizePlan: Handler(attributes.requantize, shards.elementwise_grid),
    ExtremesPlan: Handler(attributes.extremes, shards.extremes_grid),
    CalibratePlan: Handler(
        attributes.calibrate,
        shards.calibrate_grid,
        in_parts=lambda plan: plan.quantize and parts.calibrate_then_quantize,
    ),
    MatmulPlan: ProductHandler(attributes.matmul, factors.of_product),
    IntegerMatmulPlan: ProductHandler(attributes.integer_matmul, factors.of_product),
    BinaryMatmulPlan: ProductHandler(attributes.binary_matmul, factors.of_product),
    ConvolutionPlan: ProductHandler(attributes.convolution, factors.of_product),
}
