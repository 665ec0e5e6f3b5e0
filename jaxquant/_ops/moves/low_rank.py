"""An adapter as two factors that follow its weight through each move."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant._arguments.paths import unboxed
from jaxquant._arguments.shardings import sharding_for, spec_of, with_automatic_axes
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._ops.moves.reshape import runs_of
from jaxquant._types.adapter import Adapted, Base
from jaxquant._types.declined import DeclinedError
from jaxquant._types.groups import Shape
from jaxquant._types.partly_quantized import PartlyQuantized
from jaxquant._types.qarray import QArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank:
    """It stands for `(up * down).sum(-1)`. Both have the weight's axes, and then the rank's:

    weight (layers, out, in)     up (layers, out, 1, rank)     down (layers, 1, in, rank)
    """

    up: jax.Array
    down: jax.Array

    @staticmethod
    def of(adapted: Adapted) -> "LowRank | None":
        q, up, down = adapted.base, unboxed(adapted.up), unboxed(adapted.down)
        if adapted._borrows:
            raise ValueError(
                f"This weight shares the adapter at {adapted._tie!r}, which the tree lacks. Pass "
                f"the whole tree that `add_adapters` gave."
            )
        if up is None and down is None:
            return None
        if (stack := stacked_axes(q, jnp.shape(down), jnp.shape(up))) is None:
            raise ValueError(
                f"The adapter's shapes {jnp.shape(up)} and {jnp.shape(down)} do not fit its base, "
                f"{q}. A base is no leaf, so scan or map over layers inside `quantized(fn)`."
            )
        outputs = range(stack, up.ndim - 1)
        up = jnp.expand_dims(up * adapted.scale, range(outputs.stop, q.ndim))
        down = jnp.expand_dims(jnp.moveaxis(down, stack, -1), outputs)
        return LowRank(up, down).transpose(order_of_base(q))

    @property
    def shape(self) -> Shape:
        return jnp.broadcast_shapes(self.up.shape, self.down.shape)[:-1]

    def values(self, sharding: Any = None) -> jax.Array:
        """In float32."""
        up, down = (factor.astype(jnp.float32) for factor in (self.up, self.down))
        product = partial(jnp.einsum, "...r,...r->...", precision="highest")
        return with_automatic_axes(product, sharding, up, down)

    def transpose(self, axes: Sequence[int]) -> "LowRank":
        return jax.tree.map(lambda factor: factor.transpose(*axes, len(axes)), self)

    def reshape(self, shape: Shape) -> "LowRank":
        runs = runs_of(self.shape, shape)

        def reshaped(factor: jax.Array) -> jax.Array:
            spans = [{factor.shape[axis] != 1 for axis in run.old} for run in runs]
            if {False, True} in spans:
                raise DeclinedError("a reshape joins the inputs of its adapter with its outputs")
            pairs = zip(runs, spans, strict=True)
            new = [shape[axis] if True in span else 1 for run, span in pairs for axis in run.new]
            return factor.reshape(*new, factor.shape[-1])

        return jax.tree.map(reshaped, self)

    def gathered(self, rows: jax.Array) -> "LowRank":
        """From a table along the first axis. `rows` has the rank of the result."""
        sharding = sharding_for((*spec_of(rows), None), rows)

        def gather(factor: jax.Array) -> jax.Array:
            places = np.ix_(*map(range, factor.shape[1:-1]))
            return factor.at[rows, *places].get(mode="clip", out_sharding=sharding)

        return jax.tree.map(lambda x: gather(x) if len(x) == self.shape[0] else x[0], self)

    def shardings(self, whole: jax.NamedSharding) -> "LowRank":
        """Those of the factors, from that of the weight."""

        def for_factor(factor: jax.Array) -> jax.NamedSharding:
            pairs = zip(whole.spec, factor.shape, strict=False)
            return whole.update(spec=jax.P(*(None if n == 1 else names for names, n in pairs)))

        return jax.tree.map(for_factor, self)

    def along(self, axis: int, cut: Callable[[jax.Array], jax.Array]) -> "LowRank":
        """After a move that changes one axis. A factor that is constant along it stays as it is."""
        length = self.shape[axis]
        return jax.tree.map(lambda x: cut(x) if x.shape[axis] == length else x, self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FloatLayers(LowRank):
    """The float layers of a stack, which move as factors do. `up` says where each belongs.

    weight (layers, out, in)     up (layers, 1, 1, k)     down (1, out, in, k)
    """


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FloatRows(LowRank):
    """The floats of a table, in `down`. They replace its codes in all but products."""


def floats_of(w: PartlyQuantized) -> LowRank:
    if w.where is None:
        return FloatRows(jnp.ones([1] * (w.ndim + 1), w.dtype), w.floats[..., None])
    where = w.where.astype(w.floats.dtype)
    return FloatLayers(jnp.moveaxis(where, 0, -1), jnp.moveaxis(w.floats, 0, -1))


def order_of_base(base: Base) -> tuple[int, ...]:
    """The stored axis behind each of its axes."""
    return base._permutation if isinstance(base, QArray) else tuple(range(base.ndim))


def stacked_axes(q: Base, down: Shape, up: Shape) -> int | None:
    """How many axes factors of these shapes share, or None if they do not fit `q`."""
    stored = [q.shape[axis] for axis in np.argsort(order_of_base(q))]
    stack = len(up) + len(down) - 2 - q.ndim
    split, rank = len(up) - 1, up[-1:]
    fitting = (*stored[:stack], *rank, *stored[split:]), (*stored[:split], *rank)
    return stack if 0 <= stack < split < q.ndim and (down, up) == fitting else None


def with_low_rank(q: Base, adapter: LowRank | None, dtype: Any) -> jax.Array:
    """The values of both together, rounded once."""
    if isinstance(adapter, FloatRows):
        return adapter.down[..., 0].astype(q.dtype if dtype is None else dtype)
    bias = adapter.values(sharding_for(spec_of(q), q)) if adapter else None
    if isinstance(q, QArray):
        return dequantize(q, dtype, bias=bias)
    total = base = jnp.asarray(q)
    if bias is not None:
        wide = base.dtype if base.itemsize > 4 else jnp.float32
        total = base.astype(wide) + bias.astype(wide)
    return total.astype(base.dtype if dtype is None else dtype)


def merged(w: Adapted | PartlyQuantized, dtype: Any) -> jax.Array:
    added = LowRank.of(w) if isinstance(w, Adapted) else floats_of(w)
    return with_low_rank(w.base, added, dtype)


def joined_low_rank(
    parts: Sequence[LowRank | None], shapes: Sequence[Shape], axis: int
) -> LowRank | None:
    """Those of weights of these `shapes`, as the weights are concatenated."""
    present = [part for part in parts if part]
    if not present:
        return None
    if any(isinstance(part, FloatLayers | FloatRows) for part in present):
        raise DeclinedError("it is joined with a weight that has floats beside its codes")
    lengths = [shape[axis] for shape in shapes]
    forms = {tuple(_without(x.shape, axis) for x in (part.up, part.down)) for part in present}
    are_stacks = all(part.up.shape[axis] == part.down.shape[axis] for part in present)
    if len(present) == len(parts) and len(forms) == 1 and are_stacks:
        return jax.tree.map(lambda *factors: jnp.concatenate(factors, axis), *parts)

    # As for a fused query, key and value: the ranks add up, and each is 0 outside its own part.
    def padded(part: LowRank, start: int) -> LowRank:
        widths = [(0, 0)] * part.up.ndim
        widths[axis] = start, sum(lengths) - start - part.shape[axis]
        return part.along(axis, lambda factor: jnp.pad(factor, widths))

    def along_rank(*factors: jax.Array) -> jax.Array:
        shape = jnp.broadcast_shapes(*(x.shape[:-1] for x in factors))
        if math.prod(shape) > math.prod(_without(shapes[0], axis)) * max(lengths):
            raise DeclinedError("it is joined with a weight whose adapter is transposed")
        return jnp.concatenate([jnp.broadcast_to(x, (*shape, x.shape[-1])) for x in factors], -1)

    starts = np.cumsum([0, *lengths[:-1]]).tolist()
    spread = [padded(part, start) for part, start in zip(parts, starts, strict=True) if part]
    return jax.tree.map(along_rank, *spread)


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]
