"""The axes of a product, and how a `QArray`'s stored axes form a matrix for it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._backends.plans.products import Weights
from jaxquant._backends.plans.stored import stored_operands
from jaxquant._types.checks import check_integer
from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray

Operand = jax.Array | QArray


class Axes(NamedTuple):
    """One operand's axes. Its batch and contracting axes pair up in order with the other's."""

    batch: tuple[int, ...]
    free: tuple[int, ...]
    contracting: tuple[int, ...]

    @property
    def other_way(self) -> "Axes":
        """For a product that sums the free axes instead, as a gradient does."""
        return Axes(self.batch, self.contracting, self.free)

    @property
    def sums_rows(self) -> bool:
        """Whether the contracting axes come before the free ones."""
        return self.contracting[:1] < self.free[:1]


def axes_from(batch: Sequence[int], contracting: Sequence[int], ndim: int) -> Axes:
    free = tuple(axis for axis in range(ndim) if axis not in (*batch, *contracting))
    return Axes(tuple(batch), free, tuple(contracting))


def check_dimension_numbers(numbers: Any, lhs: Shape, rhs: Shape) -> tuple[Axes, Axes]:
    try:
        (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = numbers
        sides = [[*lhs_batch], [*lhs_contracting]], [[*rhs_batch], [*rhs_contracting]]
    except (TypeError, ValueError):
        raise TypeError(
            f"`dimension_numbers` must be ((lhs_contracting, rhs_contracting), (lhs_batch, "
            f"rhs_batch)), but is {numbers!r}."
        ) from None
    checked = []
    for shape, side in zip((lhs, rhs), sides, strict=True):
        batch, contracting = (
            [check_integer("dimension_numbers", a) for a in axes] for axes in side
        )
        if len({*batch, *contracting} & set(range(len(shape)))) != len(batch) + len(contracting):
            raise ValueError(
                f"`dimension_numbers` is {numbers}, which must name distinct axes from 0 to "
                f"{len(shape) - 1} of the operand of shape {shape}."
            )
        checked.append(axes_from(batch, contracting, len(shape)))
    left, right = checked
    for role, a, b in (
        ("batch", left.batch, right.batch),
        ("contracting", left.contracting, right.contracting),
    ):
        if lengths(lhs, a) != lengths(rhs, b):
            raise ValueError(
                f"The {role} axes of operands of shapes {lhs} and {rhs} must have equal lengths, "
                f"but have {lengths(lhs, a)} and {lengths(rhs, b)}."
            )
    return left, right


def lengths(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in axes)


def as_rows(x: jax.Array, axes: Axes) -> jax.Array:
    """`x` as (*batch, *free, K)."""
    kept = lengths(x.shape, axes.batch + axes.free)
    contracting = math.prod(lengths(x.shape, axes.contracting))
    return x.transpose(*axes.batch, *axes.free, *axes.contracting).reshape(*kept, contracting)


class StoredOrder(NamedTuple):
    """Both operands' axes, reordered so that the weights' come in the order they are stored in."""

    x: Axes
    weights: Axes
    restore: tuple[int, ...]  # Transposes a product in this order back to the order asked for.


def in_stored_order(x: Axes, q: QArray, weights: Axes) -> StoredOrder:
    def order(axes: tuple[int, ...]) -> list[int]:
        return np.argsort([q._permutation[axis] for axis in axes]).tolist()

    batch, free, contracting = map(order, weights)
    x_end = len(batch) + len(x.free)
    product = [*batch, *range(len(batch), x_end), *(x_end + i for i in free)]
    return StoredOrder(
        Axes(lengths(x.batch, batch), x.free, lengths(x.contracting, contracting)),
        Axes(
            lengths(weights.batch, batch),
            lengths(weights.free, free),
            lengths(weights.contracting, contracting),
        ),
        tuple(np.argsort(product).tolist()),
    )


def contracting_as_stored(x: Axes, q: QArray, weights: Axes) -> tuple[Axes, Axes]:
    """K runs through several axes as the weights store them, and so do an input's blocks."""
    order = in_stored_order(x, q, weights)
    return x._replace(contracting=order.x.contracting), weights._replace(
        contracting=order.weights.contracting
    )


def as_matrices(q: QArray, axes: Axes) -> Weights | None:
    """How the codes form matrices where they lie, or None if they would have to be moved."""
    stored, data, _ = stored_operands(q)
    batch, free, contracting = (lengths(q._permutation, part) for part in axes)
    for sums_rows, rows, columns in (True, contracting, free), (False, free, contracting):
        inner = sum(axis > rows[0] for axis in batch) if rows else 0
        weights = Weights(stored, len(rows), inner, len(columns), sums_rows)
        in_place = weights.axes(q.ndim) == (batch, rows, columns) and not q._layout.byte_per_code
        if in_place and (len(columns) == 1 or (columns and not stored.ends_within_a_byte(data))):
            return weights
    return None
