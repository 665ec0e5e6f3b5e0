"""`activations=`: how a product may quantize its float operand."""

import dataclasses
from typing import Any, NamedTuple

import jax

from jaxquant._convert.quantize import quantized
from jaxquant._products.contraction import Axes
from jaxquant._types.groups import align_extents
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import CONVENTIONS, Scheme, as_scheme, extents_of

# What the kernels can quantize by, in blocks of whole vectors.
_IN_KERNEL = Scheme("int8"), Scheme("int8", convention="torch")
_BLOCK_MULTIPLE = 16
# For the bare name. In longer blocks, an outlier costs more of its neighbours their precision.
_DEFAULT_BLOCK = 32


class InputBlocks(NamedTuple):
    """Symmetric int8 in blocks along K, which a kernel quantizes within the call."""

    size: int | None  # None for the bare name.
    convention: str

    @property
    def length(self) -> int:
        return self.size or _DEFAULT_BLOCK


Activations = InputBlocks | Scheme | None


def check_activations(activations: Any) -> Activations:
    if activations is None:
        return None
    try:
        scheme = as_scheme(activations)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"`activations` must be None, 'int8' or another scheme. {error}"
        ) from None
    is_bare_int8 = scheme == Scheme("int8") and not isinstance(activations, Scheme)
    return InputBlocks(None, "torch") if is_bare_int8 else scheme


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


def quantized_by(scheme: Scheme, x: jax.Array) -> QArray:
    return quantized(x, None, None, scheme, CONVENTIONS[scheme.convention].rounding)


def without_integer_kernel(x: Any, axes: Axes, blocks: InputBlocks | None) -> jax.Array | QArray:
    """A scheme is a promise, and is kept. The bare name is only leave, which is then not taken."""
    if blocks is None or blocks.size is None:
        return x
    scheme = Scheme(
        "int8", axis=axes.summed[-1], block_size=blocks.size, convention=blocks.convention
    )
    return quantized_by(scheme, x)
