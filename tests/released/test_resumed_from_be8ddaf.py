"""Runs of the second release go on as they would have, though today's trees have other leaves."""

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import resumed_samples as samples
from bits import assert_same_bits
from second_samples import FIXTURES, W, adapters, base

import jaxquant as jq

VALUES = jq.load(FIXTURES / "resumed_values.safetensors")


def as_saved(tmp_path):
    return FIXTURES / "run.safetensors"


def through_orbax(tmp_path):
    """The step that docs/files.md gives."""
    with ocp.StandardCheckpointer() as checkpointer:
        jq.save(tmp_path / "run", checkpointer.restore(FIXTURES.resolve() / "run"))
    return tmp_path / "run"


@pytest.mark.parametrize("file", [as_saved, through_orbax])
@jax.numpy_dtype_promotion("standard")  # For optax.
def test_quantizers_with_compressed_moments_and_accumulators(file, tmp_path):
    like = jax.eval_shape(samples.start, W)
    tree, state = jq.load(file(tmp_path), like=like)
    assert_same_bits(state.acc_grads.logits, VALUES["accumulated"])
    np.testing.assert_allclose(samples.step(tree, state)[0].logits, VALUES["next"], atol=1e-6)


@jax.numpy_dtype_promotion("standard")
def test_compressed_moments_of_adapters_on_heads_and_tied_weights():
    small = base()
    like = jax.eval_shape(samples.moments_of_adapters, adapters(small))
    moments = jq.load(FIXTURES / "adapter_moments.safetensors", like=like)
    assert_same_bits(moments["first"].down.dequantize(), VALUES["first"])
    for name in "tied", "heads":
        assert_same_bits(moments[name].down, VALUES[name])


def test_the_step_for_a_state_of_nnx(tmp_path):
    """A compressed trace is laid out as an accumulator was."""
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    plain = optax.chain(optax.trace(0))
    model = nnx.Linear(32, 4, kernel_init=lambda *_: jax.device_put(W.T), rngs=nnx.Rngs(0))
    old, new = (
        nnx.Optimizer(model, each, wrt=nnx.Param)
        for each in (jq.compress_state(plain, min_size=64), plain)
    )
    nnx.jit(lambda model, old: old.update(model, nnx.state(model)))(model, old)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", nnx.state(old))
        checkpointer.wait_until_finished()
        raw = checkpointer.restore(tmp_path / "old")

    def is_box(node):
        return isinstance(node, dict) and [*node] == ["value"]

    raw = jax.tree.map(lambda node: node["value"] if is_box(node) else node, raw, is_leaf=is_box)
    jq.save(tmp_path / "file", nnx.restore_int_paths(raw))
    nnx.update(new, jq.load(tmp_path / "file", like=nnx.state(new)))
    np.testing.assert_allclose(new.opt_state[0].trace["kernel"][...], W.T, 1 / 8)


def mx_values(name, weights):
    like = jax.eval_shape(lambda w: samples.mx_quantizer(w, samples.MX[name], weights), W)
    return jq.fake_quantize_tree(jq.load(FIXTURES / f"mx_{name}.safetensors", like=like))


@pytest.mark.parametrize("name", ["scales", "rounding"])
def test_stored_mx_scales_keep_their_values_under_the_name(name):
    assert_same_bits(mx_values(name, "mxfp8"), VALUES[name])


def test_a_name_whose_scale_rule_changed_is_reported():
    with pytest.warns(UserWarning, match=r"Scheme\('mxfp8'\)"):
        assert (mx_values("recalibrated", "mxfp8") != VALUES["recalibrated"]).any()
    assert_same_bits(mx_values("recalibrated", jq.Scheme("mxfp8")), VALUES["recalibrated"])
