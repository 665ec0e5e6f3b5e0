"""`q[...]`, `q.take` and `q.permuted`: rows and slices of a `QArray`, without dequantizing it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._arguments.arrays import as_array, as_plain_qarray, saturated_int32
from jaxquant._arguments.shardings import sharding_for, spec_of
from jaxquant._ops.moves.leaves import group_sizes, groups_of, layout_like, moved_data, rebuilt
from jaxquant._ops.moves.reshape import reshape
from jaxquant._ops.moves.transpose import check_axis, stored_as, transpose
from jaxquant._types.declined import DeclinedError
from jaxquant._types.formats import storage_bits
from jaxquant._types.qarray import QArray, check_untransformed, checked_shape, with_sources


def index_items(q: QArray, index: Any) -> list[Any]:
    """An index with one item for each axis."""
    items = list(index) if isinstance(index, tuple) else [index]
    position = next((i for i, item in enumerate(items) if item is Ellipsis), None)
    if len(items) - (position is not None) > q.ndim:
        raise IndexError(f"The index has {len(items)} parts, but the QArray has {q.ndim} axes.")
    if position is not None:
        items[position : position + 1] = [slice(None)] * (q.ndim + 1 - len(items))
    if any(item is None or item is Ellipsis for item in items):
        raise TypeError(
            f"A QArray takes integers, arrays of them and slices, but the index is {index!r}. "
            f"`reshape` adds axes."
        )
    return items + [slice(None)] * (q.ndim - len(items))


def position_of_gathered(index: Any, items: Sequence[Any]) -> int:
    """Where NumPy puts the axes of index arrays: where those stand, or first if they are apart."""
    given = index if isinstance(index, tuple) else (index,)
    gathered = [i for i, item in enumerate(given) if not isinstance(item, slice | EllipsisType)]
    if not gathered or gathered[-1] - gathered[0] >= len(gathered):
        return 0
    return next(axis for axis, item in enumerate(items) if not isinstance(item, slice))


def indexed(q: QArray, index: Any) -> QArray:
    q = as_plain_qarray(q)
    items, gathered = index_items(q, index), {}
    for axis, item in enumerate(items):
        if isinstance(item, slice):
            q = sliced(q, axis, item)
        else:
            gathered[axis] = check_rows(item, q.shape[axis])
    arrays = [axis for axis, rows in gathered.items() if rows.ndim]
    if len(arrays) > 1:
        raise TypeError(
            f"A QArray takes an array of indices for one axis only, but the index is {index!r}. "
            f"Use `take` for one axis after another."
        )
    for axis in reversed(gathered):
        q = _gather(q, gathered[axis], axis)
    for axis in arrays:
        first, count = axis - list(gathered).index(axis), gathered[axis].ndim
        order = [*range(first), *range(first + count, q.ndim)]
        place = position_of_gathered(index, items)
        q = transpose(q, [*order[:place], *range(first, first + count), *order[place:]])
    # Where they can be, rows are stored as rows, so that they can be mapped and scanned over.
    if 0 in gathered:
        with suppress(DeclinedError):
            return stored_as(q, range(q.ndim))
    return q


def take(q: QArray, indices: Any, axis: Any) -> QArray:
    if axis is None:
        q, axis = reshape(q, (q.size,)), 0
    axis = check_axis("axis", axis, q.ndim)
    return _gather(as_plain_qarray(q), check_rows(indices, q.shape[axis]), axis)


def permuted(q: QArray, positions: Any) -> QArray:
    check_untransformed(q)
    if q._input.activations is not None:
        raise ValueError(f"{q} would lose its activations. Permute it before they are set.")
    if not q.ndim or q._permutation[-1] != q.ndim - 1:
        raise ValueError(
            f"Only the axis that is stored last can be permuted, and {q} has it elsewhere."
        )
    order, length = as_array("positions", positions), q.shape[-1]
    is_vector = order.dtype.kind in "iu" and order.shape == (length,)
    if not is_vector or not (
        isinstance(order, jax.Array) or (np.sort(order) == range(length)).all()
    ):
        raise ValueError(f"`positions` must hold each of the integers 0 to {length - 1} once.")
    sources = jnp.argsort(order).astype(jnp.int32)
    return with_sources(q, jnp.expand_dims(sources, range(q.ndim - 1)))


def sliced(q: QArray, axis: int, part: slice) -> QArray:
    shape, stored = list(checked_shape(q)), q._permutation[axis]
    kept = range(*part.indices(shape[stored]))
    if kept == range(shape[stored]):
        return q
    values, groups = ((slice(None),) * stored + (cut,) for cut in cuts_of(q, axis, part))
    shape[stored] = len(kept)
    return rebuilt(
        q,
        q.data[values],
        lambda leaf: leaf if leaf.shape[stored] == 1 else leaf[groups],
        q._layout.resized(tuple(shape)),
        lambda scales: scales if scales.shape[stored] == 1 else sliced(scales, stored, groups[-1]),
        along=stored,
    )


def cuts_of(q: QArray, axis: int, part: slice) -> tuple[slice, slice]:
    """A slice of the values along `axis`, as one of the data and one of the parameters."""
    layout, stored, length = q._layout, q._permutation[axis] - q.ndim, q.shape[axis]
    block, unit = layout.blocks.get(stored, 1), layout.byte_unit(stored)
    if block == unit == 1:
        return part, part
    start, stop, step = part.indices(length)
    stop = max(start, stop)
    if step != 1:
        raise DeclinedError(
            f"The slice {part} must have the step 1, as axis {axis} has blocks or packed bytes."
        )
    if any(cut % unit for cut in {start, stop} - {length}):
        raise DeclinedError(
            f"The slice {part} cuts the packed bytes or words of axis {axis}. It must start and "
            f"stop at multiples of {unit}."
        )
    if start % block and stop > start - start % block + block:
        raise DeclinedError(
            f"The slice {part} starts within a block of axis {axis} and runs past its end. "
            f"Slices that span blocks must start at multiples of {block}."
        )
    bits = storage_bits(layout.format) if unit > 1 else 8
    values = slice((start * bits + 7) // 8, (stop * bits + 7) // 8)
    return values, slice(start // block, -(-stop // block) if stop > start else 0)


def dynamic_slice(q: QArray, starts: Sequence[Any], lengths: Sequence[int]) -> QArray:
    """`lax.dynamic_slice`, which clamps negative starts to 0."""
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        if length != q.shape[axis]:
            q = _dynamic_slice(q, axis, start, length)
    return q


def _dynamic_slice(q: QArray, axis: int, start: Any, length: int) -> QArray:
    shape, stored = list(checked_shape(q)), q._permutation[axis]
    if 1 < group_sizes(q)[stored] < shape[stored] or q._layout.byte_unit(stored - q.ndim) > 1:
        # The start may lie within a block or a byte, so each index gets parameters of its own.
        first = jnp.clip(saturated_int32(jnp.asarray(start)), 0, shape[stored] - length)
        return _gather(q, first + jnp.arange(length, dtype=jnp.int32), axis)

    def cut(leaf: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(leaf, start, length, stored, allow_negative_indices=False)

    shape[stored] = length
    return rebuilt(
        q,
        cut(q.data),
        lambda leaf: leaf if leaf.shape[stored] == 1 else cut(leaf),
        q._layout.resized(tuple(shape)),
        lambda s: s if s.shape[stored] == 1 else _dynamic_slice(s, stored, start, length),
        along=stored,
    )


def check_rows(index: Any, length: int) -> Any:
    rows = as_array("index", index)
    if rows.dtype.kind not in "iu" and rows.size:
        raise TypeError(
            f"The rows of a QArray are indexed by integers, but the index holds {rows.dtype}."
        )
    if isinstance(rows, np.ndarray) and (outside := rows[(rows < -length) | (rows >= length)]).size:
        raise IndexError(f"The index {outside[0]} is out of range for {length} rows.")
    return rows


@partial(jax.jit, static_argnums=2)
def _gather(q: QArray, rows: jax.Array, axis: int) -> QArray:
    shape, stored, groups = checked_shape(q), q._permutation[axis], groups_of(q)
    # Clamped as JAX clamps, but once, so that codes and scales stay together.
    rows = saturated_int32(rows)
    rows = jnp.clip(jnp.where(rows < 0, rows + shape[stored], rows), 0, shape[stored] - 1)

    def after(old: int) -> range:
        """The new axes that stand for an old one."""
        first = old + (rows.ndim - 1) * (old > stored)
        return range(first, first + (rows.ndim if old == stored else 1))

    def gather(leaf: jax.Array) -> jax.Array:
        if leaf.shape[stored] == 1:
            return jnp.expand_dims(leaf.squeeze(stored), after(stored))
        return _rows_of(leaf, rows // groups[stored], stored)

    layout = layout_like(
        q,
        (*shape[:stored], *rows.shape, *shape[stored + 1 :]),
        {new: 1 if old == stored else groups[old] for old in groups for new in after(old)},
        [new for old in q._permutation for new in after(old)],
    )
    data = moved_data(q, partial(_rows_of, rows=rows, axis=stored), keeps_bytes=stored < q.ndim - 1)
    return rebuilt(
        q,
        data,
        gather,
        layout,
        lambda scales: _gather(scales, rows // groups.get(stored, 1), stored),
        along=stored,
    )


def _rows_of(table: jax.Array, rows: jax.Array, axis: int) -> jax.Array:
    spec = [None if entry in spec_of(rows) else entry for entry in spec_of(table)]
    spec[axis : axis + 1] = spec_of(rows)
    index = (slice(None),) * axis + (rows,)
    return table.at[index].get(out_sharding=sharding_for(spec, table, rows))
