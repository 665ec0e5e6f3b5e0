"""`cast` against the reference."""

import itertools
from functools import cache

import jax
import numpy as np
import pytest
import reference
from bits import assert_same_bits, every_value, width
from effort import THOROUGH
from value_checks import Case, cast_case, check
from value_samples import SPECIALS, VALUE_DTYPES, any_bits, around, boundaries

import jaxquant as jq

pytestmark = pytest.mark.conformance

INTEGERS = [f"{sign}int{bits}" for bits in (2, 4, 8, 16, 32) for sign in ("", "u")]
FLOAT6 = [name for name in reference.FLOATS if name.startswith("float6")]
TARGETS = ["bool", *INTEGERS, *(name for name in reference.FLOATS if name not in FLOAT6)]
SOURCES = [*(name for name in TARGETS if name != "float32"), "float8_e8m0fnu"]
COMMON = {"bool", *INTEGERS[4:], *VALUE_DTYPES}


def modes(target):
    return list(itertools.product(reference.ROUNDINGS, reference.overflow_modes(target)))


def hard_integers(dtype):
    """Those next to a power of two or to a tie of any precision, and others of every size."""
    bits, one = width(dtype), np.uint64(1)
    powers = one << np.arange(bits, dtype=np.uint64)
    ties = np.add.outer(powers, np.outer(powers, np.uint64([0, 1, 3]))).ravel()
    near = np.unique(np.concatenate([ties - one, ties, ties + one]))
    sizes = np.arange(4096, dtype=np.uint64) % np.uint64(bits) + np.uint64(64 - bits)
    return np.concatenate([near, -near, any_bits("uint64", 4096) >> sizes]).astype(dtype)


def source_values(name):
    if name == "bool":
        return np.arange(67) % 3 == 0
    dtype = reference.dtype_of(name)
    # The odd length puts every code of a narrow type in a vector's body and in its remainder.
    if width(dtype) <= 16:
        return np.resize(every_value(dtype), 2 ** max(width(dtype), 6) + 19)
    return hard_integers(dtype)


@cache
def from_float32(target):
    format = reference.format_of("int2" if target == "bool" else target)
    x = boundaries(format)
    return [cast_case(x, target, *mode) for mode in modes(target)]


@cache
def pair_cases(source, target):
    """Unless the run is thorough, one mode, which changes from pair to pair."""
    chosen = modes(target)
    turn = (3 * SOURCES.index(source) + TARGETS.index(target)) % len(chosen)
    chosen = chosen if THOROUGH else [chosen[turn]]
    return [cast_case(source_values(source), target, *mode) for mode in chosen]


@pytest.mark.parametrize("target", TARGETS)
def test_float32_on_every_boundary_in_every_mode(target, backend):
    check(*from_float32(target))


@pytest.mark.parametrize("source", SOURCES)
def test_every_pair(source, backend):
    targets = TARGETS
    if backend == "jax" and not THOROUGH:
        # It compiles slowly, and decodes and encodes in separate steps.
        some = TARGETS[SOURCES.index(source) % 5 :: 5]
        targets = [name for name in TARGETS if name in some or {source, name} <= COMMON]
    check(*(case for target in targets for case in pair_cases(source, target)))


@pytest.mark.parametrize(
    ("source", "target"), [("int32", "float32"), ("uint32", "float32"), ("int32", "bfloat16")]
)
def test_wide_integers_are_rounded_once(source, target, backend):
    x = source_values(source)
    check(*(cast_case(x, target, rounding) for rounding in reference.ROUNDINGS))


def test_default_modes(backend):
    x = np.concatenate([SPECIALS, around([1.5, 2.5, 2.7, 465, 65520, 1e5])])
    targets = "uint8", "int32", "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "float16"
    check(*(cast_case(x, target) for target in targets))


@pytest.mark.parametrize("place", [np.asarray, jax.device_put], ids=["host", "device"])
def test_any_non_zero_byte_is_true(place, backend):
    stored = every_value("uint8")
    x = place(stored.view(bool))
    for target in "bool", "int8", "uint16", "float32":
        assert_same_bits(jq.cast(x, target), (stored != 0).astype(target), target)


def test_a_qarray_is_dequantized_to_float32_first(backend):
    codes, scale = every_value("int8"), np.float32(0.3)
    q = jq.QArray.from_codes(codes, "int8", scale, dtype="bfloat16")
    expected = reference.cast(codes * scale, "float16", "ceil")
    check(Case("", lambda q: jq.cast(q, "float16", rounding="ceil"), (q,), expected))


@pytest.mark.parametrize("name", FLOAT6)
def test_float6(name, backend):
    codes = every_value(reference.dtype_of(name))
    try:
        jax.device_put(codes)
    except (TypeError, jax.errors.JaxRuntimeError):
        pytest.skip("this JAX has no float6 arrays")
    check(
        *from_float32(name),
        *(cast_case(codes, target) for target in ("float32", "int8", "float4_e2m1fn", *FLOAT6)),
        cast_case(source_values("int32"), name, "ceil"),
    )


@pytest.fixture
def x64():
    if np.finfo(np.longdouble).nmant < 63:
        pytest.skip("the reference needs a long double that holds 64-bit integers")
    with jax.enable_x64(True), jq.use_backend("jax"):
        yield


def hard_float64():
    narrow = np.concatenate([boundaries(reference.FLOATS["float8_e5m2"]), around([2**-126])])
    narrow = np.abs(narrow[np.isfinite(narrow)]).astype(np.float64)
    integers = hard_integers("uint64")[::7].astype(np.float64)
    points = [narrow, narrow * (1 + 2**-24), narrow * (1 + 2**-8), integers, integers + 0.5]
    extremes = [5e-324, 1e308, 2.0**64, np.inf, np.nan]
    return np.concatenate(
        [around(np.concatenate([*points, extremes]), "float64"), any_bits("float64", 4096)]
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("source", ["float64", "int64", "uint64"])
def test_64_bit_sources(source):
    x = hard_float64() if source == "float64" else hard_integers(source)
    others = "bool", "int8", "uint32", "int64", "uint64", "bfloat16", "float8_e4m3fn"
    check(
        *(cast_case(x, "float32", rounding) for rounding in reference.ROUNDINGS),
        *(
            cast_case(x, target, *modes(target)[(5 * turn + side) % len(modes(target))])
            for turn, target in enumerate(others)
            for side in (0, 1)
        ),
    )


@pytest.mark.usefixtures("x64")
def test_64_bit_targets():
    x, integers = boundaries(reference.Int(8, True)), hard_integers("int64")
    with np.errstate(invalid="ignore"):
        widened = np.where(np.isnan(x), np.nan, x.astype(np.float64))
    nearest = integers.astype(np.float64)
    floor = np.where(
        nearest.astype(np.longdouble) > integers, np.nextafter(nearest, -np.inf), nearest
    )
    check(
        *(cast_case(x, t, "floor", o) for t in ("int64", "uint64") for o in ("saturate", "wrap")),
        cast_case(source_values("int32"), "uint64", overflow="wrap"),
        Case("float32", lambda x: jq.cast(x, "float64"), (x,), widened),
        Case("int64", lambda x: jq.cast(x, "float64"), (integers,), nearest),
        Case("floor", lambda x: jq.cast(x, "float64", rounding="floor"), (integers,), floor),
    )


def test_host_float64_becomes_float32_first_without_x64(backend):
    assert jq.cast(np.float64([1 + 2**-40]), "int8", rounding="ceil").tolist() == [1]
