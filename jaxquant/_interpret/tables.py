"""Products with a layer of a stack, or with gathered experts, that copy none of their codes."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxquant._arguments.shardings import split_leaves
from jaxquant._interpret.tracked import Tracked
from jaxquant._ops.products.activations import Activations
from jaxquant._ops.products.contract import Contraction, Operand
from jaxquant._ops.products.contraction import Axes, lengths
from jaxquant._ops.products.gathered import contract_gathered, lies_as_stack
from jaxquant._ops.products.planning import Route
from jaxquant._types.names import FLOAT32
from jaxquant._types.qarray import without_activations


def from_table(
    x: Operand, w: Tracked, how: Contraction, activations: Activations
) -> tuple[jax.Array, Route] | None:
    """The product with gathered matrices, if they can be read in place."""
    x_axes, w_axes = how.a_axes, how.b_axes
    if w.rows is None or how.out_sharding is not None or split_leaves(x, w):
        return None
    # A contraction over gathered matrices, as over a token's experts, is done afterwards.
    pairs = dict(zip(w_axes.contracting, x_axes.contracting, strict=True))
    late, early = _parted(w_axes.contracting, w.row_axes)
    gathered_free, free = _parted(w_axes.free, w.row_axes)
    gathered = [*w_axes.batch, *late, *gathered_free]
    if any(w.array.shape[1 + axis] != 1 for axis in gathered):
        return None
    stack, rest = without_activations(w.table_without(gathered)), sorted([*free, *early])
    stack_axes = Axes((0,), *(tuple(1 + rest.index(a) for a in axes) for axes in (free, early)))
    if not lies_as_stack(stack, stack_axes):
        return None

    def per_matrix(leaf: jax.Array) -> jax.Array:
        return leaf.transpose(*gathered, *rest).reshape(lengths(w.shape, gathered))

    batch = (*x_axes.batch, *map(pairs.__getitem__, late))
    inner = Axes(batch, x_axes.free, tuple(map(pairs.__getitem__, early)))
    dtype = FLOAT32 if late and how.dtype and how.dtype.itemsize < 4 else how.dtype
    inner_how = how._replace(a_axes=inner, b_axes=stack_axes, dtype=dtype)
    y, route = contract_gathered(x, stack, per_matrix(w.rows), inner_how, activations, False)
    if w.found is not None:
        # A factor, so that derivatives are NaN too.
        factors = jnp.where(per_matrix(w.found), 1, jnp.nan).astype(y.dtype)
        y *= jnp.expand_dims(factors, range(len(gathered), y.ndim))
    if late:
        y = y.sum(range(len(w_axes.batch), len(batch))).astype(how.dtype)
    # Its axes are: batch, the gathered free ones of `w`, the free ones of `x`, the rest.
    first, x_free = len(w_axes.batch), len(x_axes.free)
    places = [first + x_free + w_axes.free.index(axis) for axis in gathered_free]
    return jnp.moveaxis(y, range(first, first + len(places)), places), route


def _parted(axes: Sequence[int], gathered: Sequence[int]) -> tuple[list[int], list[int]]:
    return [a for a in axes if a in gathered], [a for a in axes if a not in gathered]
