"""What XLA makes of the JAX backend for a GPU. It needs JAX's CUDA plugin, but no device."""

from importlib.util import find_spec

import jax
import jax.numpy as jnp
import pytest
from h100 import compiled

import jaxquant as jq

pytestmark = pytest.mark.skipif(
    not (find_spec("jax_cuda13_plugin") or find_spec("jax_cuda12_plugin")),
    reason="JAX's CUDA plugin is not installed",
)

SIDE = 8192
COPY = 2 * SIDE * SIDE  # The bytes of the weights in bfloat16.
either_layout = pytest.mark.parametrize("summed", [0, 1], ids=["in_out", "out_in"])


@pytest.fixture(autouse=True)
def _by_default():
    with jq.use_backend("jax"), jax.default_matmul_precision(None):
        yield


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def weights(scheme, side=SIDE):
    return jax.eval_shape(lambda w: jq.quantize(w, scheme), floats(side, side))


def product(rows, scheme, summed, activations=None):
    def times(x, q):
        return jq.matmul(x, q.T if summed else q, activations=activations)

    return compiled(times, floats(rows, SIDE), weights(scheme))


@either_layout
@pytest.mark.parametrize(
    "name", ["q4_0", "q8_0", "q5_0", "q4_k", "q6_k", "nf4", "mxfp4", "nvfp4", "mxfp8", "binary"]
)
def test_one_row_builds_no_copy(name, summed):
    program = product(1, scheme := jq.Scheme(name, axis=summed), summed)
    assert program.temporary_bytes < COPY / 4
    # K-quants first decode their scales, or sum the inputs for their offsets.
    assert program.launches <= 1 + (summed == 0) + (scheme.scale_scheme is not None)


@either_layout
@pytest.mark.parametrize(("name", "rows"), [("q4_0", 4), ("nf4", 2), ("mxfp4", 2)])
def test_a_few_rows_build_no_copy_even_under_vmap(name, rows, summed):
    times = jax.vmap(lambda x, q: x @ (q.T if summed else q), (0, None))
    program = compiled(times, floats(rows, SIDE), weights(jq.Scheme(name, axis=summed)))
    assert program.temporary_bytes < rows * COPY / 15
    assert program.launches <= 3


@either_layout
@pytest.mark.parametrize("rows", [1, 16, 2048])
@pytest.mark.parametrize("format", ["int8", "int4", "float8_e4m3fn"])
def test_a_scale_for_each_output_builds_no_copy(format, rows, summed):
    program = product(rows, jq.Scheme(format, axis=1 - summed), summed)
    assert program.temporary_bytes < COPY / 12
    assert program.operand_types <= {"bf16"}


@pytest.mark.parametrize(
    ("format", "summed", "bits"),
    [("uint4", 1, 4), ("int3", 1, 8), ("float4_e2m1fn", 1, 8), ("float4_e2m1fn", 0, 8)],
)
def test_other_codes_are_copied_as_codes(format, summed, bits):
    scheme = jq.Scheme(format, axis=1 - summed)
    assert product(16, scheme, summed).temporary_bytes < (bits + 1) / 16 * COPY
    assert product(2, scheme, summed).temporary_bytes < COPY / 7


@pytest.mark.parametrize(
    ("name", "rows", "summed", "activations"),
    [
        ("q4_0", 16, 1, None),
        ("q4_0", 2048, 0, None),
        ("q4_0", 16, 1, "int8"),
        ("q4_k", 16, 1, None),
        ("nf4", 16, 0, None),
        ("nf4", 4, 1, None),
        ("nvfp4", 2048, 1, None),
    ],
)
def test_blocks_build_one_copy_in_bfloat16(name, rows, summed, activations):
    program = product(rows, jq.Scheme(name, axis=summed), summed, activations)
    assert program.temporary_bytes < 1.2 * COPY
    assert program.operand_types == {"bf16"}


def test_one_row_is_rounded_once():
    program = product(1, "q4_0", 1, "int8")
    assert program.temporary_bytes < COPY / 100
    assert program.launches <= 4


@pytest.mark.parametrize(("format", "operands"), [("int8", "s8"), ("float8_e4m3fn", "f8e4m3fn")])
def test_codes_on_both_sides_reach_the_dot(format, operands):
    scheme = jq.Scheme(format, axis=0)
    program = product(16, scheme, 1, scheme)
    assert program.temporary_bytes < COPY / 16
    assert program.operand_types == {operands}


@pytest.mark.parametrize(
    ("name", "operands"),
    [("fp8", {"f8e4m3fn", "f8e5m2"}), ("int8", {"s8"}), ("mxfp8", {"bf16"}), ("nvfp4", {"bf16"})],
)
def test_recipes_multiply_in_their_own_types(name, operands):
    # The rotation is a product of its own, of 16 terms.
    recipe = jq.Recipe.preset(name, rounding=None, hadamard=None)
    layer = jq.fake_quantized(lambda params, x: x @ params["w"], recipe)
    step = jax.grad(lambda params, x: jnp.square(layer(params, x)).sum(), (0, 1))
    assert compiled(step, {"w": floats(512, 512)}, floats(512, 512)).operand_types == operands


def test_layers_are_decoded_one_at_a_time_and_not_kept_for_the_gradient():
    def loss(x, layers):
        for q in layers:
            x = jnp.tanh(x @ q.T)
        return x.sum()

    program = compiled(jax.grad(loss), floats(16, SIDE), [weights("q4_0")] * 4)
    assert program.temporary_bytes < 1.2 * COPY


@pytest.mark.parametrize(
    "scheme",
    [jq.Scheme("int8", axis=0), jq.Scheme("float8_e4m3fn"), "q4_0", "q4_1", "q4_k", "mxfp4", "nf4"],
    ids=str,
)
def test_conversions_keep_nothing_of_the_size_of_the_array(scheme):
    quantize = compiled(lambda w: jq.quantize(w, scheme), floats(SIDE, SIDE))
    # What they keep for each group comes to about a byte a value with offsets, and less without.
    most = COPY * (0.51 if weights(scheme).scheme.offset else 0.35)
    assert quantize.temporary_bytes < most
    assert compiled(jq.dequantize, weights(scheme)).temporary_bytes < most
