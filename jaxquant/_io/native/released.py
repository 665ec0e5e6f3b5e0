"""Where the trees in files of release 0.1 differ from those that `like` holds."""

import dataclasses
import itertools
from typing import Any

import jax

from jaxquant._arguments.paths import (
    Keys,
    is_variable,
    path_of,
    with_children,
)
from jaxquant._ops.moves.low_rank import stacked_axes
from jaxquant._training.learned.quantizer import Recalibrated
from jaxquant._types.adapter import Adapted
from jaxquant._types.frozen import HEXADECIMAL_BITS
from jaxquant._types.scheme import E8M0
from jaxquant._types.suspect import warn


def check_scale_rule(keys: Keys, node: Any) -> None:
    """Release 0.1 stored no schemes. Only a quantizer without stored scales needs their rule."""
    if not isinstance(node, Recalibrated) or node.scheme.scale_rule != "ceil":
        return
    if node.scheme.scale_dtype == E8M0 and node.scheme._code_format.bits > 4:
        warn(
            f"The file has no scheme for the quantizer at {path_of(keys)!r}, so its MX scales "
            f"round up, as those of `like` do. Under a name such as 'mxfp8', release 0.1 rounded "
            f"them down. For those values, make `like` with the name in a Scheme, as in "
            f"`weights=Scheme('mxfp8')`. Saving the result stores its scheme."
        )


def _abstract_factor(keys: Keys, stored: dict[Keys, Any]) -> jax.ShapeDtypeStruct | None:
    """The shape of a factor in the file, or of its compressed moment."""
    array: Any = stored.get(keys, stored.get((*keys, "codes")))
    return jax.ShapeDtypeStruct(array.shape, "float32") if hasattr(array, "shape") else None


def with_stored_factors(keys: Keys, own: Adapted, stored: dict[Keys, Any]) -> Adapted:
    """Release 0.1 took heads for a stack, and gave each place of a tied weight its own factors."""
    down, up = (_abstract_factor((*keys, name), stored) for name in ("down", "up"))
    if down is None or up is None or stacked_axes(own.base, down.shape, up.shape) is None:
        return own
    if own.up is None:
        return dataclasses.replace(own, down=down, up=up, _tie=None) if own._borrows else own
    shapes = [jax.tree.leaves(factor)[0].shape for factor in (own.down, own.up)]
    if shapes == [down.shape, up.shape] or shapes[1][-1] != up.shape[-1]:
        return own
    if is_variable(own.up):
        down, up = with_children(own.down, [down]), with_children(own.up, [up])
    return dataclasses.replace(own, down=down, up=up)


def has_hexadecimal_digits(keys: Keys, own: Any, stored: Any) -> bool:
    """Whether it is a quantizer's frozen part as release 0.1 had it, which is still read."""
    is_frozen = any(a in ("start", "lower") and type(b) is int for a, b in itertools.pairwise(keys))
    shape = getattr(stored, "shape", ())
    if not is_frozen or not shape:
        return False
    if keys[-1] == "grids":  # Those of its moment go with the codes, whose shape is checked.
        return True
    return getattr(own, "shape", ()) == (*shape[:-1], (shape[-1] - 1) * HEXADECIMAL_BITS + 1)
