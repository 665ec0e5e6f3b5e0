"""The arithmetic that `compat` needs beyond the public operations."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._backends.exact import float32
from jaxquant._backends.plans.convert import QuantizePlan, Rounding
from jaxquant._ops.calibrate.minmax import extremes
from jaxquant._ops.convert.encode import encode
from jaxquant._types.names import CODE_FORMATS
from jaxquant._types.params import QParams

_LAST_THREE_AXES = (None, None, None)


def quantize_to_own_range(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """uint8 codes that divide the range of the last three axes into 256 cells, and that range."""
    low, high = extremes(x, _LAST_THREE_AXES)
    flat = ~jnp.isfinite(low) | (lax.bitcast_convert_type(span(low, high), jnp.int32) << 1 == 0)
    low, high = jnp.where(flat, 0, low), jnp.where(flat, 1, high)
    plan = QuantizePlan(CODE_FORMATS["uint8"], (), "minmax", Rounding("toward_zero"), "codes")
    return encode(plan, x, QParams(span(low, high), low), None), low, high


@jax.custom_jvp
def span(low: jax.Array, high: jax.Array) -> jax.Array:
    return float32.subtract(high, low)


@jax.custom_jvp
def ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    return float32.divide(a, b)


span.defjvp(lambda primals, tangents: (span(*primals), tangents[1] - tangents[0]))
ratio.defjvp(lambda primals, tangents: (ratio(*primals), jax.jvp(jnp.divide, primals, tangents)[1]))
