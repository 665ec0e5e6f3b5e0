"""The values that each weight of a matrix may take, in plain floats, for searches over codes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxquant._backends.plans.convert import QuantizePlan, Rounding
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._ops.convert.decode import plain_params
from jaxquant._ops.convert.encode import encode
from jaxquant._ops.convert.floats import to_float
from jaxquant._types.groups import Shape
from jaxquant._types.params import QParams, full_scale
from jaxquant._types.scheme import Scheme, extents_of


class Grid(NamedTuple):
    """A value is `level * step + shift`."""

    step: jax.Array
    shift: jax.Array


def grid_of(params: QParams, scheme: Scheme) -> Grid:
    """From stored parameters, with an entry for each group."""
    params = jax.tree.map(to_float, plain_params(params, scheme))
    step, zero_point = full_scale(params), params.zero_point
    if zero_point is None:
        return Grid(step, jnp.zeros_like(step))
    return Grid(step, zero_point if scheme.offset else -zero_point * step)


def for_each_value(per_group: jax.Array, scheme: Scheme, shape: Shape) -> jax.Array:
    blocks = Blocks(shape, extents_of(scheme, len(shape)))
    return blocks.join(blocks.split(jnp.ones(shape, jnp.float32)) * blocks.split(per_group))


def nearest_levels(x: Any, grid: Grid, scheme: Scheme) -> jax.Array:
    plan = QuantizePlan(scheme._code_format, (None,) * x.ndim, "divide", Rounding(), "levels")
    scaled = jnp.where(grid.step == 0, 0, (x - grid.shift) / grid.step)
    return encode(plan, scaled, QParams(jnp.ones((1,) * x.ndim, jnp.float32)), None)
