"""`q.at[...].set(x)`: new values for whole groups, as for one position of a KV cache."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._arguments.arrays import as_plain_qarray, as_source
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._ops.convert.dequantize import source_values
from jaxquant._ops.convert.hadamard import rotated
from jaxquant._ops.convert.quantize import quantize
from jaxquant._ops.moves.index import check_rows, cuts_of, index_items, position_of_gathered
from jaxquant._ops.moves.leaves import group_sizes, parameters
from jaxquant._ops.moves.lost_tangent import losing_tangent
from jaxquant._ops.moves.transpose import as_stored, stored_axes, transpose
from jaxquant._types.declined import DeclinedError
from jaxquant._types.qarray import QArray, checked_shape
from jaxquant._types.scheme import with_groups

# Puts a part into a leaf. Both have their axes in the order that the user sees.
Write = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class At:
    """What `q.at` gives."""

    _q: QArray

    def __getitem__(self, index: Any) -> Place:
        return Place(self._q, index)


@dataclasses.dataclass(frozen=True)
class Place:
    """What `q.at[index]` gives."""

    _q: QArray
    _index: Any

    def set(self, values: Any) -> QArray:
        """Quantizes `values` into this place, each group by its own extremes.

        Args:
          values: They broadcast to the place. A group that is given NaN or ±inf gets the scale
            NaN. Derivatives by them need `quantized`.

        Returns:
          The updated `QArray`.

        Example:
          >>> q = jq.quantize(jnp.zeros((2, 1)), jq.Scheme("int8", axis=0))
          >>> q.at[0].set(5.0).codes.tolist()
          [[127], [0]]
        """
        given: Any = as_source("values", values)
        x = source_values(given)
        q = _set(as_plain_qarray(self._q), self._index, x)
        return dataclasses.replace(q, scale=losing_tangent(q.scale, jnp.asarray(x, jnp.float32)))


def _set(q: QArray, index: Any, x: Any) -> QArray:
    _check_settable(q)
    items = index_items(q, index)
    cuts = [_cuts_for(q, axis, item) for axis, item in enumerate(items)]
    gathered = jnp.broadcast_shapes(*(cut.shape for cut, _ in cuts if not isinstance(cut, slice)))

    def axes_of_part(axes: Iterable[int], place: int) -> list[int]:
        """The axes of `q` that are sliced, and a negative number for each gathered axis."""
        sliced = [axis for axis in axes if isinstance(items[axis], slice)]
        return [*sliced[:place], *range(-len(gathered), 0), *sliced[place:]]

    given = axes_of_part(range(q.ndim), position_of_gathered(index, items))
    shape = tuple(gathered[a] if a < 0 else len(range(q.shape[a])[items[a]]) for a in given)
    try:
        x = jnp.broadcast_to(x, shape)
    except ValueError:
        raise ValueError(f"`values` has shape {x.shape}, but the place has {shape}.") from None

    # The index is transposed to suit the leaves, since XLA would copy them to suit the index.
    order = stored_axes(q)
    of_data, of_parameters = (tuple(cuts[axis][kind] for axis in order) for kind in (0, 1))
    needed = axes_of_part(order, position_of_gathered(of_data, of_data))
    updated = written(
        as_stored(q),
        x.transpose([given.index(axis) for axis in needed]),
        {q._permutation[axis]: i for i, axis in enumerate(needed) if axis >= 0},
        lambda leaf, part: leaf.at[of_data].set(part),
        lambda leaf, part: leaf.at[of_parameters].set(part),
    )
    return transpose(updated, q._permutation)


def update_slice(q: QArray, x: jax.Array, starts: Sequence[Any]) -> QArray:
    """`lax.dynamic_update_slice`, which clamps negative starts to 0."""
    _check_settable(q)
    for axis in range(q.ndim):
        if x.shape[axis] != q.shape[axis]:
            check_cuttable(q, axis)
    order = stored_axes(q)
    corner = [starts[axis] for axis in order]

    def write(leaf: jax.Array, part: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice(leaf, part, corner, allow_negative_indices=False)

    updated = written(as_stored(q), x.transpose(order), {a: a for a in order}, write, write)
    return transpose(updated, q._permutation)


def written(
    q: QArray, x: jax.Array, axes: dict[int, int], write_data: Write, write_parameter: Write
) -> QArray:
    """Quantizes `x` and writes its leaves. `axes` maps those of `q` that it has to its own.

    That is in place only if `q` is not transposed.
    """
    _check_settable(q)
    if not x.size:
        return q
    sizes = group_sizes(q)
    if q._input.rotated:
        x = _rotated_like(q, x, axes)
    kept = [axis for axis in stored_axes(q) if axis in axes]
    order = [axis for axis in range(x.ndim) if axis not in axes.values()]
    order += [axes[axis] for axis in kept]
    groups = dict.fromkeys(range(-x.ndim, 0), 1)
    groups |= {i: sizes[q._permutation[axis]] for i, axis in enumerate(kept, -len(kept))}
    x = x.transpose(order)
    new = quantize(x, with_groups(q._layout.scheme, groups))
    # Codes cannot hold NaN or inf, so their scale does.
    blocks = Blocks(x.shape, tuple(groups.values()))
    is_finite = blocks.split(jnp.isfinite(x), True).all(blocks.inner_axes, keepdims=True)
    scale = jnp.where(blocks.per_group(is_finite), new.scale, jnp.full_like(new.scale, jnp.nan))

    def put(write: Write, leaf: jax.Array, part: jax.Array) -> jax.Array:
        part = part.astype(leaf.dtype).transpose(np.argsort(order))
        return write(leaf.transpose(q._permutation), part).transpose(stored_axes(q))

    zero_point = q.zero_point
    if zero_point is not None:
        part = jnp.zeros_like(new.scale, int) if new.zero_point is None else new.zero_point
        zero_point = put(write_parameter, zero_point, part)
    data, scale = put(write_data, q.data, new.data), put(write_parameter, q.scale, scale)
    return dataclasses.replace(q, data=data, scale=scale, zero_point=zero_point)


def _rotated_like(q: QArray, x: jax.Array, axes: dict[int, int]) -> jax.Array:
    last, smoothing = stored_axes(q)[-1], q._input.smoothing
    is_whole = last in axes and x.shape[axes[last]] == q.shape[last] and group_sizes(q)[-1] > 1
    if not is_whole or smoothing.size != q.shape[last]:
        raise DeclinedError(f"Only whole rows of {q} can be set, if all are rotated alike.")
    others = [axis for axis in range(x.ndim) if axis != axes[last]]
    x = x.astype(jnp.float32) * jnp.expand_dims(smoothing.ravel(), others)
    return rotated(x, q._input.rotation_block, axes[last])


def _check_settable(q: QArray) -> None:
    count = 1 + (q.zero_point is not None) + q._input.rotated
    if isinstance(q.scale, QArray) or len(parameters(q)) > count:
        why = "its groups share a second scale, or another parameter besides scale and zero point"
    elif q.zero_point is not None and q.zero_point.shape != q.scale.shape:
        why = "its scales and its zero points have different groups"
    elif q.zero_point is None and q._layout.scheme._calibrates_zero_point:
        why = "new values would need zero points, which it was made without"
    elif q._layout.byte_per_code:
        why = "its codes were quantized one by one, and are not packed"
    else:
        return
    raise DeclinedError(f"No part of {q} can be set: {why}.")


def check_cuttable(q: QArray, axis: int) -> None:
    """Whether single indices along `axis` can be set."""
    stored = q._permutation[axis]
    if (size := group_sizes(q)[stored]) > 1:
        raise _cuts_groups(q, axis, size)
    if q._layout.byte_unit(stored - q.ndim) > 1:
        raise DeclinedError(f"The codes of {q} share bytes along axis {axis}. Set whole bytes.")


def _cuts_for(q: QArray, axis: int, item: Any) -> tuple[Any, Any]:
    """An index of whole groups along `axis`, as one of the data and one of the parameters."""
    stored = q._permutation[axis]
    length, size = checked_shape(q)[stored], group_sizes(q)[stored]
    if not isinstance(item, slice):
        check_cuttable(q, axis)
        return (check_rows(item, length),) * 2
    start, stop, step = item.indices(length)
    if size > 1 and (step != 1 or any(cut % size for cut in {start, stop} - {length})):
        raise _cuts_groups(q, axis, size)
    return cuts_of(q, axis, item)


def _cuts_groups(q: QArray, axis: int, size: int) -> DeclinedError:
    return DeclinedError(
        f"Along axis {axis} of {q}, {size} neighbours share a scale, so none can be set without "
        f"the others. Give each position scales of its own, as blocks along another axis do."
    )
