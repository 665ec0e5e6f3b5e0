"""The reference against gfloat and ml_dtypes. Other tests hold each backend to the reference."""

import gfloat
import gfloat.formats
import numpy as np
import pytest
import reference
from bits import assert_same_bits, every_value
from value_samples import CUSTOM_FLOATS, any_bits, boundaries, every_code, narrowed

import jaxquant as jq

NAMES = [name for name in reference.FLOATS if name != "float32"]
# For a format of subnormals alone, gfloat saturates to a value that has no code.
WITH_NORMALS = [f for f in CUSTOM_FLOATS if (f.exponent_bits, f.specials) != (1, "ieee")]
GFLOAT_MODES = {
    "nearest_even": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "floor": gfloat.RoundMode.TowardNegative,
    "ceil": gfloat.RoundMode.TowardPositive,
    "stochastic": gfloat.RoundMode.StochasticFastest,
}


def gfloat_format(format):
    high_nans = {"ieee": 2**format.mantissa_bits - 1, "fn": 1}.get(format.specials, 0)
    return gfloat.FormatInfo(
        str(format),
        k=format.bits,
        precision=format.mantissa_bits + 1,
        bias=format.bias,
        is_signed=True,
        domain=gfloat.Domain.Extended if format.specials == "ieee" else gfloat.Domain.Finite,
        has_nz=format.specials != "fnuz",
        num_high_nans=high_nans,
        has_subnormals=True,
        is_twos_complement=False,
    )


def assert_same_values(actual, expected, note="", inputs=None):
    """The oracles keep the sign of a NaN, which is no part of the contract."""
    actual, expected = (np.where(np.isnan(y), np.nan, np.float64(y)) for y in (actual, expected))
    assert_same_bits(actual, expected, note, inputs=inputs)


@pytest.mark.parametrize("name", [*NAMES, *WITH_NORMALS], ids=str)
@np.errstate(all="ignore")
def test_gfloat(name):
    format = reference.format_of(name)
    info, codes = gfloat_format(format), every_code(format)
    assert_same_values(format.decode(codes), gfloat.decode_ndarray(info, codes))

    v = boundaries(format).astype(np.float64)
    v = v[np.isfinite(v)]
    random = any_bits("uint32", v.shape, seed=1).astype(np.int64)
    for overflow in ("saturate", "nonfinite")[: 1 + (format.specials != "none")]:
        for rounding, mode in GFLOAT_MODES.items():
            expected = gfloat.round_ndarray(info, v, mode, overflow == "saturate", random, 32)
            actual = format.decode(format.encode(v, rounding, overflow, random))
            assert_same_values(actual, expected, f"{rounding}, {overflow}:", v)

    # gfloat has no to_odd, but it is whichever of floor and ceil has the odd code.
    below, above = (gfloat.round_ndarray(info, v, GFLOAT_MODES[m], True) for m in ("floor", "ceil"))
    odd = np.where(np.isin(below, gfloat.decode_ndarray(info, codes[1::2])), below, above)
    assert_same_values(format.decode(format.encode(v, "to_odd", "saturate")), odd, "to_odd:", v)


@pytest.mark.parametrize("name", NAMES)
@np.errstate(all="ignore")
def test_ml_dtypes(name):
    format = reference.FLOATS[name]
    values = every_value(reference.dtype_of(name)).astype(np.float32)
    assert_same_values(format.decode(every_code(format)), values)

    x = boundaries(format)
    x = x[~np.isnan(x)]
    overflow = "saturate" if format.specials == "none" else "nonfinite"
    actual = reference.cast(x, name, overflow=overflow).astype(np.float32)
    assert_same_values(actual, narrowed(x, name).astype(np.float32), inputs=x)


@pytest.mark.parametrize(
    ("preset", "block_format"),
    [
        ("mxfp8", gfloat.formats.format_info_mxfp8_e4m3),
        ("mxfp8_e5m2", gfloat.formats.format_info_mxfp8_e5m2),
        ("mxfp6_e2m3", gfloat.formats.format_info_mxfp6_e2m3),
        ("mxfp6_e3m2", gfloat.formats.format_info_mxfp6_e3m2),
        ("mxfp4", gfloat.formats.format_info_mxfp4_e2m1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mx_equals_gfloats_blocks(preset, block_format, backend):
    rng = np.random.default_rng(0)
    x = narrowed(rng.standard_normal((24, 32)) * 2.0 ** np.linspace(-140, 120, 24)[:, None])
    x[0], x[1] = 0, np.linspace(-8192, 8192, 32)
    expected = [
        gfloat.quantize_block(block_format, np.float64(block), gfloat.compute_scale_amax)
        for block in x
    ]
    assert_same_bits(jq.dequantize(jq.quantize(x, preset)), np.float32(expected), inputs=x)
