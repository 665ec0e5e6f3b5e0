"""`scale_rule="search"`: of six scales for an nvfp4 block, the one with the least squared error.

Errors are whole numbers of a small unit, so no order of summation can change the choice.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._backends.plans.convert import QuantizePlan, Rounding
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._ops.convert.encode import encode_by
from jaxquant._types.formats import IntFormat
from jaxquant._types.params import QParams
from jaxquant._types.scheme import Scheme, as_tuple, extents_of

# In e4m3 codes from the nearest scale. Three put the block's largest value near 6, and three near
# 4. On Gaussian values, all the other scales together would gain under 1% more.
_STEPS = 0, -1, 1, 4, 5, 6
_SMALLEST_CODE = 8  # That of 2^-6.
# No error reaches 300 units, so int32 holds the sum of this many squares.
_LARGEST_BLOCK = 1 << 14
_COUNTS = IntFormat(16, signed=True, narrow=True)


def searched(x: jax.Array, scheme: Scheme, nearest: QParams) -> QParams:
    """`nearest` has the scales of the default rule, under a tensor scale that leaves them room."""
    if (size := math.prod(as_tuple(scheme.block_size))) > _LARGEST_BLOCK:
        raise ValueError(
            f"`scale_rule='search'` takes blocks of up to {_LARGEST_BLOCK} values, but those of "
            f"{scheme} have {size}."
        )
    extents = extents_of(scheme, x.ndim)
    blocks = Blocks(x.shape, extents)
    code = lax.bitcast_convert_type(nearest.scale, jnp.uint8).astype(jnp.int32)
    exponent = code >> 3
    # 2^-7 of the power of two under the nearest scale. The exponents' biases are 7 and 127.
    unit = lax.bitcast_convert_type((exponent + 127 - 7 - 7) << 23, jnp.float32)
    plan = QuantizePlan(_COUNTS, extents, "divide", Rounding(), "codes")
    counts = jnp.abs(encode_by(scheme, plan, x, QParams(unit, None, nearest.tensor_scale), None))
    counts = blocks.split(jnp.where(counts == _COUNTS.high, 0, counts))  # Only ±inf saturates.

    def error(tried: jax.Array) -> jax.Array:
        half = (8 + (tried & 7)) << (3 + (tried >> 3) - exponent)  # Of the scale, in units.
        distances = _to_nearest_level(counts, blocks.split(half.astype(jnp.int16)))
        squares = jnp.square(distances.astype(jnp.int32))
        return blocks.per_group(squares.sum(blocks.inner_axes, jnp.int32, keepdims=True))

    tried = jnp.stack([jnp.maximum(code + step, _SMALLEST_CODE) for step in _STEPS])
    errors = jax.vmap(error)(tried)
    best, least = tried[0], errors[0]
    for index in range(1, len(_STEPS)):
        best = jnp.where(errors[index] < least, tried[index], best)
        least = jnp.minimum(errors[index], least)
    scale = lax.bitcast_convert_type(best.astype(jnp.uint8), scheme.scale_dtype)
    return QParams(scale, None, nearest.tensor_scale)


def _to_nearest_level(count: jax.Array, half: jax.Array) -> jax.Array:
    """The levels are 0, 1, 2, 3, 4, 6, 8 and 12 halves. Each `abs` folds some onto others."""
    folded = jnp.abs(jnp.abs(count - 2 * half) - half)
    up_to_four = jnp.minimum(folded, jnp.abs(folded - half))
    six_or_eight = jnp.abs(jnp.abs(count - 7 * half) - half)
    return jnp.minimum(up_to_four, jnp.minimum(six_or_eight, jnp.abs(count - 12 * half)))
