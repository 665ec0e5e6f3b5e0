"""A group of zeros gives no scale to start from. Calibration's 1 is far too coarse to learn on."""

import jax
import jax.numpy as jnp

from jaxquant._ops.calibrate.calibrate import calibrate
from jaxquant._ops.convert.fake_quantize import fake_quantize
from jaxquant._ops.convert.floats import to_float
from jaxquant._types.formats import level_range
from jaxquant._types.scheme import Scheme

_DEVIATIONS = 2.5  # About the largest of a block of normal values.
# Without a level at zero, zeros start at the nearest, which gets at most this share of the range.
_NEARLY_ZERO = 2.0**-6


def without_blank_groups(matrices: jax.Array, scheme: Scheme) -> jax.Array:
    """To calibrate on. Each group of zeros has the range that its values are likely to reach.

    That is the range of the other values, or failing those, of a layer with LeCun's initializer.
    """
    x = to_float(matrices)
    is_set = (x != 0).astype(jnp.float32)
    variance = jnp.where(is_set.any(), jnp.square(x).sum() / is_set.sum(), 1 / x.shape[-1])
    reach = _DEVIATIONS * jnp.sqrt(variance)
    # A scale that several groups share must not grow.
    reach = jnp.where(is_set.any(), jnp.minimum(reach, jnp.abs(x).max()), reach)
    low, high = level_range(scheme._code_format)
    if not low:
        low, high = -((high + 1) // 2), high // 2
    # A power of two for a step keeps zero on the grid, under an offset too.
    step = jnp.ldexp(jnp.float32(1), jnp.frexp(reach / max(-low, high))[1] - 1)
    if scheme._lacks_zero:
        step *= min(1, _NEARLY_ZERO * max(-low, high) / min(map(abs, scheme.values)))
    # The zeros give it the sharding of `x`.
    is_odd = jnp.zeros_like(x, bool) | (jax.lax.broadcasted_iota(int, x.shape, x.ndim - 1) % 2 == 1)
    filling = jnp.where(is_odd, step * high, step * low).astype(matrices.dtype)
    return jnp.where(_is_in_blank_group(is_set, scheme), filling, matrices)


def _is_in_blank_group(is_set: jax.Array, scheme: Scheme) -> jax.Array:
    """A quarter rounds to zero under the scale 1, and not under that of a group with a 1."""
    groups = Scheme(
        "int8", axis=scheme.axis, block_size=scheme.block_size, batch_dims=scheme.batch_dims
    )
    return fake_quantize(jnp.full_like(is_set, 0.25), groups, calibrate(is_set, groups)) == 0
