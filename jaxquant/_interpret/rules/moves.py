"""Primitives that keep all the values, and change only their order or their type."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from jaxquant._interpret.interpreter import Site, rule
from jaxquant._interpret.weight import Value, Weight, is_weight
from jaxquant._ops.moves import reshape as reshapes
from jaxquant._ops.moves.concatenate import concatenate
from jaxquant._ops.moves.index import take
from jaxquant._ops.moves.low_rank import joined_low_rank
from jaxquant._types.declined import DeclinedError
from jaxquant._types.groups import Shape
from jaxquant._types.names import FLOAT_NAMES
from jaxquant._types.with_activations import QArrayWithActivations, without_activations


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


def transposed(w: Weight, axes: Sequence[int]) -> Weight:
    rows, found = jax.tree.map(lambda leaf: leaf.transpose(axes), (w.rows, w.found))
    order = axes if w.rows is None else [0, *(axis + 1 for axis in axes)]
    moved = w.moved(lambda array: array.transpose(list(order)))
    return w.with_axes([[axis] for axis in axes], rows=rows, found=found, **moved)


@unless_shards_are_cut()
def reshaped(w: Weight, shape: Shape) -> Weight:
    if not w.size:
        raise DeclinedError("it is empty")
    runs = reshapes.runs_of(w.shape, shape)
    axes = [run.old if shape[axis] != 1 else [] for run in runs for axis in run.new]
    if w.rows is not None:
        picked = set(w.row_axes)
        of_rows = [n if picked.intersection(old) else 1 for n, old in zip(shape, axes, strict=True)]
        table = (w.array.shape[0], *(n // rows for n, rows in zip(shape, of_rows, strict=True)))
        if math.prod(of_rows) == w.rows.size and reshapes.reshapes_in_place(w.array, table):
            rows, found = jax.tree.map(lambda leaf: leaf.reshape(of_rows), (w.rows, w.found))
            return w.with_axes(axes, rows=rows, found=found, **w.moved(lambda a: a.reshape(table)))
    w = w.gathered()
    return w.with_axes(axes, **w.moved(lambda array: array.reshape(shape)))


def taken(w: Weight, indices: np.ndarray, axis: int) -> Weight:
    w = w.gathered()
    return w.cut(take(w.array, indices, axis), axis, lambda x: x.take(indices, axis))


def joined(weights: Sequence[Value], axis: int) -> Weight:
    parts = [w.gathered() for w in weights if isinstance(w, Weight)]
    if len(parts) < len(weights):
        raise DeclinedError("it is joined with a float array")
    origins = tuple(dict.fromkeys(origin for part in parts for origin in part.origins))
    adapter = joined_low_rank([w.adapter for w in parts], [w.shape for w in parts], axis)
    array = concatenate([part.array for part in parts], axis)
    return Weight(array, origins, adapter=adapter, is_altered=True)


@rule("transpose")
def _transpose(site: Site, w: Weight, *, permutation: Shape) -> Weight:
    return transposed(w, permutation)


@rule("reshape", "squeeze")
def _reshape(
    site: Site, w: Weight, *, new_sizes: Any = None, dimensions: Any = None, sharding: Any = None
) -> Weight:
    if new_sizes is not None and dimensions is not None:
        w = transposed(w, dimensions)
    return site.sharded_as_expected(reshaped(w, site.result.shape))


@rule("broadcast_in_dim")
def _broadcast(
    site: Site, w: Weight, *, shape: Shape, broadcast_dimensions: Shape, sharding: Any = None
) -> Weight:
    lengths = dict(zip(broadcast_dimensions, w.shape, strict=True))
    w = transposed(w, np.argsort(broadcast_dimensions).tolist())
    w = reshaped(w, tuple(lengths.get(axis, 1) for axis in range(len(shape))))
    for axis, length in enumerate(shape):
        if w.shape[axis] != length:
            w = taken(w, np.zeros(length, np.int32), axis)
    return site.sharded_as_expected(w)


@rule("rev")
def _reverse(site: Site, w: Weight, *, dimensions: Shape) -> Weight:
    if isinstance(w.array, QArrayWithActivations) and w.array.input_low is not None:
        # The derivative of a convolution flips its filters, and has inputs of quite another range.
        w = dataclasses.replace(w, array=without_activations(w.array))
    for axis in dimensions:
        w = taken(w, np.arange(w.shape[axis])[::-1], axis)
    return site.sharded_as_expected(w)


@rule("concatenate")
def _concatenate(site: Site, *weights: Value, dimension: int) -> Weight:
    return joined(weights, dimension)


@rule("stack")
def _stack(site: Site, *weights: Any, axis: int) -> Weight:
    shape = (*weights[0].shape[:axis], 1, *weights[0].shape[axis:])
    return joined([reshaped(w, shape) if is_weight(w) else w for w in weights], axis)


@rule("convert_element_type")
def _cast(
    site: Site, w: Weight, *, new_dtype: Any, weak_type: bool, sharding: Any = None
) -> Weight:
    if np.dtype(new_dtype).name not in FLOAT_NAMES:
        raise DeclinedError(f"it is cast to {new_dtype}")
    return site.sharded_as_expected(dataclasses.replace(w, array=w.array.astype(new_dtype)))


@rule("copy", "name", "pvary", "stop_gradient")
def _identity(site: Site, w: Weight, **_: Any) -> Weight:
    return jax.tree.map(lambda leaf: site.bind(leaf)[0], w)


@rule("optimization_barrier")
def _barrier(site: Site, *values: Value) -> Sequence[Value]:
    return jax.lax.optimization_barrier(values)
