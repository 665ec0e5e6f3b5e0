"""Attention in plain JAX. Unlike the kernel, it builds the scores."""

import math
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant._backends.plans.attention import (
    FAINT_SCORE,
    SKIPPED_BIAS,
    AttentionOperands,
    AttentionPlan,
    score_dtype,
)
from jaxquant._backends.plans.products import Weights
from jaxquant._backends.plans.stored import Stored
from jaxquant._backends.xla.target import Target
from jaxquant._backends.xla.weights import Decoder
from jaxquant._types.params import QParams


def attention(_: Target, plan: AttentionPlan, *operands: Any) -> tuple[jax.Array, Any]:
    return _mapped(plan, AttentionOperands(*operands))


def _mapped(plan: AttentionPlan, operands: AttentionOperands) -> tuple[jax.Array, Any]:
    """Takes off the axes that `vmap` has added."""
    if operands.query.ndim == len(plan.axes.query):
        return unmapped_attention(plan, operands)
    length = operands.query.shape[0]
    in_axes = jax.tree.map(lambda x: 0 if x.shape[0] == length else None, operands)
    operands = jax.tree.map(lambda x: x if x.shape[0] == length else x.squeeze(0), operands)
    return jax.vmap(partial(_mapped, plan), (in_axes,))(operands)


def unmapped_attention(
    plan: AttentionPlan, operands: AttentionOperands, varies: jax.Array | None = None
) -> tuple[jax.Array, Any]:
    """A dot product has a derivative only where `varies`, which has the axes of a mask."""
    axes, dtype = plan.axes, score_dtype(operands.query)
    key, key_axes = _cache(plan.key, axes.key, *operands[1:4])
    value, value_axes = _cache(plan.value, axes.value, *operands[4:7])
    query, key, value = (x.astype(dtype) for x in (operands.query, key, value))
    einsum = partial(jnp.einsum, precision=plan.precision)

    # With the heads first, neither product has to transpose the scores.
    heads = "".join(x for x in axes.residual if x in key_axes)
    letters = heads + "".join(x for x in axes.residual if x not in heads) + "s"
    scores = einsum(f"{axes.query},{key_axes}->{letters}", query * plan.scale, key)
    if plan.soft_cap:
        scores = jnp.tanh(scores / plan.soft_cap) * plan.soft_cap
    if varies is not None:
        scores = jnp.where(_aligned(varies, axes.mask, letters), scores, lax.stop_gradient(scores))
    # A hidden value has the weight 0, but 0 times NaN is NaN. So NaN moves to the score.
    is_finite = jnp.isfinite(value)
    is_sound = _aligned(is_finite.all(value_axes.index("e")), value_axes.replace("e", ""), letters)
    scores = _masked(plan, operands, scores, is_sound, letters)

    weights, value = jax.nn.softmax(scores, axis=-1), jnp.where(is_finite, value, 0)
    output = einsum(f"{letters},{value_axes}->{axes.output}", weights, value)
    residual = _aligned(jax.nn.logsumexp(scores, axis=-1), letters[:-1], axes.residual)
    if operands.query_lengths is not None:
        lengths = _aligned(operands.query_lengths, axes.lengths, axes.output)
        output = jnp.where(_positions(output, axes.output, "t") < lengths, output, 0)
    return output.astype(plan.dtype), residual if plan.has_residual else None


def _cache(
    stored: Stored, letters: str, data: jax.Array, params: QParams, index: jax.Array | None
) -> tuple[jax.Array, str]:
    """The indexed keys or values as floats, without the axes along which they broadcast."""
    for i, axis in enumerate(axis for axis, letter in enumerate(letters) if letter == "#"):
        assert index is not None
        take = partial(lax.dynamic_index_in_dim, index=index[i], axis=axis)
        data, params = jax.tree.map(partial(take, allow_negative_indices=False), (data, params))
    if params.scale is not None:
        data = Decoder.of(Weights(stored, 0, 0, data.ndim, False), data, params).values()
    kept = [i for i, letter in enumerate(letters) if letter in "sde" or data.shape[i] != 1]
    dropped = [i for i in range(data.ndim) if i not in kept]
    return data.squeeze(dropped), "".join(letters[i] for i in kept)


def _masked(
    plan: AttentionPlan,
    operands: AttentionOperands,
    scores: jax.Array,
    is_sound: jax.Array,
    letters: str,
) -> jax.Array:
    """The scores with their bias, and with -inf where a position is hidden."""
    axes, (left, right) = plan.axes, plan.window
    t, s = _positions(scores, letters, "t"), _positions(scores, letters, "s")
    unmasked = []
    if operands.mask is not None:
        unmasked.append(_aligned(operands.mask, axes.mask, letters))
    if left is not None:
        unmasked.append(t - s <= left)
    if right is not None:
        unmasked.append(s - t <= right)
    if operands.key_lengths is not None:
        unmasked.append(s < _aligned(operands.key_lengths, axes.lengths, letters))

    visible = list(unmasked)
    if operands.bias is not None:
        bias = _aligned(operands.bias, axes.bias, letters)
        scores += bias
        visible.append(~(bias <= SKIPPED_BIAS))
    if unmasked:
        scores = jnp.where(reduce(jnp.logical_and, unmasked), scores, plan.fill)
    scores = jnp.where(is_sound, scores, jnp.nan)
    if visible:
        seen = jnp.where(reduce(jnp.logical_and, visible), scores, -jnp.inf)
        is_faint = seen.max(-1, keepdims=True, initial=-jnp.inf) <= FAINT_SCORE
        scores = jnp.where(is_faint, scores, seen)
    if operands.query_lengths is not None:
        lengths = _aligned(operands.query_lengths, axes.lengths, letters)
        scores = jnp.where(t < lengths, scores, plan.fill)
    return scores


def _aligned(x: jax.Array, letters: str, target: str) -> jax.Array:
    """`x` with the axes of `target`, of length 1 where it has none."""
    x = x.transpose([letters.index(letter) for letter in target if letter in letters])
    return jnp.expand_dims(x, [axis for axis, letter in enumerate(target) if letter not in letters])


def _positions(x: jax.Array, letters: str, letter: str) -> jax.Array:
    shape = [n if own == letter else 1 for own, n in zip(letters, x.shape, strict=True)]
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
