"""`concatenate`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._arguments.arrays import as_plain_qarray
from jaxquant._ops.convert.decode import plain
from jaxquant._ops.moves.leaves import groups_of, layout_like, map_parameters, packed, unpacked
from jaxquant._ops.moves.transpose import check_axis, stored_as, stored_axes
from jaxquant._types.declined import DeclinedError
from jaxquant._types.qarray import QArray, check_untransformed, checked_shape


def concatenate(arrays: Sequence[QArray], axis: int = 0) -> QArray:
    """Joins `QArray`s along an axis. Every value keeps its code and its parameters.

    They need the same format, scale type and blocks. If blocks run along `axis`, each array but
    the last must end where a block does. A scale that served all of `axis` is repeated along it.

    Args:
      arrays: A list of `QArray`s whose shapes differ only along `axis`.
      axis: An axis that they have.

    Returns:
      A `QArray`.

    Example:
      >>> parts = [jq.quantize(jnp.full((2, 64), value), "mxfp4") for value in (1.0, 48.0)]
      >>> jq.dequantize(jq.concatenate(parts))[:, 0].tolist()
      [1.0, 1.0, 48.0, 48.0]
    """
    if not (isinstance(arrays, list | tuple) and {isinstance(q, QArray) for q in arrays} == {True}):
        raise TypeError("`arrays` must be a list of one or more QArrays, and of nothing else.")
    first = as_plain_qarray(arrays[0])
    axis = check_axis("axis", axis, first.ndim)
    if not _line_up(arrays, axis):
        raise ValueError(
            f"The shapes of `arrays` may differ only along axis {axis}, but are "
            f"{', '.join(str(q.shape) for q in arrays)}."
        )
    parts = [stored_as(as_plain_qarray(q), stored_axes(first)) for q in arrays]
    _check_alike(parts)
    stored = first._permutation[axis]
    lengths, block = [q.shape[axis] for q in parts], first._layout.extents(first.ndim)[stored]
    if any(length % block for length in lengths[:-1]):
        raise DeclinedError(
            f"Blocks of {block} run along axis {axis}, so each of `arrays` but the last must be a "
            f"multiple of {block} long there. Their lengths are {lengths}."
        )

    shape = list(checked_shape(first))
    shape[stored] = sum(lengths)
    groups = {axis: size for q in parts for axis, size in groups_of(q).items()} | {stored: block}
    layout = layout_like(first, tuple(shape), groups, first._permutation)
    unit = layout.byte_unit(stored - first.ndim)
    if any(length % unit for length in lengths[:-1]) or any(q._layout.byte_per_code for q in parts):
        data = packed(jnp.concatenate([unpacked(q) for q in parts], stored), layout)
    else:
        data = jnp.concatenate([q.data for q in parts], stored)
    counts = [-(-length // block) for length in lengths]
    alike = [dataclasses.replace(q, _layout=layout) for q in _completed(parts)]
    joined = map_parameters(lambda *leaves: _joined(leaves, stored, counts), *alike)
    return dataclasses.replace(joined, data=data)


def _line_up(arrays: Sequence[QArray], axis: int) -> bool:
    return len({(q.ndim, q.shape[:axis], q.shape[axis + 1 :]) for q in arrays}) == 1


def _check_alike(parts: Sequence[QArray]) -> None:
    def kind(q: QArray) -> tuple[object, ...]:
        layout, scheme = q._layout, q._layout.scheme
        formula = scheme.offset, scheme.divide_by_tensor_scale
        inputs = q._input.activations, q._input.low is None
        types = q._learned, layout.format, q.scale.dtype, q.dtype
        return types, layout.extents(q.ndim), formula, inputs

    for q in parts:
        check_untransformed(q)
        if kind(q) != kind(parts[0]):
            raise DeclinedError(
                f"`arrays` must share a dtype, a format, a scale type, their blocks and their "
                f"activations, but hold {parts[0]} and {q}."
            )


def _completed(parts: list[QArray]) -> list[QArray]:
    """A parameter that only some of `parts` have is given to the others, where it does nothing."""
    for name, neutral in ("zero_point", 0), ("tensor_scale", 1):
        if present := [leaf for q in parts if (leaf := getattr(q, name)) is not None]:
            filler: Any = {name: jnp.full((1,) * parts[0].ndim, neutral, present[0].dtype)}
            parts = [
                dataclasses.replace(q, **filler) if getattr(q, name) is None else q for q in parts
            ]
    return parts


def _joined(leaves: Sequence[Any], axis: int, counts: list[int]) -> jax.Array | QArray:
    pairs = zip(leaves, counts, strict=True)
    are_whole = all(isinstance(q, QArray) and q.shape[axis] == n for q, n in pairs)
    if are_whole and _line_up(leaves, axis):
        with suppress(DeclinedError):
            return concatenate(leaves, axis)
    leaves = list(map(plain, leaves))
    # Only zero points can differ in type, and int32 holds them all.
    if len({leaf.dtype for leaf in leaves}) > 1:
        leaves = [leaf.astype(jnp.int32) for leaf in leaves]
    before = jnp.broadcast_shapes(*(leaf.shape[:axis] for leaf in leaves))
    after = jnp.broadcast_shapes(*(leaf.shape[axis + 1 :] for leaf in leaves))
    pairs = zip(leaves, counts, strict=True)
    parts = [jnp.broadcast_to(leaf, (*before, count, *after)) for leaf, count in pairs]
    return jnp.concatenate(parts, axis)
