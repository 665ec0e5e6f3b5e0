"""The schemes of other people's checkpoints: offsets, signed and quantized scales, dense codes."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from operations import normal
from reference.two_levels import round_trip

import jaxquant as jq
from jaxquant import QArray, QParams, Scheme

BITS = {
    **{"q4_0": 4.5, "q4_1": 5, "q5_0": 5.5, "q5_1": 6, "q8_0": 8.5, "iq4_nl": 4.5, "iq4_xs": 4.25},
    **{"q2_k": 2.625, "q3_k": 3.4375, "q4_k": 4.5, "q5_k": 5.5, "q6_k": 6.5625},
    **{"binary": 1.125, "ternary": 2.0625},
}
SCHEMES = [
    *map(Scheme, BITS),
    Scheme("q4_k", axis=0),
    Scheme("q3_k", block_size=8, batch_dims=1),
    Scheme("nvfp4", divide_by_tensor_scale=True),
    Scheme("nvfp4", divide_by_tensor_scale=True, scale_rule="ceil"),
    Scheme("nvfp4", divide_by_tensor_scale=True, scale_rule="search"),
    Scheme("int3", axis=0, offset=True, dense=True, scale_dtype="bfloat16"),
    Scheme("nf4", offset=True),
    Scheme("nf4", scale_scheme=Scheme("uint8", block_size=4, offset=True)),
    Scheme("float4_e2m1fn", block_size=(4, 32), scale_rule="signed"),
    Scheme("uint4", block_size=32, scale_rule="signed"),
    Scheme("int2", narrow_range=True, scale_rule="absmean"),
]


def awkward():
    """Zeros, one sign, ties, and tiny, huge and non-finite values. The last blocks are short."""
    x = normal(12, 300) * np.exp2(normal(12, 300, seed=1))
    x[0], x[1], x[2], x[3] = 0, np.abs(x[1]) + 1, -np.abs(x[2]), np.sign(x[3])
    x[4] *= 1e-6
    x[5] *= 1e-39
    x[6] *= 1e7
    x[7, :64], x[8, :32], x[8, 40:43] = 0, np.nan, (np.inf, -np.inf, np.nan)
    return x


@pytest.mark.conformance
@pytest.mark.parametrize("scheme", SCHEMES, ids=repr)
def test_codes_and_values_are_those_of_the_reference(backend, scheme):
    x = awkward()
    codes, values = round_trip(x, scheme)
    q = jq.quantize(x, scheme)
    assert_same_bits(np.int64(q.codes), codes, inputs=x)
    assert_same_bits(jq.dequantize(q), values, inputs=x)
    rounded = np.asarray(jq.fake_quantize(x, scheme))
    assert np.array_equal(np.isnan(rounded), np.isnan(x))
    assert_same_bits(rounded[~np.isnan(x)], values[~np.isnan(x)])


@pytest.mark.parametrize(("name", "bits"), BITS.items())
def test_presets_have_the_sizes_of_gguf_and_show_their_names(name, bits):
    q = jax.eval_shape(lambda: jq.quantize(jnp.ones((4, 512)), name))
    assert 8 * q.nbytes / q.size == bits
    assert f"Scheme({name!r})" in repr(q)
    assert q.scheme == Scheme(name) == pickle.loads(pickle.dumps(Scheme(name)))


def test_the_signed_rule_gives_the_extreme_value_the_longer_side():
    q = jq.quantize([[8.0, -3.0], [-8.0, 3.0]], Scheme("int4", axis=0, scale_rule="signed"))
    assert q.scale.tolist() == [[-1], [1]]
    assert q.codes.tolist() == [[-8, 3], [-8, 3]]


@pytest.mark.parametrize(
    ("format", "codes", "stream"),
    [
        (jq.Codebook([-1, 1]), [1, 0, 0, 1, 1, 0, 0, 0, 1], "1901"),
        ("int3", [1, -1, 2, -4, 3, 0], "b93800"),
        ("uint5", [31, 0, 1, 16, 2, 3, 4, 5, 6], "1f04280629" + "06"),
    ],
)
def test_dense_codes_are_a_stream_without_padding(format, codes, stream):
    q = QArray.from_codes(codes, Scheme(format, dense=True), 1.0)
    assert q.data.tobytes().hex() == stream
    assert q.codes.tolist() == codes


def test_an_offset_is_added_after_scaling_and_before_a_bias():
    q = QArray.from_codes([0, 3], Scheme("uint2", offset=True), 0.5, 2.0**24)
    assert jq.dequantize(q).tolist() == [2**24, 2**24 + 2]
    assert jq.dequantize(q, bias=-(2.0**24)).tolist() == [0, 2]


@pytest.mark.sampled
@pytest.mark.parametrize("scheme", ["q4_1", "q4_k", Scheme("nvfp4", divide_by_tensor_scale=True)])
def test_parameters_go_back_into_the_constructors(scheme):
    x = normal(4, 512)
    q = jq.quantize(x, scheme)
    assert_same_bits(jq.quantize(x, scheme, q.params).data, q.data)
    again = QArray.from_codes(q.T.codes, q.T.scheme, q.T.params)
    assert_same_bits(jq.dequantize(again), jq.dequantize(q).T)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q2_k", "q6_k", "binary", "ternary"])
def test_the_mse_search_loses_no_more_than_minmax(name):
    x = normal(8, 512)
    plain, searched = (
        np.square(jq.fake_quantize(x, name, jq.calibrate(x, name, method)) - x).sum()
        for method in ("minmax", "mse")
    )
    assert searched <= plain


@pytest.mark.parametrize(
    ("estimator", "slopes"),
    [("clipped", [0, 1, 1, 0, 0]), ("identity", [1] * 5), (lambda v, inside: 0.5, [0.5] * 5)],
)
def test_an_offset_is_learned_from_the_values_that_clip(estimator, slopes):
    def total(x, params):
        return jq.fake_quantize(x, Scheme("uint2", offset=True), params, estimator=estimator).sum()

    x, params = jnp.array([-5.0, 1.25, 2.0, 9.0, 9.0]), QParams(jnp.float32(1), jnp.float32(1))
    d_x, d_params = jax.jit(jax.grad(total, (0, 1)))(x, params)
    assert d_x.tolist() == slopes
    assert (d_params.scale, d_params.zero_point) == (-0.25 + 3 + 3, 3)


@pytest.mark.sampled
@pytest.mark.parametrize("through", [jq.dequantize, lambda q: jnp.eye(64) @ q.T])
def test_derivatives_reach_both_levels(through):
    scales = Scheme("uint4", block_size=2, scale_rule="signed")
    q = jq.quantize(normal(3, 64), Scheme("uint4", block_size=16, offset=True, scale_scheme=scales))
    gradient = jax.grad(lambda q: through(q).sum(), allow_int=True)(q)
    sums = np.float32(q.codes).reshape(3, 4, 16).sum(-1)
    for outer, inner, weights in (
        (gradient.scale, q.scale, sums),
        (gradient.zero_point, q.zero_point, 16),
    ):
        expected = (np.float32(inner.codes) * weights).reshape(3, 2, 2).sum(-1)
        assert outer.scale.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "uint4", "offset": True, "symmetric": True}, "needs `symmetric=False`"),
        ({"format": "mxfp4", "offset": True}, "float16 or bfloat16 scales"),
        ({"format": "q4_1", "scale_rule": "signed"}, "takes no zero point, offset"),
        ({"format": "nvfp4", "scale_rule": "absmean"}, "tensor scale"),
        ({"format": "mxfp4", "scale_rule": "search"}, "is for nvfp4"),
        ({"format": "int4", "scale_scheme": "q8_0"}, "needs blocks along one axis"),
        ({"format": "uint4", "block_size": 8, "scale_scheme": "q8_0"}, "no zero point"),
        ({"format": "nf4", "scale_scheme": "int8"}, "needs one `block_size`"),
        ({"format": "nf4", "scale_scheme": "q4_k"}, "at most two levels"),
        ({"format": jq.FloatFormat(2, 2), "dense": True}, "integers and codebooks"),
        ({"format": "int4", "divide_by_tensor_scale": True}, "as in nvfp4"),
    ],
)
def test_options_that_contradict_each_other_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Scheme(**options)


def test_a_mean_is_no_range():
    with pytest.raises(ValueError, match="absmean"):
        jq.RunningRange.start("binary", (128,))
    with pytest.raises(ValueError, match="absmean"):
        jq.calibrate(np.ones(128), "binary", "percentile")


def test_an_offset_cannot_pass_for_a_zero_point():
    q = jq.quantize(normal(2, 32), Scheme("uint8", axis=0))
    with pytest.raises(TypeError, match="zero_point"):
        jq.dequantize(dataclasses.replace(q, zero_point=q.zero_point.astype(jnp.float32)))
    shifted = jq.quantize(normal(2, 32), Scheme("uint8", axis=0, offset=True))
    with pytest.raises(TypeError, match="no offset"):
        jq.matmul(q, shifted.T, preferred_element_type=jnp.int32)
    with pytest.raises(ValueError, match="must share"):
        jq.concatenate([q, shifted])


@pytest.mark.parametrize("scheme", ["binary", "iq4_nl", jq.Codebook([-1, 0.5, 1])], ids=repr)
def test_zeros_stay_next_to_zero_under_a_codebook_that_lacks_it(scheme):
    assert np.abs(jq.dequantize(jq.quantize(np.zeros(32), scheme))).max() <= 2.0**-24


def test_values_whose_scale_became_zero_still_learn():
    scales = Scheme("int4", block_size=2)
    scheme, x = Scheme("int8", block_size=2, scale_scheme=scales), jnp.array([0, 1e-4, 3, 7 * 127])
    values, slopes = jax.jvp(lambda x: jq.fake_quantize(x, scheme), (x,), (jnp.ones(4),))
    assert (values.tolist(), slopes.tolist()) == ([0, 0, 0, 889], [1, 1, 1, 1])
