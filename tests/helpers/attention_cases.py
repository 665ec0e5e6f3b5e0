"""Attention in float64 NumPy, one row at a time, and the comparison with it."""

import jax
import numpy as np

import jaxquant as jq

NN_FILL = float(np.float32(-0.7 * float(np.finfo(np.float32).max)))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def in_float64(x):
    return np.asarray(jq.dequantize(x, "float32") if isinstance(x, jq.QArray) else x, np.float64)


def reference(
    query,
    key,
    value,
    bias=0.0,
    mask=True,
    *,
    scale=None,
    is_causal=False,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    soft_cap=None,
    fill=NN_FILL,
):
    """The output and the logsumexp, and for each the bound of docs/attention.md."""
    query, key, value = map(in_float64, (query, key, value))
    (batch, length, heads, depth), positions = query.shape, key.shape[1]
    bias = np.broadcast_to(in_float64(bias), (batch, heads, length, positions))
    mask = np.broadcast_to(mask, bias.shape)
    scale = depth**-0.5 if scale is None else scale
    output, bound = np.zeros((2, batch, length, heads, value.shape[-1]))
    residual, residual_bound = np.zeros((2, batch, length, heads))
    s = np.arange(positions)
    for b, t, h in np.ndindex(batch, length, heads):
        k, v = (x[b, :, h // (heads // key.shape[2])] for x in (key, value))
        seen = mask[b, h, t] & (s <= t if is_causal else True)
        if local_window_size is not None:
            left, right = np.broadcast_to(local_window_size, 2)
            seen = seen & (t - left <= s) & (s <= t + right)
        if key_value_seq_lengths is not None:
            seen = seen & (s < key_value_seq_lengths[b])
        is_padding = query_seq_lengths is not None and t >= query_seq_lengths[b]
        scores = scale * (k @ query[b, t, h])
        if soft_cap:
            scores = soft_cap * np.tanh(scores / soft_cap)
        scores = np.where(seen & (not is_padding), scores + bias[b, h, t], fill)
        weights = np.exp(scores - scores.max())
        residual[b, t, h] = scores.max() + np.log(weights.sum())
        weights /= weights.sum()
        sizes = abs(scale) * (abs(k) @ abs(query[b, t, h])) * (depth + 16) + abs(bias[b, h, t])
        error = (2 * sizes[seen & (weights > 0)].max(initial=0) + positions + 256) * 2.0**-24
        residual_bound[b, t, h] = error + abs(residual[b, t, h]) * 2.0**-23
        if not is_padding:
            output[b, t, h] = weights @ v
            bound[b, t, h] = error * (weights @ abs(v)) + positions * 2.0**-92 * abs(v).max()
    return (output, bound), (residual, residual_bound)


def assert_within(actual, expected, bound):
    """The bound is a worst case, so the typical error must lie far below it."""
    __tracebackhide__ = True
    assert actual.shape == expected.shape
    info = jax.numpy.finfo(actual.dtype)
    with np.errstate(over="ignore"):
        error = abs(np.asarray(actual, np.float64) - expected)
    rounding = (abs(expected) + float(info.tiny)) * float(info.eps) * (info.bits < 32)
    np.testing.assert_array_less(error, bound + rounding + 1e-300)
    np.testing.assert_array_less(np.mean(error / (bound / 8 + rounding + 1e-300)), 1)


def check(query, key, value, *masks, **options):
    """Compares `jq.dot_product_attention` with the reference, and returns its output."""
    __tracebackhide__ = True
    output, residual = jq.dot_product_attention(
        query, key, value, *masks, **options, return_residual=True
    )
    assert output.dtype == residual.dtype == query.dtype
    outputs, residuals = reference(query, key, value, *masks, **options)
    assert_within(output, *outputs)
    if query.dtype != np.float16:  # It cannot hold the residual of a row that is wholly masked.
        assert_within(residual, *residuals)
    return np.asarray(output)
