"""Lets a failure show in a `QArray`, under `jit` too."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxquant._types.qarray import QArray


def nan_unless(is_sound: jax.Array, q: QArray) -> QArray:
    """Most formats have no code for NaN, but every type of scale does."""
    if isinstance(q.scale, QArray):
        return dataclasses.replace(q, scale=nan_unless(is_sound, q.scale))
    return dataclasses.replace(
        q, scale=jnp.where(is_sound, q.scale, jnp.full_like(q.scale, jnp.nan))
    )
