"""A product's input: from codes to values, and from floats to int8."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.plans.calibrate import CalibratePlan
from jaxquant._backends.plans.convert import Output, QuantizePlan, Rounding
from jaxquant._backends.plans.products import BinaryMatmulPlan, IntegerMatmulPlan, ProductPlan
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.calibrate import calibrate
from jaxquant._backends.xla.packing import unpack
from jaxquant._backends.xla.target import Target, divide
from jaxquant._backends.xla.weights import integer_values
from jaxquant._types.names import FLOAT32, is_float
from jaxquant._types.params import QParams, map_params
from jaxquant._types.scheme import Scheme


def input_values(plan: ProductPlan, x: jax.Array, x_params: QParams) -> jax.Array:
    """The floats by which the weights are multiplied."""
    x, x_params = input_codes(plan, x, x_params)
    if x_params.scale is None:
        return x
    if is_float(x.dtype):
        return x.astype(FLOAT32) * x_params.scale
    blocks = Blocks(x.shape, (plan.block,))
    return blocks.join(integer_values(blocks.split(x), map_params(blocks.split, x_params)))


def input_codes(
    plan: ProductPlan, x: jax.Array, x_params: QParams, target: Target | None = None
) -> tuple[jax.Array, QParams]:
    """The input with an element for each code, and quantized if the plan asks for that."""
    if isinstance(plan, BinaryMatmulPlan) and x.dtype == np.uint8:
        return signs(unpack(x, plan.weights.stored)), x_params
    if not (isinstance(plan, IntegerMatmulPlan) and is_float(x.dtype)):
        return x, x_params
    if target and target.is_one_cpu and x.size:
        return _rounded_on_a_cpu(plan, x)
    scale, _, codes = calibrate(input_rounding(plan, "codes"), x, None, None)
    return codes, QParams(scale)  # type: ignore[return-value]


def input_rounding(plan: IntegerMatmulPlan, output: Output) -> CalibratePlan:
    """How a product quantizes inputs that are floats."""
    int8, extents = Scheme("int8"), (plan.block,)
    quantize = QuantizePlan(int8._code_format, extents, plan.formula, Rounding(), output)
    return replace(CalibratePlan.for_scheme(int8, extents, quantize), marks_nonfinite=True)


def signs(bits: jax.Array) -> jax.Array:
    return 2 * bits.astype(jnp.int8) - 1


def _rounded_on_a_cpu(plan: IntegerMatmulPlan, x: jax.Array) -> tuple[jax.Array, QParams]:
    """`input_rounding`, but for subnormals, in a tenth of the code. A CPU divides exactly."""
    blocks = Blocks(x.shape, (plan.block,))
    values = blocks.split(x.astype(FLOAT32))
    # Unlike the floats, their bits have a maximum that is sure to keep NaN.
    bits = lax.bitcast_convert_type(jnp.abs(values), jnp.int32).max(-1, keepdims=True)
    largest = lax.bitcast_convert_type(bits, FLOAT32)
    scale = jnp.maximum(divide(largest, 127), np.finfo(FLOAT32).smallest_normal)
    scale = jnp.where(jnp.isfinite(largest), scale, np.nan)
    steps = divide(values, scale) if plan.formula == "divide" else values * (1 / scale)
    codes = jnp.clip(jnp.rint(steps), -128, 127).astype(jnp.int8)
    return blocks.join(codes), QParams(blocks.per_group(scale))
