"""`Scheme.values`, against the numbers that ml_dtypes gives to each bit pattern."""

import ml_dtypes
import numpy as np
import pytest

import jaxquant as jq


@pytest.mark.parametrize(
    "name", ["float4_e2m1fn", "float6_e3m2fn", "float8_e5m2", "float8_e4m3fnuz", "bfloat16"]
)
def test_a_float_format_has_each_finite_value_once(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    patterns = np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=f"uint{8 * dtype.itemsize}")
    every = patterns.view(dtype).astype(np.float32)
    expected = np.unique(every[np.isfinite(every)].astype(np.float64)) + 0.0
    assert np.array(jq.Scheme(name).values).tobytes() == expected.tobytes()


def test_integers_and_codebooks():
    assert jq.Scheme("q2_k").values == (0, 1, 2, 3)
    assert jq.Scheme("ternary").values == (-1, 0, 1)
    assert jq.Scheme("binary").values == (-1, 1)
    assert jq.Scheme(jq.Codebook([-2, 0.5, 3])).values == (-2, 0.5, 3)


def test_int32_has_too_many():
    with pytest.raises(ValueError, match="up to 16 bits, not 'int32'"):
        _ = jq.Scheme("int32").values
