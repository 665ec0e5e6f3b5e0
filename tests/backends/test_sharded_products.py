"""Under automatic sharding, a product's kernel runs on each shard."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import AxisType, NamedSharding
from operations import assert_close_tree, normal

import jaxquant as jq
from jaxquant import Scheme

pytestmark = pytest.mark.usefixtures("on_the_fastest_kernel")
P = jax.P
BLOCKS = Scheme("int4", axis=1, block_size=32)
BY_BOTH = P("i", None, None, "j")


def the_mesh():
    # Out of order, so that a device's number says nothing of its place.
    devices = np.array(jax.devices("cpu"))[[2, 0, 3, 1]].reshape(2, 2)
    return jax.sharding.Mesh(devices, ("i", "j"), axis_types=(AxisType.Auto,) * 2)


def placed(array, spec):
    def place(leaf):
        kept = (axis if leaf.shape[i] > 1 else None for i, axis in enumerate(spec))
        return jax.device_put(leaf, NamedSharding(the_mesh(), P(*kept)))

    return jax.tree.map(place, array)


def run(function, *arguments):
    """The result, the shapes that the kernels wrote, and the kinds of collective."""
    compiled = jax.jit(function).lower(*arguments).compile()
    text = compiled.as_text()
    assert "jaxquant_dequantize" not in text
    shapes = re.findall(r"\[([\d,]+)\]\S* custom-call\(.*jaxquant_(?:\w*matmul|convolution)", text)
    collectives = re.findall(r" (all-\w+(?:-all)?|collective-permute)(?:-start)?\(", text)
    return compiled(*arguments), shapes, set(collectives)


def linear(x, q):
    return x @ q.T


def exact(x, q):
    return np.asarray(x, np.float64) @ np.asarray(jq.dequantize(q), np.float64).mT


@pytest.mark.parametrize(
    ("x_spec", "q_spec", "shard", "collectives"),
    [
        (P(), P(), "8,16", set()),
        (P(("i", "j")), P(), "2,16", set()),
        (P("j"), P(), "4,16", set()),
        (P(), P(("j", "i")), "8,4", set()),
        (P("i"), P("j"), "4,8", set()),
        (P(None, "j"), P(None, "j"), "8,16", {"all-reduce"}),
        (P("i", "j"), P(None, "j"), "4,16", {"all-reduce"}),
        (P(), P("j", "i"), "8,8", {"all-reduce"}),
        (P("i"), P("i"), "8,8", None),
    ],
    ids=str,
)
def test_by_data_and_by_tensor(x_spec, q_spec, shard, collectives):
    x, q = normal(8, 128), jq.quantize(normal(16, 128), BLOCKS)
    y, shapes, found = run(linear, placed(x, x_spec), placed(q, q_spec))
    assert shapes == [shard]
    assert collectives in (found, None)
    assert_close_tree(y, np.float32(exact(x, q)))


@pytest.mark.parametrize(
    ("scheme", "terms", "is_cut"),
    [
        (Scheme("uint4"), 128, True),
        (Scheme("int6", axis=0), 48, True),
        (Scheme("int6", axis=0), 24, False),  # A shard would end within a byte,
        (Scheme("int4", axis=0), 20, False),
        (Scheme("mxfp8"), 64, False),  # or within a block.
        (Scheme("mxfp8"), 112, False),
        (Scheme("nvfp4"), 128, True),
        (Scheme("nf4", axis=1, block_size=32), 128, True),
        (Scheme("float8_e4m3fn", block_size=(8, 32)), 128, True),
    ],
    ids=str,
)
def test_sums_are_cut_only_between_blocks_and_bytes(scheme, terms, is_cut):
    x, q = normal(3, terms), jq.quantize(normal(16, terms), scheme)
    y, _, collectives = run(linear, placed(x, P(None, ("i", "j"))), placed(q, P()))
    assert ("all-reduce" in collectives) == is_cut
    assert_close_tree(y, np.float32(exact(x, q)))


def test_a_row_that_ends_within_a_byte_stays_whole():
    x, q = (
        normal(3, 10),
        jq.quantize(normal(16, 10), "int6"),
    )  # Two halves of 8 bytes, but not of 60 bits.
    y, _, _ = run(linear, placed(x, P(None, "i")), placed(q, P()))
    assert_close_tree(y, np.float32(exact(x, q)))


def test_uneven_rows():
    def function(x, q):
        return jax.lax.with_sharding_constraint(x, NamedSharding(the_mesh(), P(("i", "j")))) @ q.T

    x, q = normal(7, 64), jq.quantize(normal(16, 64), BLOCKS)
    y, shapes, _ = run(function, placed(x, P()), placed(q, P()))
    assert shapes == ["2,16"]
    assert_close_tree(y, np.float32(exact(x, q)))


def test_batch_axes_and_heads():
    def function(x, q):
        return jq.dot_general(x, q, (((2,), (1,)), ((0,), (0,))))

    x, q = normal(2, 3, 64), jq.quantize(normal(2, 64, 4, 6), BLOCKS)
    y, shapes, collectives = run(function, placed(x, P("i")), placed(q, P("i", None, "j")))
    assert (shapes, collectives) == (["1,3,12"], set())
    assert_close_tree(y, np.einsum("bmk,bkhd->bmhd", x, jq.dequantize(q)))


def test_the_gradient_is_fused_too():
    def gradient(x, q):
        return jax.grad(lambda x: jnp.sin(linear(x, q) / 8).sum())(x)

    x, q = normal(8, 128), jq.quantize(normal(16, 128), BLOCKS)
    d_x, shapes, collectives = run(gradient, placed(x, P("i")), placed(q, P("j")))
    assert (sorted(shapes), collectives) == (["4,128", "4,8"], {"all-reduce"})
    assert_close_tree(d_x, gradient(x, q))


def test_shards_are_summed_before_the_result_is_narrowed():
    x = np.array([[256, 1, -256, 0]], jnp.bfloat16)  # bfloat16 has no 257.
    q = jq.QArray.from_codes(np.ones((2, 4), np.int8), "int8", 1.0)
    y, _, collectives = run(linear, placed(x, P(None, "i")), placed(q, P(None, "i")))
    assert collectives == {"all-reduce"}
    assert_same_bits(y, np.ones((1, 2), jnp.bfloat16))


@pytest.mark.parametrize(("scheme", "dtype"), [("uint8", "int32"), ("uint8", None), (BLOCKS, None)])
def test_two_integer_operands(scheme, dtype):
    def function(x, q):
        return jq.matmul(x, q.T, preferred_element_type=dtype)

    x, q = jq.quantize(normal(8, 128), scheme), jq.quantize(normal(16, 128), scheme)
    y, shapes, collectives = run(function, placed(x, P("i", "j")), placed(q, P(None, "j")))
    assert (shapes, collectives) == (["4,16"], {"all-reduce"})
    (assert_same_bits if dtype else assert_close_tree)(y, function(x, q))


@pytest.mark.parametrize("spec", [P(), P("j"), P(None, "j")], ids=str)
def test_within_a_shard_map_over_some_axes(spec):
    specs = {"in_specs": (P("i"), P()), "out_specs": P("i")}
    function = jax.shard_map(linear, mesh=the_mesh(), axis_names={"i"}, **specs)
    x, q = normal(8, 128), jq.quantize(normal(16, 128), BLOCKS)
    y, shapes, _ = run(function, placed(x, P("i")), placed(q, spec))
    assert shapes == ["4,8" if spec == P("j") else "4,16"]
    assert_close_tree(y, np.float32(exact(x, q)))


def test_the_program_can_be_serialized():
    x, q = normal(8, 128), jq.quantize(normal(16, 128), BLOCKS)
    arguments = placed(x, P("i")), placed(q, P("j"))
    stored = serialize(jax.jit(linear).lower(*arguments).compile())
    loaded = deserialize_and_load(*stored, execution_devices=[*the_mesh().devices.flat])
    assert_close_tree(loaded(*arguments), np.float32(exact(x, q)))


def test_in_a_loop():
    def layers(x, stack):
        return jax.lax.scan(lambda x, q: (linear(x, q), None), x, stack)[0]

    x, stack = normal(8, 64), jq.quantize(normal(2, 64, 64), Scheme("int4", axis=-1, block_size=32))
    y, _, collectives = run(layers, placed(x, P("i")), placed(stack, P(None, None, "j")))
    assert collectives == {"all-reduce"}
    assert_close_tree(y, layers(x, stack))


def convolve(x, q, groups=1, **options):
    geometry = (1, 1), "SAME", None, None, ("NHWC", "OHWI", "NHWC"), groups
    return jq.conv_general_dilated(x, q, *geometry, **options)


@pytest.mark.parametrize(
    ("x_spec", "q_spec", "groups", "activations", "shard"),
    [
        (P(("i", "j")), P(), 1, None, "1,6,6,16"),
        (P("i"), P("j"), 1, "int8", "2,6,6,8"),
        (P("i"), P("j"), 1, "uint8", "2,6,6,8"),
        (BY_BOTH, P("j"), 16, None, "2,6,6,8"),
        (BY_BOTH, P("j"), 2, "uint8", "1,2,6,6,8"),
        (P(None, "i"), P(None, None, None, "j"), 1, "int8", "4,6,6,16"),  # These are gathered.
    ],
    ids=str,
)
def test_convolutions_by_images_and_by_outputs(x_spec, q_spec, groups, activations, shard):
    function = partial(convolve, groups=groups, activations=activations)
    x, q = normal(4, 6, 6, 16), jq.quantize(normal(16, 3, 3, 16 // groups), Scheme("int8", axis=0))
    y, shapes, _ = run(function, placed(x, x_spec), placed(q, q_spec))
    assert shapes == [shard]
    assert_close_tree(y, function(x, q))


@pytest.mark.parametrize(
    ("x_spec", "q_spec", "shard"),
    [(P("i"), P(None, "j"), "4,8"), (P(), P(None, None, "j"), "8,16"), (P(), P("i"), "8,16")],
    ids=str,
)
def test_ragged_dot(x_spec, q_spec, shard):
    def function(x, q):
        return jq.ragged_dot(x, q.mT, [3, 0, 2, 2])

    x, q = normal(8, 128), jq.quantize(normal(4, 16, 128), Scheme("int4", block_size=32))
    y, shapes, _ = run(function, placed(x, x_spec), placed(q, q_spec))
    assert shapes == [shard]
    assert_close_tree(y, function(x, q))


@pytest.mark.parametrize(
    ("product", "x_shape", "w_shape", "q_spec", "result_spec"),
    [
        (partial(convolve, out_sharding=BY_BOTH), (4, 6, 6, 8), (16, 3, 3, 8), P("j"), BY_BOTH),
        (partial(convolve, activations=Scheme("uint8")), (4, 6, 6, 8), (2, 3, 3, 8), P(), P("i")),
        (
            lambda x, q: jq.ragged_dot(x, q, [3, 4], out_sharding=P("i")),
            (8, 6),
            (2, 6, 4),
            P(),
            P("i"),
        ),
    ],
    ids=["convolution", "integer convolution", "ragged_dot"],
)
def test_explicit_sharding_with_gradients(product, x_shape, w_shape, q_spec, result_spec):
    def with_gradient(x, q):
        y, backward = jax.vjp(lambda x: product(x, q), x)
        return y, *backward(y)

    def under(mesh):
        with jax.set_mesh(mesh):
            kept = jax.tree.map(lambda leaf: jax.device_put(leaf, q_spec), q)
            return jax.jit(with_gradient)(jax.device_put(x, P("i")), kept)

    x, q = normal(*x_shape), jq.quantize(normal(*w_shape), Scheme("int8", axis=0))
    alone, shared = (
        jax.make_mesh((n, n), ("i", "j"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
        for n in (1, 2)
    )
    results = under(shared)
    assert results[0].sharding.is_equivalent_to(NamedSharding(shared, result_spec), x.ndim)
    assert_close_tree(jax.device_get(results), jax.device_get(under(alone)))


def test_an_explicit_product_stays_fused_when_its_sums_are_split():
    def function(x, q):
        return jq.dot_general(x, q, (((1,), (1,)), ((), ())), out_sharding=P("i"))

    x, q = normal(8, 128), jq.quantize(normal(16, 128), BLOCKS)
    with jax.set_mesh(jax.make_mesh((2, 2), ("i", "j"), (AxisType.Explicit,) * 2)):
        split = jax.device_put(x, P("i", "j")), jax.device_put(q, P(None, "j"))
        y, shapes, collectives = run(function, *split)
    assert (shapes, collectives) == (["4,16"], {"all-reduce"})
    assert_close_tree(y, np.float32(exact(x, q)))
