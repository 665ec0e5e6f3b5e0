"""NaN and inf in an input reach the result through quantized activations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from operations import normal
from products import handlers_in, quickly

import jaxquant as jq
from jaxquant import Scheme
from jaxquant._ops.convert.quantize import quantize_checked
from jaxquant._types.qarray import with_activations

ASYMMETRIC = Scheme("int8", symmetric=False)
# Each with whether its range is static.
RULES = [
    ("int8", False),
    ("uint8", False),
    ("mxfp4", False),
    ("nvfp4", False),
    ("float8_e4m3fn", False),
    ("q4_1", False),
    ("q6_k", False),
    (Scheme("int8"), False),
    (Scheme("int8", block_size=(2, 16)), False),
    (Scheme("int8"), True),
    (ASYMMETRIC, True),
    (Scheme("float8_e4m3fn"), True),
    (Scheme("uint8", offset=True), True),
]
any_rule = pytest.mark.parametrize(("rule", "is_static"), RULES, ids=str)


def weights(shape, rule, is_static=False, scheme="q4_0"):
    q = quickly(lambda w: jq.quantize(w, scheme), normal(*shape, seed=2))
    ends = [np.full((1,) * q.ndim, end, np.float32) for end in (-2, 3)] if is_static else []
    return with_activations(q, rule, *ends)


def spoiled(x):
    """The first three rows get a value that is not finite. Also gives `x` with zeros for those."""
    x = np.array(x)
    flat = x.reshape(len(x), -1)
    for row, (place, value) in enumerate([(0, np.nan), (37, np.inf), (-1, -np.inf)][: len(x)]):
        flat[row, place] = value
    return x, np.where(np.isfinite(x), x, 0).astype(x.dtype)


def check_rows(product, x):
    x, clean = spoiled(x)
    y, wanted = np.asarray(product(x)), np.asarray(product(clean))
    assert np.isfinite(wanted).all()
    assert np.isnan(y[:3]).all()
    assert_same_bits(y[3:], wanted[3:])


@any_rule
@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.sampled
def test_matmul(rule, is_static, rows):
    check_rows(partial(jq.matmul, b=weights((9, 80), rule, is_static).T), normal(rows, 80))


@pytest.mark.parametrize(("rule", "is_static"), [("int8", False), (Scheme("int8"), True)], ids=str)
@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.sampled
def test_the_jax_backend(rule, is_static, rows):
    q = weights((9, 80), rule, is_static, Scheme("int8", axis=0)).T
    with jq.use_backend("jax"):
        check_rows(partial(jq.matmul, b=q), normal(rows, 80))


@pytest.mark.parametrize("rows", [1, 4, 20])
@pytest.mark.parametrize("layout", ["in_out", "out_in"])
@pytest.mark.parametrize(
    "scheme", [Scheme("int8", axis=0), Scheme("uint4", block_size=32, offset=True)], ids=str
)
@pytest.mark.parametrize("rule", ["int8", Scheme("int8", axis=0)], ids=str)
def test_each_loop_of_the_kernels(rule, scheme, layout, rows, build):
    q = quickly(lambda w: jq.quantize(w, scheme).T, normal(70, 203))
    if layout == "in_out":
        q = quickly(lambda q: jq.QArray.from_codes(q.codes, q.scheme, q.params), q)
    product = partial(jq.matmul, b=q, activations=rule)
    check_rows(product, normal(rows, 203).astype(jnp.bfloat16 if rows == 4 else np.float32))


def test_an_input_that_products_share(on_the_fastest_kernel):
    q = weights((4, 512), "int8")
    both = jax.jit(partial(jq.quantized(lambda q, x: x @ q.T + x @ q[::-1].T), q))
    check_rows(both, normal(32, 512))
    assert "calibrate" in handlers_in(both, normal(32, 512))


@any_rule
@pytest.mark.sampled
def test_ragged_dot(rule, is_static):
    experts = weights((3, 9, 64), rule, is_static).mT
    check_rows(partial(jq.ragged_dot, rhs=experts, group_sizes=[2, 0, 4]), normal(6, 64))


@any_rule
@pytest.mark.sampled
def test_picked_experts(rule, is_static):
    def layer(experts, x):
        return jnp.einsum("ti,toi->to", x, experts[jnp.array([2, 0, 1, 0, 2])])

    experts = weights((3, 9, 64), rule, is_static)
    check_rows(partial(jax.jit(jq.quantized(layer, strict=True)), experts), normal(5, 64))


@any_rule
@pytest.mark.parametrize("groups", [1, 2, 64])
@pytest.mark.sampled
def test_convolution(rule, is_static, groups):
    def convolve(x, w):
        numbers = "NHWC", "OHWI", "NHWC"
        return jq.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, groups)

    q = weights((64, 3, 3, 64 // groups), rule, is_static, Scheme("int8", axis=0))
    x, clean = spoiled(normal(4, 6, 6, 64))
    y, wanted = np.asarray(convolve(x, q)), np.asarray(convolve(clean, q))
    assert not np.isfinite(y[~np.isfinite(convolve(x, jq.dequantize(q)))]).any()
    assert_same_bits(y[3], wanted[3])
    if not isinstance(rule, Scheme):
        # Under a name, NaN goes no farther than the window.
        assert_same_bits(y[0, 2:], wanted[0, 2:])


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme("int8", block_size=32),
        Scheme("uint8", block_size=24, scale_dtype="float16"),
        Scheme("int4", axis=0, scale_dtype="bfloat16"),
        Scheme("uint4", axis=1),
        Scheme("int8", axis=0, block_size=4, scale_dtype="float8_e4m3fn"),
        Scheme("mxfp4"),
        Scheme("nvfp4"),
        Scheme("nf4"),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(5, 1088), (70, 43)], ids=str)
def test_calibration_marks_just_the_groups_that_hold_them(scheme, shape, backend):
    x, _ = spoiled(normal(*shape))
    x[3, 1] = -np.nan
    marked = jq.dequantize(
        quantize_checked(x, None, None, scheme, "nearest_even", marks_nonfinite=True)
    )
    plain = jq.dequantize(jq.quantize(x, scheme))
    # Under this codebook, each value gets its group's largest magnitude.
    groups = Scheme(jq.Codebook([-1, 1]), axis=scheme.axis, block_size=scheme.block_size)
    holds_one = (
        quickly(lambda x: jq.fake_quantize(x, groups), np.float32(~np.isfinite(x))) ** 2 > 0.5
    )
    assert_same_bits(marked, np.where(holds_one, np.float32(np.nan), plain))


@pytest.mark.parametrize(
    ("rule", "is_static", "handlers"),
    [
        ("int8", False, ["integer_matmul"]),
        ("int4", False, ["calibrate", "integer_matmul"]),
        (ASYMMETRIC, True, ["calibrate", "integer_matmul", "quantize"]),
    ],
    ids=str,
)
def test_a_decoding_step_calls_nothing_more(rule, is_static, handlers, on_the_fastest_kernel):
    q = weights((9, 64), rule, is_static).T
    assert sorted(handlers_in(jq.matmul, normal(1, 64), q)) == handlers


@pytest.mark.parametrize("spec", [jax.P("d"), jax.P(None, "d")], ids=str)
@any_rule
@pytest.mark.sampled
def test_a_sharded_input(rule, is_static, spec):
    def product(x):
        numbers = ((1,), (1,)), ((), ())
        return jq.dot_general(jax.device_put(x, spec), q, numbers, out_sharding=jax.P())

    q = weights((9, 64), rule, is_static)
    with jax.set_mesh(jax.make_mesh((2,), ("d",))):
        check_rows(product, normal(8, 64))
