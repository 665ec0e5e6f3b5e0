"""`requantize` and `fixed_point_multiplier`."""

from functools import cache

import numpy as np
import pytest
import reference
from value_checks import Case, check
from value_samples import any_bits

import jaxquant as jq

pytestmark = pytest.mark.conformance

ROUNDINGS = ("double", "single_up", "single_away")
INT32 = np.iinfo(np.int32)


def of_every_size(shape, seed):
    return any_bits("int32", shape, seed) >> (any_bits("uint8", shape, seed + 1) % 32)


def requantize_case(acc, dtype, multiplier, shift, zero_point, bias, rounding):
    def function(acc, multiplier, shift, zero_point, bias):
        return jq.requantize(
            acc, dtype, multiplier, shift, zero_point, bias=bias, rounding=rounding
        )

    offset = 0 if bias is None else bias
    return Case(
        f"{acc.shape} to {dtype}, multiplier {np.shape(multiplier)}",
        function,
        (acc, multiplier, shift, zero_point, bias),
        reference.requantize(acc, dtype, multiplier, shift, zero_point, offset, rounding),
    )


@cache
def per_channel_cases(rounding):
    """Every shift, with multipliers that make ties and accumulators that saturate."""
    anything = np.random.default_rng(0).integers(2**30, 2**31, 3)
    multiplier = np.repeat(np.int32([0, 2**30, 3 * 2**29, INT32.max, *anything]), 62)
    shift = np.tile(np.arange(-31, 31, dtype=np.int32), 7)
    powers = np.outer([1, -1, 3, -3], 2 ** np.arange(32)).ravel()
    edges = np.int32(np.clip(np.add.outer(powers, [-1, 0, 1]), INT32.min, INT32.max)).reshape(-1, 1)
    acc = np.concatenate([np.tile(edges, len(shift)), of_every_size((100, len(shift)), 1)])
    biases = None, of_every_size(shift.shape, 3)
    cases = []
    for turn, dtype in enumerate(["int32", "int8", "uint8", "int16", "uint16", "int32"]):
        zero_point = np.int32(any_bits(dtype, shift.shape)) * (turn > 0)
        arguments = multiplier, shift, zero_point, biases[turn % 2], rounding
        cases.append(requantize_case(acc, dtype, *arguments))
    return cases


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_per_channel(rounding, backend):
    check(*per_channel_cases(rounding))


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_per_tensor_and_per_row(rounding, backend):
    acc = of_every_size((3, 90001), 0)
    per_row = jq.fixed_point_multiplier([[0.3], [1e-5], [2.5]])
    check(
        requantize_case(acc, "int16", *jq.fixed_point_multiplier(0.0123), -5, None, rounding),
        requantize_case(acc, "uint8", *per_row, 128, np.int32([[1], [-70000], [9]]), rounding),
    )


@pytest.mark.parametrize(
    ("rounding", "expected"), list(zip(ROUNDINGS, [[1, -1], [0, 0], [0, -1]], strict=True))
)
def test_the_roundings_differ_as_documented(rounding, expected, backend):
    quarter = jq.fixed_point_multiplier(0.25)
    assert jq.requantize([1, -2], "int8", *quarter, rounding=rounding).tolist() == expected


def test_fixed_point_multiplier():
    ties = (2**30 + np.arange(4) + 0.5) / 2**31
    edges = [0, 5e-324, 2**-33, 2**-32, 2**-32 * (1 - 2**-33), 1 - 2**-32, 1 - 2**-31, 2**30 - 1]
    anything = 2 ** np.random.default_rng(0).uniform(-35, 30, 500)
    real = np.concatenate([ties, np.nextafter(ties, 0), edges, anything])
    multiplier, shift = jq.fixed_point_multiplier(real)
    assert (multiplier.dtype, shift.dtype) == (np.int32, np.int32)
    actual = list(zip(multiplier.tolist(), shift.tolist(), strict=True))
    assert actual == [reference.fixed_point_multiplier(value) for value in real.tolist()]
