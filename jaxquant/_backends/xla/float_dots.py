"""Dots that read the weights' decoded values."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._backends.plans.products import ProductPlan
from jaxquant._backends.xla.dot import dot
from jaxquant._backends.xla.packing import in_runs, joined, lane_count
from jaxquant._backends.xla.panels import by_outputs
from jaxquant._backends.xla.precision import BFLOAT16, sum_dtype
from jaxquant._backends.xla.weights import Decoder, as_matrices
from jaxquant._types.formats import FloatFormat, IntFormat, Trellis
from jaxquant._types.names import FLOAT32
from jaxquant._types.params import QParams, full_scale
from jaxquant._types.scheme import E8M0


def times_values(plan: ProductPlan, x: jax.Array, w: Decoder) -> jax.Array:
    """The weights are rounded to the dtype of `x`, unless a factor for each output avoids that."""
    times = _times(plan, x, w)

    def exactly(w: Decoder) -> jax.Array:
        # A scale's exponent stays with the weights, or the sums could overflow.
        exponent, rest = _split_exponent(full_scale(w.params))
        sums = times(replace(w, params=QParams(exponent, w.zero_point)))
        return sums * w.per_output(rest, x.ndim)

    is_split = x.dtype == BFLOAT16 and is_exact_in_bfloat16(w) and not _has_exact_scales(w)
    return by_outputs(exactly if is_split else times, w)


def is_exact_in_bfloat16(w: Decoder) -> bool:
    """Whether the weights are, apart from a factor for each output."""
    if isinstance(w.format, IntFormat | Trellis):
        fits = w.format.bits <= 8 and (w.zero_point is None or w.zero_point.dtype.itemsize == 1)
    else:
        fits = isinstance(w.format, FloatFormat) and w.format.mantissa_bits <= 7
    return fits and w.offset is None and (_has_exact_scales(w) or not w.has_blocks_along_k)


def _times(plan: ProductPlan, x: jax.Array, w: Decoder) -> Callable[[Decoder], jax.Array]:
    """What multiplies `x` by any panel of `w`."""

    def times(x: jax.Array, values: jax.Array) -> jax.Array:
        matrices = as_matrices(w.weights, values.astype(x.dtype))
        return dot(x, matrices, sum_dtype(x.dtype), plan.precision)

    if not (w.target.is_one_cpu and w.is_large and w.has_lanes and w.contracting and w.free):
        return lambda w: times(x, w.values())
    # On a CPU, putting the lanes in order would take several times as long as decoding them.
    lanes, rows, length = lane_count(w.format), x.shape[:-1], w.shape[-1]

    def interleaved(w: Decoder) -> jax.Array:
        outer = math.prod(w.shape[axis] for axis in w.free[:-1])
        y = jnp.stack([times(x, w.lane(i)) for i in range(lanes)], -1)
        y = y.reshape(*rows, outer, y.shape[-2] // outer, lanes)
        return lax.collapse(joined(y, w.shape[-1]), len(rows))

    if w.weights.sums_rows:
        return interleaved
    runs = in_runs(x.reshape(*rows, x.shape[-1] // length, length), x.ndim, lanes)
    xs = [lax.collapse(runs[..., i], len(rows)) for i in range(lanes)]
    return lambda w: reduce(jnp.add, (times(x, w.lane(i)) for i, x in enumerate(xs)))


def _split_exponent(scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A power of two, and a factor from 1 to 2."""
    bits = lax.bitcast_convert_type(scale, jnp.int32)
    exponent = lax.bitcast_convert_type(bits & 0x7F800000, FLOAT32)
    rest = lax.bitcast_convert_type(bits & ~0x7F800000 | 0x3F800000, FLOAT32)
    return exponent, jnp.where(jnp.isnan(scale), scale, rest)


def _has_exact_scales(w: Decoder) -> bool:
    return bool(w.params.scale.dtype == E8M0 and w.params.tensor_scale is None)
