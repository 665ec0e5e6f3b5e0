"""Trellis codes: their levels, the search for them, and their scales."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from bits import assert_same_bits
from operations import assert_same_tree, normal
from reference.two_levels import round_trip

import jaxquant as jq
from jaxquant import QArray, Scheme
from jaxquant._ops.calibrate.grid import Grid, nearest_levels
from jaxquant._types.declined import DeclinedError

every_trellis = pytest.mark.parametrize("name", reference.TRELLISES)
ROWS = Scheme("trellis3", axis=0)


def any_codes(name, *shape):
    return np.random.default_rng(0).integers(0, 2 ** int(name[-1]), shape, np.uint8)


def squared_error(x, q):
    return float(np.mean(np.square(np.asarray(jq.dequantize(q)) - x)))


@every_trellis
@pytest.mark.parametrize("choice", ["jax", "auto"])
def test_any_bytes_are_codes(choice, name):
    codes, scheme = any_codes(name, 5, 96), Scheme(name, block_size=32)
    scale = 0.1 + np.abs(normal(5, 3))
    q = QArray.from_codes(codes, scheme, scale)
    bits = np.unpackbits(codes[..., None], axis=-1, count=int(name[-1]), bitorder="little")
    stream = np.packbits(bits.reshape(5, -1), axis=-1, bitorder="little")
    assert_same_tree(QArray.from_packed(stream.tobytes(), codes.shape, scheme, scale), q)
    with jq.use_backend(choice):
        assert_same_bits(jq.dequantize(q), reference.dequantize(codes, scheme, (scale, None, None)))


@every_trellis
@pytest.mark.parametrize("convention", ["onnx", "torch"])
def test_the_best_path_and_its_ties(name, convention):
    levels = np.array(reference.TRELLISES[name].values, np.float32)
    x = 50 * normal(8, 64)
    # Constant words have many best paths, and so have values midway between levels.
    x[0], x[1, :32], x[1, 32:] = 0, 1e30, -np.inf
    x[2] = np.resize([np.nan, np.inf, -1e-40, 383.99, -400, 0.03125, 0.09375], 64)
    x[3:5] = np.add(*np.random.default_rng(0).choice(levels, (2, 2, 64))) / 2
    scale = np.float32([1, 1, 1, 1, 1, 0.9, -1.3, 0])
    scheme, params = Scheme(name, axis=0, convention=convention), (scale[:, None], None, None)
    codes, y = jax.jit(
        lambda x, s: (jq.quantize(x, scheme, s).codes, jq.fake_quantize(x, scheme, s))
    )(x, scale)
    np.testing.assert_array_equal(codes, reference.quantize(x, scheme, params))
    assert_same_bits(y, reference.fake_quantize(x, scheme, params))


@every_trellis
def test_values_on_a_path_come_back(name):
    """There are more words than one round of the search takes, and the last round is short."""
    q = QArray.from_codes(any_codes(name, 3, 350, 32), name, 0.37, dtype="bfloat16")
    assert_same_tree(jq.quantize(jq.dequantize(q), name, 0.37), q)


@pytest.mark.parametrize(
    ("name", "most"), [("trellis2", 0.09), ("trellis3", 0.0248), ("trellis4", 0.0066)]
)
def test_the_error_on_gaussian_values(name, most):
    """The best scalar quantizers have 0.1175, 0.0345 and 0.0095."""
    x = normal(256, 1024)
    assert squared_error(x, jq.quantize(x, name)) <= most


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme("trellis2"),
        Scheme("trellis3", axis=0, scale_dtype="float16"),
        Scheme("trellis4", block_size=64),
        Scheme("trellis2", axis=0, block_size=2),
        Scheme("trellis4", block_size=32, scale_scheme=Scheme("int6", block_size=2)),
        Scheme("trellis3", block_size=48, scale_rule="floor"),
    ],
    ids=str,
)
def test_calibration(scheme):
    x = normal(3, 96) * np.float32([[0], [1e-3], [5]])
    x[1, :2] = np.inf, np.nan
    codes, y = round_trip(x, scheme)
    q, fake = jax.jit(lambda x: (jq.quantize(x, scheme), jq.fake_quantize(x, scheme)))(x)
    np.testing.assert_array_equal(q.codes, codes)
    assert_same_bits(jq.dequantize(q), y)
    assert_same_bits(fake, np.where(np.isnan(x), x, y))


def test_the_mse_search_follows_heavy_tails():
    x = np.random.default_rng(0).laplace(size=(4, 1024)).astype(np.float32)
    searched = jq.quantize(x, ROWS, jq.calibrate(x, ROWS, "mse"))
    assert squared_error(x, searched) < 0.8 * squared_error(x, jq.quantize(x, ROWS))


def test_nearest_levels_run_along_the_last_axis():
    x, step = normal(3, 32), np.float32([[2**-6], [2**-5], [2**-7]])
    levels = jax.jit(lambda x: nearest_levels(x, Grid(step, 0 * step), ROWS))(x)
    trellis = reference.TRELLISES["trellis3"]
    np.testing.assert_array_equal(levels, trellis.decode(trellis.encode(x / step)))


def test_gradients_pass_straight_through():
    x = jnp.asarray(normal(32)).at[:2].set(jnp.array([14.5, -14.6]))
    y = jq.fake_quantize(x, "trellis3", 0.1)
    d_x, d_scale = jax.grad(lambda x, s: jq.fake_quantize(x, "trellis3", s).sum(), (0, 1))(x, 0.1)
    # The range ends half a gap beyond the last level, at 145.
    assert d_x.tolist() == [1, 0, *[1] * 30]
    np.testing.assert_allclose(d_scale, (y - x * d_x).sum() / 0.1, rtol=1e-4)


def test_vmap_gives_the_bits_of_each_example():
    x = normal(4, 64)
    mapped = jax.vmap(lambda x: jq.quantize(x, "trellis3"), 1)(x.T)
    assert_same_bits(jq.dequantize(mapped), jq.dequantize(jq.quantize(x, ROWS)))


@pytest.mark.parametrize("mode", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_shards_give_the_same_bits_and_gather_nothing(mode):
    x, scheme = normal(4, 128), Scheme("trellis3", block_size=32)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (mode,) * 2, devices=jax.devices("cpu")[:4])
    there_and_back = jax.jit(lambda x: jq.dequantize(jq.quantize(x, scheme)))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("a", "b")))
    compiled = there_and_back.lower(sharded).compile()
    assert "all-gather" not in compiled.as_text()
    assert_same_bits(compiled(sharded), there_and_back(x))


@pytest.mark.parametrize("scheme", [ROWS, "trellis3"], ids=str)
def test_a_group_may_span_explicit_shards(scheme):
    x = normal(4, 128)
    explicit = (jax.sharding.AxisType.Explicit,) * 2
    mesh = jax.make_mesh((2, 2), ("a", "b"), explicit, devices=jax.devices("cpu")[:4])
    there_and_back = jax.jit(lambda x: jq.dequantize(jq.quantize(x, scheme)))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("a", "b")))
    assert_same_bits(there_and_back(sharded), there_and_back(x))


def test_the_search_takes_little_memory():
    x = jax.ShapeDtypeStruct((2048, 2048), np.float32)
    compiled = jax.jit(lambda x: jq.quantize(x, "trellis4", 0.1)).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * x.size


X = np.ones((2, 64), np.float32)


def attend(query, keys):
    keys = keys.at[0].set(query)
    return keys @ query, keys


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jq.quantize(X[:, :48], ROWS), DeclinedError, "words of 32"),
        (lambda: jq.quantize(1.0, "trellis2"), DeclinedError, "words of 32"),
        (lambda: jq.fake_quantize(X.T, ROWS), DeclinedError, "words of 32"),
        (lambda: QArray.from_codes([1, 2], "trellis2", 1.0), DeclinedError, "words of 32"),
        (lambda: QArray.from_packed(b"1", (4,), "trellis2", 1.0), DeclinedError, "words of 32"),
        (lambda: QArray.from_codes([4] * 32, "trellis2", 1.0), ValueError, "`codes`"),
        (lambda: jq.quantize(X, ROWS, 1.0, 1), ValueError, "zero.point"),
        (lambda: jq.quantize(X, ROWS, rounding="floor"), ValueError, "nearest path"),
        (lambda: jq.cast(X, "trellis2"), ValueError, "trellis2"),
        (lambda: jq.calibrate(X, ROWS, "percentile"), ValueError, "finds a range"),
        (lambda: Scheme("trellis2", symmetric=False), ValueError, "zero point"),
        (lambda: Scheme("trellis2", offset=True), ValueError, "no offset"),
        (lambda: Scheme("trellis2", scale_rule="signed"), ValueError, "signed scales"),
        (lambda: Scheme("trellis2", scale_dtype="float8_e8m0fnu"), ValueError, "e8m0"),
        (lambda: Scheme("nf4", scale_scheme=Scheme("trellis4", block_size=32)), ValueError, "once"),
        (lambda: jq.matmul(X, X.T, activations="trellis4"), ValueError, "`activations`.*once"),
        (lambda: jq.matmul(X, X.T, activations=ROWS), ValueError, "`activations`.*once"),
        (lambda: jq.psum(X, "i", "trellis4"), ValueError, "once"),
        (lambda: jq.Recipe(weights="trellis4"), ValueError, "`weights`.*once"),
        (lambda: jq.quantize_cache(attend, X[0], X, scheme="trellis4"), ValueError, "once"),
        (
            lambda: jq.add_quantizers(jnp.matmul, X, X[0], weights="trellis4"),
            ValueError,
            "`weights`.*once",
        ),
    ],
)
def test_what_has_no_meaning_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
