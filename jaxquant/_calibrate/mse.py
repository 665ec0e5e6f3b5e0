"""The search for the range with the least squared error."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxquant._backends.xla.blocks import Blocks
from jaxquant._calibrate.minmax import bounds, params_for_bounds
from jaxquant._convert.encode import encode_by
from jaxquant._convert.floats import to_float
from jaxquant._plans.convert import QuantizePlan
from jaxquant._types.params import QParams
from jaxquant._types.scheme import Scheme

# Factors on a group's range. Those over 1 matter for float formats, whose steps are uneven.
_COARSE = 2.0 ** (np.arange(-24, 7) / 6)
_ONE_END = 2.0 ** (np.arange(-6, 7) / 6)
_FINE = 2.0 ** (np.arange(-7, 8) / 48)
# A gain smaller than this could be the noise of a float32 sum.
_REAL_GAIN = 1e-4


class _Candidate(NamedTuple):
    low: jax.Array
    high: jax.Array
    error: jax.Array


def least_error(x: jax.Array, scheme: Scheme) -> QParams:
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
        y = encode_by(scheme, plan, x, params_for_bounds(low, high, one_level, tensor_scale), None)
        difference = blocks.split(jnp.where(jnp.isfinite(exact), to_float(y) - exact, 0)) / unit
        error = jnp.sum(difference**2, blocks.inner_axes, keepdims=True)
        return _Candidate(low, high, blocks.per_group(error))

    def search(start: _Candidate, low_factors: ArrayLike, high_factors: ArrayLike) -> _Candidate:
        def step(best: _Candidate, factors: jax.Array) -> tuple[_Candidate, None]:
            new = candidate(start.low * factors[0], start.high * factors[1])
            better = new.error < best.error * (1 - _REAL_GAIN)
            return jax.tree.map(partial(jnp.where, better), new, best), None

        factors = np.stack(np.broadcast_arrays(low_factors, high_factors), axis=1)
        return lax.scan(step, start, jnp.asarray(factors, np.float32))[0]

    best = search(candidate(low, high), _COARSE, _COARSE)
    if not scheme.symmetric:
        best = search(search(best, _ONE_END, 1), 1, _ONE_END)
    best = search(best, _FINE, _FINE)
    return params_for_bounds(best.low, best.high, scheme, tensor_scale)
