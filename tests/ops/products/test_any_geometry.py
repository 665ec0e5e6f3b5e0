"""Products of random formats, groups, shapes and axes, against NumPy."""

import string

import jax
import numpy as np
import pytest
import reference
from effort import THOROUGH
from hypothesis import given, settings
from hypothesis import strategies as st
from products import assert_within_bound, quickly

import jaxquant as jq
from jaxquant._backends.choice import use_build

FORMATS = (
    *("int2", "uint2", "int4", "uint4", "int6", "uint6", "int8", "uint8", "uint12"),
    *("float4_e2m1fn", "float6_e3m2fn", "float8_e4m3fnuz", "float8_e5m2fnuz", "bfloat16"),
    jq.Codebook(np.linspace(-1, 1, 40) ** 3),
)
# The stored axes: batch, summed and free. Several of a kind, and in every order that kernels take.
LAYOUTS = ("nk", "kn", "bnk", "bkn", "nbk", "kbn", "nnk", "nkk", "kkn", "knn", "bnbk", "nkn")
BLOCKS = (1, 3, 8, 16, 24, 32, 128, None)  # None is the whole axis.


@st.composite
def products(draw):
    layout = draw(st.sampled_from(LAYOUTS))
    long = (
        st.sampled_from((1, 5, 16, 64, 72, 203, 320))
        if len(layout) == 2
        else st.sampled_from((1, 3, 8, 40))
    )
    shape = [draw(st.sampled_from((1, 3)) if role == "b" else long) for role in layout]
    blocks = tuple(draw(st.sampled_from(BLOCKS)) or length for length in shape)
    scheme = jq.Scheme(
        draw(st.sampled_from(FORMATS)),
        block_size=blocks,
        scale_dtype=draw(st.sampled_from(("float32", "float16"))),
    )
    inputs = draw(st.sampled_from((None, "int8", "uint8")))
    return layout, tuple(shape), scheme, draw(st.sampled_from((1, 2, 3, 5, 19))), inputs


@pytest.mark.every_case
@settings(max_examples=1500 if THOROUGH else 20)
@given(products())
def test_any_product(build, case):
    layout, shape, scheme, rows, inputs = case
    rng = np.random.default_rng(shape)
    batch, summed, free = ([i for i, role in enumerate(layout) if role == r] for r in "bkn")
    x = rng.standard_normal(
        [*(shape[i] for i in batch), rows, *(shape[i] for i in summed)], np.float32
    )
    w = rng.standard_normal(shape, np.float32) * np.exp(rng.standard_normal(shape, np.float32))
    x_scheme = inputs and (
        jq.Scheme(inputs, block_size=32) if len(summed) == 1 else jq.Scheme(inputs, axis=len(batch))
    )
    a, q = quickly(
        lambda x, w: (jq.quantize(x, x_scheme) if inputs else x, jq.quantize(w, scheme)), x, w
    )

    numbers = (
        (tuple(range(len(batch) + 1, x.ndim)), tuple(summed)),
        (tuple(range(len(batch))), tuple(batch)),
    )
    # Rows that are padded to whole bytes cannot be joined, and so those products are not fused.
    with use_build(build):
        y = jax.jit(lambda a, q: jq.dot_general(a, q, numbers))(a, q)

    def values(array, scheme):
        return (
            reference.fake_quantize(array, scheme, reference.calibrate(array, scheme))
            if scheme
            else array
        )

    b, k, n = ("".join(string.ascii_lowercase[i] for i in axes) for axes in (batch, summed, free))
    subscripts = f"{b}m{k},{string.ascii_lowercase[: len(shape)]}->{b}m{n}"
    assert_within_bound(
        y,
        values(x, x_scheme),
        values(w, scheme),
        subscripts,
        k=x.size // rows // np.prod([shape[i] for i in batch]),
    )
