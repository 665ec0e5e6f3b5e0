"""`QParams`: the numbers that map codes to values."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxquant._types.names import is_float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QParams:
    """A scale, with an optional zero point and an optional second scale for the whole tensor.

    A value is `(code - zero_point) * (scale * tensor_scale)`. This is a pytree: `calibrate`
    returns one with float32 leaves, an optimizer can update it, and `quantize` and `fake_quantize`
    take it as their `scale`. Under a scheme with `offset=True`, `zero_point` holds the offset, and
    a value is `code * scale + offset`.

    >>> jq.quantize([1.0], "uint8", jq.QParams(0.5, zero_point=128)).codes.tolist()
    [130]
    """

    scale: Any
    zero_point: Any = None
    tensor_scale: Any = None


def leaves_of(params: QParams) -> tuple[Any, Any, Any]:
    """The three fields, in the order in which every backend takes them."""
    return params.scale, params.zero_point, params.tensor_scale


def map_params(function: Callable[..., Any], params: QParams, *others: QParams) -> QParams:
    """Like `jax.tree.map`, but a parameter that is quantized is passed whole."""
    fields = zip(*map(leaves_of, (params, *others)), strict=True)
    return QParams(*(None if field[0] is None else function(*field) for field in fields))


def has_offset(params: QParams) -> bool:
    """Among stored parameters, a zero point is an integer and an offset a float."""
    return params.zero_point is not None and is_float(params.zero_point.dtype)


def without_offset(params: QParams) -> tuple[QParams, Any]:
    """Stored parameters less their offset, and that offset or None."""
    if not has_offset(params):
        return params, None
    return dataclasses.replace(params, zero_point=None), params.zero_point
