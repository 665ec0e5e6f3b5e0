"""What the second release stored opens whole, for good."""

import pickle
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import remaining_samples
import second_samples as samples
from bits import assert_same_bits
from second_samples import FIXTURES, W

import jaxquant as jq

values = jax.jit(samples.values, static_argnums=0)


@cache
def unpickled(name="objects"):
    return pickle.loads((FIXTURES / f"{name}.pickle").read_bytes())


@cache
def like(part):
    """The tree as today's code would build it."""
    if part == "adapters":
        return samples.adapters(jq.load(FIXTURES / "base.safetensors"))
    if part in ("arrays", "base"):
        return jq.load(FIXTURES / f"{part}.safetensors")
    return jax.eval_shape(getattr(samples, part), W)


def from_pickle(part, tmp_path):
    return unpickled()[part]


def from_leaves_and_structure(part, tmp_path):
    leaves, structure = unpickled("flattened")
    return structure.unflatten(leaves)[part]


def from_file(part, tmp_path):
    return jq.load(FIXTURES / f"{part}.safetensors", like=like(part))


def restored(part, tree, place=jax.device_put):
    blank = jax.tree.map(lambda leaf: place(np.zeros(leaf.shape, leaf.dtype)), tree)
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FIXTURES.resolve() / part, blank)


def from_orbax(part, tmp_path):
    """Two parts need a step, which CHANGELOG.md gives."""
    if part == "adapters":
        untied = jax.tree.map(jnp.copy, like("base"))
        return restored(part, samples.adapters(untied))
    return restored(part, like(part), np.asarray if part == "quantizers" else jax.device_put)


@pytest.mark.parametrize("source", [from_pickle, from_leaves_and_structure, from_file, from_orbax])
@pytest.mark.parametrize("part", ["arrays", "base", "adapters", "quantizers", "states"])
def test_each_part_keeps_its_values(part, source, tmp_path):
    found = values(part, source(part, tmp_path))
    for new, old in zip(found, unpickled("values")[part], strict=True):
        if part in ("arrays", "adapters"):  # Rotations and adapters take sums.
            np.testing.assert_allclose(new, old, atol=1e-6)
        else:
            assert_same_bits(new, old)


def test_orbax_does_not_drop_the_factors_that_were_trained_apart():
    with pytest.raises(ValueError, match="tied"):
        restored("adapters", like("adapters"))


def test_adapters_for_each_head_load_beside_a_base_that_is_quantized_anew():
    new = samples.adapters(samples.base())
    assert new["heads"].down.shape != unpickled()["adapters"]["heads"].down.shape
    for tree in (
        jq.load(FIXTURES / "adapters.safetensors", like=new),
        restored("adapters", samples.adapters(jax.tree.map(jnp.copy, samples.base())), np.asarray),
    ):
        for w, old in zip(values("adapters", tree), unpickled("values")["adapters"], strict=True):
            np.testing.assert_allclose(w, old, atol=1e-6)


def test_quantizers_still_merge():
    trees = unpickled()["quantizers"]
    for tree in trees["scales"], trees["rounding"]:
        merged = jq.dequantize_tree(jax.jit(jq.merge_quantizers)(tree))
        assert_same_bits(merged[0], jq.fake_quantize_tree(tree)[0])


def test_weights_keep_what_they_do_to_their_inputs():
    for arrays in like("arrays"), unpickled()["arrays"]:
        for name in "dynamic", "static", "rotated":
            y = jq.quantized(samples.layer)(arrays[name], samples.X)
            error = np.abs(y - samples.layer(jq.dequantize(arrays[name]), samples.X)).max()
            assert 1e-4 < error < 0.05, name


def test_pickled_settings_equal_new_ones():
    for name, new in samples.settings().items():
        assert unpickled()[name] == new
        assert repr(unpickled()[name]) == repr(new)
    assert hash(unpickled()["recipe"]) == hash(samples.settings()["recipe"])


def test_parameters_keep_their_bits():
    shapes = jax.eval_shape(remaining_samples.parameters, samples.pattern(2, 256))
    for params in jq.load(FIXTURES / "params.safetensors"), restored("params", shapes):
        assert jax.tree.structure(params) == jax.tree.structure(shapes)
        jax.tree.map(assert_same_bits, jax.tree.leaves(params), unpickled("remaining")[1]["params"])


def test_adapters_and_quantizers_in_variables_of_nnx():
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    models = jq.load(FIXTURES / "nnx.safetensors", like=remaining_samples.nnx_models())
    expected = unpickled("remaining")[1]["nnx"]
    np.testing.assert_allclose(remaining_samples.nnx_outputs(models), expected, atol=1e-5)
