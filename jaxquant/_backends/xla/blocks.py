"""A view in which every block has an axis of its own, so that parameters simply broadcast."""

import math
from typing import overload

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._types.declined import DeclinedError
from jaxquant._types.groups import Extents, Shape, align_extents, group_shape


def check_whole_shards(array: jax.Array, axis: int, count: int, units: str) -> None:
    """Refuses an explicit sharding that does not share out the `count` units along an axis."""
    sharding = jax.typeof(array).sharding
    shards = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec[axis]))
    if count % shards:
        raise DeclinedError(
            f"An axis that is sharded {shards} ways holds {count} {units}. A shard must hold "
            f"whole blocks and whole bytes, so shard another axis."
        )


class Blocks:
    def __init__(self, shape: Shape, extents: Extents) -> None:
        self._shape = shape
        self._groups = group_shape(shape, extents)
        extents = align_extents(extents, len(shape))
        # The block size along each axis that has several blocks of several values.
        self._sizes = [
            extent if extent not in (None, 1) and count != 1 else None
            for extent, count in zip(extents, self._groups, strict=True)
        ]

    @overload
    def split(self, array: jax.Array, fill: float = 0) -> jax.Array: ...
    @overload
    def split(self, array: jax.Array | None, fill: float = 0) -> jax.Array | None: ...
    def split(self, array: jax.Array | None, fill: float = 0) -> jax.Array | None:
        """Views an array that has, along each axis, an entry a value, an entry a group, or one."""
        if array is None or not any(self._sizes):
            return array
        # One axis at a time, which is as much as explicit sharding can follow.
        for axis, size in reversed(list(enumerate(self._sizes))):
            if size is None:
                continue
            length, count = array.shape[axis], self._groups[axis]
            parts = (length, 1) if length in (1, count) else (count, size)
            if missing := parts[0] * parts[1] - length:
                padding = [(0, missing * (i == axis)) for i in range(array.ndim)]
                array = jnp.pad(array, padding, constant_values=fill)
            check_whole_shards(array, axis, parts[0], f"blocks of {size}")
            array = array.reshape(*array.shape[:axis], *parts, *array.shape[axis + 1 :])
        return array

    def join(self, view: jax.Array) -> jax.Array:
        """Undoes `split` for an array with an entry for each value."""
        for axis, size in enumerate(self._sizes):
            if size is not None:
                view = lax.collapse(view, axis, axis + 2)
        return view if view.shape == self._shape else view[tuple(map(slice, self._shape))]

    @property
    def inner_axes(self) -> tuple[int, ...]:
        """The axes of the view that run within a group."""
        inner: list[bool] = []
        for count, size in zip(self._groups, self._sizes, strict=True):
            inner += [False, True] if size else [count == 1]
        return tuple(axis for axis, is_inner in enumerate(inner) if is_inner)

    def per_group(self, reduced: jax.Array) -> jax.Array:
        """Gives the groups' shape to a view that was reduced over `inner_axes`."""
        return reduced.reshape(self._groups)
