"""`activations=`: how a product quantizes its float operand."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxquant._ops.products.contraction import Axes, Operand
from jaxquant._ops.products.derivatives import straight_through
from jaxquant._ops.products.inputs import quantized_along_k, quantized_by, spans_rows
from jaxquant._types.formats import Codebook, FloatFormat
from jaxquant._types.groups import align_extents
from jaxquant._types.model_schemes import activation_scheme
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import (
    Scheme,
    as_scheme,
    as_tuple,
    extents_of,
    refuse_trellis,
    with_axes,
)

# What the kernels can quantize by, in blocks of whole vectors.
_IN_KERNEL = Scheme("int8"), Scheme("int8", convention="torch")
_BLOCK_MULTIPLE = 16


class ForRows(NamedTuple):
    """A scheme for the input as a (rows, K) matrix, whatever its own axes are."""

    scheme: Scheme


# A bare `Scheme` is for the input's own axes. The last three are names, for `activation_scheme`.
Rule = Scheme | ForRows | str | FloatFormat | Codebook


class InputBlocks(NamedTuple):
    """Symmetric int8 in blocks along K, which a kernel quantizes within the call."""

    size: int
    convention: str
    # The name "int8" also lets a product round a codebook, and permute its input first.
    is_named: bool = False
    # If other products take the same input, it is quantized first, by a call that XLA finds to be
    # common to them all.
    is_shared: bool = False

    @property
    def scheme(self) -> Scheme:
        return Scheme("int8", block_size=self.size, convention=self.convention)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Activations:
    """A checked `activations=`."""

    rule: Rule | None = dataclasses.field(default=None, metadata={"static": True})
    # For a static range: its two ends, from which a `Scheme` gets its parameters.
    bounds: jax.Array | None = None
    # Whether other products take the same input.
    is_shared: bool = dataclasses.field(default=False, metadata={"static": True})


def check_activations(activations: Any) -> Activations:
    if activations is None:
        return Activations()
    try:
        scheme = as_scheme(activations)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"`activations` must be None, 'int8' or another scheme. {error}"
        ) from None
    refuse_trellis("activations", scheme)
    # Only its name says what a preset means.
    is_bare = not isinstance(activations, Scheme) and scheme.block_size is None
    return Activations(scheme.format if is_bare else activations)


def in_model(activations: Activations) -> Activations:
    """A model's inputs have many layouts. A scheme for the rows of a matrix follows their rows."""
    rule = activations.rule
    if not isinstance(rule, Scheme) or rule.batch_dims:
        return activations
    if as_tuple(rule.axis) not in ([(0,), (-2,)] if rule.block_size is None else [(1,), (-1,)]):
        return activations
    return dataclasses.replace(activations, rule=ForRows(rule))


def with_activations(
    product: Callable[[InputBlocks | None, Any, Any], tuple[jax.Array, Any]],
    x: Operand,
    axes: Axes,
    weights: Any,
    activations: Activations,
) -> tuple[jax.Array, Any]:
    """`product(blocks, x, weights)`, with `x` quantized beforehand or by the kernel in `blocks`."""
    if activations.rule is None or isinstance(x, QArray):
        return product(None, x, weights)
    y, route = product(*rounded_input(x, axes, activations), weights)
    return straight_through(lambda x, weights: product(None, x, weights)[0], y, x, weights), route


def rounded_input(
    x: jax.Array, axes: Axes, activations: Activations
) -> tuple[InputBlocks | None, Operand]:
    """The blocks in which the kernel is to quantize it, or else `x` quantized already."""
    rule, bounds = activations.rule, activations.bounds
    if rule is None:
        return None, x
    constant: Any = lax.stop_gradient(x)
    blocks = _as_blocks(rule, x, axes) if bounds is None else None
    if blocks:
        blocks = blocks._replace(is_shared=activations.is_shared)
    elif isinstance(rule, Scheme):
        constant = quantized_by(rule, constant, axes, lax.stop_gradient(bounds))
    else:
        given = rule.scheme if isinstance(rule, ForRows) else rule
        constant = quantized_along_k(activation_scheme(given), constant, axes)
    return blocks, constant


def without_integer_kernel(x: Any, axes: Axes, blocks: InputBlocks | None) -> Operand:
    """Which kernel runs must not decide whether an input is rounded."""
    return quantized_along_k(blocks.scheme, x, axes) if blocks else x


def _as_blocks(rule: Rule, x: jax.Array, axes: Axes) -> InputBlocks | None:
    """`rule` as what a kernel can do within the call, if it is."""
    if rule == "int8":
        named: Any = activation_scheme(rule)
        return InputBlocks(named.block_size, named.convention, is_named=True)
    if len(axes.contracting) != 1:
        return None
    (contracting,), k = axes.contracting, x.shape[axes.contracting[0]]
    if isinstance(rule, ForRows):
        rule = rule.scheme
        extent = extents_of(rule, 2)[-1]
    elif isinstance(rule, Scheme) and not spans_rows(rule, x, axes):
        extent = align_extents(extents_of(rule, x.ndim), x.ndim)[contracting]
    else:
        return None
    is_plain_int8 = not rule.scale_scheme and with_axes(rule, {}) in _IN_KERNEL
    size = min(extent or k, k)
    if not is_plain_int8 or not size or (size < k and size % _BLOCK_MULTIPLE):
        return None
    return InputBlocks(size, rule.convention)
