"""The quantize primitive, for the operations that compute codes on the way."""

from typing import Any

import jax
from jax import lax

from jaxquant._dispatch import Operation
from jaxquant._ops.inputs import check_rounding
from jaxquant._pure import quantize as pure
from jaxquant._types.formats import Codebook
from jaxquant._types.params import QParams, leaves_of
from jaxquant._types.plans import QuantizePlan, Rounding
from jaxquant._types.scheme import CONVENTIONS, Scheme, extents_of

QUANTIZE = Operation(pure.quantize, mapped=lambda _: (0, 4))


def check_scheme_rounding(scheme: Scheme, rounding: str | None, key: Any) -> tuple[str, Any]:
    if rounding is not None and isinstance(scheme._code_format, Codebook):
        raise ValueError(
            f"`rounding` must be None for a codebook, which takes the nearest entry, but is "
            f"{rounding!r}."
        )
    return check_rounding(rounding, CONVENTIONS[scheme.convention].rounding, key)


def plan_for(scheme: Scheme, ndim: int, rounding: Rounding, output: str) -> QuantizePlan:
    formula = CONVENTIONS[scheme.convention].formula
    return QuantizePlan(scheme._code_format, extents_of(scheme, ndim), formula, rounding, output)


def encode(
    plan: QuantizePlan, x: jax.Array, params: QParams, random: jax.Array | None
) -> jax.Array:
    """The plan's output for stored parameters, as a constant."""
    return QUANTIZE(plan, *lax.stop_gradient((x, *leaves_of(params))), random)[0]
