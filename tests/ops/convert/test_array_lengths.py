"""Lengths around the kernels' vectors, their tiles, and the chunks that their threads take."""

from functools import cache

import pytest
import reference
from value_checks import calibrated_case, cast_case, check, fake_quantize_case, round_trip_cases
from value_samples import any_bits, near_ties, weights

from jaxquant import Scheme

pytestmark = pytest.mark.conformance

VECTORS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65]
TILES = [255, 257, 511, 513, 1023, 1024, 1025, 2047, 2049, 4095, 4096, 4097]
CHUNKS = [2**15 - 1, 2**15 + 1, 2**16, 2**17 + 15, 2**18 + 1]


def floats(length):
    return near_ties(Scheme("int8"), (length,), reference.Params(1.0))


OPERATIONS = {
    "cast": lambda n: [
        cast_case(floats(n), "float8_e4m3fn"),
        cast_case(any_bits("int32", n) >> 22, "uint8"),
    ],
    "cast to packed": lambda n: [cast_case(floats(n), "int4", "stochastic")],
    "per tensor": lambda n: round_trip_cases(Scheme("uint8"), (n,)),
    "packed": lambda n: round_trip_cases(Scheme("int6"), (n,), "bfloat16"),
    "calibrated": lambda n: [calibrated_case(Scheme("mxfp4"), (n,))],
}


@cache
def length_cases(operation):
    return [case for n in (*VECTORS, *TILES, *CHUNKS) for case in OPERATIONS[operation](n)]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_lengths(operation, kernel):
    check(*length_cases(operation))


@cache
def threaded_cases(scheme, shape, rounding):
    return (
        *round_trip_cases(scheme, shape, rounding=rounding),
        calibrated_case(scheme, shape, rounding=rounding),
        fake_quantize_case(weights(scheme, shape), scheme, rounding=rounding),
    )


@pytest.mark.parametrize(
    ("scheme", "shape", "rounding"),
    [
        (Scheme("uint8"), (2**18 + 3,), None),
        (Scheme("int8", axis=0), (3, 90001), None),
        (Scheme("uint8", axis=-1), (90001, 3), None),
        (Scheme("int8", axis=1), (6, 1001, 49), None),
        (Scheme("int4", block_size=32), (267, 1001), "stochastic"),
        (Scheme("uint2", block_size=7), (2, 140001), None),
        (Scheme("mxfp6_e3m2", axis=0), (523, 515), "stochastic"),
        (Scheme("nvfp4"), (8111, 33), None),
        (Scheme("float8_e4m3fn", block_size=(128, 128)), (515, 523), None),
    ],
    ids=str,
)
def test_threads_cut_no_block_and_no_byte(scheme, shape, rounding, kernel):
    check(*threaded_cases(scheme, shape, rounding))
