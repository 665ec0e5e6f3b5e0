"""Calls that work, but warn their author."""

import numpy as np
import pytest

import jaxquant as jq

X = np.float32([[1, -2], [3, 400]])
MASKED = np.ma.masked_greater(X, 100)
Q = jq.quantize(X, "int8")

# The key is a pattern for the warning.
SUSPECT = {
    "'i4'.*int32": lambda: jq.quantize(X, "i4"),
    "'u2'.*uint16": lambda: jq.fake_quantize(X, "u2"),
    "'i2'.*int16": lambda: jq.Scheme("i2", axis=0),
    "'f2'.*float16": lambda: jq.Scheme("int8", scale_dtype="f2"),
    "'f4'.*float32": lambda: jq.cast(X, "f4"),
    "'u1'.*uint8": lambda: jq.requantize([1], "u1", 1 << 30, 0),
    "`percentile`=90.*'minmax'": lambda: jq.calibrate(X, "int8", percentile=90),
    "`percentile`=99.*'mse'": lambda: jq.calibrate(X[0], "int8", "mse", percentile=99),
    "`x` is a masked": lambda: jq.quantize(MASKED, "int8"),
    "`x`.*mask is ignored": lambda: jq.RunningRange.start("int8", X.shape).update(MASKED),
    "`scale` is a masked": lambda: jq.fake_quantize(X, "int8", MASKED),
    "`bias` is a masked": lambda: jq.dequantize(Q, bias=MASKED),
    "is a masked": lambda: jq.matmul(MASKED, Q),
}


@pytest.mark.parametrize("pattern", SUSPECT)
def test_every_call_warns_once_and_points_at_the_caller(pattern):
    for _ in range(2):
        with pytest.warns(UserWarning, match=pattern) as caught:
            SUSPECT[pattern]()
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_their_harmless_neighbours_are_silent():
    assert jq.Scheme("<i4") == jq.Scheme(np.dtype("i4")) == jq.Scheme("int32")
    assert jq.calibrate(np.ma.array(X), "int8", "percentile", percentile=90).scale.size == 1
