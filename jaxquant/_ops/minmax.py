"""Parameters from each group's extremes: the step that every calibration ends with."""

from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
from jax import lax

from jaxquant._dispatch import Operation
from jaxquant._ops.convert import to_float
from jaxquant._ops.encode import QUANTIZE
from jaxquant._ops.inputs import FLOAT32
from jaxquant._pure import calibrate as pure
from jaxquant._types.formats import largest_value
from jaxquant._types.groups import Extents
from jaxquant._types.params import QParams
from jaxquant._types.plans import CalibratePlan, ExtremesPlan, QuantizePlan
from jaxquant._types.scheme import Scheme, extents_of

_EXTREMES = Operation(pure.extremes)


def _in_two_steps(plan: CalibratePlan, x: jax.Array, tensor_scale: Any, random: Any) -> Any:
    """XLA reduces across shards, and the kernel quantizes each of them."""
    scale, zero_point, _ = pure.calibrate(plan._replace(then=None), x, tensor_scale, None)
    return scale, zero_point, *QUANTIZE(plan.then, x, scale, zero_point, tensor_scale, random)


_CALIBRATE = Operation(
    pure.calibrate, mapped=lambda _: (0, 2), in_parts=lambda plan: plan.then and _in_two_steps
)


def extremes(x: jax.Array, extents: Extents) -> tuple[jax.Array, jax.Array]:
    low, high = _EXTREMES(ExtremesPlan(extents), lax.stop_gradient(x))
    return low, high


def minmax(
    x: jax.Array,
    scheme: Scheme,
    then: QuantizePlan | None = None,
    random: jax.Array | None = None,
) -> tuple[QParams, jax.Array]:
    """The stored parameters of `x`, and what `then` makes of it in the same pass."""
    x = lax.stop_gradient(x)
    tensor_scale = _tensor_scale(x, scheme)
    plan = _plan(scheme, extents_of(scheme, x.ndim))._replace(then=then)
    scale, zero_point, output = _CALIBRATE(plan, x, tensor_scale, random)
    return QParams(scale, zero_point, tensor_scale), output


def params_for_bounds(
    low: jax.Array, high: jax.Array, scheme: Scheme, tensor_scale: jax.Array | None = None
) -> QParams:
    """The stored parameters of groups with these extremes. Non-finite bounds are ignored."""
    pairs = lax.stop_gradient(jnp.stack([low, high], axis=-1))
    factor = _tensor_scale(pairs, scheme) if tensor_scale is None else tensor_scale[..., None]
    scale, zero_point, _ = _CALIBRATE(_plan(scheme, (None,)), pairs, factor, None)
    return jax.tree.map(lambda leaf: leaf.squeeze(-1), QParams(scale, zero_point, factor))


def trainable(params: QParams) -> QParams:
    return jax.tree.map(to_float, params)


def _plan(scheme: Scheme, extents: Extents) -> CalibratePlan:
    format = scheme._code_format
    return CalibratePlan(
        format,
        extents,
        scheme.symmetric,
        largest_value(format),
        scheme.scale_dtype,
        scheme.scale_rule,
    )


def _tensor_scale(x: jax.Array, scheme: Scheme) -> jax.Array | None:
    if not scheme._has_two_levels:
        return None
    plan = _plan(scheme, (None,) * (x.ndim - scheme.batch_dims))
    largest = plan.largest * float(ml_dtypes.finfo(scheme.scale_dtype).max)
    return _CALIBRATE(plan._replace(largest=largest, scale_dtype=FLOAT32), x, None, None)[0]
