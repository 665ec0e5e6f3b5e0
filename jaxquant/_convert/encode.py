"""Codes and levels, for the operations that compute them on the way."""

import jax
from jax import lax

from jaxquant._backends.dispatch import run
from jaxquant._plans.convert import QuantizeOperands, QuantizePlan
from jaxquant._types.params import QParams


def encode(
    plan: QuantizePlan, x: jax.Array, params: QParams, random: jax.Array | None
) -> jax.Array:
    """The plan's output for stored parameters, as a constant."""
    return run(plan, QuantizeOperands(*lax.stop_gradient((x, params)), random))[0]
