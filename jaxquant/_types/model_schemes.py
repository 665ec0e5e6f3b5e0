"""What a name such as "int4" means for a model, wherever it is given.

Both functions give a scheme for a matrix whose last axis is contracted, with its axes counted from
the right. A `Scheme` keeps its own groups and scale rule.
"""

import dataclasses
from typing import Any

from jaxquant._types.scheme import E8M0, Scheme, SchemeLike, as_scheme, named_axes, with_axes

# In longer blocks, an outlier costs more of its neighbours their precision.
BLOCK = 32


def weight_scheme(given: SchemeLike, *, in_blocks: bool = False) -> Scheme:
    """For (out, in) weights. A bare format has blocks under 8 bits, and else a scale an output.

    A trellis has one too: it is for rotated weights, whose blocks are all alike.
    """
    if as_scheme(given)._is_trellis:
        return _for_matrix("weights", "(out, in)", given, {"axis": -2, "scale_dtype": "float16"})
    in_blocks |= as_scheme(given)._code_format.bits < 8
    groups = {"block_size": BLOCK, "scale_dtype": "float16"} if in_blocks else {"axis": -2}
    return _for_matrix("weights", "(out, in)", given, groups)


def activation_scheme(given: SchemeLike) -> Scheme:
    """For (rows, in) activations. A bare format has blocks, but an 8-bit float a scale a row."""
    scheme = as_scheme(given)
    groups: dict[str, Any] = {"axis": -2}
    if scheme == Scheme("int8"):
        groups = {"block_size": BLOCK, "convention": "torch"}
    elif scheme._code_format.bits < 8 or scheme == Scheme("uint8"):
        groups = {"block_size": BLOCK}
    return _for_matrix("activations", "(rows, in)", given, groups)


def _for_matrix(argument: str, axes: str, given: SchemeLike, groups: dict[str, Any]) -> Scheme:
    scheme = as_scheme(given)
    if scheme.batch_dims:
        raise ValueError(
            f"`{argument}` is written for one {axes} matrix, and stacks of them are found by "
            f"their use, so leave `batch_dims` out of {scheme}."
        )
    is_name = not isinstance(given, Scheme)
    if is_name and not named_axes(scheme, 2):
        scheme = dataclasses.replace(scheme, **groups)
    # Scales that round down clip a block's largest value. Only fp4 gains more by its finer steps.
    if is_name and scheme.scale_dtype == E8M0 and scheme._code_format.bits > 4:
        scheme = dataclasses.replace(scheme, scale_rule="ceil")
    try:
        return with_axes(scheme, named_axes(scheme, 2))
    except ValueError as error:
        raise ValueError(f"`{argument}` is written for an {axes} matrix. {error}") from None
