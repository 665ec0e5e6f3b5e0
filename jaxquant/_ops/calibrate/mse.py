"""The search for the range with the least squared error."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._backends.plans.convert import QuantizePlan
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._ops.calibrate.minmax import bounds, params_for_bounds
from jaxquant._ops.convert.decode import plain_params
from jaxquant._ops.convert.encode import encode
from jaxquant._ops.convert.floats import to_float
from jaxquant._types.params import QParams, without_offset
from jaxquant._types.scheme import Scheme

# Factors on a group's range. Those over 1 matter for float formats, whose steps are uneven.
_COARSE = 2.0 ** (np.arange(-24, 7) / 6)
_ONE_END = 2.0 ** (np.arange(-6, 7) / 6)
_FINE = 2.0 ** (np.arange(-7, 8) / 48)
# Close enough to meet every e4m3 scale that `scale_rule="search"` tries.
_SEARCHED = 2.0 ** (np.arange(-4, 13) / 12)
# With a signed scale, the extreme value may also do better on the shorter side.
_MIRRORED = 2.0 ** (np.arange(-3, 5) / 12)
# Few, as each costs a search for paths. Heavy tails need a larger scale than their mean gives.
_FOR_A_TRELLIS = np.array([1, 0.93, 1.08, 1.2, 1.45, 2], np.float32)
# A gain smaller than this could be the noise of a float32 sum.
_REAL_GAIN = 1e-4


class _Candidate(NamedTuple):
    low: jax.Array
    high: jax.Array
    error: jax.Array


class _Trial(NamedTuple):
    """Factors on the ends of the range that was best before this round. Negative ones mirror it."""

    low: Any
    high: Any
    is_first: Any


def _trials(scheme: Scheme) -> _Trial:
    if scheme._is_trellis:
        factors = _FOR_A_TRELLIS if scheme.scale_rule == "absmean" else 1 / _FOR_A_TRELLIS
        return _Trial(factors, factors, np.zeros(len(factors), bool))
    coarse = np.append(1, _COARSE)
    if scheme.scale_rule == "signed":
        coarse = np.append(coarse, -_MIRRORED)
    if scheme.scale_rule == "search":
        coarse = np.append(coarse, _SEARCHED)
    one_end: list[Any] = [] if scheme.symmetric else [(_ONE_END, 1), (1, _ONE_END)]
    rounds = [np.broadcast_arrays(*ends) for ends in [(coarse, coarse), *one_end, (_FINE, _FINE)]]
    low, high = np.concatenate(rounds, axis=1, dtype=np.float32)
    return _Trial(low, high, np.concatenate([np.arange(len(ends)) == 0 for ends, _ in rounds]))


def least_error(x: jax.Array, scheme: Scheme, importance: jax.Array | None = None) -> QParams:
    """`importance` broadcasts against `x`, and weights each squared error."""
    plan = QuantizePlan.for_scheme(scheme, x.ndim, "values")
    blocks = Blocks(x.shape, plan.extents)
    low, high = bounds(x, scheme)
    # Each group is searched by itself, so its scale is quantized only at the end.
    one_level = replace(scheme, scale_scheme=None)
    tensor_scale = params_for_bounds(low, high, one_level).tensor_scale
    # Errors are measured in this unit, so that their squares neither overflow nor vanish.
    unit = blocks.split(jnp.clip(jnp.maximum(-low, high), 2.0**-100, 2.0**100))
    exact = to_float(x)

    def candidate(low: jax.Array, high: jax.Array) -> _Candidate:
        params = params_for_bounds(low, high, one_level, tensor_scale)
        params, offset = without_offset(plain_params(params, scheme))
        # The search needs no exact sums, which take far longer.
        moved = (
            x
            if offset is None
            else blocks.join(blocks.split(exact) - blocks.split(to_float(offset)))
        )
        errors = to_float(encode(plan, moved, params, None)) - to_float(moved)
        errors = jnp.where(jnp.isfinite(exact), errors, 0)
        difference = (
            blocks.split(errors if importance is None else errors * jnp.sqrt(importance)) / unit
        )
        error = jnp.sum(difference**2, blocks.inner_axes, keepdims=True)
        return _Candidate(low, high, blocks.per_group(error))

    def step(state: tuple[_Candidate, _Candidate], trial: _Trial) -> Any:
        start, best = state
        start = jax.tree.map(partial(jnp.where, trial.is_first), best, start)
        ends = start.low * trial.low, start.high * trial.high
        new = candidate(*(jnp.where(trial.low < 0, *pair) for pair in (ends[::-1], ends)))
        is_better = (new.error < best.error * (1 - _REAL_GAIN)) | (best.error < 0)
        return (start, jax.tree.map(partial(jnp.where, is_better), new, best)), None

    # One loop for all rounds, so that a candidate is compiled once.
    untried = _Candidate(low, high, jnp.full_like(low, -1))
    (_, best), _ = lax.scan(step, (untried, untried), _trials(scheme))
    return params_for_bounds(best.low, best.high, scheme, tensor_scale)
