"""`partition_specs`, with `device_put` and `shard_map`."""

import jax
import numpy as np
import pytest
from bits import assert_same_bits
from jax import P
from jax.sharding import Mesh, NamedSharding

import jaxquant as jq

RNG = np.random.default_rng(0)
W = RNG.standard_normal((128, 16), np.float32)
X = RNG.standard_normal((2, 128), np.float32)
BLOCKS = jq.Scheme("int4", axis=0, block_size=32)


@pytest.fixture(scope="module")
def mesh():
    return Mesh(np.array(jax.devices("cpu")[:4]).reshape(2, 2), ("a", "b"))


def shapes_of(shape, scheme):
    return jax.eval_shape(lambda: jq.quantize(np.ones(shape, np.float32), scheme))


def test_parameters_are_replicated_where_they_have_length_one():
    tree = {
        "rows": shapes_of((8, 8), jq.Scheme("uint8", axis=0)),
        "nv": shapes_of((8, 64), "nvfp4"),
    }
    rows, nv = map(jq.partition_specs(tree, P("a", "b")).get, ("rows", "nv"))
    assert (rows.data, rows.scale, rows.zero_point) == (P("a", "b"), P("a", None), P("a", None))
    assert (nv.scale, nv.zero_point, nv.tensor_scale) == (P("a", "b"), None, P(None, None))


def test_a_spec_counts_the_axes_of_a_transposed_array():
    assert jq.partition_specs(shapes_of(W.shape, BLOCKS).T, P("a")).data == P(None, "a")


def test_specs_may_be_a_prefix_and_other_leaves_keep_theirs():
    q = shapes_of(W.shape, BLOCKS)
    specs = jq.partition_specs(
        {"x": [q, W], "y": q, "z": None}, {"x": P("a"), "y": None, "z": None}
    )
    assert (specs["x"][0].scale, specs["x"][1], specs["y"]) == (P("a", None), P("a"), None)


def test_device_put_splits_scales_with_their_codes(mesh):
    q = jq.quantize(W, BLOCKS)
    placed = jax.device_put(q, jq.partition_specs(q, NamedSharding(mesh, P("a", "b"))))
    assert placed.data.addressable_shards[0].data.shape == (64, 4)
    assert placed.scale.addressable_shards[0].data.shape == (2, 8)
    np.testing.assert_array_equal(jq.dequantize(placed), jq.dequantize(q))


@pytest.mark.parametrize("scheme", [BLOCKS, jq.Scheme("int8", axis=1)], ids=["blocks", "columns"])
def test_shard_map_multiplies_shard_by_shard(backend, mesh, scheme):
    q = jq.quantize(W, scheme)
    product = jax.shard_map(
        lambda x, q: jax.lax.psum(x @ q, "a"),
        mesh=mesh,
        in_specs=jq.partition_specs((X, q), (P(None, "a"), P("a", "b"))),
        out_specs=P(None, "b"),
    )
    np.testing.assert_allclose(jax.jit(product)(X, q), X @ np.asarray(jq.dequantize(q)), atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "scheme", "unit"),
    [
        ((2, 96), jq.Scheme("int8", block_size=32), 32),
        ((2, 48), jq.Scheme("int8", block_size=32), 32),
        ((2, 6), "int4", 2),
        ((2, 3), "int4", 2),
        ((2, 12), "int6", 4),
    ],
)
def test_a_shard_that_cuts_a_block_or_a_byte_is_refused(mesh, shape, scheme, unit):
    tree = {"w": shapes_of(shape, scheme)}
    message = f"axis 1 of the QArray at 'w'.*2 shards.*multiple of {unit} "
    with pytest.raises(ValueError, match=message):
        jq.partition_specs(tree, NamedSharding(mesh, P(None, "a")))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=message):
        jq.partition_specs(tree, P(None, "a"))


@pytest.mark.parametrize("format", ["float8_e4m3fn", "uint4"])
def test_shards_of_one_tile_share_its_scale(mesh, format):
    q, spec = jq.quantize(W, jq.Scheme(format, block_size=(64, 16))), P("a", "b")
    specs = jq.partition_specs((q,), NamedSharding(mesh, spec))
    in_specs = jax.tree.map(lambda sharding: sharding.spec, specs)
    mapped = jax.shard_map(jq.dequantize, mesh=mesh, in_specs=in_specs, out_specs=spec)
    assert_same_bits(jax.jit(mapped)(*jax.device_put((q,), specs)), jq.dequantize(q))


def test_shards_that_are_parts_of_several_tiles_replicate_the_scales(mesh):
    q = jq.quantize(W, jq.Scheme("float8_e4m3fn", block_size=(64, 8)))
    placed = jax.device_put(q, jq.partition_specs(q, NamedSharding(mesh, P(("a", "b")))))
    assert placed.data.addressable_shards[0].data.shape == (32, 16)
    assert placed.scale.is_fully_replicated
    assert_same_bits(jq.dequantize(placed), jq.dequantize(q))


def test_without_a_mesh_a_cut_block_is_refused_where_it_is_used(mesh):
    q = shapes_of((2, 24), jq.Scheme("int8", block_size=32))
    specs = jq.partition_specs((q,), P(None, "a"))
    mapped = jax.shard_map(jq.dequantize, mesh=mesh, in_specs=specs, out_specs=P(None, "a"))
    with pytest.raises(ValueError, match="cuts its blocks"):
        jax.eval_shape(mapped, q)


def test_wrong_specs_are_explained():
    tree = {"w": shapes_of((2, 2), "int8")}
    with pytest.raises(ValueError, match="only 2 axes"):
        jq.partition_specs(tree, P("a", None, None))
    with pytest.raises(TypeError, match="PartitionSpec or a NamedSharding"):
        jq.partition_specs(tree, "a")
    with pytest.raises(ValueError, match="structure of `tree`"):
        jq.partition_specs(tree, {"v": P()})
    with pytest.raises(TypeError, match="is_leaf"):
        jq.partition_specs(tree, jax.tree.map(lambda _: P(), tree))
