"""Spreads the outliers of a matrix's inputs, so that few bits serve them.

Smoothing moves half of each input's excess size into its weights (Xiao et al., "SmoothQuant",
2022). A block Hadamard rotation then shares what is left among neighbours (Ashkboos et al.,
"QuaRot", 2024).
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.paths import listed
from jaxquant._ops.convert.hadamard import block_for, rotated
from jaxquant._ptq.matrices import Roles, as_matrices, from_matrices, quantize_weight
from jaxquant._ptq.model import Model
from jaxquant._ptq.moments import Statistics
from jaxquant._types.qarray import QArray, with_activations, with_rotation
from jaxquant._types.scheme import Scheme
from jaxquant._types.suspect import warn

# Each square counts at least this share of this quantile, as a dead input may come to life.
_FLOOR, _QUANTILE = 0.01, 0.9


class Rotation(NamedTuple):
    block: int
    activations: Any
    nbytes: int  # That it adds to its weight.


def find_rotations(
    model: Model, roles: Mapping[int, Roles], schemes: Mapping[int, Scheme], activations: Any
) -> dict[int, Rotation]:
    """For the weights whose every product can rotate its input instead."""
    blocks = {
        key: block_for(model.array(key).shape[roles[key].inputs[-1]])
        for key in schemes
        if roles[key].is_multiplied
    }
    templates = {
        key: _trial.eval_shape(model.array(key), roles[key], schemes[key], block)
        for key, block in blocks.items()
    }
    found = model.uses(templates)
    if split := [
        model.path(key)
        for key, uses in found.items()
        if any((use.primitive, use.kind) == ("shard_map", "dequantized") for use in uses)
    ]:
        warn(
            f"`spread_outliers` skips {listed(split)}, as `shard_map` splits their inputs. "
            f"Shard their outputs instead, or give `activations` short blocks, as 'int8' has."
        )
    return {
        key: Rotation(blocks[key], activations, 4 * templates[key]._input.smoothing.size)
        for key, uses in found.items()
        if all(use.kind != "dequantized" for use in uses)
    }


@partial(jax.jit, static_argnums=(1, 2, 3))
def _trial(x: jax.Array, roles: Roles, scheme: Scheme, block: int) -> QArray:
    q = as_matrices(quantize_weight(x, roles, scheme), roles)
    smoothing = jnp.ones((*q.shape[:-2], 1, q.shape[-1]), jnp.float32)
    return from_matrices(
        with_rotation(with_activations(q, "int8"), smoothing, block), x.shape, roles
    )


def with_spread_outliers(
    quantize: Callable[[jax.Array, Any], QArray], rotation: Rotation, w: jax.Array, moments: Any
) -> QArray:
    """`quantize(w, moments)` in the rotated basis. `moments` is None if the matrix saw no data."""
    # Without random signs, a mean that the inputs share would gather in one of each block.
    smoothing = jnp.asarray(np.random.RandomState(0).choice([-1, 1], (1, w.shape[1])), jnp.float32)
    if moments is not None:
        smoothing *= _smoothing(w, moments)
        moments = _rotated_moments(moments, smoothing, rotation.block)
    q = quantize(rotated(w * smoothing, rotation.block), moments)
    return with_rotation(with_activations(q, rotation.activations), smoothing, rotation.block)


@jax.jit
def _smoothing(w: jax.Array, moments: Statistics) -> jax.Array:
    def logarithms(squares: jax.Array) -> jax.Array:
        squares = jnp.nan_to_num(squares)
        usual = jnp.nanquantile(jnp.where(squares > 0, squares, jnp.nan), _QUANTILE)
        return jnp.log(jnp.maximum(squares, jnp.nan_to_num(_FLOOR * usual) + 1e-30))

    exponents = (logarithms(moments.diagonal) - logarithms(jnp.square(w).sum(0))) / 4
    return jnp.exp(exponents - exponents.mean())[None]


@partial(jax.jit, static_argnums=2)
def _rotated_moments(moments: Statistics, smoothing: jax.Array, block: int) -> Statistics:
    if moments.hessian.ndim == 1:
        # Taken as uncorrelated, the inputs of a block end up equally large.
        means = (moments.hessian / jnp.square(smoothing[0])).reshape(-1, block).mean(1)
        return moments._replace(hessian=jnp.repeat(means, block))

    def on_both_sides(sums: jax.Array) -> jax.Array:
        return rotated(rotated(sums / smoothing / smoothing.T, block), block, 0)

    return Statistics(moments.count, *jax.tree.map(on_both_sides, moments[1:]))
