"""Tensors go straight to their devices, each of which reads its own part."""

import tracemalloc

import jax
import numpy as np
import pytest
from bits import assert_same_bits
from jax.sharding import NamedSharding, make_single_device_sharding
from safetensors_samples import RECORDED, UP, method, write

import jaxquant as jq
from jaxquant._io import deferred

P = jax.P


@pytest.fixture
def mesh():
    return jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]).reshape(2, 2), ("x", "y"))


@pytest.mark.parametrize(
    ("folder", "name", "spec"),
    [
        ("awq_gemm", f"{UP}.weight", P("x", "y")),
        ("awq_gemm", f"{UP}.weight", P(None, ("x", "y"))),
        ("gptq_4bit_sym", f"{UP}.weight", P("y", "x")),
        ("gptq_layouts", "bits3.weight", P("x", "y")),
        ("gptq_layouts", "ordered4.weight", P(("x", "y"))),
        ("ct_w4a16_actorder", f"{UP}.weight", P(("x", "y"))),
        ("ct_nvfp4", f"{UP}.weight", P("x", "y")),
        *(("compressed_tensors_layouts", f"{n}.weight", P("x", "y")) for n in ("int3", "uint7")),
        ("gpt_oss_mxfp4", "model.layers.0.mlp.experts.gate_up_proj", P("x", "y")),
        ("gpt_oss_mxfp4", "model.layers.0.mlp.experts.gate_up_proj", P(None, None, "y")),
        ("bitsandbytes_layouts", "nested.weight", P("x", "y")),
        ("mlx_layouts", "experts.weight", P(None, "x", "y")),
        ("awq_gemm", "model.norm.weight", P("y")),
    ],
)
def test_each_device_gets_what_device_put_would_give_it(folder, name, spec, mesh):
    sharding = NamedSharding(mesh, spec)
    whole = jq.load_checkpoint(RECORDED / folder)[name]
    wanted = jax.device_put(whole, jq.partition_specs(whole, sharding))
    split = jq.load_checkpoint(RECORDED / folder, shardings={name: sharding})[name]
    assert jax.tree.structure(split) == jax.tree.structure(wanted)
    for ours, theirs in zip(jax.tree.leaves(split), jax.tree.leaves(wanted), strict=True):
        assert ours.sharding == theirs.sharding
        for shard in ours.addressable_shards:
            assert_same_bits(shard.data, np.asarray(theirs)[shard.index])


@pytest.mark.parametrize("spec", [P(None, "x", "y"), P("y", None, "x")])
@pytest.mark.parametrize("short_row", [1, 40, 1 << 16])
def test_parts_are_read_row_by_row_or_in_pieces(short_row, spec, mesh, tmp_path, monkeypatch):
    monkeypatch.setattr(deferred, "_SHORT_ROW_BYTES", short_row)
    monkeypatch.setattr(deferred, "_ROWS_BYTES", 500)
    x = np.arange(6 * 10 * 4, dtype="f4").reshape(6, 10, 4)
    checkpoint = jq.load_checkpoint(write(tmp_path, {"x": x}), shardings=NamedSharding(mesh, spec))
    assert_same_bits(checkpoint["x"], x)


def test_a_part_of_a_repacked_weight_takes_only_its_own_memory(tmp_path):
    tensors = {"qweight": np.ones((512, 4096), "i4"), "qzeros": np.ones((1, 512), "i4")}
    tensors["scales"] = np.ones((1, 4096), "f2")
    write(tmp_path, {f"up.{key}": x for key, x in tensors.items()}, method("gptq", bits=4))
    data = jq.load_checkpoint(tmp_path)._entries["up.weight"].open().data
    tracemalloc.start()
    part = data.part((slice(1024, 2048),))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert part.nbytes == 2 << 20
    assert peak < 5 << 20


def test_the_ways_to_write_shardings(mesh, tmp_path):
    write(tmp_path, {"a.weight": np.ones((4, 4), "f4"), "a.bias": np.ones(4, "f4")})

    def specs(shardings):
        checkpoint = jq.load_checkpoint(tmp_path, shardings=shardings)
        return [getattr(x.sharding, "spec", None) for x in checkpoint.values()]

    rows = NamedSharding(mesh, P("x"))
    assert specs(rows) == [P("x"), P("x")]
    assert specs({"*.weight": rows}) == [None, P("x")]
    assert specs(lambda name, shape: rows if len(shape) == 1 else None) == [P("x"), None]
    with jax.set_mesh(mesh):
        assert specs({"*.weight": P("x", "y"), "*": P()}) == [P(), P("x", "y")]
    device = jax.devices("cpu")[2]
    checkpoint = jq.load_checkpoint(
        RECORDED / "awq_gemm", shardings=make_single_device_sharding(device)
    )
    assert {d for leaf in jax.tree.leaves(dict(checkpoint)) for d in leaf.devices()} == {device}


def test_shardings_that_do_not_fit_are_refused_by_name(mesh):
    def load(shardings):
        return jq.load_checkpoint(RECORDED / "gptq_layouts", shardings=shardings)

    with pytest.raises(ValueError, match=r"'\*.kernel' of `shardings` matches no tensor"):
        load({"*.kernel": None})
    with pytest.raises(ValueError, match="there is no mesh"):
        load(P("x"))
    with pytest.raises(TypeError, match=r"gives 'x' for 'bits2.weight'"):
        load("x")
    with pytest.raises(ValueError, match=r"'bits2.weight', which does not divide"):
        load(NamedSharding(mesh, P(None, None, "x")))
    with pytest.raises(ValueError, match=r"axis 1 of the QArray at 'ordered4.weight'"):
        load(NamedSharding(mesh, P(None, "x")))["ordered4.weight"]
