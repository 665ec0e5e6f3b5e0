"""`q[...]`: rows and slices of a `QArray`, without dequantizing it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.arrays import as_array, as_plain_qarray, saturated_int32
from jaxquant._arguments.shardings import sharding_for, spec_of
from jaxquant._types.formats import storage_bits
from jaxquant._types.params import QParams, leaves_of
from jaxquant._types.qarray import QArray, checked_shape, stored_params
from jaxquant._types.scheme import named_axes, with_axes
from jaxquant._views.codes import assemble


def take(q: QArray, index: Any) -> QArray:
    q = as_plain_qarray(q)
    items = list(index) if isinstance(index, tuple) else [index]
    position = next((i for i, item in enumerate(items) if item is Ellipsis), None)
    if len(items) - (position is not None) > q.ndim:
        raise IndexError(f"The index has {len(items)} parts, but the QArray has {q.ndim} axes.")
    if position is not None:
        items[position : position + 1] = [slice(None)] * (q.ndim + 1 - len(items))
    if any(item is None for item in items) or not all(isinstance(i, slice) for i in items[1:]):
        raise TypeError(
            f"A QArray takes integers or an array of them for its first axis, and slices for any "
            f"axis, but the index is {index!r}."
        )
    for axis, item in enumerate(items):
        if isinstance(item, slice):
            q = _slice(q, axis, item)
    if not items or isinstance(items[0], slice):
        return q
    return _gather(q, _check_rows(items[0], q.shape[0]))


def _slice(q: QArray, axis: int, part: slice) -> QArray:
    layout, shape = q._layout, list(checked_shape(q))
    stored_axis = q._permutation[axis]
    length = shape[stored_axis]
    start, stop, step = part.indices(length)
    if (start, stop, step) == (0, length, 1):
        return q
    block, unit = layout.blocks.get(stored_axis - q.ndim, 1), layout.byte_unit(stored_axis - q.ndim)
    if block == unit == 1:
        values = groups = part
    else:
        stop = max(start, stop)
        if step != 1:
            raise ValueError(
                f"The slice {part} must have the step 1, as axis {axis} has blocks or packed bytes."
            )
        if any(cut % unit for cut in {start, stop} - {length}):
            raise ValueError(
                f"The slice {part} cuts the packed bytes of axis {axis}. It must start and stop "
                f"at multiples of {unit}."
            )
        if start % block and stop > start - start % block + block:
            raise ValueError(
                f"The slice {part} starts within a block of axis {axis} and runs past its end. "
                f"Slices that span blocks must start at multiples of {block}."
            )
        is_packed = layout.packs_last_axis and stored_axis == q.ndim - 1
        bits = storage_bits(layout.format) if is_packed else 8
        values = slice((start * bits + 7) // 8, (stop * bits + 7) // 8)
        groups = slice(start // block, -(-stop // block) if stop > start else 0)

    def cut(leaf: jax.Array, part: slice) -> jax.Array:
        return leaf[(slice(None),) * stored_axis + (part,)]

    params = jax.tree.map(
        lambda leaf: leaf if leaf.shape[stored_axis] == 1 else cut(leaf, groups), stored_params(q)
    )
    shape[stored_axis] = len(range(start, stop, step))
    return QArray(cut(q.data, values), *leaves_of(params), layout.resized(tuple(shape)))


def _check_rows(index: Any, length: int) -> Any:
    rows = as_array("index", index)
    if rows.dtype.kind not in "iu" and rows.size:
        raise TypeError(
            f"The rows of a QArray are picked by integers, but the index holds {rows.dtype}."
        )
    if isinstance(rows, np.ndarray) and (outside := rows[(rows < -length) | (rows >= length)]).size:
        raise IndexError(f"The index {outside[0]} is out of range for {length} rows.")
    return rows


@jax.jit
def _gather(q: QArray, rows: jax.Array) -> QArray:
    checked_shape(q)
    length = q.shape[0]
    # Clamped as JAX clamps, but once, so that codes and scales stay together.
    rows = saturated_int32(rows)
    rows = jnp.clip(jnp.where(rows < 0, rows + length, rows), 0, length - 1)
    named = named_axes(q.scheme, q.ndim)
    block = named.pop(-q.ndim, None)
    if block == 1 and rows.ndim:
        named[-q.ndim] = 1
    scheme = with_axes(q.scheme, named)

    def pick(leaf: jax.Array) -> jax.Array:
        if len(leaf) == 1:
            return leaf.reshape((1,) * rows.ndim + leaf.shape[1:])
        return _rows_of(leaf, rows // (block or 1))

    params: QParams = jax.tree.map(pick, q.params)
    if q._layout.order or (q._layout.packs_last_axis and q.ndim == 1):
        return assemble(_rows_of(q.codes, rows), scheme, params, q.dtype)
    ragged = tuple(entry for entry in q._layout.ragged if entry[0] != -q.ndim)
    layout = q._layout._replace(scheme=scheme, ragged=ragged)
    return dataclasses.replace(q, data=_rows_of(q.data, rows), **vars(params), _layout=layout)


def _rows_of(table: jax.Array, rows: jax.Array) -> jax.Array:
    spec = (
        *spec_of(rows),
        *(axis if axis not in spec_of(rows) else None for axis in spec_of(table)[1:]),
    )
    return table.at[rows].get(out_sharding=sharding_for(spec, table, rows))
