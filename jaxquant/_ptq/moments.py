"""The second moments of each matrix's inputs, gathered from the rows that it multiplies."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._ptq.inputs import Seen
from jaxquant._ptq.shards import without_mesh

# No row counts as longer than so many times this quantile of those in its batch.
_LONGEST, _USUAL = 4, 0.9


class Statistics(NamedTuple):
    """Describes the inputs of one (out, in) matrix, for a `method` of `quantize_model`. A pytree.

    These are float32 sums over the rows `x` that the matrix multiplies, once the matrices before it
    are quantized. An error `e` in a row of the matrix costs its output `e @ hessian @ e`. So that a
    few huge rows do not decide all, each is first shortened to at most four times the 90th
    percentile of the lengths in its batch.

    Args:
      count: The number of rows that are not zero. A matrix that saw no data, as a table that is
        only looked up, has 0 here and the identity for `hessian`.
      hessian: `x.T @ x`, of the shape (in, in).
      drift: `x.T @ (f - x)`, where `f` are the same rows in the float model. It is None without
        data, and for an embedding, whose rows must stay near their floats.

    Example:
      >>> x = jnp.array([[1.0, 2.0], [0.0, 3.0]])
      >>> jq.Statistics(len(x), x.T @ x).diagonal.tolist()
      [1.0, 13.0]
    """

    count: Any
    hessian: jax.Array  # Our own methods that read only its diagonal gather only that.
    drift: jax.Array | None = None

    @property
    def diagonal(self) -> jax.Array:
        """The sum of the squares of each input."""
        return self.hessian if self.hessian.ndim == 1 else jnp.diagonal(self.hessian)


@without_mesh()
def add_moments(
    totals: dict[int, Statistics],
    widths: Mapping[int, int],
    seen: Sequence[Seen],
    in_floats: Sequence[Seen] | None,
) -> None:
    """For the matrices that `widths` holds. Without a float model's rows, only diagonals."""
    twins = in_floats if in_floats and len(in_floats) == len(seen) else seen
    for product, twin in zip(seen, twins, strict=True):
        is_paired = product.is_stable and np.array_equal(product.numbers, twin.numbers)
        for number, batches in _batches_of_each(product.numbers):
            if widths.get(number) != product.rows.shape[-1]:
                continue
            rows, floats = product.rows, twin.rows if is_paired else product.rows
            if not batches.all():
                rows, floats = _chosen(rows, batches), _chosen(floats, batches)
            new = _moments(rows, floats, in_floats is None)
            totals[number] = _added(totals[number], new) if number in totals else new


def _batches_of_each(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for number in np.unique(numbers):
        yield int(number), (numbers == number).any(1)


def _chosen(rows: np.ndarray, batches: np.ndarray) -> np.ndarray:
    """Padded with zeros to a power of two, since each length is compiled anew."""
    chosen = rows[batches]
    padding = (1 << (len(chosen) - 1).bit_length()) - len(chosen)
    return np.pad(chosen, [(0, padding), (0, 0), (0, 0)])


@partial(jax.jit, static_argnums=2)
def _moments(rows: jax.Array, floats: jax.Array, only_diagonal: bool) -> Statistics:
    x, f = (array.reshape(-1, array.shape[-1]).astype(jnp.float32) for array in (rows, floats))
    is_usable = jnp.isfinite(x * x + f * f).all(1, keepdims=True)
    x, f = jnp.where(is_usable, x, 0), jnp.where(is_usable, f, 0)
    count = x.any(1).sum(dtype=jnp.float32)
    if only_diagonal:
        return Statistics(count, jnp.square(x).sum(0))
    factors = _factors_on_outliers(jnp.maximum(*(jnp.linalg.norm(y, axis=1) for y in (x, f))))
    x, f = x * factors[:, None], f * factors[:, None]
    times = partial(jnp.matmul, precision="highest")
    return Statistics(count, times(x.T, x), times(x.T, f - x))


def _factors_on_outliers(lengths: jax.Array) -> jax.Array:
    """A text's first token can be a thousand times as long as the rest, but matters no more.

    Left alone it would decide the fit, at the cost of all other tokens.
    """
    usual = jnp.nanquantile(jnp.where(lengths > 0, lengths, jnp.nan), _USUAL, method="lower")
    return jnp.where(lengths > _LONGEST * usual, _LONGEST * usual / lengths, 1)


@partial(jax.jit, donate_argnums=0)
def _added(total: Statistics, new: Statistics) -> Statistics:
    return jax.tree.map(jnp.add, total, new)
