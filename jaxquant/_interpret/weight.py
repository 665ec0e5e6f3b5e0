"""What stands for a float array while a jaxpr is evaluated: a `QArray`, and where it came from."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant._arguments.arrays import as_plain_qarray
from jaxquant._ops.convert.decode import with_plain_scales
from jaxquant._ops.moves.index import take
from jaxquant._ops.moves.leaves import spread
from jaxquant._ops.moves.low_rank import LowRank, with_low_rank
from jaxquant._ops.moves.partition_specs import partition_specs
from jaxquant._ops.moves.reshape import reshape
from jaxquant._types.adapted import Adapted
from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray


class Leaf(NamedTuple):
    """A `QArray` among the arguments."""

    position: int
    path: str
    shape: Shape
    bits: float  # For each value, parameters included.


class Origin(NamedTuple):
    leaf: Leaf
    # For each axis of the weight, those of the leaf that it is made of.
    axes: tuple[tuple[int, ...], ...]

    def behind(self, axes: Iterable[int]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(source for axis in axes for source in self.axes[axis]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """With `rows`, it is a choice from a table, which a product can read where it lies.

    `rows` then has the weight's rank, and `array` has the table's axis before that. Along each
    axis, one of the two has length 1:

        weight (tokens, in, out)     rows (tokens, 1, 1)     array (experts, 1, in, out)
    """

    array: QArray
    # Several, once arrays are concatenated.
    origins: tuple[Origin, ...] = dataclasses.field(metadata={"static": True})
    rows: jax.Array | None = None
    # Shaped like `rows`. The values of a row that is not found are NaN.
    found: jax.Array | None = None
    # Added to `array`, whose axes it has.
    adapter: LowRank | None = None
    # Whether it was cut, joined or written into, so that its shape cannot show that it is the leaf.
    is_altered: bool = dataclasses.field(default=False, metadata={"static": True})

    @staticmethod
    def of(given: QArray | Adapted, position: int, path: str) -> "Weight":
        if isinstance(given, Adapted):
            base = Weight.of(given.thawed_base(), position, path)
            return dataclasses.replace(base, adapter=LowRank.of(given))
        q = as_plain_qarray(given)
        leaf = Leaf(position, path, q.shape, 8 * q.nbytes / max(q.size, 1))
        return Weight(q, (Origin(leaf, tuple((axis,) for axis in range(q.ndim))),))

    @property
    def shape(self) -> Shape:
        if self.rows is None:
            return self.array.shape
        return jnp.broadcast_shapes(self.rows.shape, self.array.shape[1:])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def row_axes(self) -> list[int]:
        return [] if self.rows is None else long_axes(self.rows.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it is a `QArray` with the shape and the axes of the argument it came from."""
        return not self.adapter and self._lies_as_leaf

    @property
    def is_unchanged(self) -> bool:
        """Whether it has the values of the argument it came from."""
        return not self.is_altered and self._lies_as_leaf

    @property
    def _lies_as_leaf(self) -> bool:
        (leaf, axes), *others = self.origins
        in_place = all(axes[axis] == (axis,) for axis in long_axes(self.shape))
        return not others and self.shape == leaf.shape and in_place

    def with_axes(self, axes: Sequence[Iterable[int]], **fields: Any) -> "Weight":
        """After a move, whose result has these old `axes` in each of its own."""
        origins = tuple(o._replace(axes=tuple(map(o.behind, axes))) for o in self.origins)
        return dataclasses.replace(self, origins=origins, **fields)

    def moved(self, move: Callable[[Any], Any]) -> dict[str, Any]:
        """The fields that a transpose or a reshape of the array changes."""
        return {"array": move(self.array), "adapter": self.adapter and move(self.adapter)}

    def cut(self, array: QArray, axis: int, cut: Callable[[jax.Array], jax.Array]) -> "Weight":
        """With an `array` that has changed along one axis, as floats would under `cut`."""
        adapter = self.adapter and self.adapter.along(axis, cut)
        return dataclasses.replace(self, array=array, adapter=adapter, is_altered=True)

    @property
    def own_adapter(self) -> LowRank | None:
        """With the weight's own axes."""
        if self.adapter is None or self.rows is None:
            return self.adapter
        return self.adapter.picked(self.rows)

    def table_without(self, axes: Sequence[int]) -> QArray:
        """The table, without these axes of the weight, along which it has length 1."""
        count, *shape = self.array.shape
        return reshape(self.array, (count, *(n for a, n in enumerate(shape) if a not in axes)))

    def in_array(self, axes: Sequence[int]) -> tuple[int, ...]:
        """These axes of the weight, as those of `array`."""
        return tuple(axis + (self.rows is not None) for axis in axes)

    def of_picked(self, parameter: jax.Array) -> jax.Array:
        """Cut to one layer of a stack. Experts that run together keep all their entries."""
        if self.rows is None or self.rows.size > 1:
            return parameter
        table_axis = self.array._permutation[0]
        return lax.dynamic_index_in_dim(parameter, self.rows.reshape(()), table_axis)

    def gathered(self) -> "Weight":
        """With its rows copied out of the table."""
        if self.rows is None:
            return self
        axes = self.row_axes
        others = [axis for axis in range(self.ndim) if axis not in axes]
        with self._own_mesh():
            q = take(self.table_without(axes), self.rows.squeeze(others), 0)
            q = q.transpose(np.argsort([*axes, *others]).tolist())
            if self.found is not None:
                q = _nan_unless(self.found, q)
            adapter = self.own_adapter
        return dataclasses.replace(self, array=q, rows=None, found=None, adapter=adapter)

    def shardings(self, whole: jax.NamedSharding) -> "Weight":
        """With a sharding in place of each leaf. It must have no `rows`."""
        adapter = self.adapter and self.adapter.shardings(whole)
        return dataclasses.replace(self, array=partition_specs(self.array, whole), adapter=adapter)

    def placed(self, place: Callable[[Any, Any], Any], sharding: Any) -> "Weight":
        """After `place(weight, shardings)`."""
        w = self.gathered()
        return place(w, w.shardings(sharding))

    def values(self) -> jax.Array:
        w = dataclasses.replace(self, found=None).gathered()
        with self._own_mesh():
            values = with_low_rank(w.array, w.adapter, w.dtype)
            return values if self.found is None else jnp.where(self.found, values, jnp.nan)

    def _own_mesh(self) -> AbstractContextManager[Any]:
        """The axes of the mesh in force may have changed their kind since the weight was placed."""
        mesh = jax.typeof(self.array.data).sharding.mesh
        return nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh)


Value = jax.Array | Weight


def is_weight(value: object) -> bool:
    return isinstance(value, Weight)


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length != 1]


def _nan_unless(found: jax.Array, q: QArray) -> QArray:
    for axis in long_axes(found.shape):
        q = spread(q, q._permutation[axis])
    q = with_plain_scales(q)
    stored = found.transpose(np.argsort(q._permutation))
    return dataclasses.replace(q, scale=jnp.where(stored, q.scale, jnp.full_like(q.scale, jnp.nan)))
