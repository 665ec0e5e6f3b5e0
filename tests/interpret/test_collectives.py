"""Collectives that only move a weight send its codes."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from models import assert_close, assert_runs_as_on_floats, floats

import jaxquant as jq

MESH = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("shards",))
SCHEMES = {
    "blocks": jq.Scheme("int4", block_size=32),
    "rows": jq.Scheme("uint8", axis=0),
    "nvfp4": "nvfp4",
    "q4_k": "q4_k",
}
COLLECTIVES = {
    "rows": partial(lax.all_gather, axis_name="shards", tiled=True),
    "columns": partial(lax.all_gather, axis_name="shards", axis=1, tiled=True),
    "stacked": partial(lax.all_gather, axis_name="shards"),
    "invariant": partial(lax.all_gather, axis_name="shards", tiled=True, to="invarying"),
    "ring": partial(lax.ppermute, axis_name="shards", perm=[(0, 1), (1, 0)]),
    "to rows": lambda w: lax.all_to_all(w, "shards", 0, 1, tiled=True),
    "to columns": lambda w: lax.all_to_all(w, "shards", 1, 0, tiled=True),
    "within columns": lambda w: lax.all_to_all(w, "shards", 1, 1, tiled=True),
}


def by_shards(collective, spec, **options):
    def multiplied(w):
        w = collective(w)
        return jnp.inner(w, floats(2, w.shape[-1]))

    return jax.shard_map(multiplied, mesh=MESH, in_specs=spec, out_specs=P("shards"), **options)


@pytest.mark.sampled
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("spec", [P("shards"), P(None, "shards")], ids=["rows", "columns"])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_collectives_keep_the_codes(name, scheme, spec, check_vma):
    q = jq.quantize(floats(8, 1024), SCHEMES[scheme])
    assert_runs_as_on_floats(by_shards(COLLECTIVES[name], spec, check_vma=check_vma), q)


@pytest.mark.parametrize(
    ("collective", "width", "reason"),
    [
        (partial(lax.ppermute, axis_name="shards", perm=[(0, 1)]), 64, "receive zeros"),
        (COLLECTIVES["columns"], 32, "whole blocks and bytes"),
    ],
)
def test_other_cases_send_floats(collective, width, reason):
    fn, q = by_shards(collective, P(None, "shards")), jq.quantize(floats(8, width), "mxfp4")
    assert_runs_as_on_floats(fn, q, strict=False)
    assert reason in str(jq.explain(fn, q))


def test_shards_that_are_parts_of_different_blocks_get_floats():
    mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), ("shards",)), P(None, "shards")
    fn = jax.shard_map(jnp.negative, mesh=mesh, in_specs=spec, out_specs=spec)
    assert_runs_as_on_floats(fn, jq.quantize(floats(8, 64), "mxfp4"), strict=False)


def test_a_fully_sharded_stack_is_a_weight_and_travels_in_four_bits():
    @partial(
        jax.shard_map, mesh=MESH, in_specs=(P(None, "shards"), P("shards")), out_specs=P("shards")
    )
    def model(stack, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ COLLECTIVES["rows"](w)), None), x, stack)[0]

    stack, x = floats(3, 128, 128) / 16, floats(4, 128)
    small = jq.quantize_model(model, stack, x, weights="int4")
    run = jax.jit(jq.quantized(model, strict=True))
    assert_close(run(small, x), model(jq.dequantize(small), x))
    sent = re.findall(r"all_gather.*-> tensor<(.*)>", run.lower(small, x).as_text())
    assert sorted(sent) == ["128x4xf16", "128x64xui8"]


def test_a_broadcast_keeps_the_codes():
    q = jq.quantize(floats(8, 64), "nvfp4")
    fn = by_shards(partial(lax.pbroadcast, axis_name=("shards",), source=1), P("shards"))
    # The CPU has no such collective.
    lowered = jax.jit(jq.quantized(fn, strict=True)).trace(q).lower(lowering_platforms=("cuda",))
    assert re.search(r"collective_broadcast.*-> tensor<4x32xui8>", lowered.as_text())


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["rows", "columns"])
def test_an_adapter_is_trained_through_a_gather(name):
    small = jq.quantize(floats(8, 64), "q4_0")
    adapted = jq.add_adapters(small, rank=2, key=jax.random.key(0))
    adapted = jax.tree.map(lambda factor: factor + 0.1, adapted)
    sharded = by_shards(COLLECTIVES[name], P("shards") if name == "rows" else P(None, "shards"))

    def gradient(fn):
        loss = jq.quantized(lambda w: jnp.square(fn(w)[:8]).sum(), strict=True)
        return jax.jit(jax.grad(loss))(adapted)

    assert_close(gradient(sharded), gradient(lambda w: jnp.inner(w, floats(2, 64))))


@pytest.mark.sampled
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_rotated_weight_is_gathered(check_vma):
    def whole(w):
        return jnp.inner(w, floats(2, 64))

    def layer(w, x):
        return x @ w.T

    options = {"activations": "int8", "spread_outliers": True, "data": [floats(16, 64)]}
    q = jq.quantize_model(layer, floats(8, 64), floats(16, 64), **options)
    sharded = by_shards(COLLECTIVES["rows"], P("shards"), check_vma=check_vma)
    y = jax.jit(jq.quantized(sharded, strict=check_vma))(q)
    # Weights that are dequantized leave their inputs in floats.
    assert_close(y[8:], jq.quantized(whole)(q), 1e-5 if check_vma else 0.02)
