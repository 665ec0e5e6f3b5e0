"""`Scheme`: its values against the numbers that ml_dtypes gives to bit patterns, and presets."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import jaxquant as jq
from jaxquant._types.scheme import spelled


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


@pytest.mark.parametrize(
    ("preset", "name", "value"),
    [
        ("q4_0", "scale_rule", "floor"),
        ("q4_1", "offset", False),
        ("q5_0", "dense", False),
        ("ternary", "narrow_range", False),
        ("q6_k", "scale_scheme", None),
        ("mxfp4", "scale_dtype", np.dtype("float32")),
    ],
)
def test_an_argument_beside_a_preset_is_obeyed(preset, name, value):
    scheme = jq.Scheme(preset, **{name: value})
    assert getattr(scheme, name) == value != getattr(jq.Scheme(preset), name)
    assert scheme == dataclasses.replace(jq.Scheme(preset), **{name: value})
    for text in repr(scheme), spelled(scheme, 2):
        assert eval(text, {"Scheme": jq.Scheme}) == scheme


def test_a_preset_keeps_its_blocks():
    with pytest.raises(ValueError, match="`block_size` is None, but the preset 'q4_0' has blocks"):
        jq.Scheme("q4_0", block_size=None)
    with pytest.raises(ValueError, match="the preset 'nf4' has blocks"):
        dataclasses.replace(jq.Scheme("nf4"), block_size=None)
