"""A shard of a `QArray` under a collective that joins the pieces which it receives."""

from collections.abc import Callable

import jax

from jaxquant._ops.moves.leaves import groups_of, layout_like, parameters, rebuilt, repeated
from jaxquant._types.declined import DeclinedError
from jaxquant._types.qarray import QArray, checked_shape

# The collective on one leaf, given the axes to join and to split.
Send = Callable[[jax.Array, int, int | None], jax.Array]


def exchanged(
    q: QArray,
    send: Send,
    is_shared: Callable[[jax.Array], bool],
    count: int,
    join: int,
    split: int | None,
) -> QArray:
    """`count` pieces side by side along `join`, each a whole shard or a part along `split`.

    A parameter that `is_shared` is known to be the same on all the shards.
    """
    join, split = q._permutation[join], None if split is None else q._permutation[split]
    piece, groups = list(checked_shape(q)), groups_of(q)
    if split is not None:
        piece[split] //= count
    axes = [join] if split is None else [join, split]
    for axis in axes:
        if piece[axis] % q._layout.unit(axis - q.ndim):
            raise DeclinedError("its shards do not hold whole blocks and bytes")

    def stays(leaf: jax.Array) -> bool:
        return (
            not isinstance(leaf, QArray)
            and is_shared(leaf)
            and all(leaf.shape[a] == 1 for a in axes)
        )

    is_one_group = all(leaf.shape[join] == 1 for leaf in parameters(q))
    if is_one_group and not all(map(stays, parameters(q))):
        groups[join] = piece[join]  # Each piece brings its own parameters.

    def move(leaf: jax.Array) -> jax.Array:
        if stays(leaf):
            return leaf
        lengths = {} if split is None else {split: count}
        lengths[join] = piece[join] // groups.get(join, 1) * lengths.get(join, 1)
        for axis, length in lengths.items():
            leaf = repeated(leaf, axis, 1, length) if leaf.shape[axis] == 1 else leaf
        return send(leaf, join, split)

    def move_quantized(scales: QArray) -> QArray:
        if 1 in (scales.shape[a] for a in axes):
            raise DeclinedError("its scales would be repeated")
        return exchanged(scales, send, is_shared, count, join, split)

    shape = (*piece[:join], piece[join] * count, *piece[join + 1 :])
    layout = layout_like(q, shape, groups, q._permutation)
    return rebuilt(
        q,
        send(q.data, join, split),
        move,
        layout,
        move_quantized,
        along=join if split is None else None,
    )
