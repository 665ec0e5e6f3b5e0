"""What the moves of a `QArray` share. Axes are the stored ones, and count from the left."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._backends.plans.stored import stored_operands
from jaxquant._backends.xla.packing import pack, unpack
from jaxquant._ops.convert.decode import plain
from jaxquant._types.declined import DeclinedError
from jaxquant._types.formats import data_shape, is_packed, word_length
from jaxquant._types.groups import Shape
from jaxquant._types.layout import Layout, order_of
from jaxquant._types.qarray import QArray, check_untransformed, checked_shape, untransformed
from jaxquant._types.scheme import with_groups

Move = Callable[[jax.Array], jax.Array]


def parameters(q: QArray) -> list[Any]:
    """Arrays, and `QArray`s for those that are quantized."""
    return jax.tree.leaves(rest := without_data(q), is_leaf=lambda node: _is_inner(node, rest))


def map_parameters(function: Callable[..., Any], *arrays: QArray) -> QArray:
    """Its result has no data."""
    first, *others = map(without_data, arrays)
    return jax.tree.map(function, first, *others, is_leaf=lambda node: _is_inner(node, first))


def _is_inner(node: Any, root: QArray) -> bool:
    return isinstance(node, QArray) and node is not root


def rebuilt(
    q: QArray,
    data: jax.Array,
    move_parameter: Move,
    layout: Layout,
    move_quantized: Callable[[QArray], QArray] | None = None,
    along: int | None = None,
) -> QArray:
    """`along` is the one stored axis that a move changes, if it leaves the others alone.

    Quantized scales become float32 unless `move_quantized` keeps their own groups whole.
    """
    if not _keeps_transform(q, along):
        check_untransformed(q)

    def move(parameter: Any) -> Any:
        if isinstance(parameter, QArray) and move_quantized:
            with suppress(DeclinedError):
                return move_quantized(parameter)
        return move_parameter(plain(parameter))

    return dataclasses.replace(map_parameters(move, q), data=data, _layout=layout)


def _keeps_transform(q: QArray, along: int | None) -> bool:
    """Whether a move along that axis can treat a transform's leaf as one more parameter."""
    if not q._input.transform or along is None or along == q.ndim - 1:
        return False
    return q._input.per_column.shape[along] == 1 or groups_of(q).get(along) == 1


def groups_of(q: QArray) -> dict[int, int]:
    """The block size along each axis that the scheme names, or along which a parameter varies."""
    leaves, blocks = parameters(untransformed(q)), q._layout.blocks
    return {
        axis: blocks.get(axis - q.ndim, 1)
        for axis in range(q.ndim)
        if axis - q.ndim in blocks or any(leaf.shape[axis] != 1 for leaf in leaves)
    }


def group_sizes(q: QArray) -> Shape:
    """How many neighbours along each axis share all their parameters."""
    leaves, blocks = parameters(untransformed(q)), q._layout.extents(q.ndim)
    return tuple(
        block if any(leaf.shape[axis] != 1 for leaf in leaves) else max(length, 1)
        for axis, (length, block) in enumerate(zip(checked_shape(q), blocks, strict=True))
    )


def layout_like(
    q: QArray, shape: Shape, groups: Mapping[int, int], permutation: Sequence[int]
) -> Layout:
    """For codes of `q`'s format that are stored in `shape`, with `groups` as in `groups_of`."""
    named = {axis - len(shape): block for axis, block in groups.items()}
    before = {axis - q.ndim: block for axis, block in groups_of(q).items()}
    kept = {axis: block for axis, block in before.items() if -axis <= len(shape)}
    # The scheme is part of the pytree's type, which a loop's carry may not change without need.
    is_same = named == kept and q._layout.blocks.keys() <= kept.keys()
    layout = q._layout._replace(
        scheme=q._layout.scheme if is_same else with_groups(q._layout.scheme, named),
        order=order_of(permutation),
        byte_per_code=is_packed(q._layout.format) and not shape,
    )
    return layout.resized(shape)


def unpacked(q: QArray) -> jax.Array:
    stored, data, _ = stored_operands(q)
    codes = unpack(data, stored)
    return codes.squeeze(-1) if q._layout.byte_per_code else codes


def packed(codes: jax.Array, layout: Layout) -> jax.Array:
    data = pack(jnp.atleast_1d(codes), layout.format)
    return data.reshape(data_shape(layout.format, codes.shape))


def moved_data(q: QArray, move: Move, *, keeps_bytes: bool) -> jax.Array:
    """`move` applied to the codes, which are unpacked for it unless it keeps their bytes whole."""
    if not is_packed(q._layout.format) or (keeps_bytes and q._layout.packs_last_axis):
        return move(q.data)
    if (word := word_length(q._layout.format)) > 1:
        raise DeclinedError(
            f"The codes of {q} have values only in words of {word} along the last stored axis, "
            f"which this would take apart. Dequantize it first."
        )
    return packed(move(unpacked(q)), q._layout)


def repeated(leaf: jax.Array, axis: int, block: int, length: int) -> jax.Array:
    """A parameter with an entry for each of `length` indices, from one for each block."""
    if leaf.shape[axis] == length:
        return leaf
    if leaf.shape[axis] == 1:
        return jnp.broadcast_to(leaf, (*leaf.shape[:axis], length, *leaf.shape[axis + 1 :]))
    return lax.slice_in_dim(jnp.repeat(leaf, block, axis), 0, length, axis=axis)


def spread(q: QArray, axis: int) -> QArray:
    """`q` with parameters for each index along an axis, so that its leaves can be cut there."""
    shape, groups = checked_shape(q), groups_of(q)
    block = groups.get(axis, 1)
    layout = q._layout
    if block > 1:
        layout = layout_like(q, shape, groups | {axis: 1}, q._permutation)
    if block == 1 and all(leaf.shape[axis] == shape[axis] for leaf in parameters(q)):
        return q
    return rebuilt(
        q, q.data, lambda leaf: repeated(leaf, axis, block, shape[axis]), layout, along=axis
    )


def without_data(q: QArray) -> QArray:
    return dataclasses.replace(q, data=None)  # type: ignore[arg-type]
