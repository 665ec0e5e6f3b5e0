"""Primitives that write floats into an array, as into a KV cache. The floats are quantized."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._interpret.interpreter import Site, rule
from jaxquant._interpret.weight import Value, Weight
from jaxquant._types.qarray import QArray
from jaxquant._views.update import check_cuttable, update_slice, written


@rule("dynamic_update_slice")
def _update_slice(site: Site, w: Value, update: Value, *starts: Any) -> Weight:
    return _updated(site, w, update, lambda q, x: update_slice(q, x, starts))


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
) -> Weight:
    numbers = dimension_numbers
    dropped = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    kept = [axis for axis in range(w.ndim) if axis not in dropped]
    axes = dict(zip(kept, numbers.update_window_dims, strict=True))

    def write(leaf: jax.Array, part: jax.Array) -> jax.Array:
        promises = {"indices_are_sorted": indices_are_sorted, "unique_indices": unique_indices}
        return lax.scatter(leaf, indices, part, numbers, mode=mode, **promises)

    def scatter(q: QArray, x: jax.Array) -> QArray:
        for axis in range(q.ndim):
            if axis not in axes or x.shape[axes[axis]] != q.shape[axis]:
                check_cuttable(q, axis)
        return written(q, x, axes, write, write)

    return _updated(site, w, update, scatter)


def _updated(
    site: Site, w: Value, update: Value, write: Callable[[QArray, jax.Array], QArray]
) -> Weight:
    if not isinstance(w, Weight):
        raise ValueError("it is written into a float array")
    w = w.gathered()
    x = jnp.asarray(site.dequantized(update, "it is written into another QArray"))
    result = dataclasses.replace(w, array=write(w.array, x), lookup=None)
    site.report(w, "update")
    return result
