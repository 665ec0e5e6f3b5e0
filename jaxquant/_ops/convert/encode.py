"""Values to codes: runs a `QuantizePlan` under given parameters, with its random operand."""

from typing import Any

import jax
from jax import lax

from jaxquant._backends.dispatch import run
from jaxquant._backends.plans.convert import QuantizeOperands, QuantizePlan, Rounding
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.random import bits_like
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
    if offset is not None:
        assert plan.output == "codes", "Values would need the offset back."
        x = shifted(Blocks(x.shape, plan.extents), to_float(x), -to_float(offset))
    return encode(plan, x, params, random)


def random_operand(mode: str, key: Any, x: jax.Array) -> tuple[Rounding, jax.Array | None]:
    """What the backends need to reproduce `jax.random.bits(key, x.shape)`."""
    if key is None:
        return Rounding(mode), None
    # The kernels run JAX's default generator themselves, which saves a pass over memory.
    is_default = jax.random.key_impl(key) == "threefry2x32"
    if is_default and jax.threefry_partitionable.value:
        consume(key)
        return Rounding(mode, from_keys=True), jax.random.key_data(key)
    return Rounding(mode), bits_like(key, x)


def consume(key: Any) -> None:
    """Tells `jax.debug_key_reuse` that `key` has been used. The draw is dropped before it runs."""
    jax.random.bits(key, ())
