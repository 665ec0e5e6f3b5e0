"""Labels say which matrix, and which of its inputs, each value of a weight belongs to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxquant._arguments.shardings import sharding_for
from jaxquant._ops.moves.reshape import runs_of
from jaxquant._types.groups import Shape


class Labels(NamedTuple):
    """Arrays that broadcast against a weight, and follow it through each move.

    weight (layers, out, in)     matrix (layers, 1, 1)     column (1, 1, in)
    """

    matrix: jax.Array
    column: jax.Array
    # Shaped like `matrix`: the static range of the input of a weight that is trained.
    low: Any = None
    high: Any = None

    def spans_inputs(self, axes: Sequence[int]) -> bool:
        """The other way round, as in a derivative, a product contracts none of the inputs."""
        return any(self.column.shape[axis] > 1 for axis in axes)

    def transposed(self, axes: Sequence[int]) -> Labels:
        return jax.tree.map(lambda x: x.transpose(axes), self)

    def reshaped(self, old: Shape, new: Shape) -> Labels:
        def reshaped(x: jax.Array) -> jax.Array:
            runs = [run for run in runs_of(old, new) if any(x.shape[a] != 1 for a in run.old)]
            x = jnp.broadcast_to(x, _only(old, [axis for run in runs for axis in run.old]))
            return x.reshape(_only(new, [axis for run in runs for axis in run.new]))

        return jax.tree.map(reshaped, self)

    def along(self, axis: int, cut: Callable[[jax.Array], jax.Array]) -> Labels:
        """After a move that changes one axis."""
        return jax.tree.map(lambda x: x if x.shape[axis] == 1 else cut(x), self)

    def gathered(self, rows: jax.Array) -> Labels:
        """From a table along the first axis. `rows` has the rank of the result."""
        rows = replicated(rows)[None]
        return jax.tree.map(
            lambda x: x[0] if len(x) == 1 else jnp.take_along_axis(x, rows, 0, mode="clip")[0], self
        )


def joined_labels(parts: Sequence[Labels], lengths: Sequence[int], axis: int) -> Labels:
    """Those of weights of these `lengths` along `axis`, as the weights are concatenated."""

    def joined(*arrays: jax.Array) -> jax.Array:
        common = [max(each) for each in zip(*(x.shape for x in arrays), strict=True)]
        shapes = [(*common[:axis], length, *common[axis + 1 :]) for length in lengths]
        return jnp.concatenate(list(map(jnp.broadcast_to, arrays, shapes)), axis)

    labels = jax.tree.map(joined, *parts)
    # As for a fused query, key and value, which have the same inputs.
    shares_inputs = all(part.column.shape[axis] == 1 for part in parts)
    return labels._replace(column=parts[0].column) if shares_inputs else labels


def replicated(x: jax.Array) -> jax.Array:
    """`x` in a type that any move accepts, even if it was sharded explicitly."""
    sharding = sharding_for((), x)
    return x if sharding is None else jax.reshard(x, sharding)


def _only(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(length if axis in axes else 1 for axis, length in enumerate(shape))
