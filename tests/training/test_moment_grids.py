"""The 8-bit form of a moment."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant._training.moment import Moment


def stored(x):
    return np.asarray(Moment.start(jnp.asarray(x, jnp.float32)).dequantize())


def spread(binades, seed=0):
    return np.exp2(-np.random.default_rng(seed).uniform(0, binades, (8, 64))).astype(np.float32)


def test_the_stored_layout_stays_as_it_is():
    x = np.zeros((3, 64), np.float32)
    x[0, :4] = 1, -1, 0.5, np.nan
    x[1, :3] = 1, 2.0**-20, 2.0**-40
    x[2, :2] = 1.5, 1 + 1 / 128
    moment = Moment.start(jnp.asarray(x))
    assert moment.codes[:, :5].tolist() == [
        [254, 253, 238, 255, 0],
        [254, 94, 1, 0, 0],
        [254, 191, 0, 0, 0],
    ]
    one = 127 << 3
    assert moment.grids.ravel().tolist() == [
        1 << 14 | 3 << 11 | one,
        3 << 11 | one,
        7 << 11 | one + 4,
    ]
    leaves = {path[0].name: leaf.dtype for path, leaf in jax.tree.leaves_with_path(moment)}
    assert leaves == {"codes": np.uint8, "grids": np.uint16, "age": np.uint32}


@pytest.mark.parametrize(("binades", "bits"), [(1, 7), (3, 6), (7, 5), (15, 4), (31, 3)])
def test_a_narrow_block_has_a_finer_grid(binades, bits):
    x = spread(binades) * np.float32(1e-20)
    assert 2.0 ** -(bits + 2) < np.abs(stored(x) / x - 1).max() < 2.0**-bits


def test_below_the_grid_only_signed_values_become_zero():
    x = spread(60)
    x[:, 0] = 1
    assert (stored(x) > 0.87 * x).all()
    x[:, ::2] *= -1
    assert not stored(x)[np.abs(x) < 2.0**-17].any()
    np.testing.assert_allclose(stored(x)[np.abs(x) > 2.0**-15], x[np.abs(x) > 2.0**-15], 1 / 8)


def test_special_values_leave_their_neighbours_alone():
    x = np.ones((8, 64), np.float32)
    x[0, :3] = np.nan, np.inf, -np.inf
    x[1], x[2], x[3], x[4] = 0, np.nan, 2.0**-130, np.finfo(np.float32).max
    x[5, 0] = -0.0
    expected = np.where(np.isfinite(x), x, np.nan)
    expected[4] = 1.875 * 2.0**127
    np.testing.assert_array_equal(stored(x), expected)


def test_rounding_again_changes_nothing():
    x = spread(40) ** np.linspace(0.02, 1, 8, dtype=np.float32)[:, None]
    x[::2, ::3] *= -1
    once = Moment.start(jnp.asarray(x))
    np.testing.assert_array_equal(once.replaced(once.dequantize(), 1).dequantize(), stored(x))


def test_a_slow_decay_is_followed():
    def decay(moment, _):
        return moment.replaced(0.999 * moment.dequantize(), 1), None

    x = stored(spread(24))
    moment, _ = jax.lax.scan(decay, Moment.start(jnp.asarray(x)), length=2000)
    rates = np.log(np.asarray(moment.dequantize()) / x) / 2000
    np.testing.assert_allclose(rates, np.log(0.999), rtol=0.3)
    assert rates.mean() == pytest.approx(np.log(0.999), rel=0.11)


@pytest.mark.parametrize(
    ("shape", "grids"),
    [((130,), (3,)), ((128, 70), (2, 70)), ((5, 70), (5, 2)), ((40, 3, 3), (1, 3, 3))],
)
def test_any_shape(shape, grids):
    x = np.random.default_rng(0).uniform(1, 2, shape).astype(np.float32)
    x[-1] *= -100
    moment = Moment.start(jnp.asarray(x))
    assert (moment.codes.shape, moment.grids.shape) == (shape, grids)
    np.testing.assert_allclose(moment.dequantize(), x, 1 / 8)
