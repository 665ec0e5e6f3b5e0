"""`calibrate`."""

import numbers
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxquant._ops.convert import to_float, to_values
from jaxquant._ops.dequantize import as_source, source_values
from jaxquant._ops.encode import encode, plan_for
from jaxquant._ops.minmax import extremes, minmax, params_for_bounds, trainable
from jaxquant._pure.blocks import Blocks
from jaxquant._pure.percentile import percentile_bounds
from jaxquant._types.checks import check_choice
from jaxquant._types.params import QParams
from jaxquant._types.plans import Rounding
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import CONVENTIONS, Scheme, SchemeLike, as_scheme, extents_of

# Factors on a group's range. Those over 1 matter for float formats, whose steps are uneven.
_COARSE = 2.0 ** (np.arange(-24, 7) / 6)
_ONE_END = 2.0 ** (np.arange(-6, 7) / 6)
_FINE = 2.0 ** (np.arange(-7, 8) / 48)
# A gain smaller than this could be the noise of a float32 sum.
_REAL_GAIN = 1e-4


def calibrate(
    x: ArrayLike | QArray, scheme: SchemeLike, method: str = "minmax", *, percentile: float = 99.99
) -> QParams:
    """Chooses each group's parameters. The leaves are float32, ready for an optimizer.

    NaN and ±inf are left out. A group with no finite value but zero has the scale 1.

    Args:
      x: An array or a `QArray`.
      scheme: A `Scheme`, or anything that `Scheme` takes as its format.
      method: `"minmax"` reaches the extremes. `"percentile"` lets the outer ones clip. `"mse"`
        searches for the range with the least squared error, and is never worse than `"minmax"`.
      percentile: From 50 to 100: where the range ends for `method="percentile"`.

    >>> jq.calibrate([float("-inf"), 0.0, 254.0], "int8").scale.tolist()
    [2.0]
    """
    check_choice("method", method, ("minmax", "percentile", "mse"))
    if not isinstance(percentile, numbers.Real):
        raise TypeError(f"`percentile` must be a Python number, but is {percentile!r}.")
    if not 50 <= percentile <= 100:
        raise ValueError(f"`percentile` must lie in [50, 100], but is {percentile}.")
    return _calibrate(as_source("x", x), as_scheme(scheme), method, float(percentile))


@partial(jax.jit, static_argnums=(1, 2, 3))
def _calibrate(
    source: jax.Array | QArray, scheme: Scheme, method: str, percentile: float
) -> QParams:
    x = lax.stop_gradient(to_values(source_values(source)))
    if method == "minmax":
        return trainable(minmax(x, scheme)[0])
    if method == "mse":
        return trainable(_least_error(x, scheme))
    bounds = percentile_bounds(
        to_float(x), extents_of(scheme, x.ndim), percentile, scheme.symmetric
    )
    return trainable(params_for_bounds(*bounds, scheme))


class _Candidate(NamedTuple):
    low: jax.Array
    high: jax.Array
    error: jax.Array


def _least_error(x: jax.Array, scheme: Scheme) -> QParams:
    plan = plan_for(scheme, x.ndim, Rounding(CONVENTIONS[scheme.convention].rounding), "values")
    blocks = Blocks(x.shape, plan.extents)
    low, high = extremes(x, plan.extents)
    tensor_scale = params_for_bounds(low, high, scheme).tensor_scale
    # Errors are measured in this unit, so that their squares neither overflow nor vanish.
    unit = blocks.split(jnp.clip(jnp.maximum(-low, high), 2.0**-100, 2.0**100))
    exact = to_float(x)

    def candidate(low: jax.Array, high: jax.Array) -> _Candidate:
        y = encode(plan, x, params_for_bounds(low, high, scheme, tensor_scale), None)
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
