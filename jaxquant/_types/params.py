"""`QParams`: the numbers that map codes to values."""

import dataclasses
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QParams:
    """A scale, with an optional zero point and an optional second scale for the whole tensor.

    A value is `(code - zero_point) * (scale * tensor_scale)`. This is a pytree: `calibrate`
    returns one with float32 leaves, an optimizer can update it, and `quantize` and `fake_quantize`
    take it as their `scale`.

    >>> jq.quantize([1.0], "uint8", jq.QParams(0.5, zero_point=128)).codes.tolist()
    [130]
    """

    scale: Any
    zero_point: Any = None
    tensor_scale: Any = None


def leaves_of(params: QParams) -> tuple[Any, Any, Any]:
    """The three fields, in the order in which every backend takes them."""
    return params.scale, params.zero_point, params.tensor_scale
