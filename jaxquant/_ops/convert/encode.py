"""Codes and levels, for the operations that compute them on the way."""

import jax
from jax import lax

from jaxquant._backends.dispatch import run
from jaxquant._backends.plans.convert import QuantizeOperands, QuantizePlan
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._ops.convert.arithmetic import shifted
from jaxquant._ops.convert.decode import plain_params
from jaxquant._ops.convert.floats import to_float
from jaxquant._types.params import QParams, without_offset
from jaxquant._types.scheme import Scheme


def encode(
    plan: QuantizePlan, x: jax.Array, params: QParams, random: jax.Array | None
) -> jax.Array:
    """The plan's output for a scale, a zero point and a factor, as a constant."""
    return run(plan, QuantizeOperands(*lax.stop_gradient((x, params)), random))[0]


def encode_by(
    scheme: Scheme, plan: QuantizePlan, x: jax.Array, params: QParams, random: jax.Array | None
) -> jax.Array:
    """The same for any parameters that `scheme` stores."""
    x, params = lax.stop_gradient((x, params))
    params, offset = without_offset(plain_params(params, scheme))
    if offset is None:
        return encode(plan, x, params, random)
    blocks, offset = Blocks(x.shape, plan.extents), to_float(offset)
    output = encode(plan, shifted(blocks, to_float(x), -offset), params, random)
    return to_float(shifted(blocks, output, offset), x.dtype) if plan.output == "values" else output
