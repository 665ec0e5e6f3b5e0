"""`activations=`: quantizing the float operand within the product."""

import dataclasses
import math
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from bits import assert_same_bits
from operations import assert_close_tree, normal
from products import assert_within_bound, handlers_in, quickly, values_of

import jaxquant as jq
from jaxquant import Scheme
from jaxquant._types.model_schemes import activation_scheme

# For (N, K) weights.
SCHEMES = {
    "q4": Scheme("int4", block_size=32, scale_dtype="float16"),
    "q8": Scheme("int8", block_size=32, scale_dtype="float16"),
    "int8 rows": Scheme("int8", axis=0),
    "uint8 tensor": Scheme("uint8"),
    "uint4": Scheme("uint4", block_size=64, scale_dtype="bfloat16"),
    "int2": Scheme("int2", block_size=16),
    "uint2": Scheme("uint2", block_size=256),
    "int3 odd blocks": Scheme("int3", block_size=24),
    "uint5": Scheme("uint5", block_size=96),
    "int6": Scheme("int6", block_size=32),
    "int7 tiles": Scheme("int7", block_size=(24, 128)),
    "mxfp4": Scheme("mxfp4"),
    "nvfp4": Scheme("nvfp4"),
    "nf4": Scheme("nf4"),
    "ternary": Scheme(jq.Codebook([-0.3, 0, 0.3]), block_size=32),
    "lopsided": Scheme(jq.Codebook([-0.21, 0.5, 0.77, 1.9]), axis=0),
}
NAMES = ["int8", "uint8", "int4", "mxfp4", "nvfp4", jnp.float8_e4m3fn, jq.Codebook([-1, 0, 0.5, 1])]
BY_ROW = (((1,), (1,)), ((), ()))
either_layout = pytest.mark.parametrize("layout", ["in_out", "out_in"])


def inputs(rows, k):
    """Each value has its own size, so that a wrong block shows."""
    return normal(rows, k) * np.exp(normal(rows, k, seed=1))


def rounded(x, scheme):
    return reference.fake_quantize(x, scheme, reference.calibrate(x, scheme))


@cache
def weights(name, n, k):
    """In both layouts as (K, N), and their values with a codebook rounded as the manual says."""

    def make(w):
        q = jq.quantize(w, SCHEMES[name])
        stored = {"out_in": q.T, "in_out": jq.QArray.from_codes(q.T.codes, q.T.scheme, q.T.params)}
        ones = jq.QArray.from_codes(
            jnp.ones(q.shape, "int8"), dataclasses.replace(q.scheme, format="int8"), q.scale
        )
        return stored, jq.dequantize(q), jq.dequantize(ones)

    stored, values, scales = quickly(make, (normal(n, k) + 0.3) * np.exp(normal(n, 1)))
    if name in ("nf4", "lopsided"):
        unit = scales * (1.0 if name == "nf4" else 1.9) / 127
        values = np.round(values / np.float64(unit)) * unit
    return stored, values.T


@either_layout
@pytest.mark.parametrize("name", SCHEMES)
def test_the_bare_name_follows_the_rule(name, layout, jax_or_build):
    rule = Scheme("int8", block_size=32, convention="torch")
    for n, k in (70, 576), (271, 203):
        q, w = weights(name, n, k)
        xs = [inputs(rows, k) for rows in (1, 2, 7, 23)]
        ys = jax.jit(lambda xs, q: [jq.matmul(x, q, activations="int8") for x in xs])(xs, q[layout])
        for x, y in zip(xs, ys, strict=True):
            assert_within_bound(y, rounded(x, rule), w, spare=8)


@pytest.mark.parametrize(
    ("scheme", "is_one_call"),
    [
        (Scheme("int8", block_size=32), True),
        (Scheme("int8", axis=0), True),
        (Scheme("int8", block_size=48, convention="torch"), True),
        (Scheme("int8"), False),
        (Scheme("int8", block_size=8), False),
        (Scheme("uint8", block_size=32), False),
        (Scheme("int4", block_size=32, scale_dtype="float16"), False),
        (Scheme("float8_e4m3fn", axis=0), False),
    ],
    ids=str,
)
def test_a_scheme_gives_the_product_of_its_codes(scheme, is_one_call, either_backend):
    (q, w), x = weights("q4", 70, 576), inputs(3, 576)
    product = partial(jq.matmul, activations=scheme)
    assert_within_bound(product(x, q["out_in"]), rounded(x, scheme), w)
    if either_backend != "jax":
        assert (handlers_in(product, x, q["out_in"]) == ["integer_matmul"]) == is_one_call


@pytest.mark.parametrize(("inputs_block", "weights_block"), [(48, 576), (144, 72)])
@pytest.mark.every_case
def test_blocks_that_end_within_a_vector_of_a_slice(inputs_block, weights_block, build):
    scheme, x = Scheme("int8", block_size=inputs_block), inputs(7, 576)
    q = quickly(
        lambda w: jq.quantize(w, Scheme("int8", axis=0, block_size=weights_block)), normal(576, 9)
    )
    y = jq.matmul(x, q, activations=scheme)
    assert_within_bound(y, rounded(x, scheme), quickly(jq.dequantize, q))


def test_a_scheme_never_rounds_a_codebook(either_backend):
    q, x = weights("nf4", 70, 576)[0]["out_in"], inputs(3, 576)
    scheme = Scheme("int8", block_size=64)
    y = jq.matmul(x, q, activations=scheme)
    assert_within_bound(y, rounded(x, scheme), quickly(jq.dequantize, q))


@pytest.mark.parametrize("convention", ["onnx", "torch"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_the_codes_are_those_of_quantize(dtype, convention, jax_or_build):
    """Weights that each pick one input show its dequantized value."""
    ties = np.float32(np.arange(-127, 129) - 0.5) * np.float32(0.3)
    x = np.stack([ties, np.nextafter(ties, 99), 0 * ties, ties * np.float32(1e-3)])
    x[:, ::32], x[2, ::32] = x[:, :1] / np.float32(127.5) * 127, 0
    x, scheme = x.astype(dtype), Scheme("int8", block_size=32, convention=convention)
    identity = quickly(lambda: jq.QArray.from_codes(np.eye(256, dtype=np.int8), "int8", 1.0).T)
    params = reference.calibrate(x, scheme)
    wanted = reference.dequantize(reference.quantize(x, scheme, params), scheme, params)
    product = jax.jit(partial(jq.matmul, preferred_element_type="float32", activations=scheme))
    assert_same_bits(product(x, identity) + 0, wanted + 0)
    assert_same_bits(product(x[:2], identity) + 0, wanted[:2] + 0)


@pytest.mark.parametrize(
    "scheme", [Scheme("float8_e4m3fn", axis=0), Scheme("int4", block_size=5)], ids=str
)
def test_weights_without_an_integer_path_get_rounded_inputs_too(scheme, either_backend):
    q, x = quickly(lambda w: jq.quantize(w, scheme).T, normal(9, 40)), inputs(3, 40)
    y = jq.matmul(x, q, activations="int8")
    assert_within_bound(y, rounded(x, activation_scheme("int8")), values_of(q))


@pytest.mark.parametrize("name", NAMES, ids=str)
@pytest.mark.parametrize(
    ("subscripts", "x_shape"),
    [
        ("btk,nk->btn", (2, 3, 72)),
        ("kt,nk->tn", (72, 3)),
        ("k,nk->n", (72,)),
        ("ktc,nck->tn", (32, 3, 2)),
        ("tck,nck->tn", (3, 3, 24)),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_a_name_runs_along_the_contracted_axes(name, subscripts, x_shape):
    of_x, of_w, of_y = subscripts.replace("->", ",").split(",")
    x = inputs(1, math.prod(x_shape)).reshape(x_shape)
    ordered = np.einsum(f"{of_x}->{of_y[:-1]}{of_w[1:]}", x)
    w = normal(5, *ordered.shape[len(of_y) - 1 :])
    q = quickly(lambda w: jq.quantize(w, Scheme("int8", axis=0)), w)
    rows = quickly(
        lambda rows: jq.fake_quantize(rows, activation_scheme(name)), ordered.reshape(-1, w[0].size)
    )
    y = jq.einsum(subscripts, x, q, activations=name)
    assert_within_bound(y.reshape(-1, 5), rows, values_of(q).reshape(5, -1).T)


@pytest.mark.parametrize("name", NAMES, ids=str)
@pytest.mark.sampled
def test_a_name_means_the_same_for_experts_and_images(name):
    x, q = inputs(6, 32), quickly(lambda w: jq.quantize(w, "q8_0"), normal(1, 5, 32))
    rows = quickly(lambda x: jq.fake_quantize(x, activation_scheme(name)), x)
    by_experts = jq.ragged_dot(x, q.mT, [6], activations=name)
    assert_within_bound(by_experts, rows, values_of(q)[0].T)
    channels_first = x.T[None], q.transpose(1, 2, 0)
    by_pixels = jq.conv_general_dilated(*channels_first, [1], "VALID", activations=name)
    assert_within_bound(by_pixels[0].T, rows, values_of(q)[0].T)


@pytest.mark.parametrize("name", ["int8", "int4", "nvfp4", "float8_e4m3fn"])
@pytest.mark.parametrize("spec", [jax.P("d", None), jax.P(None, "d")], ids=str)
@pytest.mark.sampled
def test_a_name_rounds_the_same_in_shards_that_cut_its_blocks(name, spec):
    x, q = inputs(4, 96), quickly(lambda w: jq.quantize(w, Scheme("int8", axis=1)), normal(96, 4))
    rows = quickly(lambda x: jq.fake_quantize(x, activation_scheme(name)), x)
    with jax.set_mesh(jax.make_mesh((4,), ("d",))):
        placed = jax.device_put((x, q), jq.partition_specs((x, q), (spec, jax.P(spec[1]))))
        y = jq.dot_general(
            *placed, (((1,), (0,)), ((), ())), out_sharding=jax.P(), activations=name
        )
    assert_within_bound(y, rows, values_of(q))


def test_the_weights_may_be_on_the_left(either_backend):
    q, x = weights("q4", 70, 576)[0]["out_in"], inputs(3, 576).astype(jnp.bfloat16)
    y = jq.matmul(x, q, activations="int8")
    assert y.dtype == jnp.bfloat16
    assert_same_bits(jq.matmul(q.T, x.T, activations="int8"), y.T)
    assert_same_bits(jq.dot_general(x, q.T, BY_ROW, activations="int8"), y)


def test_vmap_quantizes_each_example_alone(either_backend):
    (q, w), x = weights("q4", 70, 576), inputs(6, 576).reshape(2, 3, 576)
    y = jax.vmap(partial(jq.matmul, activations=Scheme("int8")), (0, None))(x, q["out_in"])
    assert_within_bound(y, np.stack([rounded(each, Scheme("int8")) for each in x]), w)


@pytest.mark.parametrize("activations", ["int8", Scheme("uint4", axis=0)], ids=str)
def test_the_derivative_is_straight_through(activations, either_backend):
    codes, x = np.random.default_rng(0).integers(-8, 8, (5, 64)), inputs(3, 64)
    rule = (
        Scheme("int8", block_size=32, convention="torch") if activations == "int8" else activations
    )

    def loss(x, scale):
        q = jq.QArray.from_codes(codes, Scheme("int4", block_size=32), scale)
        return jnp.sum(jq.matmul(x, q.T, activations=activations) * normal(3, 5))

    def dense(x, scale):
        return jnp.sum(x @ (np.float32(codes) * scale.repeat(32, 1)).T * normal(3, 5))

    gradients = jax.jit(jax.grad(loss, (0, 1)))(x, normal(5, 2))
    assert_close_tree(gradients, jax.grad(dense, (0, 1))(rounded(x, rule), normal(5, 2)))


def test_what_it_leaves_alone():
    x, q = normal(3, 8), jq.QArray.from_codes(np.ones((8, 2), int), "int8", 0.5)
    assert_same_bits(jq.matmul(x, x.T, activations="int8"), jq.matmul(x, x.T))
    assert_same_bits(jq.matmul(q.T, q, activations="int4"), q.T @ q)


def test_an_unknown_scheme_is_refused():
    with pytest.raises(ValueError, match="int88"):
        jq.dot_general(normal(2, 2), normal(2, 2), BY_ROW, activations="int88")
