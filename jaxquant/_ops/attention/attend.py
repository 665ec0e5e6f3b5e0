"""Attention over arrays with named axes: what `dot_product_attention` and `quantized` both call."""

import dataclasses
import string
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxquant._backends.dispatch import backend_name, define_jvp, run
from jaxquant._backends.plans.attention import (
    HIDING_BIAS,
    AttentionOperands,
    AttentionPlan,
    Axes,
    score_dtype,
)
from jaxquant._backends.plans.stored import Stored, stored_operands
from jaxquant._backends.xla.attention import unmapped_attention
from jaxquant._backends.xla.backend import evaluate
from jaxquant._ops.convert.custom_tangent import with_tangent
from jaxquant._ops.convert.decode import plain_params
from jaxquant._ops.products.carried import in_stored_basis
from jaxquant._ops.products.contraction import axes_from
from jaxquant._types.declined import DeclinedError
from jaxquant._types.names import DTYPE_FORMATS, FLOAT32, NATIVE_FP8, VALUE_DTYPES
from jaxquant._types.params import QParams, full_scale, map_params, present
from jaxquant._types.qarray import QArray

_READ_AS_THEY_ARE = (*VALUE_DTYPES, np.dtype(np.float64))


def attend(
    query: jax.Array, key: jax.Array | QArray, value: jax.Array | QArray, axes: Axes, **options: Any
) -> tuple[jax.Array, jax.Array | None]:
    """The output, and the logsumexp if it is asked for. `plan_attention` has the options."""
    dtype = options.get("dtype")
    output, residual = run(*plan_attention(query, key, value, axes, **options))
    return output.astype(query.dtype if dtype is None else dtype), residual


def attend_on_kernel(
    *arguments: Any, varies: jax.Array | None, **options: Any
) -> tuple[jax.Array, str]:
    """The output and the backend's name, for a caller with its own way to do without a kernel.

    `varies` is a mask that the bias stands in for. Unlike a bias, it also stops derivatives.
    """
    plan, operands = plan_attention(*arguments, **options)
    if (backend := backend_name(plan, operands)) == "jax":
        raise DeclinedError("no kernel serves it here")
    y = run(plan, operands)[0]

    def tangent(primals: Any, tangents: Any) -> jax.Array:
        form = partial(unmapped_attention, varies=primals[2])
        return _tangent(plan, primals[1], tangents[1], form)

    return y if varies is None else with_tangent(tangent, y, operands, varies), backend


def plan_attention(
    query: jax.Array,
    key: jax.Array | QArray,
    value: jax.Array | QArray,
    axes: Axes,
    *,
    scale: float | jax.Array = 1.0,
    soft_cap: float | None = None,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    fill: float = -np.inf,
    window: tuple[int | None, int | None] = (None, None),
    query_lengths: jax.Array | None = None,
    key_lengths: jax.Array | None = None,
    key_index: Sequence[ArrayLike] = (),
    value_index: Sequence[ArrayLike] = (),
    dtype: np.dtype | None = None,
    has_residual: bool = False,
    precision: Any = None,
) -> tuple[AttentionPlan, AttentionOperands]:
    """Plans `softmax(where(mask, cap(scale * q k) + bias, fill)) v`, and perhaps the logsumexp.

    The caller has checked that the shapes fit `axes`. `window` and `key_lengths` mask as `mask`
    does, and a query past its length gives 0. An index has a scalar for each `#` of its array, and
    is clamped. The result has `dtype`, by default the query's, or float32 if that is under 16 bits.
    """
    assert fill <= HIDING_BIAS, "a masked position would keep some weight"
    dtype = query.dtype if dtype is None else dtype
    if isinstance(scale, jax.Array):
        query, scale = query.astype(score_dtype(query)) * scale.astype(score_dtype(query)), 1.0
    if query.dtype not in _READ_AS_THEY_ARE:
        query = query.astype(FLOAT32)
    query, key = _in_stored_basis(query, key, axes.query, axes.key)
    key_axes, stored_key, *keys = _cache(key, axes.key, key_index)
    value_axes, stored_value, *values = _cache(value, axes.value, value_index)
    plan = AttentionPlan(
        axes._replace(key=key_axes, value=value_axes),
        stored_key,
        stored_value,
        dtype if dtype in _READ_AS_THEY_ARE else FLOAT32,
        float(scale),
        soft_cap,
        float(fill),
        window,
        has_residual,
        precision or jax.default_matmul_precision.value or "default",
    )
    bias = None if bias is None else bias.astype(score_dtype(query))
    operands = (query, *keys, *values, bias, mask, query_lengths, key_lengths)
    return plan, AttentionOperands._make(operands)


def attend_again(plan: AttentionPlan, operands: Any) -> tuple[list[jax.Array], str]:
    """Runs a traced plan on `QArray`s in place of its float caches. It also names the backend.

    Each comes in a pair, with a list that has the index of a layer if it is a stack.
    """
    if operands.key_index is not None or operands.value_index is not None:
        raise DeclinedError("its caches are indexed already")
    # The axes that `vmap` has added get letters.
    spare = "".join(x for x in string.ascii_uppercase if x not in plan.axes.query)
    axes = Axes(*(spare[: operands.query.ndim - len(plan.axes.query)] + x for x in plan.axes))
    for name in "key", "value":
        cache, letters = getattr(operands, name), getattr(axes, name)
        cache, index = cache if isinstance(cache, tuple) else (cache, [])
        if isinstance(cache, QArray):
            letters = "#" * len(index) + letters
            if name == "key":
                query, cache = _in_stored_basis(operands.query, cache, axes.query, letters)
                operands = operands._replace(query=query)
            letters, stored, data, params, indices = _cache(cache, letters, index)
            arrays = {name: data, f"{name}_params": params, f"{name}_index": indices}
            operands, axes = operands._replace(**arrays), axes._replace(**{name: letters})
            plan = dataclasses.replace(plan, **{name: stored})  # type: ignore[arg-type]
    plan = dataclasses.replace(plan, axes=axes)
    return [y for y in run(plan, operands) if y is not None], backend_name(plan, operands)


def _in_stored_basis(query: Any, key: Any, query_axes: str, key_axes: str) -> tuple[Any, Any]:
    """Rotates the query in place of the keys, if they are rotated along their depth."""
    if not isinstance(key, QArray):
        return query, key
    sides = (
        axes_from((), [letters.index("d")], len(letters)) for letters in (query_axes, key_axes)
    )
    return in_stored_basis(query, next(sides), key, next(sides))


def _cache(
    cache: jax.Array | QArray, letters: str, index: Sequence[ArrayLike]
) -> tuple[str, Stored, jax.Array, QParams, jax.Array | None]:
    """The stored axes of keys or values, their format, and their three operands."""
    indices = jnp.stack([jnp.asarray(i).astype(jnp.int32) for i in index]) if index else None
    if not isinstance(cache, QArray):
        if cache.dtype not in (*_READ_AS_THEY_ARE, *NATIVE_FP8):
            cache = cache.astype(FLOAT32)
        format: Any = DTYPE_FORMATS[cache.dtype]
        return letters, Stored(format, (), 0), cache, QParams(None), indices

    order = np.argsort(cache._permutation)
    if len(index) > 1:
        indexed = [axis for axis in order if letters[axis] == "#"]
        indices = indices[np.argsort(np.argsort(indexed))]  # type: ignore[index]
    letters = "".join(letters[axis] for axis in order)
    stored, data, params = stored_operands(cache)
    params = plain_params(params, cache._layout.scheme)
    if params.tensor_scale is not None:
        params = QParams(full_scale(params), params.zero_point)
    groups = jnp.broadcast_shapes(*(parameter.shape for parameter in present(params)))
    shape, extents = stored.shape(data), [n or 1 for n in stored.extents]

    def per_head(parameter: jax.Array) -> jax.Array:
        """The kernel follows blocks only within a head."""
        parameter = jnp.broadcast_to(parameter, groups)
        for axis, letter in enumerate(letters):
            if letter not in "sde" and groups[axis] not in (1, shape[axis]):
                parameter = parameter.take(np.arange(shape[axis]) // extents[axis], axis)
        return parameter

    within_heads = (n if letter in "sde" else 1 for letter, n in zip(letters, extents, strict=True))
    stored = stored._replace(extents=tuple(within_heads))
    return letters, stored, data, map_params(per_head, params), indices


def _tangent(
    plan: AttentionPlan, operands: AttentionOperands, tangents: Any, form: Any = evaluate
) -> jax.Array:
    """That of the JAX form. A backward pass builds the scores, and the forward pass keeps none."""
    structure: Any
    leaves, structure = jax.tree.flatten(operands)
    given = enumerate(structure.flatten_up_to(tangents))
    moving = {i: d for i, d in given if d is not None and d.dtype != jax.float0}

    @jax.checkpoint
    def output(moved: dict[int, jax.Array]) -> jax.Array:
        current = [moved.get(i, leaf) for i, leaf in enumerate(leaves)]
        return form(plan, structure.unflatten(current))[0]

    return jax.jvp(output, ({i: leaves[i] for i in moving},), (moving,))[1]


define_jvp(AttentionPlan, _tangent)
