"""`q.at[...].set(x)`: new values for whole groups, as for one position of a KV cache."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._arguments.arrays import as_plain_qarray, as_source
from jaxquant._convert.dequantize import source_values
from jaxquant._convert.quantize import quantize
from jaxquant._types.qarray import QArray, checked_shape
from jaxquant._types.scheme import with_groups
from jaxquant._views.index import check_rows, cuts_of, index_items
from jaxquant._views.leaves import group_sizes, parameters
from jaxquant._views.transpose import stored_axes

# Puts a part into a leaf. Both have their axes in the order that the user sees.
Write = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class At:
    """What `q.at` and `q.at[index]` give."""

    _q: QArray
    _index: Any = ...

    def __getitem__(self, index: Any) -> "At":
        return At(self._q, index)

    def set(self, values: Any) -> QArray:
        """The array with `values` quantized into this place, each group by its own extremes."""
        x: Any = as_source("x", values)
        return _set(as_plain_qarray(self._q), self._index, source_values(x))


def _set(q: QArray, index: Any, x: Any) -> QArray:
    items = index_items(q, index)
    for axis, item in enumerate(items):
        if not isinstance(item, slice):
            check_cuttable(q, axis)
            items[axis] = check_rows(item, q.shape[axis])
    of_data, of_parameters = (
        tuple(
            _whole_groups(q, axis, item)[kind] if isinstance(item, slice) else item
            for axis, item in enumerate(items)
        )
        for kind in (0, 1)
    )

    # NumPy puts the axes of index arrays where those stand, or first if slices part them.
    picked = [axis for axis, item in enumerate(items) if not isinstance(item, slice)]
    picks = jnp.broadcast_shapes(*(items[axis].shape for axis in picked))
    place = picked[0] if picked and np.all(np.diff(picked) == 1) else 0
    sliced = [axis for axis in range(q.ndim) if axis not in picked]
    shape = [len(range(*items[axis].indices(q.shape[axis]))) for axis in sliced]
    shape[place:place] = picks
    try:
        x = jnp.broadcast_to(x, shape)
    except ValueError:
        raise ValueError(f"`x` has shape {x.shape}, but the place has {tuple(shape)}.") from None
    axes = {axis: i + len(picks) * (i >= place) for i, axis in enumerate(sliced)}
    return written(
        q,
        x,
        axes,
        lambda leaf, part: leaf.at[of_data].set(part),
        lambda leaf, part: leaf.at[of_parameters].set(part),
    )


def update_slice(q: QArray, x: jax.Array, starts: Sequence[Any]) -> QArray:
    """`lax.dynamic_update_slice`."""
    for axis in range(q.ndim):
        if x.shape[axis] != q.shape[axis]:
            check_cuttable(q, axis)

    def write(leaf: jax.Array, part: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice(leaf, part, starts, allow_negative_indices=False)

    return written(q, x, {axis: axis for axis in range(q.ndim)}, write, write)


def written(
    q: QArray, x: jax.Array, axes: dict[int, int], write_data: Write, write_parameter: Write
) -> QArray:
    """Quantizes `x` and writes its leaves. `axes` maps those of `q` that it has to its own."""
    if not x.size:
        return q
    if q._layout.byte_per_code or q.tensor_scale is not None:
        raise ValueError(f"No part of {q} can be set: it has a second scale, or no packed axis.")
    sizes = group_sizes(q)
    kept = [axis for axis in stored_axes(q) if axis in axes]
    order = [axis for axis in range(x.ndim) if axis not in axes.values()]
    order += [axes[axis] for axis in kept]
    groups = dict.fromkeys(range(-x.ndim, 0), 1)
    groups |= {i: sizes[q._permutation[axis]] for i, axis in enumerate(kept, -len(kept))}
    new = quantize(x.transpose(order), with_groups(q._layout.scheme, groups))
    if q.zero_point is None and new.zero_point is not None:
        raise ValueError(f"New values of {q} would need zero points, which it was made without.")
    if any(leaf.shape != q.scale.shape for leaf in parameters(q)):
        raise ValueError(f"No part of {q} can be set, as its parameters have different groups.")

    def put(write: Write, leaf: jax.Array, part: jax.Array) -> jax.Array:
        part = part.astype(leaf.dtype).transpose(np.argsort(order))
        return write(leaf.transpose(q._permutation), part).transpose(stored_axes(q))

    zero_point = q.zero_point
    if zero_point is not None:
        part = jnp.zeros_like(new.scale, int) if new.zero_point is None else new.zero_point
        zero_point = put(write_parameter, zero_point, part)
    data, scale = put(write_data, q.data, new.data), put(write_parameter, q.scale, new.scale)
    return dataclasses.replace(q, data=data, scale=scale, zero_point=zero_point)


def check_cuttable(q: QArray, axis: int) -> None:
    """Whether single indices along `axis` can be set."""
    stored = q._permutation[axis]
    if (size := group_sizes(q)[stored]) > 1:
        raise _cuts_groups(q, axis, size)
    if q._layout.byte_unit(stored - q.ndim) > 1:
        raise ValueError(f"The codes of {q} share bytes along axis {axis}. Set whole bytes.")


def _whole_groups(q: QArray, axis: int, part: slice) -> tuple[slice, slice]:
    stored = q._permutation[axis]
    length, size = checked_shape(q)[stored], group_sizes(q)[stored]
    start, stop, step = part.indices(length)
    if size > 1 and (step != 1 or any(cut % size for cut in {start, stop} - {length})):
        raise _cuts_groups(q, axis, size)
    return cuts_of(q, axis, part)


def _cuts_groups(q: QArray, axis: int, size: int) -> ValueError:
    return ValueError(
        f"Along axis {axis} of {q}, {size} neighbours share a scale, so none can be set without "
        f"the others. Give each position scales of its own, as blocks along another axis do."
    )
