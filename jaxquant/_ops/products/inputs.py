"""A product's input, quantized beforehand. Codes cannot hold NaN or inf, so its scales do."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.shardings import spec_of, with_automatic_axes
from jaxquant._ops.calibrate.minmax import minmax
from jaxquant._ops.convert.decode import with_plain_scales
from jaxquant._ops.convert.dequantize import source_values
from jaxquant._ops.convert.floats import to_values
from jaxquant._ops.convert.quantize import quantize_checked
from jaxquant._ops.moves.leaves import groups_of
from jaxquant._ops.products.contraction import Axes, Operand, as_rows, axes_from, lengths
from jaxquant._types.declined import DeclinedError
from jaxquant._types.groups import align_extents
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import CONVENTIONS, Scheme, extents_of, with_axes

# Up to this length, one row is marked without a launch of its own, as suits a decoding step.
_LONGEST_COPIED_ROW = 1 << 14


def quantized_by(
    scheme: Scheme, x: jax.Array, axes: Axes, bounds: jax.Array | None = None
) -> Operand:
    """`quantize(x, scheme)`, but a row with NaN or inf has a scale that is NaN.

    `bounds` are the ends of a static range.
    """
    mode, marks_itself = CONVENTIONS[scheme.convention].rounding, scheme._has_plain_calibration
    if bounds is None and marks_itself and not spans_rows(scheme, x, axes):
        return quantize_checked(x, None, None, scheme, mode, marks_nonfinite=True)
    params = None
    if bounds is not None:
        is_one_row = set(lengths(x.shape, axes.batch + axes.free)) <= {1}
        if marks_itself and is_one_row and x.size <= _LONGEST_COPIED_ROW and not any(spec_of(x)):
            # The bounds again for each value, or NaN. XLA does that where it gathers them.
            bounds = bounds[:, None] + 0 * x.reshape(1, -1).astype(bounds.dtype)
            params, _ = minmax(bounds, scheme, marks_nonfinite=True)
            return quantize_checked(x, params, None, scheme, mode)
        params, _ = minmax(bounds, scheme)
    return _with_marked_rows(quantize_checked(x, params, None, scheme, mode), x, axes)


def quantized_along_k(scheme: Scheme, x: jax.Array, axes: Axes) -> Operand:
    """For a `scheme` of a (rows, K) matrix. It gives values if the axes of `x` cut its blocks."""
    if any(lengths(spec_of(x), axes.contracting)):
        # A shard need not hold whole blocks.
        return with_automatic_axes(
            lambda x: source_values(quantized_along_k(scheme, x, axes)), jax.typeof(x).sharding, x
        )
    rows, order = as_rows(x, axes), sum(axes, ())
    if scheme.block_size is None:
        scheme = with_axes(scheme, dict.fromkeys(range(-rows.ndim, -1), 1))
    elif scheme._has_two_levels:
        scheme = dataclasses.replace(scheme, batch_dims=len(axes.batch))
    q = quantized_by(scheme, rows, axes_from((), [rows.ndim - 1], rows.ndim))
    return reshaped(q, lengths(x.shape, order)).transpose(np.argsort(order).tolist())


def reshaped(x: Operand, shape: tuple[int, ...]) -> Operand:
    """It gives values if the new axes cut the groups of `x`."""
    try:
        return x.reshape(shape)
    except DeclinedError:
        return source_values(x).reshape(shape)


def spans_rows(scheme: Scheme, x: jax.Array, axes: Axes) -> bool:
    """Whether several rows of `x` share a scale."""
    extents = align_extents(extents_of(scheme, x.ndim), x.ndim)
    return any(extents[axis] != 1 and x.shape[axis] != 1 for axis in axes.batch + axes.free)


def _with_marked_rows(q: QArray, x: jax.Array, axes: Axes) -> Operand:
    rows = axes.batch + axes.free
    if any(groups_of(q).get(axis, 1) > 1 for axis in rows):
        # Tiles have no scale for each row, but their values can hold NaN.
        return jnp.where(jnp.isfinite(x), source_values(q), np.float32(np.nan))
    if jax.typeof(x).sharding.mesh.empty:
        marks, _ = minmax(to_values(x), Scheme("int8", axis=rows), marks_nonfinite=True)
        is_marked = jnp.isnan(marks.scale)
    else:
        # A row may span shards, which the kernel cannot join.
        is_marked = ~jnp.isfinite(x).all(axes.contracting, keepdims=True)
    q = with_plain_scales(q)
    scale = jnp.where(is_marked, np.array(np.nan, q.scale.dtype), q.scale)
    return dataclasses.replace(q, scale=scale)
