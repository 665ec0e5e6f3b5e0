"""Under automatic and explicit sharding, the kernels run on each shard."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from operations import assert_same_tree, normal

import jaxquant as jq
from jaxquant import Scheme
from jaxquant._backends.choice import use_kernels
from jaxquant._backends.xla.backend import evaluate

P = jax.P
SPECS = [P("i", "j"), P(("i", "j")), P(None, ("i", "j"))]
X = 3 * normal(128, 128)
SCHEMES = [
    Scheme("int8"),
    Scheme("uint4", axis=0),
    Scheme("int6", axis=1),
    Scheme("mxfp4"),
    Scheme("uint2", axis=0, block_size=32),
    Scheme("float8_e4m3fn", block_size=(16, 32)),
]


@pytest.fixture(autouse=True)
def on_a_kernel():
    if len(jq.available_backends()) == 1 or jax.default_backend() != "cpu":
        pytest.skip("no kernel runs on the default device")
    with jq.use_backend("auto", strict=True):
        yield


def sharded(function, spec, x=X, mode=AxisType.Auto):
    """The result, and the share of `x` that the largest result of a kernel is."""
    mesh = jax.make_mesh((2, 2), ("i", "j"), (mode,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        placed = jax.device_put(x, NamedSharding(mesh, spec))
        compiled = jax.jit(function).lower(placed).compile()
        text, result = compiled.as_text(), compiled(placed)
    assert "all-gather" not in text and "all-to-all" not in text
    shapes = re.findall(r"\[([\d,]+)\]\S* custom-call\(.*jaxquant_", text)
    return result, max(np.prod([*map(int, shape.split(","))]) for shape in shapes) / x.size


def round_trips(x):
    key = jax.random.key(0)
    quantized = [jq.quantize(x, scheme) for scheme in SCHEMES]
    return (
        quantized,
        [jq.dequantize(q, bias=normal(128)) for q in quantized],
        jq.quantize(x, "nvfp4", jq.QParams(0.5, None, 0.3), rounding="stochastic", key=key),
        jq.cast(x, "bfloat16", rounding="stochastic", key=key),
        jq.requantize(jq.cast(x, "int32"), "int8", np.arange(128) << 23, 3),
        jax.grad(lambda x: jq.fake_quantize(x, SCHEMES[1], np.abs(normal(128))).sum())(x),
    )


@pytest.mark.parametrize(
    ("spec", "mode"), [*((s, AxisType.Auto) for s in SPECS), (SPECS[0], AxisType.Explicit)], ids=str
)
@pytest.mark.sampled
def test_each_kernel_sees_one_shard(spec, mode):
    actual, share = sharded(round_trips, spec, mode=mode)
    assert share == 1 / 4
    assert_same_tree(actual, jax.jit(round_trips)(X))


@pytest.mark.parametrize("spec", [P("i"), P(None, "j")], ids=str)
@pytest.mark.sampled
def test_fewer_blocks_than_devices(spec):
    def function(x):
        return jq.dequantize(jq.quantize(x, "mxfp4")), jq.fake_quantize(x, SCHEMES[1])

    x = normal(6, 64)
    assert_same_tree(sharded(function, spec, x)[0], function(x))


def test_uneven_shards():
    def function(x):
        x = jax.lax.with_sharding_constraint(x, P(("i", "j")))
        return jq.fake_quantize(x, SCHEMES[1], np.arange(1, 7) / 8).sum(0)

    x = normal(6, 10)
    expected = jq.fake_quantize(x, SCHEMES[1], np.arange(1, 7) / 8).sum(0)
    assert_same_tree(sharded(function, P(), x)[0], expected)


def test_a_short_last_block_runs_in_jax():
    with pytest.raises(NotImplementedError, match="may be sharded, and its last block"):
        sharded(lambda x: jq.quantize(x, "mxfp8", 1.0), P("i"), normal(4, 40))


def test_a_shard_within_a_block_gives_the_right_result():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "i")
    x, function = normal(6, 64), jax.jit(lambda x: jq.dequantize(jq.quantize(x, "mxfp4")))
    assert_same_tree(function(jax.device_put(x, NamedSharding(mesh, P(None, "i")))), function(x))


class ByShape:
    """A backend whose code depends on the shapes, as that for CUDA does."""

    platform = name = "cpu"

    def __init__(self):
        self.shapes = set()

    def code(self, call):
        def on_shard(operands):
            self.shapes.add((call.plan.name, operands[0].shape))
            return evaluate(call.plan, operands)

        return on_shard


@pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_code_that_depends_on_shapes_is_traced_for_each_shard(mode):
    # The persistent cache must not know the program, or it would not be partitioned again.
    new = np.float32(np.random.default_rng().uniform(0.5, 1))

    def function(x, w):
        out_sharding = P("i") if jax.typeof(x).sharding.spec[0] else None
        q = jq.quantize(w, Scheme("int4", axis=1, block_size=32))
        return jq.dot_general(new * x, q, (((1,), (1,)), ((), ())), out_sharding=out_sharding)

    x, w, backend = normal(8, 128), normal(16, 128), ByShape()
    mesh = jax.make_mesh((2, 2), ("i", "j"), (mode,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), use_kernels("by shape", backend, strict=True):
        placed = jax.device_put(x, P("i", "j")), jax.device_put(w, P(None, "j"))
        y = jax.jit(function)(*placed)
    assert backend.shapes == {("calibrate", (16, 64)), ("matmul", (4, 64))}
    np.testing.assert_allclose(y, function(x, w), atol=1e-4)
