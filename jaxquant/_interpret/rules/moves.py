"""Primitives that keep all the values, and change only their order or their type."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._interpret.interpreter import Site, rule
from jaxquant._interpret.labels import joined_labels
from jaxquant._interpret.tracked import Tracked, Value, has_axes, long_axes, take_rows
from jaxquant._ops.moves import reshape as reshapes
from jaxquant._ops.moves.concatenate import concatenate
from jaxquant._ops.moves.low_rank import joined_low_rank
from jaxquant._types.declined import DeclinedError
from jaxquant._types.groups import Shape
from jaxquant._types.names import FLOAT_NAMES
from jaxquant._types.qarray import without_activations


@contextmanager
def unless_shards_are_cut() -> Iterator[None]:
    """Explicit sharding may allow a move of the floats, and refuse that of the codes or scales."""
    try:
        yield
    except Exception as error:
        # JAX does not export this class.
        if type(error).__name__ != "ShardingTypeError":
            raise
        raise DeclinedError("the move would cut the shards of its codes or scales") from error


def transposed(w: Tracked, axes: Sequence[int]) -> Tracked:
    rows, found = jax.tree.map(lambda leaf: leaf.transpose(axes), (w.rows, w.found))
    order = axes if w.rows is None else [0, *(axis + 1 for axis in axes)]
    return w.transpose_array(order).with_axes([[axis] for axis in axes], rows=rows, found=found)


@unless_shards_are_cut()
def reshaped(w: Tracked, shape: Shape) -> Tracked:
    if not w.size:
        raise DeclinedError("it is empty")
    runs = reshapes.runs_of(w.shape, shape)
    axes = [run.old if shape[axis] != 1 else [] for run in runs for axis in run.new]
    if w.rows is not None:
        along = set(w.row_axes)
        of_rows = [n if along.intersection(old) else 1 for n, old in zip(shape, axes, strict=True)]
        table = (w.array.shape[0], *(n // rows for n, rows in zip(shape, of_rows, strict=True)))
        is_free = not w.is_packed or reshapes.reshapes_in_place(w.array, table)
        if math.prod(of_rows) == w.rows.size and is_free:
            rows, found = jax.tree.map(lambda leaf: leaf.reshape(of_rows), (w.rows, w.found))
            return w.reshape_array(table).with_axes(axes, rows=rows, found=found)
    return w.gathered().reshape_array(shape).with_axes(axes)


def taken(w: Tracked, indices: np.ndarray, axis: int) -> Tracked:
    w = w.gathered()
    return w.cut(take_rows(w.array, indices, axis), axis, lambda x: x.take(indices, axis))


def joined(weights: Sequence[Value], axis: int) -> Tracked:
    parts = [w.gathered() for w in weights if isinstance(w, Tracked)]
    if len(parts) < len(weights) or len({w.is_packed for w in parts}) > 1:
        raise DeclinedError("it is joined with a float array")
    if len({(w.activations, w.labels is None) for w in parts}) > 1 and any(
        w.activations for w in parts
    ):
        raise DeclinedError("it is joined with a weight whose input is quantized in another way")
    origins = tuple(dict.fromkeys(origin for part in parts for origin in part.origins))
    adapter = joined_low_rank([w.adapter for w in parts], [w.shape for w in parts], axis)
    array = (concatenate if parts[0].is_packed else jnp.concatenate)([w.array for w in parts], axis)
    own: Any = [w.labels for w in parts]
    labels = joined_labels(own, [w.shape[axis] for w in parts], axis) if all(own) else None
    return Tracked(
        array, origins, adapter, labels, is_altered=True, activations=parts[0].activations
    )


@rule("transpose")
def _transpose(site: Site, w: Tracked, *, permutation: Shape) -> Tracked:
    return transposed(w, permutation)


@rule("reshape", "squeeze")
def _reshape(
    site: Site, w: Tracked, *, new_sizes: Any = None, dimensions: Any = None, sharding: Any = None
) -> Tracked:
    if new_sizes is not None and dimensions is not None:
        w = transposed(w, dimensions)
    return site.sharded_as_expected(reshaped(w, site.result.shape))


@rule("broadcast_in_dim")
def _broadcast(
    site: Site, w: Tracked, *, shape: Shape, broadcast_dimensions: Shape, sharding: Any = None
) -> Tracked:
    lengths = dict(zip(broadcast_dimensions, w.shape, strict=True))
    w = transposed(w, np.argsort(broadcast_dimensions).tolist())
    w = reshaped(w, tuple(lengths.get(axis, 1) for axis in range(len(shape))))
    for axis, length in enumerate(shape):
        if w.shape[axis] != length:
            w = taken(w, np.zeros(length, np.int32), axis)
    return site.sharded_as_expected(w)


@rule("tile")
def _tile(site: Site, w: Tracked, *, reps: Shape) -> Tracked:
    for axis in long_axes(reps):
        w = taken(w, np.tile(np.arange(w.shape[axis]), reps[axis]), axis)
    return site.sharded_as_expected(w)


@rule("rev")
def _reverse(site: Site, w: Tracked, *, dimensions: Shape) -> Tracked:
    if w.is_packed and w.array._input.low is not None:
        # The derivative of a convolution flips its filters, and has inputs of quite another range.
        w = w.replace(array=without_activations(w.array))
    elif w.activations and w.labels:
        w = w.replace(activations=None)
    for axis in dimensions:
        w = taken(w, np.arange(w.shape[axis])[::-1], axis)
    return site.sharded_as_expected(w)


@rule("concatenate")
def _concatenate(site: Site, *weights: Value, dimension: int) -> Tracked:
    return joined(weights, dimension)


@rule("stack")
def _stack(site: Site, *weights: Any, axis: int) -> Tracked:
    shape = (*weights[0].shape[:axis], 1, *weights[0].shape[axis:])
    return joined([reshaped(w, shape) if has_axes(w) else w for w in weights], axis)


@rule("convert_element_type")
def _cast(
    site: Site, w: Tracked, *, new_dtype: Any, weak_type: bool, sharding: Any = None
) -> Tracked:
    if np.dtype(new_dtype).name not in FLOAT_NAMES:
        raise DeclinedError(f"it is cast to {new_dtype}")
    return site.sharded_as_expected(w.replace(array=w.array.astype(new_dtype)))


@rule("copy", "name", "pvary", "stop_gradient")
def _identity(site: Site, w: Tracked, **_: Any) -> Tracked:
    return jax.tree.map(lambda leaf: site.bind(leaf)[0], w)


@rule("optimization_barrier")
def _barrier(site: Site, *values: Value) -> Sequence[Value]:
    return jax.lax.optimization_barrier(values)
