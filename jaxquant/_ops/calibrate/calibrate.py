"""`calibrate`."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxquant._arguments.arrays import as_source
from jaxquant._arguments.calibration import check_method
from jaxquant._backends.exact.float32 import order_key
from jaxquant._backends.xla.percentile import percentile_bounds
from jaxquant._ops.calibrate.minmax import (
    check_takes_ranges,
    extremes,
    minmax,
    params_for_bounds,
    trainable,
)
from jaxquant._ops.calibrate.mse import least_error
from jaxquant._ops.convert.dequantize import source_values
from jaxquant._ops.convert.floats import to_float, to_values
from jaxquant._types.params import QParams
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, SchemeLike, as_scheme, extents_of


def calibrate(
    x: ArrayLike | QArray, scheme: SchemeLike, method: str = "minmax", *, percentile: float = 99.99
) -> QParams:
    """Chooses each group's parameters.

    NaN and ±inf are left out. A group with no finite value but zero has the scale 1.

    Args:
      x: An array or a `QArray`.
      scheme: A `Scheme`, or anything that `Scheme` takes as its format.
      method: `"minmax"` reaches the extremes. `"percentile"` lets the outer ones clip. `"mse"`
        searches for the range with the least squared error, and is never worse than `"minmax"`.
      percentile: From 50 to 100: where the range ends for `method="percentile"`. A group in which
        that is at 0 keeps its extremes.

    Returns:
      A `QParams` with float32 leaves, ready for `quantize` or an optimizer.

    Example:
      >>> jq.calibrate([float("-inf"), 0.0, 254.0], "int8").scale.tolist()
      [2.0]
    """
    options = check_method(method, percentile)
    return calibrated(as_source("x", x), as_scheme(scheme), *options)


@partial(jax.jit, static_argnums=(1, 2, 3))
def calibrated(
    source: jax.Array | QArray, scheme: Scheme, method: str, percentile: float
) -> QParams:
    x = lax.stop_gradient(to_values(source_values(source)))
    if method == "minmax":
        return trainable(minmax(x, scheme)[0])
    if method == "mse":
        return trainable(least_error(x, scheme))
    check_takes_ranges(scheme, "`method='percentile'`")
    is_centred = scheme.symmetric and scheme.scale_rule != "signed"
    extents = extents_of(scheme, x.ndim)
    bounds = percentile_bounds(to_float(x), extents, percentile, is_centred)
    # In sparse data both ends can fall on 0, which would leave no range for the other values.
    is_empty = order_key(jnp.abs(jnp.stack(bounds))).max(0) == 0
    low, high = jax.tree.map(partial(jnp.where, is_empty), extremes(x, extents), bounds)
    return trainable(params_for_bounds(low, high, scheme))
