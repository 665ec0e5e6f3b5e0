"""`QParams`: the numbers that map codes to values. Operations pass it whole."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxquant._types.names import is_float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QParams:
    """Holds a scale, with an optional zero point and an optional scale for the whole tensor.

    A value is `(code - zero_point) * (scale * tensor_scale)`. This is a pytree: `calibrate`
    returns one with float32 leaves, an optimizer can update it, and `quantize` and `fake_quantize`
    take it as their `scale`.

    Args:
      scale: One number, or one for each group.
      zero_point: Shaped like `scale`, or None for 0. Under a scheme with `offset=True` it holds
        the offset, and a value is `code * scale + offset`.
      tensor_scale: A factor on every scale, or None.

    Example:
      >>> jq.quantize([1.0], "uint8", jq.QParams(0.5, zero_point=128)).codes.tolist()
      [130]
    """

    scale: Any
    zero_point: Any = None
    tensor_scale: Any = None


def leaves_of(params: QParams) -> tuple[Any, Any, Any]:
    """The three fields, in the order in which every backend takes them."""
    return params.scale, params.zero_point, params.tensor_scale


def present(params: QParams) -> list[Any]:
    """The fields that are not None. Each is an array, or a `QArray` if it is quantized."""
    return [field for field in leaves_of(params) if field is not None]


def map_params(function: Callable[..., Any], params: QParams, *others: QParams) -> QParams:
    """Like `jax.tree.map`, but a parameter that is quantized is passed whole."""
    fields = zip(*map(leaves_of, (params, *others)), strict=True)
    return QParams(*(None if field[0] is None else function(*field) for field in fields))


def full_scale(params: QParams) -> Any:
    """What multiplies a group's levels, in XLA's float32. The parameters must be plain arrays."""
    scale = params.scale.astype(np.float32)
    return scale if params.tensor_scale is None else scale * params.tensor_scale


def has_offset(params: QParams) -> bool:
    """Among stored parameters, a zero point is an integer and an offset a float."""
    return params.zero_point is not None and is_float(params.zero_point.dtype)


def without_offset(params: QParams) -> tuple[QParams, Any]:
    """Stored parameters less their offset, and that offset or None."""
    if not has_offset(params):
        return params, None
    return dataclasses.replace(params, zero_point=None), params.zero_point
