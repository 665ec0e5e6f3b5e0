"""`RunningRange`: calibration over many batches."""

from __future__ import annotations

import dataclasses
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxquant._arguments.arrays import as_source
from jaxquant._backends.exact.float32 import add, from_order_key, multiply, order_key
from jaxquant._ops.calibrate.minmax import (
    check_takes_ranges,
    extremes,
    params_for_bounds,
    trainable,
)
from jaxquant._ops.convert.dequantize import source_values
from jaxquant._ops.convert.floats import to_values
from jaxquant._types.checks import check_integer
from jaxquant._types.groups import Shape, group_shape
from jaxquant._types.params import QParams
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, SchemeLike, as_scheme, extents_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RunningRange:
    """Tracks the range of each group over the batches seen so far. An immutable pytree.

    NaN and ±inf are left out. Until a group has seen a finite value its `low` is inf, its `high`
    is -inf, and its scale is 1. Under `shard_map` each shard has its own, and `lax.pmin` of `low`
    with `lax.pmax` of `high` joins them.

    Example:
      >>> seen = jq.RunningRange.start("uint8", shape=(2,))
      >>> seen = seen.update([0.0, 51.0]).update([1.0, 510.0])
      >>> seen.params.scale.tolist()
      [2.0]
    """

    low: jax.Array
    high: jax.Array
    scheme: Scheme = dataclasses.field(metadata={"static": True})
    decay: float | None = dataclasses.field(metadata={"static": True})

    @staticmethod
    def start(scheme: SchemeLike, shape: Shape, *, decay: float | None = None) -> RunningRange:
        """Makes a range that has seen nothing.

        Args:
          scheme: A `Scheme`, or anything that `Scheme` takes as its format.
          shape: The shape of a batch. Later ones may differ along axes that lie within a group.
          decay: None keeps the extremes. A number in [0, 1) keeps a moving average of them, in
            which the past has this weight and which starts at the first batch.

        Returns:
          A `RunningRange` with an entry for each group.

        Example:
          >>> jq.RunningRange.start(jq.Scheme("int8", axis=1), (8, 3)).low.shape
          (1, 3)
        """
        scheme = as_scheme(scheme)
        check_takes_ranges(scheme, "A RunningRange")
        if not isinstance(shape, tuple | list):
            raise TypeError(f"`shape` must be a tuple of integers, but is {shape!r}.")
        shape = tuple(check_integer("shape", length, minimum=0) for length in shape)
        if decay is not None and not (isinstance(decay, numbers.Real) and 0 <= decay < 1):
            raise ValueError(f"`decay` must be None or a number in [0, 1), but is {decay!r}.")
        # Made on the host, since `jax.debug_infs` stops at any inf that JAX computes.
        far = np.full(group_shape(shape, extents_of(scheme, len(shape))), np.inf, np.float32)
        low, high = jax.device_put((far, -far))
        return RunningRange(low, high, scheme, None if decay is None else float(decay))

    def update(self, x: ArrayLike | QArray) -> RunningRange:
        """Takes in one more batch.

        Args:
          x: An array or a `QArray`, with the groups that the range was started for.

        Returns:
          The new range.

        Example:
          >>> jq.RunningRange.start("int8", (2,)).update([1.0, 3.0]).high.tolist()
          [3.0]
        """
        return _update(self, as_source("x", x))

    @property
    def params(self) -> QParams:
        """What `calibrate` gives for data with this range."""
        return _params(self)


@jax.jit
def _update(seen: RunningRange, source: jax.Array | QArray) -> RunningRange:
    x = to_values(source_values(source))
    low, high = extremes(x, extents_of(seen.scheme, x.ndim))
    if low.shape != seen.low.shape:
        raise ValueError(
            f"`x` has shape {x.shape}, whose groups under {seen.scheme} have the shape "
            f"{low.shape}, but this range was started for {seen.low.shape}."
        )
    new_low = from_order_key(jnp.minimum(order_key(seen.low), order_key(low)))
    new_high = from_order_key(jnp.maximum(order_key(seen.high), order_key(high)))
    if (decay := seen.decay) is not None:
        both = jnp.isfinite(seen.low) & jnp.isfinite(low)
        new_low = jnp.where(both, _average(seen.low, low, decay), new_low)
        new_high = jnp.where(both, _average(seen.high, high, decay), new_high)
    return dataclasses.replace(seen, low=new_low, high=new_high)


def _average(old: jax.Array, new: jax.Array, decay: float) -> jax.Array:
    average = add(multiply(old, decay), multiply(new, 1 - decay))
    # The two weights are rounded, and may add up to a little more than 1.
    return jnp.nan_to_num(average)


@jax.jit
def _params(seen: RunningRange) -> QParams:
    return trainable(params_for_bounds(seen.low, seen.high, seen.scheme))
