"""A `scale_rule` that is a function of one group's values."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._backends.xla.blocks import Blocks
from jaxquant._types.groups import Extents, align_extents


def bounds_by(rule: Callable[..., Any], x: jax.Array, extents: Extents) -> jax.Array:
    """The low and the high ends of the groups of float32 values, stacked."""
    for axis, extent in enumerate(align_extents(extents, x.ndim)):
        length = x.shape[axis]
        if extent and length > extent and length % extent:
            # The rule sees a short block as it is, and no padding.
            parts = jnp.split(x, [length - length % extent], axis)
            return jnp.concatenate([bounds_by(rule, part, extents) for part in parts], axis + 1)

    def ends(group: jax.Array) -> jax.Array:
        found = jnp.asarray(rule(group), jnp.float32)
        if found.shape not in ((), (2,)):
            raise ValueError(
                f"`scale_rule` must return a magnitude or a pair `(low, high)` for a group, but "
                f"returns the shape {found.shape}."
            )
        return found if found.ndim else jnp.stack([-found, found])

    blocks = Blocks(x.shape, extents)
    view, inner = blocks.split(jnp.where(jnp.isfinite(x), x, 0)), blocks.inner_axes
    outer = view.ndim - len(inner)
    view = jnp.moveaxis(view, inner, range(outer, view.ndim))
    found = jnp.vectorize(ends, signature="(n)->(2)")(view.reshape(*view.shape[:outer], -1))
    return jnp.stack([blocks.per_group(found[..., 0]), blocks.per_group(found[..., 1])])
