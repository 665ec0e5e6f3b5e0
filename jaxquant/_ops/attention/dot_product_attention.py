"""`dot_product_attention`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxquant._arguments.arrays import as_array, as_floats, as_plain_qarray, saturated_int32
from jaxquant._backends.plans.attention import Axes
from jaxquant._ops.attention.attend import attend
from jaxquant._types.checks import check_choice, check_flag, check_integer
from jaxquant._types.groups import Shape
from jaxquant._types.qarray import QArray, fits

# jax.nn's masked score. It is finite, so a row that is wholly masked averages all the values.
_FILL = -0.7 * float(np.finfo(np.float32).max)
_FARTHEST = 2**31 - 1


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike | QArray,
    value: ArrayLike | QArray,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    soft_cap: float | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """Computes `jax.nn.dot_product_attention`, over keys and values that may be quantized.

    On a CPU one kernel does it all. It never builds the scores, and reads neither keys nor values
    where they are wholly masked. What masked positions hold never reaches the result, except that
    a row with nothing to attend to averages all the values, as in `jax.nn`.

    Args:
      query: Floats of shape (batch, T, heads, depth). Each array may lack the batch axis.
      key: Floats or a `QArray`, of shape (batch, S, key heads, depth). The key heads must divide
        the query's. A transposed `QArray` is read in its stored order.
      value: Like `key`, though its format and its depth may differ.
      bias: Added to the scores. It must broadcast to (batch, heads, T, S).
      mask: Bools that broadcast likewise, and are True where a query may attend.
      scale: Multiplies the dot products. The default is `1 / sqrt(depth)`.
      is_causal: Whether query t attends only to the keys up to t.
      query_seq_lengths: An integer for each sequence. Queries from there on give 0.
      key_value_seq_lengths: An integer for each sequence. Keys from there on are masked.
      local_window_size: How far to its left and its right a query attends, or one number for both.
      soft_cap: Turns each scaled dot product `x` into `soft_cap * tanh(x / soft_cap)`, before the
        bias is added.
      implementation: Accepted as in `jax.nn`, without effect. `use_backend` chooses the code.
      return_residual: Whether to return the logsumexp of each row's scores too.

    Returns:
      An array of the query's dtype and shape, with the depth of the values. With
      `return_residual`, also one without that last axis, whose derivative is 0.

    Example:
      >>> cache = jq.quantize(jnp.ones((4096, 2, 64)), jq.Scheme("int8", axis=(0, 1)))
      >>> query = jnp.ones((1, 8, 64))
      >>> jq.dot_product_attention(query, cache, cache, mask=jnp.arange(4096) < 65).shape
      (1, 8, 64)
    """
    query, key, value = as_floats("query", query), _as_cache("key", key), _as_cache("value", value)
    batch, *_ = scores = _scores_shape(query, key, value)
    if implementation is not None:
        check_choice("implementation", implementation, ("xla", "cudnn"), "None")
    if bias is not None:
        bias = _for_scores("bias", bias, scores)
    if mask is not None:
        mask = _for_scores("mask", mask, scores)
        if mask.dtype != bool:
            raise TypeError(f"`mask` must hold bools, but holds {mask.dtype}. Pass it as `bias`.")
    lengths = (
        _as_lengths("query_seq_lengths", query_seq_lengths, batch),
        _as_lengths("key_value_seq_lengths", key_value_seq_lengths, batch),
    )
    left, right = _as_window(local_window_size)
    if check_flag("is_causal", is_causal):
        right = min(right or 0, 0)
    if soft_cap is not None and not 1e-37 < (soft_cap := _as_number("soft_cap", soft_cap)) < 1e38:
        raise ValueError(
            f"`soft_cap` must be positive and fit float32, or None, but is {soft_cap}."
        )
    if scale is None:
        scale = 1 / math.sqrt(query.shape[-1] or 1)
    is_static = not isinstance(scale, jax.Array) or scale.shape != ()
    options = {
        "soft_cap": soft_cap,
        "window": (left, right),
        "has_residual": check_flag("return_residual", return_residual),
        **({"scale": _as_number("scale", scale)} if is_static else {}),
    }
    traced = {} if is_static else {"scale": scale}
    return _attention(query, key, value, bias, mask, lengths, traced, tuple(options.items()))


@partial(jax.jit, static_argnums=7)
def _attention(
    query: jax.Array,
    key: jax.Array | QArray,
    value: jax.Array | QArray,
    bias: jax.Array | None,
    mask: jax.Array | None,
    lengths: tuple[jax.Array | None, ...],
    traced: dict[str, jax.Array],
    options: tuple[tuple[str, Any], ...],
) -> Any:
    """Gives each group of query heads an axis, `g`, along which its key head `k` broadcasts."""
    key_heads = key.shape[-2]

    def grouped(x: Any, axis: int) -> Any:
        if x is None:
            return None
        x = jnp.expand_dims(x, range(4 - x.ndim))
        heads = (1, 1) if x.shape[axis] == 1 else (key_heads, x.shape[axis] // key_heads)
        return x.reshape(*x.shape[:axis], *heads, *x.shape[axis + 1 :])

    query_lengths, key_lengths = (n if n is None else saturated_int32(n) for n in lengths)
    output, residual = attend(
        grouped(query, 2),
        key,
        value,
        Axes("btkgd", "bskd"[-key.ndim :], "bske"[-value.ndim :], "btkge", "bkgts", "bkgts", "b"),
        bias=grouped(bias, 1),
        mask=grouped(mask, 1),
        fill=_FILL,
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        **traced,
        **dict(options),
    )
    output = jax.lax.collapse(output, 2, 4).squeeze(range(4 - query.ndim))
    if residual is None:
        return output
    return output, jax.lax.collapse(residual, 2).squeeze(range(4 - query.ndim)).astype(query.dtype)


def _as_cache(name: str, cache: Any) -> Any:
    return as_plain_qarray(cache) if isinstance(cache, QArray) else as_floats(name, cache)


def _scores_shape(query: Any, key: Any, value: Any) -> Shape:
    """(batch, heads, T, S), once it is certain that the three arrays fit each other."""
    for name, array in {"query": query, "key": key, "value": value}.items():
        if array.ndim not in (3, 4):
            raise ValueError(
                f"`{name}` must have the axes (batch, positions, heads, depth), with or without "
                f"the first, but has shape {array.shape}."
            )
    (batch, t, heads, depth), keys, values = ((1, *x.shape)[-4:] for x in (query, key, value))
    if keys[0] not in (1, batch) or keys[3] != depth:
        raise ValueError(
            f"`key` must have the batch and the depth of `query`, {query.shape}, but has shape "
            f"{key.shape}."
        )
    if values[:3] != keys[:3]:
        raise ValueError(
            f"`value` must have the batch, positions and heads of `key`, {key.shape}, but has "
            f"shape {value.shape}."
        )
    if keys[2] == 0 or heads % keys[2]:
        raise ValueError(f"The {keys[2]} heads of `key` must divide the {heads} heads of `query`.")
    return batch, heads, t, keys[1]


def _for_scores(name: str, value: Any, scores: Shape) -> Any:
    array = as_array(name, value)
    if not fits((1,) * (4 - array.ndim) + array.shape, scores):
        raise ValueError(
            f"`{name}` must broadcast to (batch, heads, queries, keys), which is {scores}, but has "
            f"shape {array.shape}."
        )
    return array


def _as_lengths(name: str, value: Any, batch: int) -> Any:
    if value is None:
        return None
    lengths = as_array(name, value)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"`{name}` must hold integers, but holds {lengths.dtype}.")
    if lengths.shape != (batch,):
        raise ValueError(f"`{name}` must have shape {(batch,)}, but has {lengths.shape}.")
    return lengths


def _as_window(size: Any) -> tuple[int | None, int | None]:
    if size is None:
        return None, None
    ends = size if isinstance(size, tuple | list) or np.ndim(size) else (size, size)
    if len(ends) != 2:
        raise ValueError(f"`local_window_size` must be an integer or two, but is {size!r}.")
    left, right = (check_integer("local_window_size", end) for end in ends)
    return max(min(left, _FARTHEST), -_FARTHEST), max(min(right, _FARTHEST), -_FARTHEST)


def _as_number(name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer) and value.shape == ():
        raise TypeError(f"`{name}` must be known when the function is traced, but is {value!r}.")
    array = as_array(name, value)
    if array.shape != ():
        raise ValueError(f"`{name}` must be one number, but has shape {array.shape}.")
    return float(value)
