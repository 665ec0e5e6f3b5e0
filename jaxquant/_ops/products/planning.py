"""From a product's operands to its plan, or to the reason why it has none."""

import logging
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxquant._backends.dispatch import backend_name
from jaxquant._backends.plans.products import (
    BinaryMatmulPlan,
    ConvolutionPlan,
    IntegerMatmulPlan,
    MatmulPlan,
    ProductOperands,
    ProductPlan,
)
from jaxquant._backends.xla.matmul import LONGEST_INTEGER_SUM
from jaxquant._ops.products.activations import InputBlocks
from jaxquant._ops.products.contraction import Axes, Operand, as_matrices, lengths
from jaxquant._ops.products.operands import (
    binary_unit,
    contracting_block,
    has_integer_codes,
    has_integer_steps,
)
from jaxquant._types.formats import storage_bits
from jaxquant._types.levels import IntegerLevels, integer_levels
from jaxquant._types.names import FLOAT32, VALUE_DTYPES
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import CONVENTIONS

_logger = logging.getLogger("jaxquant")


class Options(NamedTuple):
    dtype: np.dtype
    precision: Any
    blocks: InputBlocks | None  # How a float operand is to be quantized.


@jax.tree_util.register_static
@dataclass(frozen=True)
class Route:
    """How a product ran, for `explain`. It is static, so a jitted product can return it."""

    plan: ProductPlan | None = None  # None if the weights are dequantized.
    # Of its operands.
    structure: Any = None
    shapes: tuple[jax.ShapeDtypeStruct, ...] = ()
    reason: str | None = None  # Why the weights are dequantized, or copied.

    @classmethod
    def of(cls, plan: ProductPlan, operands: ProductOperands) -> "Route":
        leaves, structure = jax.tree.flatten(operands)
        return cls(plan, structure, tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in leaves))

    @property
    def kernel(self) -> str | None:
        """Such as "matmul on avx2"."""
        if self.plan is None:
            return None
        sums_integers = isinstance(self.plan, ConvolutionPlan) and self.plan.block
        backend = backend_name(self.plan, self.structure.unflatten(self.shapes))
        return f"{'integer_' if sums_integers else ''}{self.plan.name} on {backend}"


# A product, and how it ran.
Routed = tuple[jax.Array, Route]


def plan_product(
    x: Operand, x_axes: Axes, q: QArray, q_axes: Axes, options: Options
) -> ProductPlan | str:
    """The plan that reads the codes of `q` where they lie, or why none can.

    It looks only at shapes and types. The axes come in the order in which `q` stores them.
    """
    if q._input.rotated:
        return "its weights are rotated, and it does not contract their inputs"
    if q._input.permuted:
        return "its matrices are permuted each in their own way"
    if (weights := as_matrices(q, q_axes)) is None:
        return "the contracting axes are neither the first nor the last ones stored"

    dtype, precision, blocks = options
    k = math.prod(lengths(q.shape, q_axes.contracting))
    if dtype == np.int32:
        assert isinstance(x, QArray)
        bits = x._layout.format.bits
        return IntegerMatmulPlan(weights, dtype, precision, block=max(k, 1), input_bits=bits)

    scaled = weights, dtype if dtype in VALUE_DTYPES else FLOAT32, precision
    if (unit := binary_unit(q, q_axes)) and binary_unit(x, x_axes):
        return BinaryMatmulPlan(*scaled, block=contracting_block(x, x_axes) or max(k, 1), unit=unit)
    if blocks or has_integer_steps(x, bits=8):
        levels = integer_levels(q._layout.format, may_round=bool(blocks and blocks.is_named))
        block = blocks.size if blocks else _input_block(x, x_axes) or k
        formula = CONVENTIONS[blocks.convention].formula if blocks else "divide"
        if can_sum_integers(q, q_axes, levels, block):
            return IntegerMatmulPlan(*scaled, block=block, levels=levels, formula=formula)
    return MatmulPlan(weights, dtype, precision)


def can_sum_integers(q: QArray, axes: Axes, levels: IntegerLevels | None, block: int) -> bool:
    """For int8 inputs that have a scale for each `block` of K."""
    k, weights_block = math.prod(lengths(q.shape, axes.contracting)), contracting_block(q, axes)
    # One lane of a kernel takes this many codes, under one scale.
    lane = 16 if storage_bits(q._layout.format) <= 2 else 8
    if not (levels or has_integer_codes(q, bits=8)):
        reason = "its weights have no int8 levels"
    elif any(n and n < k and n % lane for n in (block, weights_block)):
        reason = f"its blocks are no multiples of {lane}"
    elif not 0 < min(k, block, weights_block or k) <= LONGEST_INTEGER_SUM:
        reason = "its sums could wrap"
    else:
        return True
    _logger.debug("matmul sums in floats: %s", reason)
    return False


def _input_block(x: Any, axes: Axes) -> int | None:
    """An input's blocks can be followed along one axis only."""
    block = contracting_block(x, axes)
    return block if block is None or len(axes.contracting) == 1 else 1
