"""`fake_quantize`, with the derivatives of LSQ and LSQ+ as torch has them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr
from jax.typing import ArrayLike

from jaxquant._arguments.arrays import as_array, as_floats
from jaxquant._arguments.parameters import given_params, shaped_params
from jaxquant._arguments.rounding import check_scheme_rounding
from jaxquant._arguments.shardings import as_varying_as
from jaxquant._backends.dispatch import define_jvp, define_transpose, run
from jaxquant._backends.plans.convert import QuantizePlan, TangentOperands, TangentPlan
from jaxquant._backends.xla.blocks import Blocks
from jaxquant._backends.xla.tangent import quotient
from jaxquant._ops.calibrate.minmax import minmax
from jaxquant._ops.convert.arithmetic import shifted, straight_through
from jaxquant._ops.convert.cast import nearest
from jaxquant._ops.convert.custom_tangent import with_tangent
from jaxquant._ops.convert.decode import has_scale_tangent, plain_params, scale_tangent
from jaxquant._ops.convert.encode import encode, random_operand
from jaxquant._ops.convert.floats import to_float, to_values
from jaxquant._ops.convert.parameters import rounded_params
from jaxquant._types.checks import check_choice
from jaxquant._types.formats import Codebook, CodeFormat, FloatFormat, Trellis
from jaxquant._types.names import FLOAT32, is_float
from jaxquant._types.params import QParams, full_scale, without_offset
from jaxquant._types.qarray import QArray, fits
from jaxquant._types.scheme import Scheme, SchemeLike, as_scheme, extents_of, with_float32_scales

Estimator = str | Callable[[jax.Array, jax.Array], ArrayLike]

# This plan scales each element of `tangent`, so it is its own derivative and its own transpose.
define_jvp(
    TangentPlan, lambda plan, operands, d: run(plan, operands._replace(tangent=d.tangent))[0]
)
define_transpose(
    TangentPlan, lambda plan, operands, d_y: run(plan, operands._replace(tangent=d_y))[0]
)


def fake_quantize(
    x: ArrayLike,
    scheme: SchemeLike,
    scale: ArrayLike | QParams | None = None,
    zero_point: ArrayLike | None = None,
    *,
    rounding: str | None = None,
    key: jax.Array | None = None,
    estimator: Estimator = "clipped",
) -> jax.Array:
    """Computes `dequantize(quantize(x, ...))` bit for bit, with useful derivatives.

    NaN stays NaN, so that a diverged run shows. ±inf saturate. It is differentiable in `x`, `scale`
    and `zero_point`. A scale that is calibrated within the call is a constant.

    Args:
      x: An array of floats.
      scheme, scale, zero_point, rounding, key: As for `quantize`.
      estimator: The derivative by `x`. `"clipped"` is 1 where the code is in range before it is
        clamped, and 0 elsewhere. `"identity"` is 1 everywhere. A function `slope(v, inside)` gets
        `v = x / scale` and that mask, and returns the derivative.

    Returns:
      An array of the shape and dtype of `x`.

    Example:
      >>> x = jnp.array([127.0, 127.4, 127.6, 1e10])
      >>> jq.fake_quantize(x, "int8", 1.0).tolist()
      [127.0, 127.0, 127.0, 127.0]
      >>> jax.grad(lambda x: jq.fake_quantize(x, "int8", 1.0).sum())(x).tolist()
      [1.0, 1.0, 0.0, 0.0]
    """
    scheme = as_scheme(scheme)
    mode, key = check_scheme_rounding(scheme, rounding, key)
    arguments = as_floats("x", x), given_params(scheme, scale, zero_point), key, scheme, mode
    if callable(estimator):
        # It may close over traced values, which must not end up in a compilation cache.
        return _fake_quantize(*arguments, estimator)
    choices = ("clipped", "identity")
    return round_trip(*arguments, check_choice("estimator", estimator, choices, "a function"))


class _Options(NamedTuple):
    scheme: Scheme
    plan: QuantizePlan
    estimator: str | Jaxpr


def _fake_quantize(
    source: Any, params: QParams | None, key: Any, scheme: Scheme, mode: str, estimator: Estimator
) -> jax.Array:
    x = to_values(jnp.asarray(source))
    if not scheme._has_plain_parameters or (params and isinstance(params.scale, QArray)):
        y = _by_plain_parameters(to_float(x), params, key, scheme, mode, estimator)
        return nearest(y, source.dtype)
    if params is not None:
        params = shaped_params(params, scheme, x.shape)
        params = jax.tree.map(lambda leaf: to_float(leaf) if is_float(leaf.dtype) else leaf, params)
    rounding, random = random_operand(mode, key, x)
    x = as_varying_as(x, (params, random))
    slope, captured = _traced_slope(estimator, x) if callable(estimator) else (estimator, [])
    options = _Options(scheme, QuantizePlan.for_scheme(scheme, x.ndim, "values", rounding), slope)
    y = _with_estimator(options, x, params, random, captured)
    return y if y.dtype == source.dtype else nearest(y, source.dtype)


round_trip = jax.jit(_fake_quantize, static_argnums=(3, 4, 5))


def _by_plain_parameters(
    x: jax.Array, params: QParams | None, key: Any, scheme: Scheme, mode: str, estimator: Estimator
) -> jax.Array:
    """The round trip under the float32 scales that the stored ones stand for, around the offset."""
    if params is None:
        stored = plain_params(minmax(x, scheme)[0], scheme)
    else:
        given = shaped_params(params, scheme, x.shape)
        stored = plain_params(rounded_params(lax.stop_gradient(given), scheme), scheme)
        floats = jax.tree.map(to_float, (stored, plain_params(given, scheme)))
        stored = jax.tree.map(straight_through, *floats)
    stored, offset = jax.tree.map(to_float, stored), None
    if scheme.offset:
        stored, offset = without_offset(stored)
    around: Any = partial(_around_offset, scheme, mode)
    if params is None or offset is None or estimator == "clipped":
        return around(x, stored, offset, key, estimator)
    # The estimator is for `x` alone. An offset moves the clipped values, as a zero point does.
    y = around(x, stored, lax.stop_gradient(offset), key, estimator)
    key = key if key is None else jax.random.clone(key)
    return straight_through(y, y + around(*lax.stop_gradient((x, stored)), offset, key, "clipped"))


def _around_offset(
    scheme: Scheme,
    mode: str,
    x: jax.Array,
    stored: QParams,
    offset: jax.Array | None,
    key: Any,
    estimator: Estimator,
) -> jax.Array:
    blocks, scales = Blocks(x.shape, extents_of(scheme, x.ndim)), with_float32_scales(scheme)
    moved = x if offset is None else shifted(blocks, x, -offset)
    y = _fake_quantize(moved, stored, key, scales, mode, estimator)
    if scheme.scale_scheme:
        # Under a scale that became 0 every value would count as clipped, and never move again.
        values, passed = blocks.split(y), blocks.split(straight_through(y, moved))
        y = blocks.join(jnp.where(blocks.split(stored.scale) == 0, passed, values))
    return y if offset is None else shifted(blocks, y, offset)


def _traced_slope(estimator: Callable[..., ArrayLike], x: jax.Array) -> tuple[Jaxpr, list[Any]]:
    """The estimator, and what it closes over. Those values may be gone when a derivative is due."""

    def slope(v: jax.Array, inside: jax.Array) -> jax.Array:
        result = as_array("estimator(v, inside)", estimator(v, inside))
        if not fits((1,) * (v.ndim - result.ndim) + result.shape, v.shape):
            raise ValueError(
                f"`estimator` must return a scalar or an array of shape {v.shape}, but returns "
                f"the shape {result.shape}."
            )
        return jnp.broadcast_to(jnp.asarray(result, FLOAT32), v.shape)

    traced = jax.make_jaxpr(slope)(
        *(jax.typeof(x).update(dtype=t) for t in (FLOAT32, np.dtype(bool)))
    )
    return traced.jaxpr, list(traced.consts)


def _with_estimator(
    options: _Options, x: jax.Array, params: QParams | None, random: Any, captured: list[Any]
) -> jax.Array:
    constant, given = lax.stop_gradient((x, params))
    if given is None:
        stored, y = minmax(constant, options.scheme, options.plan, random)
    else:
        stored = rounded_params(given, options.scheme)
        y = encode(options.plan, constant, stored, random)

    def tangent(primals: Any, tangents: Any) -> jax.Array:
        _, d_x, d_params, *_ = tangents
        # As a checkpoint, it keeps only its arguments for the backward pass, and no mask.
        return jax.checkpoint(partial(_tangent, options), prevent_cse=False)(
            *primals[1:], d_x, d_params or QParams(None)
        )

    return with_tangent(tangent, y, x, params, stored, random, captured)


def _tangent(
    options: _Options,
    x: jax.Array,
    params: QParams | None,
    stored: QParams,
    random: jax.Array | None,
    captured: list[Any],
    d_x: jax.Array | None,
    d_params: QParams,
) -> jax.Array:
    blocks = Blocks(x.shape, options.plan.extents)
    constants = *lax.stop_gradient((x, stored)), random
    followed = jax.tree.map(_stored_with_tangent, stored, params or stored)
    scale, zero_point = full_scale(followed), followed.zero_point

    def derivative(by: Literal["input", "scale"], tangent: jax.Array) -> jax.Array:
        return run(TangentPlan(options.plan, by), TangentOperands(tangent, *constants))[0]

    def spread(per_group: jax.Array) -> jax.Array:
        return blocks.join(blocks.split(jnp.ones_like(x, FLOAT32)) * blocks.split(per_group))

    # XLA drops the mask unless a part below uses it.
    inside = encode(replace(options.plan, output="inside"), x, stored, random)
    parts = []
    if d_x is not None:
        d_x = d_x.astype(FLOAT32)
        if isinstance(options.estimator, Jaxpr):
            v = quotient(blocks, x, scale)
            parts.append(jax.core.eval_jaxpr(options.estimator, captured, v, inside)[0] * d_x)
        else:
            parts.append(d_x if options.estimator == "identity" else derivative("input", d_x))
    if has_scale_tangent(d_params):
        # Rounding is straight-through, so to second order its error is a constant.
        d_full = scale_tangent(followed, d_params)
        parts.append(derivative("scale", spread(d_full)))
        if (far := _far_level(options.plan.format, stored.zero_point)) is not None:
            # Under a negative scale some values lie on the side without levels, and give it no
            # gradient. They pull as they did just before it crossed zero.
            pull = jnp.where(jnp.signbit(scale), far, 0)
            stranded = x.astype(FLOAT32) * spread(pull) > 0
            parts.append(jnp.where(stranded, spread(pull * d_full), 0))
        if params and params.zero_point is not None and is_float(params.zero_point.dtype):
            # Zero, but not to second order: a clipped value's level moves with the zero point.
            moved = lax.stop_gradient(zero_point) - zero_point
            parts.append(jnp.where(inside, 0, spread(moved * d_full)))
    if d_params.zero_point is not None:
        parts.append(jnp.where(inside, 0, spread(-scale * d_params.zero_point)))
    return sum(parts, jnp.zeros_like(x, FLOAT32)).astype(x.dtype)


def _far_level(format: CodeFormat, zero_point: jax.Array | None) -> ArrayLike | None:
    """The other end of levels that end at 0, and otherwise 0. None if that is so in every group."""
    if isinstance(format, FloatFormat | Trellis):
        return None
    ends = format.values if isinstance(format, Codebook) else (format.low, format.high)
    if zero_point is None:
        return float(ends[0] + ends[-1]) if 0 in (ends[0], ends[-1]) else None
    low, high = (end - zero_point.astype(FLOAT32) for end in ends)
    return jnp.where(low * high == 0, low + high, 0)


def _stored_with_tangent(stored: jax.Array, given: jax.Array) -> jax.Array:
    """A stored parameter in float32, with the derivatives of the given one."""
    value = to_float(lax.stop_gradient(stored))
    return value - (lax.stop_gradient(given) - given) if given.dtype == FLOAT32 else value
