"""Labels say which matrix, and which of its inputs, each value of a weight belongs to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxquant._arguments.shardings import sharding_for
from jaxquant._ops.moves.reshape import runs_of
from jaxquant._types.groups import Shape


class Labels(NamedTuple):
    """Integers that broadcast against a weight, and follow it through each move.

    weight (layers, out, in)     matrix (layers, 1, 1)     column (1, 1, in)
    """

    matrix: jax.Array
    column: jax.Array

    def transposed(self, axes: Sequence[int]) -> Labels:
        return Labels(*(x.transpose(axes) for x in self))

    def reshaped(self, old: Shape, new: Shape) -> Labels:
        def reshaped(x: jax.Array) -> jax.Array:
            runs = [run for run in runs_of(old, new) if any(x.shape[a] != 1 for a in run.old)]
            x = jnp.broadcast_to(x, _only(old, [axis for run in runs for axis in run.old]))
            return x.reshape(_only(new, [axis for run in runs for axis in run.new]))

        return Labels(*map(reshaped, self))

    def along(self, axis: int, cut: Callable[[jax.Array], jax.Array]) -> Labels:
        """After a move that changes one axis."""
        return Labels(*(x if x.shape[axis] == 1 else cut(x) for x in self))

    def gathered(self, rows: jax.Array) -> Labels:
        """From a table along the first axis. `rows` has the rank of the result."""
        rows = replicated(rows)[None]
        return Labels(
            *(
                x[0] if len(x) == 1 else jnp.take_along_axis(x, rows, 0, mode="clip")[0]
                for x in self
            )
        )


def joined_labels(parts: Sequence[Labels], lengths: Sequence[int], axis: int) -> Labels:
    """Those of weights of these `lengths` along `axis`, as the weights are concatenated."""

    def joined(*arrays: jax.Array) -> jax.Array:
        common = [max(each) for each in zip(*(x.shape for x in arrays), strict=True)]
        shapes = [(*common[:axis], length, *common[axis + 1 :]) for length in lengths]
        return jnp.concatenate(list(map(jnp.broadcast_to, arrays, shapes)), axis)

    matrices, columns = zip(*parts, strict=True)
    # As for a fused query, key and value, which have the same inputs.
    shares_inputs = all(x.shape[axis] == 1 for x in columns)
    return Labels(joined(*matrices), columns[0] if shares_inputs else joined(*columns))


def replicated(x: jax.Array) -> jax.Array:
    """`x` in a type that any move accepts, even if it was sharded explicitly."""
    sharding = sharding_for((), x)
    return x if sharding is None else jax.reshard(x, sharding)


def _only(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(length if axis in axes else 1 for axis, length in enumerate(shape))
