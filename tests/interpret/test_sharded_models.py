"""A model that is sharded by data and by tensor builds no float weights."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AxisType
from models import assert_close, floats, temporary_bytes

import jaxquant as jq

WIDTH, LAYERS = 512, 2
WEIGHTS = {"embed": "int8", "*": "int4"}
SPECS = {"embed": P("tensor"), "up": P(None, None, "tensor"), "down": P(None, "tensor")}
SHAPES = {"embed": (WIDTH, WIDTH), "up": (LAYERS, WIDTH, WIDTH), "down": (LAYERS, WIDTH, WIDTH)}
TOKENS = jnp.arange(4) * 100


def model(params, tokens, rows=None, summed=lambda y: y):
    def layer(x, weights):
        return x + summed(jnp.dot(jnp.tanh(x @ weights[0]), weights[1], out_sharding=rows)), None

    x = params["embed"].at[tokens].get(out_sharding=rows)
    return lax.scan(layer, x, (params["up"], params["down"]))[0] @ params["embed"].T


def constrained(params, tokens):
    return model(lax.with_sharding_constraint(params, SPECS), tokens)


def explicit(params, tokens):
    return model(params, tokens, P("data"))


def by_shards(fn):
    specs = {**SPECS, "embed": P()}, P("data")
    return jax.shard_map(fn, in_specs=specs, out_specs=P("data"))


def manual(params, tokens):
    return model(params, tokens, summed=lambda y: lax.psum(y, "tensor"))


def by_shards_from_outside(params, tokens):
    specs = jq.partition_specs(params, {**SPECS, "embed": P()}), P("data")
    run = jq.quantized(manual, strict=True)
    return jax.shard_map(run, in_specs=specs, out_specs=P("data"))(params, tokens)


@pytest.mark.parametrize(
    ("forward", "axis_type"),
    [
        pytest.param(jq.quantized(model, strict=True), AxisType.Auto, id="automatic"),
        pytest.param(jq.quantized(constrained, strict=True), AxisType.Auto, id="constrained"),
        pytest.param(jq.quantized(explicit, strict=True), AxisType.Explicit, id="explicit"),
        pytest.param(jq.quantized(by_shards(manual), strict=True), AxisType.Auto, id="inside"),
        pytest.param(by_shards_from_outside, AxisType.Auto, id="outside"),
    ],
)
def test_no_float_weights_are_built(forward, axis_type, on_the_fastest_kernel):
    params = {name: floats(*shape, seed=len(name)) / 20 for name, shape in SHAPES.items()}
    small = jq.quantize_model(model, params, TOKENS, weights=WEIGHTS)
    expected = jax.jit(model)(jq.dequantize_tree(small), TOKENS)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "tensor"), (axis_type,) * 2)):
        small = jax.device_put(small, jq.partition_specs(small, SPECS))
        tokens = jax.device_put(TOKENS, P("data"))
        assert_close(jax.jit(forward)(small, tokens), expected)
        float_shard = 4 * WIDTH * WIDTH // 2
        assert temporary_bytes(forward, small, tokens) < float_shard * 0.6


def test_explicitly_sharded_floats_are_quantized_where_they_lie():
    params = {name: floats(*shape) for name, shape in SHAPES.items()}
    expected = jq.quantize_model(model, params, TOKENS, weights=WEIGHTS)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "tensor"), (AxisType.Explicit,) * 2)):
        placed = jax.device_put((params, TOKENS), (SPECS, P("data")))
        small = jq.quantize_model(explicit, *placed, weights=WEIGHTS)
    assert_close(small, expected, 0)
    assert small["up"].data.sharding.spec == P(None, "tensor", None)


def resharded_rows(w):
    return w[..., None].at[jnp.arange(4)].get(out_sharding=P(None, None, "x")) * 2


def branches(w):
    w = jnp.concatenate([w.at[jnp.arange(4)].get(out_sharding=P(None, "x")), w], 1)
    return lax.cond(False, lambda: w, lambda: jnp.flip(w, 0)) * 2


@pytest.mark.parametrize(
    ("fn", "scheme", "spec"), [(resharded_rows, "q4_k", P("x")), (branches, "nvfp4", P(None, "x"))]
)
def test_a_move_that_the_shards_of_the_scales_forbid_takes_floats(fn, scheme, spec):
    q = jq.quantize(floats(4, 8, 256), scheme)
    w = jq.dequantize(q)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Explicit,))):
        q, w = jax.device_put((q, w), (jq.partition_specs(q, spec), spec))
        assert_close(jax.jit(jq.quantized(fn))(q), jax.jit(fn)(w), 0)
