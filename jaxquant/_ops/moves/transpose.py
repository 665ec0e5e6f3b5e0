"""The order of a `QArray`'s axes: as it shows them, and as it stores them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxquant._ops.moves.leaves import groups_of, layout_like, moved_data, rebuilt
from jaxquant._types.checks import check_integer
from jaxquant._types.layout import order_of
from jaxquant._types.qarray import QArray, checked_shape


def check_axis(name: str, axis: Any, ndim: int) -> int:
    if not -ndim <= check_integer(name, axis) < ndim:
        raise ValueError(f"`{name}` holds {axis}, but the QArray has {ndim} axes.")
    return int(axis) % ndim


def transpose(q: QArray, axes: Sequence[Any]) -> QArray:
    checked = [check_axis("axes", axis, q.ndim) for axis in axes]
    if sorted(checked) != list(range(q.ndim)):
        raise ValueError(f"`axes` is {tuple(axes)}, which must name each of {q.ndim} axes once.")
    order = order_of([q._permutation[axis] for axis in checked])
    return dataclasses.replace(q, _layout=q._layout._replace(order=order))


def stored_as(q: QArray, axes: Sequence[int]) -> QArray:
    """The same array, with its leaves' axes in this order. Unless they are already, that copies."""
    moves = [q._permutation[axis] for axis in axes]
    if moves == sorted(moves):
        return q
    shape, groups = checked_shape(q), groups_of(q)
    layout = layout_like(
        q,
        tuple(shape[axis] for axis in moves),
        {moves.index(axis): block for axis, block in groups.items()},
        np.argsort(axes).tolist(),
    )
    data = moved_data(q, lambda codes: codes.transpose(moves), keeps_bytes=moves[-1] == q.ndim - 1)
    return rebuilt(
        q,
        data,
        lambda leaf: leaf.transpose(moves),
        layout,
        lambda scales: as_stored(stored_as(scales, moves)),
    )


def as_stored(q: QArray) -> QArray:
    """The transpose of `q` whose axes are those of its leaves."""
    return transpose(q, stored_axes(q))


def stored_axes(q: QArray) -> list[int]:
    """The array's axes, in the order in which they are stored."""
    return np.argsort(q._permutation).tolist()
