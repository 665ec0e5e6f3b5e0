"""`jaxquant.compat` against the formulas of the libraries that it imitates."""

from functools import partial

import numpy as np
import pytest
import reference
from value_checks import Case, check
from value_samples import VALUE_DTYPES, any_bits, narrowed

from jaxquant import compat

pytestmark = pytest.mark.conformance


def multiply_add(level, scale, bias, dtype, fused):
    y = reference.fma(level, scale, bias) if fused else level * scale + bias
    return reference.cast(y, dtype)


@np.errstate(all="ignore")
def test_quantize_minmax(backend):
    rng = np.random.default_rng(0)
    x = narrowed(rng.standard_normal((2, 4, 3, 7, 13)))
    x[0, 0] = 5
    x[0, 1] *= np.float32(1e-40)
    x[0, 2] = np.resize(np.linspace(-0.3, 1.1, 257), x.shape[2:])
    x[0, 3, 0, 0, :3] = np.nan, np.inf, -np.inf
    finite = np.where(np.isfinite(x), x, np.nan)
    low, high = (end(finite, (2, 3, 4), keepdims=True) for end in (np.nanmin, np.nanmax))
    low, high = np.where(low == high, 0, low), np.where(low == high, 1, high)
    codes = np.uint8(np.clip(np.nan_to_num((x - low) / (high - low) * 256), 0, 255))
    min_max = np.stack([low, high], axis=-1).reshape(2, 4, 2)
    check(Case("", compat.quantize_minmax, (x,), (codes, min_max)))


@pytest.mark.parametrize(
    ("dtype", "fused"), [("float32", False), ("float32", True), ("float16", False)]
)
def test_dequantize_minmax(dtype, fused, backend):
    codes = any_bits("uint8", (4, 3, 7, 13))
    min_max = np.float32([[-0.3, 1.1], [0, 1], [-1e-38, 1e-39], [7, 9e4]])
    low, high = min_max.T.reshape(2, 4, 1, 1, 1)
    expected = multiply_add(np.float32(codes), (high - low) / np.float32(255), low, dtype, fused)
    function = partial(compat.dequantize_minmax, dtype=dtype, fused=fused)
    check(Case("", function, (codes, min_max), expected))


@pytest.mark.parametrize(
    ("source", "bias_length", "dtype"),
    list(zip(["int32", "uint8", "int8"], [35, 7, 4], VALUE_DTYPES, strict=True)),
)
def test_bolt_dequantize(source, bias_length, dtype, backend):
    codes, inverse = any_bits(source, (9, 35)), np.float32(3.3)
    bias = narrowed(np.random.default_rng(0).standard_normal(bias_length))
    level, scale = np.float32(np.int64(codes) - 128 * (source == "uint8")), 1 / inverse
    check(
        Case("no bias", compat.bolt_dequantize, (codes, inverse), level * scale),
        *(
            Case(
                f"fused {fused}",
                partial(compat.bolt_dequantize, dtype=dtype, fused=fused),
                (codes, inverse, bias),
                multiply_add(level, scale, np.resize(bias, codes.shape), dtype, fused),
            )
            for fused in (False, True)
        ),
    )
