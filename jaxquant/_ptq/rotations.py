"""Smooths and rotates a matrix's inputs, so that they or its weights are bell-shaped.

Smoothing shares each input's excess size with its weights (Xiao et al., "SmoothQuant", 2022). A
block Hadamard rotation then spreads what is left among neighbours (Ashkboos et al., "QuaRot",
2024). Activations of few bits need that, and so does a trellis.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.paths import listed
from jaxquant._ops.convert.hadamard import block_for, rotated
from jaxquant._ptq.matrices import Roles, as_matrices, from_matrices, quantize_weight
from jaxquant._ptq.model import Model
from jaxquant._ptq.moments import Statistics
from jaxquant._types.qarray import QArray, with_rotation
from jaxquant._types.scheme import Scheme
from jaxquant._types.suspect import warn

# Each square counts at least this share of this quantile, as a dead input may come to life.
_FLOOR, _QUANTILE = 0.01, 0.9
# A trellis has one scale for a row, so its columns must stay nearly even.
_STRENGTH_FOR_ACTIVATIONS, _STRENGTH_FOR_WEIGHTS = 0.5, 0.3
# A trellis's float16 scales serve a matrix whose mean size is within so many octaves of 1.
_OCTAVES = 10


class Rotation(NamedTuple):
    block: int
    strength: float  # At 1 the inputs become equally large, and at 0 the matrix's columns.
    nbytes: int  # That it adds to its weight.
    rescales: bool  # Whether the smoothing also brings the matrix within `_OCTAVES`.


class Rotated(NamedTuple):
    """A float32 matrix and its inputs' moments, in the basis that its codes are for."""

    w: jax.Array
    moments: Statistics | None
    smoothing: jax.Array


def keys_to_rotate(
    roles: Mapping[int, Roles], choices: Mapping[int, Sequence[Scheme]], spread_outliers: bool
) -> list[int]:
    return [
        key
        for key, schemes in choices.items()
        if (spread_outliers and roles[key].is_multiplied) or _has_trellis(schemes)
    ]


def _has_trellis(schemes: Sequence[Scheme]) -> bool:
    return any(scheme._is_trellis for scheme in schemes)


def find_rotations(
    model: Model,
    roles: Mapping[int, Roles],
    choices: Mapping[int, Sequence[Scheme]],
    spread_outliers: bool,
) -> dict[int, Rotation]:
    """For those of the weights in `choices` whose every product can rotate its input instead."""
    blocks = {key: block_for(model.array(key).shape[roles[key].inputs[-1]]) for key in choices}
    templates = {
        key: _trial.eval_shape(model.array(key), roles[key], choices[key][0], block)
        for key, block in blocks.items()
    }
    found = model.uses(templates)
    split = [
        model.path(key)
        for key, uses in found.items()
        if any((use.primitive, use.kind) == ("shard_map", "dequantized") for use in uses)
    ]
    if split and spread_outliers:
        warn(
            f"`spread_outliers` skips {listed(split)}, as `shard_map` splits their inputs. "
            f"Shard their outputs instead, or give `activations` short blocks, as 'int8' has."
        )
    elif split:
        warn(
            f"The weights at {listed(split)} are not rotated, as `shard_map` splits their inputs, "
            f"so a trellis loses more on them. Shard their outputs instead."
        )
    strength = _STRENGTH_FOR_ACTIVATIONS if spread_outliers else _STRENGTH_FOR_WEIGHTS
    sizes = {key: 4 * q._input.smoothing.size for key, q in templates.items()}
    return {
        key: Rotation(blocks[key], strength, sizes[key], _has_trellis(choices[key]))
        for key, uses in found.items()
        if all(use.kind != "dequantized" for use in uses)
    }


@partial(jax.jit, static_argnums=(1, 2, 3))
def _trial(x: jax.Array, roles: Roles, scheme: Scheme, block: int) -> QArray:
    q = as_matrices(quantize_weight(x, roles, scheme), roles)
    smoothing = jnp.ones((*q.shape[:-2], 1, q.shape[-1]), jnp.float32)
    return from_matrices(with_rotation(q, smoothing, block), x.shape, roles)


@partial(jax.jit, static_argnums=2)
def rotate(w: jax.Array, moments: Statistics | None, rotation: Rotation) -> Rotated:
    """`moments` is None if the matrix saw no data."""
    w, (block, strength, _, rescales) = w.astype(jnp.float32), rotation
    inputs = 0 if moments is None else _logarithms(moments.diagonal)
    exponents = (strength * inputs - (1 - strength) * _logarithms(jnp.square(w).sum(0))) / 2
    # Without random signs, a mean that the inputs share would gather in one of each block.
    signs = np.random.RandomState(0).choice(np.array([-1, 1], np.float32), w.shape[1])
    smoothing = (signs * jnp.exp(exponents - exponents.mean()))[None]
    if rescales:
        _, octave = jnp.frexp(jnp.nan_to_num(jnp.abs(w * smoothing), posinf=0).mean())
        smoothing = jnp.ldexp(smoothing, jnp.clip(octave, -_OCTAVES, _OCTAVES) - octave)
    moments = moments and _rotated_moments(moments, smoothing, block)
    return Rotated(rotated(w * smoothing, block), moments, smoothing)


def _logarithms(squares: jax.Array) -> jax.Array:
    squares = jnp.nan_to_num(squares)
    usual = jnp.nanquantile(jnp.where(squares > 0, squares, jnp.nan), _QUANTILE)
    return jnp.log(jnp.maximum(squares, jnp.nan_to_num(_FLOOR * usual) + 1e-30))


def _rotated_moments(moments: Statistics, smoothing: jax.Array, block: int) -> Statistics:
    if moments.hessian.ndim == 1:
        # Taken as uncorrelated, the inputs of a block end up equally large.
        means = (moments.hessian / jnp.square(smoothing[0])).reshape(-1, block).mean(1)
        return moments._replace(hessian=jnp.repeat(means, block))

    def on_both_sides(sums: jax.Array) -> jax.Array:
        return rotated(rotated(sums / smoothing / smoothing.T, block), block, 0)

    return Statistics(moments.count, *jax.tree.map(on_both_sides, moments[1:]))
