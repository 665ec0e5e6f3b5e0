"""Padding in calibration data, which must not count."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxquant._arguments.arrays import as_array
from jaxquant._interpret.labels import replicated
from jaxquant._interpret.tracked import long_axes
from jaxquant._ops.products.contraction import lengths
from jaxquant._types.groups import Shape


@dataclasses.dataclass(frozen=True, eq=False)
class Masked:
    """Marks the padding in one batch of `data`, or in that which gives a quantizer its ranges.

    The model does not get the mask. It applies to each array whose leading axes have its shape, or
    have been joined into one. From there it follows their rows to each product and output, as
    when they are transposed, sorted by expert or split among shards.

    Args:
      arguments: The batch: a tuple of the arguments that follow the parameters.
      mask: Booleans or integers that are 0 for padding, such as of the shape (batch, tokens).

    Example:
      >>> w, x = jnp.eye(2) * 0.75, jnp.array([[1.0, 1.0], [99.0, 99.0]])
      >>> data = [jq.Masked((x,), mask=[True, False])]
      >>> jq.compare(lambda w, x: x @ w, w, jq.quantize(w, "int2", 1.0), data).loss
      0.0625
    """

    arguments: Any
    mask: Any

    def __post_init__(self) -> None:
        mask = as_array("mask", self.mask)
        if mask.dtype.kind not in "biu" or not mask.ndim:
            raise TypeError(
                f"`mask` must be an array of booleans or integers, but holds {mask.dtype} of the "
                f"shape {mask.shape}."
            )
        object.__setattr__(self, "mask", mask)


class Masks(NamedTuple):
    """Those of one batch."""

    given: Any
    # For each array of floats that the model returns: None, or booleans that broadcast against it.
    outputs: list[Any] | None = None


def masked_axes(mask: Any, shape: Shape, kept: Sequence[int] = ()) -> int:
    """How many leading axes `mask` covers, of which none may be `kept`. 0 if it does not apply."""
    own = lengths(mask.shape, long_axes(mask.shape))
    for count in range(1, min((len(shape), *kept)) + 1):
        if lengths(shape, long_axes(shape[:count])) in (own, (math.prod(own),)):
            return count
    return 0


def spread_mask(mask: Any, shape: Shape, count: int) -> jax.Array:
    """Booleans that broadcast against an array of which `mask` covers `count` axes."""
    return replicated(jnp.asarray(mask, bool)).reshape(shape[:count] + (1,) * (len(shape) - count))
