"""What a scheme that was given by name needs for gradients."""

import dataclasses

from jaxquant._types.names import DTYPES
from jaxquant._types.scheme import E8M0, Scheme


def without_clipping(scheme: Scheme, *, is_stochastic: bool) -> Scheme:
    """Clipping a block's largest value would bias every sum that it is in.

    The nearest scale of nvfp4 errs both ways, which biases only stochastic rounding.
    """
    clips = scheme.scale_dtype == E8M0 or (scheme._has_two_levels and is_stochastic)
    return dataclasses.replace(scheme, scale_rule="ceil") if clips else scheme


def without_float16(scheme: Scheme) -> Scheme:
    """The scales of small gradients would underflow."""
    if scheme.scale_scheme:
        return dataclasses.replace(scheme, scale_scheme=without_float16(scheme.scale_scheme))
    is_narrow = scheme.scale_dtype.name == "float16"
    return dataclasses.replace(scheme, scale_dtype=DTYPES["float32"]) if is_narrow else scheme
