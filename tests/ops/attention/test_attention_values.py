"""`dot_product_attention` against float64. 1 query has the loop for few rows, and 37 the other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import check, normal, reference
from bits import assert_same_bits
from effort import THOROUGH

import jaxquant as jq

B, S, K, G, D = 2, 300, 2, 3, 32
KEY, VALUE = normal(B, S, K, D, seed=1), normal(B, S, K, D, seed=2)
both_loops = pytest.mark.parametrize("length", [1, 37])


def queries(length, depth=D):
    return 2 * normal(B, length, K * G, depth)


def random_mask(*shape):
    """With rows and tiles that are wholly masked."""
    rng = np.random.default_rng(shape)
    tiles = (rng.random((*shape[:-1], 5)) < 0.5).repeat(64, -1)[..., : shape[-1]]
    return tiles & (rng.random(shape) < 0.7) & (rng.random((*shape[:-1], 1)) < 0.8)


def added(mask, lowest):
    return np.where(mask, 0, lowest).astype(np.float32)


OPTIONS = {
    "plain": lambda t: {},
    "causal": lambda t: {"is_causal": True},
    "window": lambda t: {"local_window_size": (3, 70)},
    "causal window": lambda t: {"local_window_size": 5, "is_causal": True},
    "window ahead": lambda t: {"local_window_size": (-100, 280)},
    "key lengths": lambda t: {"key_value_seq_lengths": np.int32([0, 129])},
    "both lengths": lambda t: {
        "query_seq_lengths": np.int32([20, 0]),
        "key_value_seq_lengths": np.int32([1000, 7]),
    },
    "mask": lambda t: {"mask": random_mask(B, K * G, t, S)},
    "mask of keys": lambda t: {"mask": np.arange(S) > 200},
    "mask of queries": lambda t: {"mask": random_mask(B, K * G, t, 1)},
    "bias": lambda t: {"bias": 3 * normal(K * G, t, S)},
    "bias of queries": lambda t: {"bias": normal(t, 1)},
    "bias and mask": lambda t: {"bias": normal(B, 1, t, S), "mask": random_mask(t, S)},
    "low bias": lambda t: {"bias": added(random_mask(K * G, t, S), -1e4) + normal(S)[None]},
    "scale": lambda t: {"scale": -3.0},
}


@both_loops
@pytest.mark.parametrize("name", OPTIONS)
def test_options(name, length, backend):
    check(queries(length), KEY, VALUE, **OPTIONS[name](length))


@pytest.mark.sampled
@pytest.mark.parametrize("name", OPTIONS)
def test_it_is_what_jax_computes(name):
    arguments, options = (queries(5), KEY, VALUE), OPTIONS[name](5) | {"return_residual": True}
    with jax.numpy_rank_promotion("allow"):
        expected = jax.jit(lambda *xs: jax.nn.dot_product_attention(*xs, **options))(*arguments)
    tolerance = 3e-3 if name == "low bias" else 1e-4  # float32 has steps of 1e-3 at 1e4.
    for ours, theirs in zip(jq.dot_product_attention(*arguments, **options), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)


def test_a_trellis_cache_is_left_to_the_jax_backend():
    query, cache = normal(1, 1, 2, 32), jq.quantize(normal(1, 9, 2, 32), "trellis3")
    with jq.use_backend("auto"):
        actual = jq.dot_product_attention(query, cache, cache)
    values = jq.dequantize(cache)
    expected = jax.nn.dot_product_attention(query, values, values)
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-4)


@both_loops
@pytest.mark.parametrize("cap", [0.1, 5.0, 1e6])
def test_soft_cap(cap, length, backend):
    check(queries(length), KEY, VALUE, normal(length, S), soft_cap=cap, is_causal=length > 1)


PER_TOKEN = {"axis": (0, 1, 2)}
PRESETS = "q8_0", "q4_0", "q4_1", "q5_0", "q4_k", "mxfp4", "mxfp8", "nvfp4", "nf4"
SCHEMES = {
    "int8 per tensor": jq.Scheme("int8"),
    "int8 per head": jq.Scheme("int8", axis=2),
    "int8 per token": jq.Scheme("int8", **PER_TOKEN),
    "int8 per channel": jq.Scheme("int8", axis=(2, 3), scale_dtype="bfloat16"),
    "int8 per pair of sequences": jq.Scheme("int8", axis=(0, 1), block_size=(2, 7)),
    "uint8 per token": jq.Scheme("uint8", **PER_TOKEN),
    "fp8 per token": jq.Scheme("float8_e4m3fn", **PER_TOKEN),
    "e5m2": jq.Scheme("float8_e5m2"),
    "int4 per token": jq.Scheme("int4", **PER_TOKEN),
    "int4 in blocks of 8": jq.Scheme("int4", block_size=8),
    "uint4 in blocks of tokens": jq.Scheme("uint4", axis=1, block_size=32),
    "int2": jq.Scheme("int2", block_size=16),
    "int16": jq.Scheme("int16", **PER_TOKEN),
    **{name: jq.Scheme(name) for name in PRESETS},
}
ORDERS = {
    "time first": (0, 1, 2, 3),
    "heads first": (0, 2, 1, 3),
    "transposed": (0, 2, 3, 1),
}


def stored_in(order, x, scheme):
    """Quantized with its axes in this order. A scheme that names no axes takes the last."""
    if isinstance(scheme.axis, tuple) or (scheme.axis or -1) >= 0:
        named = tuple(order.index(axis) for axis in np.atleast_1d(scheme.axis))
        options = {"block_size": scheme.block_size, "scale_dtype": scheme.scale_dtype}
        scheme = jq.Scheme(scheme.format, axis=named if named[1:] else named[0], **options)
    return jq.quantize(x.transpose(order), scheme).transpose(*np.argsort(order).tolist())


@both_loops
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", SCHEMES)
def test_quantized_caches(name, order, length, backend):
    key, value = (
        stored_in(ORDERS[order], normal(B, 150, K, 64, seed=seed), SCHEMES[name]) for seed in (1, 2)
    )
    check(queries(length, 64), key, value, mask=np.arange(150) >= 21)


@both_loops
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_narrow_floats(dtype, length, backend):
    key, value = (x.astype(jnp.dtype(dtype)) for x in (KEY, VALUE))
    check(queries(length), key, value)
    check(queries(length).astype(jnp.bfloat16 if "8" in dtype else key.dtype), key, VALUE)


@pytest.mark.parametrize("seed", range(400 if THOROUGH else 32))
def test_any_sizes(seed, backend):
    rng = np.random.default_rng(seed)
    batch, heads, group = rng.integers(1, 4, 3).tolist()
    length = int(rng.choice([1, 2, 5, 16, 23, 70]))
    positions, depth, value_depth = (int(rng.integers(1, most)) for most in (700, 140, 140))
    schemes = [None] * 8 + [s for s in SCHEMES.values() if s.scale_scheme is None]

    def cache(depth, seed):
        x, scheme = normal(batch, positions, heads, depth, seed=seed), rng.choice(schemes)
        return stored_in(ORDERS[rng.choice(list(ORDERS))], x, scheme) if scheme else x

    choices = {
        "is_causal": True,
        "local_window_size": tuple(rng.integers(0, positions, 2).tolist()),
        "key_value_seq_lengths": rng.integers(0, positions + 1, batch),
        "query_seq_lengths": rng.integers(1, length + 1, batch),
        "mask": rng.random((batch, 1, length, positions)) < rng.random(),
        "bias": normal(heads * group, 1, positions),
        "soft_cap": 2.0,
    }
    options = {name: value for name, value in choices.items() if rng.random() < 0.3}
    query = normal(batch, length, heads * group, depth)
    check(query, cache(depth, 1), cache(value_depth, 2), **options)


@both_loops
def test_scores_that_keep_rising(length, backend):
    """Each tile then rescales the sums, and the first weights vanish."""
    check(queries(length), KEY, VALUE, np.arange(S, dtype=np.float32) - 150)


@both_loops
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("hiding", ["mask", "bias", "lengths"])
def test_what_is_hidden_changes_no_bit(hiding, bad, length, backend):
    seen = np.arange(S) < 70 if hiding == "lengths" else np.arange(S) % 3 == 0
    options = {
        "mask": {"mask": seen},
        "bias": {"bias": added(seen, -1e9)},
        "lengths": {"key_value_seq_lengths": [70, 70]},
    }[hiding]
    key, value = (np.where(seen[:, None, None], x, np.float32(bad)) for x in (KEY, VALUE))
    actual = jq.dot_product_attention(queries(length), key, value, **options)
    assert_same_bits(actual, jq.dot_product_attention(queries(length), KEY, VALUE, **options))


@pytest.mark.parametrize("length", [4, 37])
@pytest.mark.parametrize(
    ("array", "bad"), [(1, np.nan), (2, np.nan), (2, -np.inf), (3, np.nan), (3, np.inf)]
)
def test_what_is_seen_spoils_only_its_rows(array, bad, length, backend):
    arrays = [queries(length), KEY.copy(), VALUE.copy(), np.zeros((B, K * G, 1, S), np.float32)]
    expected = np.array(jq.dot_product_attention(*arrays, is_causal=True))
    arrays[array][(1, slice(G), 0, 2) if array == 3 else (1, 2, 0, 5)] = bad
    expected[1, 2:, :G] = np.nan
    np.testing.assert_array_equal(jq.dot_product_attention(*arrays, is_causal=True), expected)


@pytest.mark.parametrize("length", [1, 37])
@pytest.mark.parametrize("low", [-8192, -1e4, -65504, -1e6])
def test_a_large_dot_product_makes_up_for_a_low_bias(low, length, backend):
    key, value = np.float32([[0, -low], [0, 2]]).reshape(2, 2, 1, 1)
    query, bias = np.ones((length, 1, 1), np.float32), np.float32([0, low])
    np.testing.assert_array_equal(jq.dot_product_attention(query, key, value, bias), query)


def test_unbatched_and_empty_inputs(either_backend):
    query = queries(3)
    output, residual = jq.dot_product_attention(
        query[0], KEY[0], jq.quantize(VALUE[0], "int16"), return_residual=True
    )
    np.testing.assert_allclose(output, jq.dot_product_attention(query, KEY, VALUE)[0], atol=1e-3)
    assert residual.shape == (3, K * G)
    assert jq.dot_product_attention(query[:, :0], KEY, VALUE).shape == (B, 0, K * G, D)
    assert not jq.dot_product_attention(query, KEY[:, :0], VALUE[:, :0]).any()


def test_float64_runs_in_jax():
    with jax.enable_x64():
        arguments = [x.astype(np.float64) for x in (queries(2), KEY, VALUE)]
        np.testing.assert_allclose(check(*arguments), reference(*arguments)[0][0], atol=1e-13)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"query": KEY[0, 0]}, ValueError, "`query` must have the axes"),
        ({"query": jq.QArray.from_codes([0], "int8", 1.0)}, TypeError, "`query` must be an array"),
        ({"key": KEY.view(np.int32)}, TypeError, "`key` must hold floats"),
        ({"key": KEY[..., :8]}, ValueError, "the depth of `query`"),
        ({"value": VALUE[:, :5]}, ValueError, "`value` must have the batch, positions and heads"),
        ({"query": queries(1)[:, :, :3]}, ValueError, "must divide the 3 heads"),
        ({"mask": np.ones(S, np.float32)}, TypeError, "Pass it as `bias`"),
        ({"bias": np.ones((K, 1, S))}, ValueError, "`bias` must broadcast"),
        ({"query_seq_lengths": [1]}, ValueError, r"must have shape \(2,\)"),
        ({"key_value_seq_lengths": [1.0, 2.0]}, TypeError, "must hold integers"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "an integer or two"),
        ({"soft_cap": 0}, ValueError, "`soft_cap` must be positive"),
        ({"soft_cap": 1e-50}, ValueError, "fit float32"),
        ({"scale": [1.0, 2.0]}, ValueError, "`scale` must be one number"),
        ({"implementation": "flash"}, ValueError, "'xla', 'cudnn'"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jq.dot_product_attention(**{"query": queries(1), "key": KEY, "value": VALUE} | options)
