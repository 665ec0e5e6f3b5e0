"""Primitives that write floats into an array, as into a KV cache. The floats are quantized."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._interpret.interpreter import Site, rule
from jaxquant._interpret.passes import Pass
from jaxquant._interpret.tracked import Tracked, Value
from jaxquant._ops.moves.lost_tangent import losing_tangent
from jaxquant._ops.moves.transpose import as_stored
from jaxquant._ops.moves.update import check_cuttable, update_slice, written
from jaxquant._types.declined import DeclinedError
from jaxquant._types.qarray import QArray


@rule("dynamic_update_slice")
def _update_slice(site: Site, w: Value, update: Value, *starts: Any) -> Tracked:
    lengths = dict(enumerate(site.eqn.invars[1].aval.shape))
    return _updated(site, w, update, lengths, lambda q, x: update_slice(q, x, starts))


@rule("scatter")
def _scatter(
    site: Site,
    w: Value,
    indices: Any,
    update: Value,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    indices_are_sorted: bool,
    unique_indices: bool,
    mode: lax.GatherScatterMode,
    update_jaxpr: Any = None,
    update_consts: Any = (),
    out_sharding: Any = None,
) -> Tracked:
    if update_jaxpr is not None:
        raise DeclinedError("a function is applied to its values")

    def scatter(q: QArray, x: jax.Array) -> QArray:
        # By the stored axes, as XLA would copy a transposed array and not update it in place.
        numbers, order = _over_stored_axes(dimension_numbers, q._permutation, x.ndim)
        axes, x = _window_axes(numbers, q.ndim), x.transpose(order)
        for axis, stored in enumerate(q._permutation):
            if stored not in axes or x.shape[axes[stored]] != q.shape[axis]:
                check_cuttable(q, axis)

        def write(leaf: jax.Array, part: jax.Array) -> jax.Array:
            promises = {"indices_are_sorted": indices_are_sorted, "unique_indices": unique_indices}
            return lax.scatter(leaf, indices, part, numbers, mode=mode, **promises)

        return written(as_stored(q), x, axes, write, write).transpose(q._permutation)

    window = _window_axes(dimension_numbers, site.result.ndim)
    lengths = {axis: site.eqn.invars[2].aval.shape[own] for axis, own in window.items()}
    return site.sharded_as_expected(_updated(site, w, update, lengths, scatter))


def _window_axes(numbers: lax.ScatterDimensionNumbers, ndim: int) -> dict[int, int]:
    """Those of the operand's axes that the updates have too, and where."""
    dropped = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    kept = [axis for axis in range(ndim) if axis not in dropped]
    return dict(zip(kept, numbers.update_window_dims, strict=True))


def _over_stored_axes(
    numbers: lax.ScatterDimensionNumbers, stored: Sequence[int], update_ndim: int
) -> tuple[lax.ScatterDimensionNumbers, list[int]]:
    """The same scatter for an operand whose axes have moved, and the new order of the updates'."""
    window = _window_axes(numbers, len(stored))
    order = [axis for axis in range(update_ndim) if axis not in window.values()]
    return numbers._replace(
        update_window_dims=tuple(range(len(order), update_ndim)),
        inserted_window_dims=tuple(sorted(stored[a] for a in numbers.inserted_window_dims)),
        scatter_dims_to_operand_dims=tuple(stored[a] for a in numbers.scatter_dims_to_operand_dims),
        operand_batching_dims=tuple(stored[a] for a in numbers.operand_batching_dims),
    ), order + [window[axis] for axis in sorted(window, key=stored.__getitem__)]


def _updated(
    site: Site,
    w: Value,
    update: Value,
    lengths: dict[int, int],
    write: Callable[[QArray, jax.Array], QArray],
) -> Tracked:
    """`lengths` are those of what is written, along the axes that are not indexed."""
    if not (isinstance(w, Tracked) and w.is_packed):
        raise DeclinedError("it is written into a float array")
    if w.adapter:
        raise DeclinedError("it is written into, and has an adapter")
    if not site.handler.allows_writes:
        raise DeclinedError("it is written into while it is trained through")
    w = w.gathered()
    x = jnp.asarray(site.dequantized(update, "it is written into another QArray"))
    q = write(w.array, x)
    if site.phase.within is not Pass.VALUES:
        q = dataclasses.replace(q, scale=losing_tangent(q.scale, x))
    site.report(w, "update", outputs=[a for a, n in enumerate(w.shape) if lengths.get(a, 1) != n])
    return w.replace(array=q, is_altered=True)
