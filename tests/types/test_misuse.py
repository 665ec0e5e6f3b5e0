"""A QArray whose leaves JAX would sum, or map along an axis of their own, is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from models import assert_close, floats

import jaxquant as jq

CUBE = floats(4, 4, 4)
EACH = jq.quantize(CUBE, jq.Scheme("int8", axis=(0, 1, 2)))


@pytest.mark.parametrize("reduce", [lax.psum, lax.pmean, lax.pmax, lax.pmin, lax.psum_scatter])
def test_reductions_refuse_a_qarray(reduce):
    def reduced(q):
        return reduce({"w": q}, "shards")

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("shards",))
    by_shards = jax.shard_map(reduced, mesh=mesh, in_specs=P("shards"), out_specs=P("shards"))
    for run, q in (jax.vmap(reduced, axis_name="shards"), EACH), (jax.jit(by_shards), EACH[:1]):
        with pytest.raises(TypeError, match="would combine the codes"):
            run(q)


def test_psum_takes_the_values_under_quantized_and_the_scales_alone():
    total = jax.vmap(lambda w: lax.psum(w, "shards"), axis_name="shards", out_axes=None)
    assert_close(jq.quantized(total)(EACH), jq.dequantize(EACH).sum(0))
    scales = jax.tree.map(lambda leaf: leaf if leaf is EACH.scale else None, EACH)
    assert_close(total(scales).scale, EACH.scale.sum(0))


ARRAYS = {
    "plain": (EACH, 3),
    "transposed": (EACH.mT, 1),
    "permuted": (
        jax.tree.map(lambda x: jnp.broadcast_to(x, (4, 4, 4)), EACH.permuted([1, 2, 3, 0])),
        2,
    ),
    "packed": (jq.quantize(CUBE, jq.Scheme("int4", block_size=2)), 2),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_a_mapped_axis_gives_the_values_or_is_refused(name):
    q, free = ARRAYS[name]
    values = jq.dequantize(q)
    for axis in range(3):
        read = jax.vmap(jax.jit(jq.dequantize), axis)
        write = jax.vmap(lambda q: {"w": q, "step": 0}, 0, {"w": axis - 3, "step": None})
        if axis < free:
            assert_close(read(q), jnp.moveaxis(values, axis, 0))
            assert_close(jq.dequantize(write(q)["w"]), jnp.moveaxis(values, 0, axis))
            continue
        with pytest.raises(ValueError, match=f"`in_axes` holds {axis} for a QArray"):
            read(q)
        with pytest.raises(ValueError, match=f"`out_axes` holds {axis - 3} for a QArray"):
            write(q)
        assert_close(jq.quantized(jax.vmap(jnp.negative, axis))(q), -jnp.moveaxis(values, axis, 0))
