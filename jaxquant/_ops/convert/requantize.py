"""`requantize` and `fixed_point_multiplier`."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxquant._arguments.arrays import AnyArray, as_given, in_range, saturated_int32
from jaxquant._arguments.dtypes import as_dtype
from jaxquant._backends.dispatch import run
from jaxquant._backends.plans.convert import RequantizeOperands, RequantizePlan
from jaxquant._types.checks import check_choice
from jaxquant._types.formats import IntFormat
from jaxquant._types.names import DTYPE_FORMATS
from jaxquant._types.qarray import fits

_INT32 = np.iinfo(np.int32)
_LOWEST_SHIFT, _HIGHEST_SHIFT = -31, 30


def requantize(
    acc: ArrayLike,
    dtype: DTypeLike,
    multiplier: ArrayLike,
    shift: ArrayLike,
    zero_point: ArrayLike = 0,
    *,
    bias: ArrayLike | None = None,
    rounding: str = "double",
) -> jax.Array:
    """Rescales int32 accumulators in integers: `clamp(round((acc + bias) * m) + zero_point)`.

    `m` is `multiplier * 2**(shift - 31)`. Sums and left shifts saturate, and nothing wraps. The
    parameters broadcast to `acc`, so a vector runs along its last axis.

    Args:
      acc: The accumulators.
      dtype: int8, uint8, int16, uint16 or int32.
      multiplier, shift: As `fixed_point_multiplier` gives them.
      zero_point: The code that stands for 0.
      bias: int32, added to `acc` first.
      rounding: `"double"` rounds twice, as gemmlowp does. `"single_up"` and `"single_away"` round
        once, with ties upward or away from zero.

    Returns:
      Codes of `dtype`, in the shape of `acc`.

    Example:
      >>> quarter = jq.fixed_point_multiplier(0.25)
      >>> jq.requantize([1, -2], "int8", *quarter).tolist()
      [1, -1]
      >>> jq.requantize([1, -2], "int8", *quarter, rounding="single_up").tolist()
      [0, 0]
    """
    plan = RequantizePlan(
        as_dtype("dtype", dtype, ("int8", "uint8", "int16", "uint16", "int32")),
        check_choice("rounding", rounding, ("double", "single_up", "single_away")),
    )
    codes = np.iinfo(plan.dtype)
    return _requantize(
        plan,
        _integers("acc", acc),
        multiplier=_integers("multiplier", multiplier, low=0),
        shift=_integers("shift", shift, _LOWEST_SHIFT, _HIGHEST_SHIFT),
        zero_point=_integers("zero_point", zero_point, codes.min, codes.max),
        bias=None if bias is None else _integers("bias", bias),
    )


@partial(jax.jit, static_argnums=0)
def _requantize(plan: RequantizePlan, acc: jax.Array, **params: Any) -> jax.Array:
    def aligned(name: str) -> Any:
        if (leaf := params[name]) is None:
            return None
        shape = (1,) * acc.ndim if leaf.size == 1 else (1,) * (acc.ndim - leaf.ndim) + leaf.shape
        if not fits(shape, acc.shape):
            raise ValueError(
                f"`{name}` has shape {leaf.shape}, which does not broadcast to `acc`, {acc.shape}."
            )
        return saturated_int32(leaf).reshape(shape)

    operands = map(aligned, ("multiplier", "shift", "zero_point", "bias"))
    return run(plan, RequantizeOperands(saturated_int32(acc), *operands))[0]


def _integers(name: str, value: Any, low: int = _INT32.min, high: int = _INT32.max) -> AnyArray:
    array = as_given(name, value)
    if not isinstance(DTYPE_FORMATS[array.dtype], IntFormat) and array.size:
        raise TypeError(f"`{name}` must hold integers, but holds {array.dtype}.")
    return in_range(name, array, low, high, _INT32.dtype)


def fixed_point_multiplier(real: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Finds the integers with `real ≈ multiplier * 2**(shift - 31)`, as in LiteRT.

    It runs on the host, in float64.

    Args:
      real: A scalar or an array. NaN, negative values and those that round to 2^30 or more are
        refused.

    Returns:
      The int32 `multiplier` and `shift`. Zero and values under 2^-32 give (0, 0).

    Example:
      >>> [int(part) for part in jq.fixed_point_multiplier(0.25)]
      [1073741824, -1]
    """
    array = as_given("real", real)
    if isinstance(array, jax.core.Tracer):
        raise TypeError("`real` is traced, but is read on the host. Call this outside `jax.jit`.")
    values = np.asarray(array, np.float64)
    fraction, shift = np.frexp(values)
    multiplier = np.floor(fraction * 2.0**31 + 0.5)
    carried = multiplier == 2.0**31
    multiplier, shift = np.where(carried, 2.0**30, multiplier), shift + carried
    if (refused := values[~np.isfinite(values) | (values < 0) | (shift > _HIGHEST_SHIFT)]).size:
        raise ValueError(f"`real` must lie in [0, 2^{_HIGHEST_SHIFT}), but holds {refused[0]}.")
    kept = shift >= _LOWEST_SHIFT
    multiplier, shift = np.where(kept, [multiplier, shift], 0).astype(np.int32)
    return multiplier, shift
