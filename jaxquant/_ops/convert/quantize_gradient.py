"""`quantize_gradient`."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxquant._arguments.arrays import as_floats
from jaxquant._arguments.rounding import check_scheme_rounding
from jaxquant._arguments.shardings import as_varying_as
from jaxquant._ops.convert.encode import consume
from jaxquant._ops.convert.fake_quantize import round_trip
from jaxquant._types.scheme import Scheme, SchemeLike, as_scheme, named_axes


def quantize_gradient(
    x: ArrayLike, scheme: SchemeLike, *, rounding: str | None = None, key: jax.Array | None = None
) -> jax.Array:
    """Passes `x` on, and sends its cotangent through `fake_quantize` on the way back.

    NaN and ±inf in the cotangent stay, so that loss scaling sees an overflow. The rest of it is
    calibrated on itself. There is no forward mode.

    Args:
      x: An array of floats.
      scheme, rounding, key: As for `quantize`. They apply to the cotangent.

    Returns:
      `x`, unchanged.

    Example:
      >>> weights = jnp.array([6.0, 0.7])
      >>> loss = lambda x: jq.quantize_gradient(x, "float4_e2m1fn") @ weights
      >>> jax.grad(loss)(jnp.zeros(2)).tolist()
      [6.0, 0.5]
    """
    array, scheme = jnp.asarray(as_floats("x", x)), as_scheme(scheme)
    named_axes(scheme, array.ndim)  # A wrong axis is reported here, not in the backward pass.
    mode, key = check_scheme_rounding(scheme, rounding, key)
    if key is not None:
        consume(key)
        key = jax.random.clone(key)
    return _identity(scheme, mode, as_varying_as(array, key), key)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _identity(scheme: Scheme, mode: str, x: jax.Array, key: Any) -> jax.Array:
    return x


def _forward(scheme: Scheme, mode: str, x: jax.Array, key: Any) -> tuple[jax.Array, Any]:
    return _identity(scheme, mode, x, key if key is None else jax.random.clone(key)), key


def _backward(scheme: Scheme, mode: str, key: Any, cotangent: jax.Array) -> Any:
    key = key if key is None else jax.random.clone(key)  # A pullback may be called twice.
    rounded = round_trip(cotangent, None, key, scheme, mode, "clipped")
    return jnp.where(jnp.isinf(cotangent), cotangent, rounded), None


_identity.defvjp(_forward, _backward)
