"""Primitives that take a part: slices and gathers."""

import itertools
import math
import operator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._arguments.arrays import saturated_int32
from jaxquant._arguments.shardings import spec_of, split_leaves
from jaxquant._interpret.interpreter import Site, rule
from jaxquant._interpret.rules.moves import reshaped, transposed, unless_shards_are_cut
from jaxquant._interpret.tracked import Tracked, Value, long_axes
from jaxquant._ops.moves.index import dynamic_slice, sliced
from jaxquant._types.declined import DeclinedError
from jaxquant._types.groups import Shape


def indexed(w: Tracked, axis: int, index: Any) -> Tracked:
    """`w` at one index along `axis`, which is dropped. No code is copied yet."""
    others = [other for other in range(w.ndim) if other != axis]
    w = transposed(w.gathered(), [axis, *others])
    rows = jnp.reshape(saturated_int32(jnp.asarray(index)), [1] * len(others))
    return _gatherable(w.with_axes([[other] for other in range(1, w.ndim)], rows=rows))


def _gatherable(w: Tracked) -> Tracked:
    """Declines now, while the whole table can still be dequantized instead."""
    if w.is_packed and (w.array._input.transform or w.array._layout.scheme._is_trellis):
        jax.eval_shape(Tracked.gathered, w)
    return w


@rule("slice")
def _slice(
    site: Site, w: Tracked, *, start_indices: Shape, limit_indices: Shape, strides: Any
) -> Value:
    cuts = map(slice, start_indices, limit_indices, strides or itertools.repeat(1))
    return _as_part(site, w, _sliced(w, dict(enumerate(cuts))))


@rule("split")
def _split(site: Site, w: Tracked, *, sizes: Shape, axis: int) -> list[Tracked]:
    ends = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    return [_sliced(w, {axis: slice(*pair)}) for pair in ends]


@rule("unstack")
def _unstack(site: Site, w: Tracked, *, axis: int) -> list[Tracked]:
    return [indexed(w, axis, index) for index in range(w.shape[axis])]


@rule("dynamic_slice")
def _dynamic_slice(site: Site, w: Tracked, *starts: Any, slice_sizes: Shape) -> Value:
    cut = [axis for axis in range(w.ndim) if slice_sizes[axis] != w.shape[axis]]
    if len(cut) == 1 and slice_sizes[cut[0]] == 1:
        index = jnp.clip(saturated_int32(jnp.asarray(starts[cut[0]])), 0, w.shape[cut[0]] - 1)
        row = indexed(w, cut[0], index).replace(is_altered=True)
        return _as_part(site, w, reshaped(row, slice_sizes))
    part = w = w.gathered()
    q = w.array
    array = dynamic_slice(q, starts, slice_sizes) if w.is_packed else site.bind(q, *starts)[0]
    for axis in cut:
        start, size = jnp.maximum(starts[axis], 0), slice_sizes[axis]
        window = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=size, axis=axis)
        part = part.cut(array, axis, window)
    return _as_part(site, w, part)


@rule("gather")
def _gather(
    site: Site,
    w: Tracked,
    indices: Any,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
    fill_value: Any,
    unique_indices: bool,
    indices_are_sorted: bool,
    out_sharding: Any = None,
) -> Value:
    numbers, shape = dimension_numbers, site.result.shape
    cut = [axis for axis in range(w.ndim) if slice_sizes[axis] != w.shape[axis]]
    cut = cut or [axis for axis in numbers.start_index_map if w.shape[axis] == 1][:1]
    is_batched = len(cut) > 1 or numbers.operand_batching_dims
    if is_batched and (part := _gathered_along_several(site, w, indices, numbers, slice_sizes)):
        return part
    if len(cut) != 1 or slice_sizes[cut[0]] != 1 or cut[0] not in numbers.start_index_map:
        raise DeclinedError("it is gathered by more than whole rows along one axis")
    if numbers.operand_batching_dims or not math.prod(shape):
        raise DeclinedError("it is one of a batch of tables, or the result is empty")
    (axis,), indices = cut, saturated_int32(jnp.asarray(indices))
    others = [other for other in range(w.ndim) if other != axis]
    kept = [other for other in range(w.ndim) if other not in numbers.collapsed_slice_dims]
    behind = dict(zip(numbers.offset_dims, kept, strict=True))
    of_rows = [1 if place in behind else length for place, length in enumerate(shape)]
    of_table = [length if place in behind else 1 for place, length in enumerate(shape)]

    last = [[w.shape[a] - slice_sizes[a] for a in numbers.start_index_map]]
    clamped = jnp.clip(
        indices, 0, jnp.array(last, jnp.int32).reshape(*[1] * (indices.ndim - 1), -1)
    )
    fills = mode == lax.GatherScatterMode.FILL_OR_DROP
    found = (clamped == indices).all(-1).reshape(of_rows) if fills else None
    rows = clamped[..., numbers.start_index_map.index(axis)].reshape(of_rows)
    table = w.gathered().transpose_array([axis, *others]).reshape_array((w.shape[axis], *of_table))
    axes = [[behind[place]] if place in behind else [] for place in range(len(shape))]
    part = _gatherable(table.with_axes(axes, rows=rows, found=found, is_altered=True))
    if len(long_axes(tuple(of_table))) > 1 and (not fills or math.isnan(fill_value)):
        return site.sharded_as_expected(part)
    site.report(w, "lookup", inputs=others, outputs=[axis])
    y = part.replace(found=None).values()
    y = y if found is None else jnp.where(found, y, jnp.asarray(fill_value, y.dtype))
    sharding = site.result.sharding
    return y if spec_of(y) == tuple(sharding.spec) else jax.reshard(y, sharding)


def _gathered_along_several(
    site: Site, w: Tracked, indices: Any, numbers: lax.GatherDimensionNumbers, sizes: Shape
) -> Tracked | None:
    """Whole matrices, as for the beams of each text. The axes that are indexed become one."""
    cut = [axis for axis in range(w.ndim) if sizes[axis] == 1]
    whole = [axis for axis in range(w.ndim) if sizes[axis] == w.shape[axis] != 1]
    fills = site.eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    if len(whole) < 2 or len(cut) + len(whole) < w.ndim or not site.result.size:
        return None
    if split_leaves(w, indices) or (fills and not math.isnan(site.eqn.params["fill_value"])):
        return None
    count = math.prod(w.shape[axis] for axis in cut)
    places = jnp.arange(count, dtype=jnp.int32).reshape(
        [n // size for n, size in zip(w.shape, sizes, strict=True)]
    )
    mode = site.eqn.params["mode"]
    rows = lax.gather(places, indices, numbers, [1] * w.ndim, mode=mode, fill_value=-1)
    kept = iter(whole)
    axes = [
        [next(kept)] if n != own else []
        for n, own in zip(site.result.shape, rows.shape, strict=True)
    ]
    table = w.gathered().transpose_array([*cut, *whole])
    table = table.reshape_array((count, *(w.shape[own[0]] if own else 1 for own in axes)))
    found = rows >= 0 if fills else None
    return _gatherable(
        table.with_axes(axes, rows=jnp.maximum(rows, 0), found=found, is_altered=True)
    )


@unless_shards_are_cut()
def _sliced(w: Tracked, cuts: dict[int, slice]) -> Tracked:
    ranges = {axis: range(w.shape[axis])[cut] for axis, cut in cuts.items()}
    ranges = {axis: kept for axis, kept in ranges.items() if len(kept) != w.shape[axis]}
    match list(ranges.items()):
        case [(axis, kept)] if len(kept) == 1 and len(long_axes(w.shape)) > 2:
            shape = (*w.shape[:axis], 1, *w.shape[axis + 1 :])
            return reshaped(indexed(w, axis, kept[0]), shape)
    w = w.gathered()
    for axis in ranges:
        cut = operator.itemgetter((slice(None),) * axis + (cuts[axis],))
        w = w.cut(sliced(w.array, axis, cuts[axis]) if w.is_packed else cut(w.array), axis, cut)
    return w


def _as_part(site: Site, whole: Tracked, part: Tracked) -> Value:
    """One row of a table is a lookup. A larger part is still a weight."""
    width, axes = long_axes(part.shape), long_axes(whole.shape)
    if (len(width), len(axes)) != (1, 2):
        return part
    site.report(whole, "lookup", inputs=width, outputs=[a for a in axes if a not in width])
    return part.values()
