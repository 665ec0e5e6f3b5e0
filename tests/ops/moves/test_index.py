"""Rows and slices of a `QArray`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from operations import assert_same_tree, normal
from qarray_samples import W, every_scheme, values

import jaxquant as jq
from jaxquant import Scheme


@every_scheme
def test_rows(scheme):
    q, rows = jq.quantize(W, scheme), np.array([[9, 0, -1], [4, 4, 3]])
    indices = [rows, 7]
    actual = jax.jit(lambda q: [jq.dequantize(side[i]) for side in (q, q.T) for i in indices])(q)
    assert_same_tree(actual, [side[i] for side in (values(q), values(q).T) for i in indices])


def test_rows_leave_the_table_quantized():
    q = jq.quantize(normal(100, 64), "mxfp4")
    assert "100,64]" not in str(jax.make_jaxpr(lambda q, rows: jq.dequantize(q[rows]))(q, [1, 2]))


def test_elements_of_a_packed_vector():
    q = jq.quantize(W[0], Scheme("int4", block_size=8))
    assert_same_bits(values(q[[34, 9]]), values(q)[[34, 9]])
    assert_same_bits(values(q[9]), values(q)[9])


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_traced_rows_are_clamped_with_their_scales(dtype):
    q = jq.quantize(W, Scheme("int8", axis=0, block_size=4))
    rows = jnp.asarray(np.array([10, np.iinfo(dtype).max], dtype))
    assert_same_bits(values(q[rows]), values(q)[[9, 9]])


@pytest.mark.parametrize(
    "index",
    [np.s_[::-3], np.s_[..., 16:], np.s_[2:4, 8:24], np.s_[3, :8], np.s_[:, 35:], ()],
    ids=str,
)
def test_slices_of_whole_blocks_and_bytes(index):
    q = jq.quantize(W, Scheme("uint6", block_size=8))
    assert_same_bits(values(q[index]), values(q)[index])
    assert q[index].T.shape == W[index].T.shape


@pytest.mark.parametrize("scheme", ["float8_e4m3fn", "uint4"])
@pytest.mark.parametrize(
    "index",
    [np.s_[:, :8], np.s_[:, 20:30], np.s_[:5, :18], np.s_[5:7, 34:], np.s_[:, 6:6]],
    ids=str,
)
def test_a_part_of_a_tile_shares_its_scale(scheme, index):
    q = jq.quantize(W, Scheme(scheme, block_size=(4, 16)))
    part = q[index]
    assert_same_bits(values(part), values(q)[index])
    assert_same_bits(values(q.T[index[::-1]]), values(q)[index].T)
    assert_same_bits(part @ np.eye(part.shape[1], dtype=np.float32) + 0, values(q)[index] + 0)


def test_slicing_a_row_whose_scale_axis_was_mapped_away():
    q = jq.quantize(W, Scheme("int4", axis=0))
    assert_same_bits(jax.vmap(lambda row: jq.dequantize(row[2:]))(q), values(q)[:, 2:])


def test_iteration_gives_rows():
    q = jq.quantize(W[:2], "int4")
    assert_same_bits([values(row) for row in q], values(q))


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (np.s_[1:], ValueError, "multiples of 4"),
        (np.s_[:, :3], ValueError, "multiples of 2"),
        (np.s_[:, ::2], ValueError, "step 1"),
        (np.s_[[0], [1]], TypeError, "one axis only"),
        (None, TypeError, "`reshape` adds axes"),
        (0.5, TypeError, "integers"),
        (np.ones(10, bool), TypeError, "bool"),
        (10, IndexError, "10 rows"),
        (np.s_[0, :, :], IndexError, "2 axes"),
    ],
)
def test_bad_indices(index, error, message):
    with pytest.raises(error, match=message):
        jq.quantize(W, Scheme("int4", axis=0, block_size=4))[index]
