"""`activations=`: how a product may quantize its float operand."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxquant._calibrate.calibrate import calibrate
from jaxquant._convert.quantize import quantize
from jaxquant._products.contraction import Axes
from jaxquant._products.derivatives import straight_through
from jaxquant._types.groups import align_extents
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme, as_scheme, extents_of

# What the kernels can quantize by, in blocks of whole vectors.
_IN_KERNEL = Scheme("int8"), Scheme("int8", convention="torch")
_BLOCK_MULTIPLE = 16
# For the bare name. In longer blocks, an outlier costs more of its neighbours their precision.
_DEFAULT_BLOCK = 32


class InputBlocks(NamedTuple):
    """Symmetric int8 in blocks along K, which a kernel quantizes within the call."""

    size: int | None  # None for the bare name.
    convention: str
    # If other products take the same input, it is quantized first, by a call that XLA finds to be
    # common to them all.
    is_shared: bool = False

    @property
    def length(self) -> int:
        return self.size or _DEFAULT_BLOCK

    def scheme_along(self, axis: int) -> Scheme:
        return Scheme("int8", axis=axis, block_size=self.length, convention=self.convention)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Activations:
    """A checked `activations=`."""

    rule: InputBlocks | Scheme | None = dataclasses.field(default=None, metadata={"static": True})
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
    is_bare_int8 = scheme == Scheme("int8") and not isinstance(activations, Scheme)
    return Activations(InputBlocks(None, "torch") if is_bare_int8 else scheme)


def as_blocks(scheme: Scheme, x: jax.Array, axes: Axes) -> InputBlocks | None:
    """`scheme` as what a kernel can do within the call, if it is."""
    extents = align_extents(extents_of(scheme, x.ndim), x.ndim)
    ungrouped = dataclasses.replace(scheme, axis=None, block_size=None, batch_dims=0)
    if ungrouped not in _IN_KERNEL or len(axes.summed) != 1:
        return None
    (summed,), k = axes.summed, x.shape[axes.summed[0]]
    spans_rows = any(extents[axis] != 1 and x.shape[axis] != 1 for axis in axes.batch + axes.free)
    size = min(extents[summed] or k, k)
    if spans_rows or not size or (size < k and size % _BLOCK_MULTIPLE):
        return None
    return InputBlocks(size, scheme.convention)


def quantized_by(scheme: Scheme, x: jax.Array, bounds: jax.Array | None = None) -> QArray:
    params = None if bounds is None else calibrate(bounds, scheme)
    return quantize(x, scheme, params)


def with_activations(
    product: Callable[[InputBlocks | None, Any, Any], jax.Array],
    x: jax.Array | QArray,
    weights: Any,
    activations: Activations,
    axes: Axes | None = None,
) -> jax.Array:
    """`product(blocks, x, weights)`, with `x` quantized beforehand or by the kernel in `blocks`.

    `axes` are those of `x`, for a product whose kernel can follow a `Scheme`.
    """
    rule, bounds = activations.rule, activations.bounds
    if rule is None or isinstance(x, QArray):
        return product(None, x, weights)
    constant: Any = lax.stop_gradient(x)
    blocks = rule if isinstance(rule, InputBlocks) else None
    if isinstance(rule, Scheme):
        blocks = as_blocks(rule, x, axes) if axes and bounds is None else None
        if not blocks:
            constant = quantized_by(rule, constant, lax.stop_gradient(bounds))
    y = product(blocks and blocks._replace(is_shared=activations.is_shared), constant, weights)
    return straight_through(partial(product, None), y, x, weights)


def without_integer_kernel(x: Any, axes: Axes, blocks: InputBlocks | None) -> jax.Array | QArray:
    """A scheme is a promise, and is kept. The bare name is only leave, which is then not taken."""
    if blocks is None or blocks.size is None:
        return x
    return quantized_by(blocks.scheme_along(axes.summed[-1]), x)
