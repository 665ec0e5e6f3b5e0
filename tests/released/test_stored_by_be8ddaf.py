"""What the second release stored opens whole, for good."""

import pickle
from functools import cache

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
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


def from_file(part, tmp_path):
    return jq.load(FIXTURES / f"{part}.safetensors", like=like(part))


def from_orbax(part, tmp_path):
    blank = jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype)), like(part))
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FIXTURES.resolve() / part, blank)


@pytest.mark.parametrize("source", [from_pickle, from_file, from_orbax])
@pytest.mark.parametrize("part", ["arrays", "base", "adapters", "quantizers", "states"])
def test_each_part_keeps_its_values(part, source, tmp_path):
    found = values(part, source(part, tmp_path))
    for new, old in zip(found, unpickled("values")[part], strict=True):
        if part in ("arrays", "adapters"):  # Rotations and adapters take sums.
            np.testing.assert_allclose(new, old, atol=1e-6)
        else:
            assert_same_bits(new, old)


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
