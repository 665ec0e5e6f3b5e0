"""The plan for attention, whose arrays may have their axes in any order."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._backends.plans.factors import Factors
from jaxquant._backends.plans.plan import Plan, Result, Results
from jaxquant._backends.plans.stored import Stored
from jaxquant._types.names import FLOAT32
from jaxquant._types.params import QParams

# Masks hide positions, and so does a bias so low that no meaningful dot product makes up for it.
# Nothing is hidden from a row that has no score above FAINT_SCORE, and beside any other a fill has
# no weight. ffi/kernels/attention/job.h has the same three.
SKIPPED_BIAS, FAINT_SCORE, HIDING_BIAS = -(2.0**24), -4096.0, -8192.0


def score_dtype(query: Any) -> np.dtype:
    return query.dtype if query.dtype == np.float64 else FLOAT32


class Axes(NamedTuple):
    """A letter for each axis of each array, as in an einsum.

    `t` and `s` are the positions of queries and keys, `d` is their depth, and `e` that of the
    values. Along each `#` of the keys or values, an index selects one entry. Any other letter is a
    batch axis, which the query and the output have in full. Other arrays broadcast along an axis
    that they lack or that has length 1, as keys do along a group of query heads.
    """

    query: str
    key: str
    value: str
    output: str
    bias: str = ""
    mask: str = ""
    lengths: str = ""

    @property
    def residual(self) -> str:
        return self.output.replace("e", "")


class AttentionOperands(NamedTuple):
    """`vmap` gives all of them further leading axes, which have no letters."""

    query: jax.Array
    key: jax.Array  # Floats or stored codes.
    # A scale, and perhaps a zero point or an offset of its shape. Blocks run along s or the depth.
    key_params: QParams
    key_index: jax.Array | None  # int32, with an entry for each `#`.
    value: jax.Array
    value_params: QParams
    value_index: jax.Array | None
    bias: jax.Array | None
    mask: jax.Array | None
    query_lengths: jax.Array | None
    key_lengths: jax.Array | None


@dataclass(frozen=True)
class AttentionPlan(Plan[AttentionOperands]):
    """`softmax(where(unmasked, cap(scale * q k) + bias, fill)) v`, and the scores' logsumexp."""

    name = "attention"
    is_product = True

    axes: Axes
    key: Stored
    value: Stored
    dtype: np.dtype
    scale: float
    soft_cap: float | None
    fill: float  # At most HIDING_BIAS.
    window: tuple[int | None, int | None]  # How far to its left and its right a query sees.
    has_residual: bool
    precision: Any

    def results(self, operands: AttentionOperands) -> Results:
        query, axes = operands.query.shape, self.axes
        leading = len(query) - len(axes.query)
        lengths = dict(zip(axes.query, query[leading:], strict=True))
        lengths["e"] = self.value.shape(operands.value)[leading + axes.value.index("e")]
        output, residual = (
            (*query[:leading], *(lengths[letter] for letter in letters))
            for letters in (axes.output, axes.residual)
        )
        sums = score_dtype(operands.query)
        return Result(output, self.dtype), Result(residual, sums) if self.has_residual else None

    def spanning_batch(self, mapped: Collection[str]) -> Collection[str]:
        # A zero point must keep the shape of its scale.
        return {"query", *mapped}

    def factors(self, operands: AttentionOperands) -> Factors:
        """Batch axes can be cut, and so can the queries unless their positions matter."""
        axes = self.axes
        leading = operands.query.ndim - len(axes.query)
        counts_positions = self.window != (None, None) or operands.query_lengths is not None
        cut = axes.residual.replace("t", "") if counts_positions else axes.residual
        names = [
            *(
                letters
                for letters, operand in zip(self.operand_axes, operands, strict=True)
                for _ in jax.tree.leaves(operand)
            ),
            axes.output,
            *[axes.residual] * self.has_residual,
        ]
        factors = [
            [*range(leading), *(leading + cut.index(x) if x in cut else None for x in letters)]
            for letters in names
        ]
        return Factors.of(self.arrays(operands), factors, {}, largest=1)

    @property
    def operand_axes(self) -> tuple[str, ...]:
        query, key, value, _, bias, mask, lengths = self.axes
        return query, key, key, "#", value, value, "#", bias, mask, lengths, lengths
