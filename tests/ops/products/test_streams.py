"""The loops for a few rows, at sizes where they cut their work into pieces."""

import jax
import ml_dtypes
import numpy as np
import pytest
from operations import normal
from products import assert_within_bound, loop_of, quickly

import jaxquant as jq
from jaxquant import QArray, Scheme

# For (K, N) weights. The parts of K begin within blocks of 48, and within one block of them all.
LONG = {
    "int4": Scheme("int4", axis=0, block_size=32, scale_dtype="float16"),
    "uint2": Scheme("uint2", axis=0, block_size=48),
    "int6": Scheme("int6", axis=0, block_size=128),
    "uint8": Scheme("uint8", axis=1),
    "nf4 along the outputs": Scheme("nf4", axis=1),
}


@pytest.mark.parametrize("name", LONG)
@pytest.mark.parametrize("rows", [1, 2, 3, 7])
@pytest.mark.parametrize("inputs", [None, Scheme("int8", axis=0)], ids=["floats", "codes"])
def test_long_sums_and_many_outputs_in_both_layouts(name, rows, inputs, build):
    def make(x, w):
        a, q = jq.quantize(x, inputs) if inputs else x, jq.quantize(w, LONG[name])
        by_row = QArray.from_codes(q.T.codes, q.T.scheme, q.T.params).T
        return a, q, by_row, jq.cast(a, "float32"), jq.dequantize(q)

    a, *layouts, x, w = quickly(make, normal(rows, 1061), normal(1061, 523))
    for q in layouts:
        assert_within_bound(jq.matmul(a, q), x, w)


@pytest.mark.parametrize(
    "format", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e3m4"]
)
@pytest.mark.parametrize("rows", [1, 11])
@pytest.mark.every_case
def test_every_fp8_code_keeps_its_value(format, rows, kernel):
    values = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, format))
    # Each code meets a 1, in each place of a lane.
    codes = np.zeros((256, 4, 4), values.dtype)
    codes[:, range(4), range(4)] = values[:, None]
    codes = codes.reshape(-1, 4)
    expected = np.broadcast_to(np.float32(values).repeat(4), (rows, 1024))
    for q in QArray.from_codes(codes, format, 1.0).T, QArray.from_codes(codes.T, format, 1.0):
        y = np.ones((rows, 4), np.float32) @ q
        np.testing.assert_array_equal(y, expected)


def test_a_sum_in_parts_is_exact(kernel):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-128, 128, shape, np.int8) for shape in [(2, 2500), (2500, 300)])
    operands = QArray.from_codes(x, "int8", 1.0), QArray.from_codes(w, "int8", 1.0)
    sums = jq.matmul(*operands, preferred_element_type="int32")
    assert loop_of(sums) == "stream_columns"
    np.testing.assert_array_equal(jax.device_get(sums), np.int32(x) @ np.int32(w))
