"""Each value meets its own group's parameters: axes, blocks, tiles, batches and packed rows."""

from functools import cache

import numpy as np
import pytest
import reference
from bits import assert_same_bits
from effort import THOROUGH
from hypothesis import given, settings
from hypothesis import strategies as st
from value_checks import calibrated_case, check, fake_quantize_case, round_trip_cases
from value_samples import CODEBOOKS, CONVENTIONS, CUSTOM_FLOATS, SCALE_DTYPES, VALUE_DTYPES, weights

import jaxquant as jq
from jaxquant import Scheme

pytestmark = pytest.mark.conformance

LAYOUTS = [
    (Scheme("uint8"), ()),
    (Scheme("int4"), ()),
    (Scheme("uint8", axis=1), (2, 3, 7, 7)),
    (Scheme("int8", axis=-1), (2, 9, 7, 3)),
    (Scheme("uint4", axis=(0, 2)), (3, 4, 5, 7)),
    (Scheme("int4", block_size=32), (5, 97)),
    (Scheme("uint2", axis=0, block_size=7, scale_dtype="float16"), (30, 37)),
    (Scheme("int6", axis=1, block_size=3, scale_dtype="bfloat16"), (2, 10, 21)),
    (Scheme("float8_e4m3fn", block_size=(16, 16)), (2, 40, 33)),
    (Scheme("int8", axis=0, batch_dims=1), (3, 4, 19)),
    (Scheme("nvfp4", batch_dims=1), (3, 4, 35)),
    (Scheme("mxfp4", axis=0), (65, 19)),
    (Scheme("nf4"), (3, 129)),
]
# The JAX backend has one path for all of these, where the kernels have several.
MORE_LAYOUTS = [
    *((Scheme("int8", axis=1), (2, channels, 7, 7)) for channels in (49, 64, 1001)),
    *((Scheme("uint8", axis=-1), (2, 7, 7, channels)) for channels in (1, 16, 49, 64, 1001, 4099)),
    *((Scheme("uint4", block_size=size), (7, 300)) for size in (1, 2, 3, 8, 16, 17, 64, 128, 999)),
    *((Scheme("int4", block_size=size), (6, 256)) for size in (16, 32, 128)),
    *((Scheme("float6_e2m3fn", block_size=5), (9, length)) for length in (1, 2, 3, 64, 4101)),
    *((Scheme("int2", axis=0), (11, length)) for length in (1, 2, 3, 65)),
    (Scheme("int16", axis=0), (3, 9001)),
    (Scheme("int4", block_size=5000), (2, 10001)),
    (Scheme("uint4", axis=0, block_size=32), (70, 4131)),
    (Scheme("uint8", axis=(0, 2), block_size=(2, 5)), (5, 3, 11, 2)),
    (Scheme("float8_e5m2", block_size=(128, 128)), (130, 257)),
    (Scheme("uint8", batch_dims=2), (2, 3, 5, 7)),
    (Scheme("nvfp4", axis=0), (33, 21)),
]


@cache
def layout_cases(scheme, shape):
    return *round_trip_cases(scheme, shape), calibrated_case(scheme, shape)


@pytest.mark.parametrize(("scheme", "shape"), LAYOUTS, ids=str)
def test_layouts(scheme, shape, backend):
    check(*layout_cases(scheme, shape))


@pytest.mark.parametrize(("scheme", "shape"), MORE_LAYOUTS, ids=str)
@pytest.mark.sampled
def test_more_layouts(scheme, shape, kernel):
    check(*layout_cases(scheme, shape))


@pytest.mark.parametrize(
    ("scheme", "shape"), [(Scheme("int4", block_size=4), (3, 0)), (Scheme("uint8", axis=1), (0, 3))]
)
@pytest.mark.sampled
def test_empty_arrays(scheme, shape, backend):
    q = jq.quantize(np.zeros(shape, np.float32), scheme)
    assert_same_bits(jq.dequantize(q), np.zeros(shape, np.float32))
    assert np.all(np.asarray(q.scale) == 1)


@st.composite
def problems(draw):
    shape = (*draw(st.lists(st.integers(1, 9), max_size=3)), draw(st.integers(1, 80)))
    batch_dims = draw(st.integers(0, len(shape) // 2))
    axes = tuple(draw(st.lists(st.integers(batch_dims - len(shape), -1), max_size=2, unique=True)))
    blocks = draw(st.none() | st.tuples(*[st.integers(1, 33)] * len(axes))) or None
    integers = st.builds("{}int{}".format, st.sampled_from(["", "u"]), st.integers(2, 16))
    others = [*list(reference.FLOATS)[:-1], *CUSTOM_FLOATS[:5], CODEBOOKS["nf4"], CODEBOOKS["33"]]
    format = draw(integers | st.sampled_from(others))
    kind = type(reference.format_of(format))
    options = {"convention": st.sampled_from(["onnx", "torch"])}
    if kind is reference.Int:
        options = dict.fromkeys(["symmetric", "narrow_range"], st.booleans())
        options["convention"] = st.sampled_from(CONVENTIONS)
    scheme = Scheme(
        format,
        axis=axes or None,
        block_size=blocks,
        batch_dims=batch_dims,
        scale_dtype=draw(st.sampled_from(SCALE_DTYPES)),
        **draw(st.fixed_dictionaries(options)),
    )
    rounding = None if kind is reference.Table else draw(st.sampled_from(reference.ROUNDINGS))
    return scheme, shape, draw(st.sampled_from(VALUE_DTYPES)), rounding


def test_any_scheme_on_any_shape(backend):
    @settings(max_examples=150 if THOROUGH else 2 if backend == "jax" else 15)
    @given(problems())
    def run(problem):
        scheme, shape, dtype, rounding = problem
        check(
            *round_trip_cases(*problem),
            calibrated_case(*problem),
            fake_quantize_case(weights(scheme, shape, dtype), scheme, rounding=rounding),
        )

    run()
