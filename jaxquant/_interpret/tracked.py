"""What stands for a weight while a jaxpr is evaluated."""

from __future__ import annotations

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
from jaxquant._arguments.shardings import sharding_for, spec_of
from jaxquant._interpret.labels import Labels
from jaxquant._ops.convert.decode import with_plain_scales
from jaxquant._ops.moves.index import take
from jaxquant._ops.moves.leaves import spread
from jaxquant._ops.moves.low_rank import LowRank, floats_of, with_low_rank
from jaxquant._ops.moves.partition_specs import partition_specs
from jaxquant._types.adapter import Adapted
from jaxquant._types.fake_quantized import FakeQuantized
from jaxquant._types.groups import Shape
from jaxquant._types.partly_quantized import PartlyQuantized
from jaxquant._types.qarray import QArray

_STATIC = {"static": True}


class Leaf(NamedTuple):
    """An array among the arguments."""

    position: int
    path: str
    shape: Shape
    bits: float  # For each value, scales included.

    @staticmethod
    def of(array: Any, position: int, path: str) -> Leaf:
        is_packed = isinstance(array, QArray | PartlyQuantized)
        each = array.nbytes / max(array.size, 1) if is_packed else array.dtype.itemsize
        return Leaf(position, path, array.shape, 8.0 * each)


class Origin(NamedTuple):
    leaf: Leaf
    # For each axis of the value, those of the leaf that it is made of. None if they are not known.
    axes: Any = None

    def behind(self, axes: Iterable[int]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(source for axis in axes for source in self.axes[axis]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tracked:
    """An array, packed or not, with the arguments that it comes from.

    If it knows its axes, the rules move it. If not, it only passes through calls and loops, and
    the handler decides what any other primitive makes of it.

    With `rows`, it is a lazy gather from a table, which a product can read where it lies. `rows`
    then has the value's rank, and `array` has the table's axis before that. Along each axis, one of
    the two has length 1:

        value (tokens, in, out)     rows (tokens, 1, 1)     array (experts, 1, in, out)
    """

    array: Any  # A `QArray`, or floats.
    # Several once arrays are concatenated, and none for what holds no matrix, such as a gain.
    origins: tuple[Origin, ...] = dataclasses.field(default=(), metadata=_STATIC)
    # These two have the axes of `array`.
    adapter: LowRank | None = None
    labels: Labels | None = None
    rows: jax.Array | None = None
    # Shaped like `rows`. The values of a row that is not found are NaN.
    found: jax.Array | None = None
    # Whether it was cut, joined or written into, so that its shape cannot show that it is the leaf.
    is_altered: bool = dataclasses.field(default=False, metadata=_STATIC)
    # Whether a broadcast or a gather has made more of it, as of learned queries for a batch.
    is_repeated: bool = dataclasses.field(default=False, metadata=_STATIC)
    # For floats in training, how their input is quantized. A static range is among the labels.
    activations: Any = dataclasses.field(default=None, metadata=_STATIC)

    @staticmethod
    def of(array: Any, position: int, path: str, labels: Labels | None = None) -> Tracked:
        """An argument, with its axes."""
        adapter: LowRank | None = None
        activations = whole = None
        if isinstance(array, FakeQuantized):
            shape = [n if axis in array.input_axes else 1 for axis, n in enumerate(array.shape)]
            if array.low is not None:
                labels = Labels(
                    jnp.zeros_like(array.low), jnp.zeros(shape, jnp.int32), array.low, array.high
                )
            array, activations = array.values, array.activations
        if isinstance(array, PartlyQuantized):
            whole, array, adapter = array, array.base, floats_of(array)
        if isinstance(array, Adapted):
            array, adapter = array.thawed_base(), LowRank.of(array)
        array = as_plain_qarray(array) if isinstance(array, QArray) else array
        origin = Origin(
            Leaf.of(whole or array, position, path), tuple((a,) for a in range(array.ndim))
        )
        return Tracked(array, (origin,), adapter, labels, activations=activations)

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
    def is_packed(self) -> bool:
        return isinstance(self.array, QArray)

    @property
    def row_axes(self) -> list[int]:
        return [] if self.rows is None else long_axes(self.rows.shape)

    @property
    def is_whole(self) -> bool:
        """Whether `array` alone holds it, with the shape and the axes of its argument."""
        return not self.adapter and self._lies_as_leaf

    @property
    def is_unchanged(self) -> bool:
        """Whether it has the values of its argument."""
        return not self.is_altered and self._lies_as_leaf

    @property
    def _lies_as_leaf(self) -> bool:
        if len(self.origins) != 1 or not has_axes(self):
            return False
        leaf, axes = self.origins[0]
        # A gather that reorders it, as for beams, leaves an axis without an origin.
        in_place = (axes[a] in ((a,), ()) for a in long_axes(self.shape))
        return self.shape == leaf.shape and all(in_place)

    def replace(self, **fields: Any) -> Tracked:
        return dataclasses.replace(self, **fields)

    def with_axes(self, axes: Sequence[Iterable[int]], **fields: Any) -> Tracked:
        """After a move, whose result has these old `axes` in each of its own."""
        origins = tuple(o._replace(axes=tuple(map(o.behind, axes))) for o in self.origins)
        return self.replace(origins=origins, **fields)

    def transpose_array(self, axes: Sequence[int]) -> Tracked:
        """Moves `array` and what has its axes. The caller sees to `origins` and `rows`."""
        return self.replace(
            array=self.array.transpose(list(axes)),
            adapter=self.adapter and self.adapter.transpose(list(axes)),
            labels=self.labels and self.labels.transposed(axes),
        )

    def reshape_array(self, shape: Shape) -> Tracked:
        """Like `transpose_array`."""
        return self.replace(
            array=self.array.reshape(shape),
            adapter=self.adapter and self.adapter.reshape(shape),
            labels=self.labels and self.labels.reshaped(self.array.shape, shape),
        )

    def cut(self, array: Any, axis: int, cut: Callable[[jax.Array], jax.Array]) -> Tracked:
        """With an `array` that has changed along one axis, as floats would under `cut`."""
        adapter, labels = (x and x.along(axis, cut) for x in (self.adapter, self.labels))
        return self.replace(array=array, adapter=adapter, labels=labels, is_altered=True)

    @property
    def own_adapter(self) -> LowRank | None:
        """With the value's axes, and not the table's."""
        return (
            self.adapter.gathered(self.rows)
            if self.adapter and self.rows is not None
            else self.adapter
        )

    def table_without(self, axes: Sequence[int]) -> Any:
        """The table, without these axes of the value, along which it has length 1."""
        count, *shape = self.array.shape
        return self.array.reshape((count, *(n for a, n in enumerate(shape) if a not in axes)))

    def in_array(self, axes: Sequence[int]) -> tuple[int, ...]:
        """These axes of the value, as those of `array`."""
        return tuple(axis + (self.rows is not None) for axis in axes)

    def for_layer(self, x: jax.Array, table_axis: int) -> jax.Array:
        """Cuts `x` to this layer of a stack. Experts that run together keep all their entries."""
        if self.rows is None or self.rows.size > 1:
            return x
        return lax.dynamic_index_in_dim(x, self.rows.reshape(()), table_axis)

    def gathered(self) -> Tracked:
        """With its rows copied out of the table."""
        if self.rows is None:
            return self
        axes = self.row_axes
        others = [axis for axis in range(self.ndim) if axis not in axes]
        with self._own_mesh():
            array = take_rows(self.table_without(axes), self.rows.squeeze(others), 0)
            array = array.transpose(np.argsort([*axes, *others]).tolist())
            if self.found is not None:
                array = _nan_unless(self.found, array)
            adapter, labels = self.own_adapter, self.labels and self.labels.gathered(self.rows)
        return self.replace(array=array, adapter=adapter, labels=labels, rows=None, found=None)

    def shardings(self, whole: jax.NamedSharding) -> Tracked:
        """With a sharding in place of each leaf. It must have no `rows`. Labels are replicated."""
        return self.replace(
            array=partition_specs(self.array, whole) if self.is_packed else whole,
            adapter=self.adapter and self.adapter.shardings(whole),
            labels=jax.tree.map(lambda _: whole.update(spec=jax.P()), self.labels),
        )

    def placed(self, place: Callable[[Any, Any], Any], sharding: Any) -> Tracked:
        """After `place(self, shardings)`."""
        w = self.gathered()
        return place(w, w.shardings(sharding))

    def values(self) -> jax.Array:
        if not (self.is_packed or self.adapter):
            return self.gathered().array
        w = self.replace(found=None).gathered()
        with self._own_mesh():
            values = with_low_rank(w.array, w.adapter, w.dtype)
            return values if self.found is None else _nan_unless(self.found, values)

    def _own_mesh(self) -> AbstractContextManager[Any]:
        """The axes of the mesh in force may have changed their kind since the array was placed."""
        mesh = jax.typeof(jax.tree.leaves(self.array)[0]).sharding.mesh
        return nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh)


Value = jax.Array | Tracked


def has_origin(value: Any) -> bool:
    return isinstance(value, Tracked) and bool(value.origins)


def has_axes(value: Any) -> bool:
    return has_origin(value) and value.origins[0].axes is not None


def is_data(value: Any) -> bool:
    """Whether it is neither a scalar nor made by arithmetic on tracked values alone."""
    return has_axes(value) if isinstance(value, Tracked) else jnp.size(value) != 1


def values_of(value: Any) -> Any:
    return value.values() if isinstance(value, Tracked) else value


def gathered(value: Any) -> Any:
    return value.gathered() if isinstance(value, Tracked) else value


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length != 1]


def take_rows(array: Any, rows: Any, axis: int) -> Any:
    """`take`, for a `QArray` or for floats that may be sharded explicitly."""
    if isinstance(array, QArray):
        return take(array, rows, axis)
    spec = [None if names in spec_of(rows) else names for names in spec_of(array)]
    spec[axis : axis + 1] = spec_of(rows)
    part = array.at[(slice(None),) * axis + (rows,)]
    return part.get(mode="clip", out_sharding=sharding_for(spec, array, rows))


def _nan_unless(found: jax.Array, q: Any) -> Any:
    if not isinstance(q, QArray):
        return jnp.where(found, q, jnp.nan)
    for axis in long_axes(found.shape):
        q = spread(q, q._permutation[axis])
    q = with_plain_scales(q)
    stored = found.transpose(np.argsort(q._permutation))
    return dataclasses.replace(q, scale=jnp.where(stored, q.scale, jnp.full_like(q.scale, jnp.nan)))
