"""Parameters from each group's extremes: the step that every calibration ends with."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
from jax import lax

from jaxquant._backends.dispatch import run
from jaxquant._backends.plans.calibrate import (
    CalibrateOperands,
    CalibratePlan,
    ExtremesOperands,
    ExtremesPlan,
)
from jaxquant._backends.plans.convert import QuantizePlan
from jaxquant._ops.calibrate.rules import absmean, params_by_rule
from jaxquant._ops.convert.decode import plain
from jaxquant._ops.convert.encode import encode_by
from jaxquant._ops.convert.floats import to_float
from jaxquant._types.groups import Extents
from jaxquant._types.names import FLOAT32
from jaxquant._types.params import QParams, leaves_of
from jaxquant._types.scheme import Scheme, extents_of


def extremes(x: jax.Array, extents: Extents) -> tuple[jax.Array, jax.Array]:
    low, high = run(ExtremesPlan(extents), ExtremesOperands(lax.stop_gradient(x)))
    return low, high


def bounds(x: jax.Array, scheme: Scheme) -> tuple[jax.Array, jax.Array]:
    """What a scheme's rule reads of each group: its extremes, or its mean magnitude both ways."""
    extents = extents_of(scheme, x.ndim)
    if scheme.scale_rule != "absmean":
        return extremes(x, extents)
    mean = absmean(lax.stop_gradient(x), extents)
    return -mean, mean


def check_takes_ranges(scheme: Scheme, user: str) -> None:
    if scheme.scale_rule == "absmean":
        raise ValueError(f"{user} finds a range, which `scale_rule='absmean'` has no use for.")


def minmax(
    x: jax.Array,
    scheme: Scheme,
    quantize: QuantizePlan | None = None,
    random: jax.Array | None = None,
    marks_nonfinite: bool = False,
) -> tuple[QParams, Any]:
    """The stored parameters of `x`, and what `quantize` makes of it in the same pass."""
    x = lax.stop_gradient(x)
    if not scheme._has_plain_calibration:
        assert not marks_nonfinite
        params = params_by_rule(*bounds(x, scheme), scheme)
        return params, quantize and encode_by(scheme, quantize, x, params, random)
    tensor_scale = _tensor_scale(x, scheme)
    plan = CalibratePlan.for_scheme(scheme, extents_of(scheme, x.ndim), quantize)
    plan = replace(plan, marks_nonfinite=marks_nonfinite)
    scale, zero_point, output = run(plan, CalibrateOperands(x, tensor_scale, random))
    return QParams(scale, zero_point, tensor_scale), output


def params_for_bounds(
    low: jax.Array, high: jax.Array, scheme: Scheme, tensor_scale: jax.Array | None = None
) -> QParams:
    """The stored parameters of groups with these extremes. Non-finite bounds are ignored."""
    if not scheme._has_plain_calibration:
        return params_by_rule(*lax.stop_gradient((low, high)), scheme, tensor_scale)
    pairs = lax.stop_gradient(jnp.stack([low, high], axis=-1))
    factor = _tensor_scale(pairs, scheme) if tensor_scale is None else tensor_scale[..., None]
    plan = CalibratePlan.for_scheme(scheme, (None,))
    scale, zero_point, _ = run(plan, CalibrateOperands(pairs, factor))
    return jax.tree.map(lambda leaf: leaf.squeeze(-1), QParams(scale, zero_point, factor))


def trainable(params: QParams) -> QParams:
    return jax.tree.map(to_float, QParams(*map(plain, leaves_of(params))))


def _tensor_scale(x: jax.Array, scheme: Scheme) -> jax.Array | None:
    if not scheme._has_two_levels:
        return None
    plan = CalibratePlan.for_scheme(scheme, (None,) * (x.ndim - scheme.batch_dims))
    largest = plan.largest * float(ml_dtypes.finfo(scheme.scale_dtype).max)
    return run(replace(plan, largest=largest, scale_dtype=FLOAT32), CalibrateOperands(x))[0]
