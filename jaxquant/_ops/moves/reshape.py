"""`q.reshape`: codes and groups under another shape."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._ops.moves.leaves import (
    group_sizes,
    groups_of,
    layout_like,
    moved_data,
    rebuilt,
    repeated,
)
from jaxquant._ops.moves.transpose import stored_as
from jaxquant._types.checks import check_integer
from jaxquant._types.declined import DeclinedError
from jaxquant._types.formats import data_shape, is_packed
from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray, checked_shape, untransformed, with_rotation, with_sources


class Run(NamedTuple):
    """Neighbouring axes that hold the same elements before and after a reshape."""

    old: list[int]  # Without those of length 1.
    new: list[int]


def runs_of(old: Shape, new: Shape) -> list[Run]:
    """The shortest runs. A new axis of length 1 joins the run that follows it, or else the last."""
    runs, remaining = [Run([], [])], [axis for axis, length in enumerate(old) if length != 1]
    taken = made = 1
    for axis, length in enumerate(new):
        if runs[-1].old and taken == made and remaining:
            runs.append(Run([], []))
        runs[-1].new.append(axis)
        made *= length
        while taken < made:
            runs[-1].old.append(remaining.pop(0))
            taken *= old[runs[-1].old[-1]]
    return runs


def check_shape(shape: Sequence[Any], old: Shape) -> Shape:
    new = [check_integer("shape", length, minimum=-1) for length in shape]
    size, known = math.prod(old), math.prod(length for length in new if length != -1)
    if new.count(-1) == 1 and known:
        new[new.index(-1)] = size // known
    if -1 in new or math.prod(new) != size:
        raise ValueError(f"A QArray of shape {old} cannot take the shape {tuple(shape)}.")
    return tuple(new)


def reshape(q: QArray, shape: Shape) -> QArray:
    if shape == q.shape:
        return q
    if q._input.transform and (lengths := _per_column_shape(q, shape)):
        moved, leaf = reshape(untransformed(q), shape), q._input.per_column.reshape(lengths)
        if q._input.permuted:
            return with_sources(moved, leaf)
        return with_rotation(moved, leaf, q._input.rotation_block)
    if 0 in shape:
        layout = layout_like(q, shape, {}, range(len(shape)))
        data = jnp.zeros(data_shape(layout.format, shape), q.data.dtype)
        return rebuilt(q, data, lambda leaf: jnp.ones((1,) * len(shape), leaf.dtype), layout)
    runs = runs_of(q.shape, shape)
    if not _lie_together(q, runs):
        q = stored_as(q, range(q.ndim))
    runs = _as_stored(q, runs, shape)
    new_axes = [axis for run in runs for axis in run.new]
    old, new = checked_shape(q), tuple(shape[axis] for axis in new_axes)
    runs = [Run(run.old, [new_axes.index(axis) for axis in run.new]) for run in runs]

    sizes, blocks = group_sizes(q), groups_of(q)
    grids = [_regroup(run, old, new, sizes, blocks) for run in runs]
    if None in grids:
        raise _cuts_groups(q, shape)
    groups = {axis: block for grid in grids if grid for axis, block in grid.items()}
    layout = layout_like(q, new, groups, np.argsort(new_axes).tolist())

    def move_parameter(leaf: jax.Array) -> jax.Array:
        counts = [1] * len(new)
        for run in runs:
            if any(leaf.shape[axis] != 1 for axis in run.old):
                *outer, last = (axis for axis in run.old if axis <= _last_varying(run, old, sizes))
                for axis in outer:
                    leaf = repeated(leaf, axis, sizes[axis], old[axis])
                leaf = repeated(leaf, last, 1, -(-old[last] // sizes[last]))
                for axis in groups.keys() & run.new:
                    counts[axis] = -(-new[axis] // groups[axis])
        return leaf.reshape(counts)

    def move_quantized(scales: QArray) -> QArray:
        moved = jax.eval_shape(move_parameter, jax.ShapeDtypeStruct(scales.shape, scales.dtype))
        if moved.size != scales.size:
            raise DeclinedError("its scales would be repeated")
        return stored_as(reshape(scales, moved.shape), range(len(new)))

    if _keeps_bytes(q, new):
        data = moved_data(q, lambda data: data.reshape(*new[:-1], -1), keeps_bytes=True)
    else:
        data = moved_data(q, lambda codes: codes.reshape(new), keeps_bytes=False)
    moved = rebuilt(q, data, move_parameter, layout, move_quantized)
    if moved.scale.size == q.size > q.scale.size:
        # A scale for each value would take more memory than the floats do.
        raise _cuts_groups(q, shape)
    return moved


def _per_column_shape(q: QArray, shape: Shape) -> list[int] | None:
    """The new shape of a transform's leaf, if the transform survives and no entry is repeated.

    The columns must still be stored last: all of them if permuted, and whole blocks if rotated.
    """
    if 0 in shape or not _lie_together(q, runs := runs_of(q.shape, shape)):
        return None
    spec, lengths = q._input, []
    for old, new in _as_stored(q, runs, shape):
        varies = {spec.per_column.shape[axis] != 1 for axis in old}
        if len(varies) > 1:
            return None
        lengths += [shape[axis] if True in varies else 1 for axis in new]
    columns = lengths[-1] if lengths else 1
    survives = (
        columns == spec.sources.shape[-1] if spec.permuted else not columns % spec.rotation_block
    )
    return lengths if columns > 1 and survives else None


def _cuts_groups(q: QArray, shape: Shape) -> DeclinedError:
    return DeclinedError(
        f"Reshaping {q} to {shape} would cut its groups. Each must lie along one axis, or "
        f"cover whole axes. Quantize it after the reshape, or choose another block size."
    )


def reshapes_in_place(q: QArray, shape: Shape) -> bool:
    """Whether `reshape` leaves the codes where they lie."""
    if shape == q.shape or 0 in shape:
        return True
    runs = runs_of(q.shape, shape)
    new = tuple(shape[axis] for run in _as_stored(q, runs, shape) for axis in run.new)
    return _lie_together(q, runs) and (_keeps_bytes(q, new) or not is_packed(q._layout.format))


def _as_stored(q: QArray, runs: list[Run], shape: Shape) -> list[Run]:
    """The runs over `q`'s stored axes, in their order. Packed codes keep a long axis last."""
    packs = is_packed(q._layout.format)
    return sorted(
        Run(
            [q._permutation[axis] for axis in run.old],
            sorted(run.new, key=lambda axis: packs and shape[axis] != 1),
        )
        for run in runs
    )


def _keeps_bytes(q: QArray, new: Shape) -> bool:
    old, unit = checked_shape(q), q._layout.byte_unit(-1)
    return bool(old and new) and (old[-1] == new[-1] or old[-1] % unit == new[-1] % unit == 0)


def _lie_together(q: QArray, runs: list[Run]) -> bool:
    """Whether each run's axes are neighbours in storage too, and in the same order."""
    stored = sorted(q._permutation[axis] for run in runs for axis in run.old)
    places = ([stored.index(q._permutation[axis]) for axis in run.old] for run in runs)
    return all(np.all(np.diff(run) == 1) for run in places)


def _last_varying(run: Run, shape: Shape, sizes: Shape) -> int:
    return max((axis for axis in run.old if sizes[axis] < shape[axis]), default=-1)


def _regroup(
    run: Run, old: Shape, new: Shape, sizes: Shape, blocks: Mapping[int, int]
) -> dict[int, int] | None:
    """A run's groups along its new axes, as in `groups_of`. None if they do not stay whole."""
    if len(run.old) == 1 and (length := old[run.old[0]]) in (new[axis] for axis in run.new):
        block = blocks.get(run.old[0])
        return {axis: block for axis in run.new if new[axis] == length and block}
    if (last := _last_varying(run, old, sizes)) < 0:
        return {}
    if last != run.old[0] and old[last] % sizes[last]:
        return None
    # In the order of the elements, a group is this many neighbours.
    size = sizes[last] * math.prod(old[axis] for axis in run.old if axis > last)
    long_axes = [axis for axis in run.new if new[axis] != 1]
    while size > new[long_axes[-1]]:
        size, rest = divmod(size, new[long_axes.pop()])
        if rest:
            return None
    *outer, inner = long_axes
    return None if outer and new[inner] % size else {**dict.fromkeys(outer, 1), inner: size}
