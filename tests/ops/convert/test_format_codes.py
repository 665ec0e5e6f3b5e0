"""Every code and midpoint of every format, through `quantize` and `dequantize`."""

from functools import cache

import numpy as np
import pytest
import reference
from bits import assert_same_bits
from value_checks import check, dequantize_case, quantize_case, stored
from value_samples import CODEBOOKS, CUSTOM_FLOATS, boundaries, every_code

import jaxquant as jq

pytestmark = pytest.mark.conformance

ONE = reference.Params(np.float32(1))
FLOATS = [*(name for name in reference.FLOATS if name != "float32"), *CUSTOM_FLOATS]


def both_ways(scheme, roundings, params=ONE):
    format = reference.format_of(scheme.format)
    x = boundaries(format)
    return [
        *(quantize_case(x, scheme, params, rounding) for rounding in roundings),
        dequantize_case(every_code(format), scheme, params),
    ]


@cache
def float_cases(format):
    # `cast` takes the others through every mode, by the same encoder.
    has_no_arrays = not isinstance(format, str) or format.startswith("float6")
    turn = FLOATS.index(format) % len(reference.ROUNDINGS)
    roundings = reference.ROUNDINGS if has_no_arrays else reference.ROUNDINGS[turn : turn + 1]
    return both_ways(jq.Scheme(format), roundings)


@cache
def integer_cases(bits):
    params, cases = reference.Params(np.float32(1), np.array(1)), []
    for turn, name in enumerate([f"int{bits}", f"uint{bits}"], 2 * bits):
        rounding = reference.ROUNDINGS[turn % len(reference.ROUNDINGS)]
        cases += both_ways(jq.Scheme(name, narrow_range=turn % 3 == 2), [rounding], params)
    return cases


@pytest.mark.parametrize("format", FLOATS, ids=str)
def test_floats(format, backend):
    check(*float_cases(format))


@pytest.mark.parametrize("bits", [2, 3, 6, 8, 11, 16])
def test_integers(bits, backend):
    check(*integer_cases(bits))


@pytest.mark.parametrize("bits", [4, 5, 7, 9, 10, 12, 13, 14, 15])
def test_the_other_integers(bits, kernel):
    check(*integer_cases(bits))


@pytest.mark.parametrize("name", CODEBOOKS)
def test_codebooks(name, backend):
    check(*both_ways(jq.Scheme(CODEBOOKS[name]), [None]))


def test_nf4_is_qloras_table(backend):
    q = jq.QArray.from_codes(np.arange(16), "nf4", 1.0)
    assert_same_bits(jq.dequantize(q), np.float32(reference.NF4.values))


@pytest.mark.parametrize(
    ("format", "codes", "data"),
    [
        ("int4", [[1, -2, 7], [-8, 0, -1]], [[0xE1, 0x07], [0x08, 0x0F]]),
        ("uint2", [[1, 2, 3, 0, 2]], [[0b00_11_10_01, 0b10]]),
        ("int3", [[-1, 3, -4]], [[0x3F, 0x0C]]),
        ("uint6", [[63, 0, 33, 1, 5]], [[0x3F, 0x10, 0x06, 0x05]]),
        ("float4_e2m1fn", [[0b0001, 0b1111]], [[0xF1]]),
    ],
)
def test_packed_bytes(format, codes, data):
    assert_same_bits(stored(np.array(codes), jq.Scheme(format)), np.uint8(data), "reference")
    assert_same_bits(jq.QArray.from_codes(codes, format, 1.0).data, np.uint8(data))


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("int2", "int8"),
        ("uint5", "uint8"),
        ("int7", "int8"),
        ("int12", "int16"),
        ("float6_e3m2fn", "uint8"),
        ("float8_e4m3fn", "float8_e4m3fn"),
    ],
)
def test_codes_come_back_unpacked(format, dtype):
    scheme, layout = jq.Scheme(format), reference.format_of(format)
    codes = np.resize(every_code(layout), (53, 79))
    q = jq.QArray.from_codes(codes, scheme, 1.0)
    dtype = reference.dtype_of(dtype)
    assert_same_bits(q.data, stored(codes, scheme))
    assert_same_bits(q.codes, codes.astype(f"u{dtype.itemsize}").view(dtype))
    assert q.nbytes == stored(codes, scheme).nbytes + 4


@pytest.mark.parametrize("name", ["int4", "uint2", "float4_e2m1fn", "float6_e2m3fn", "float8_e5m2"])
def test_codes_may_be_ml_dtypes_arrays(name):
    codes, dtype = every_code(reference.format_of(name)), reference.dtype_of(name)
    array = codes.astype(dtype) if "int" in name else codes.astype(np.uint8).view(dtype)
    assert_same_bits(jq.QArray.from_codes(array, name, 1.0).data, stored(codes, jq.Scheme(name)))
