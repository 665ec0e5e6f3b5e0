"""`psum`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq

AXES = "x", "y"


def normal(*shape):
    return np.random.default_rng(0).standard_normal((4, *shape), np.float32)


def on_devices(function, out=(), **options):
    """Each of four devices gets one row of the argument."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]).reshape(2, 2), AXES)

    def body(tree):
        return function(jax.tree.map(lambda leaf: leaf[0], tree))

    specs = {"in_specs": jax.P(AXES), "out_specs": jax.P(*out)}
    return jax.jit(jax.shard_map(body, mesh=mesh, **specs, **options))


def error(result, exact):
    return np.linalg.norm(np.float32(result) - exact) / np.linalg.norm(exact)


def test_each_value_is_rounded_twice_and_all_devices_agree():
    x, scheme = normal(1024), jq.Scheme("int8", block_size=128)
    result = on_devices(lambda x: jq.psum(x, AXES))(x)
    a, b, c, d = np.asarray(jq.fake_quantize(x, scheme))
    expected = jq.fake_quantize((a + c) + (b + d), scheme)
    assert len(result.addressable_shards) == 4
    for shard in result.addressable_shards:
        np.testing.assert_array_equal(shard.data, expected)


def test_a_tree_of_any_shapes_and_dtypes():
    tree = {
        "odd": normal(7, 101) * np.float32(1e-12),
        "half": normal(600).astype(jnp.bfloat16),
        "scalar": normal(),
        "count": np.arange(4 * 600, dtype=np.int32).reshape(4, 600),
        "none": None,
    }
    result = on_devices(lambda x: jq.psum(x, AXES))(tree)
    for name, least, most in ("odd", 1e-3, 0.012), ("half", 1e-3, 0.012), ("scalar", 0, 1e-6):
        assert result[name].dtype == tree[name].dtype
        assert least <= error(result[name], np.float32(tree[name]).sum(0)) < most
    np.testing.assert_array_equal(result["count"], tree["count"].sum(0))


def test_one_axis_of_two_without_checks():
    x = normal(300)
    total = on_devices(lambda x: jq.psum(x, "y")[None], ("x",), check_vma=False)
    assert error(total(x), x.reshape(2, 2, -1).sum(1)) < 0.012


@pytest.mark.parametrize(("scheme", "most"), [("mxfp4", 0.2), ("q4_k", 0.12)])
def test_a_value_that_is_not_finite_makes_its_chunk_nan(scheme, most):
    x = normal(4, 256)
    x[1, 0, 3], x[2, 2, 200] = np.nan, -np.inf
    result = np.asarray(on_devices(lambda x: jq.psum(x, AXES, scheme))(x))
    assert np.isnan(result[::2]).all()
    assert error(result[1::2], x[:, 1::2].sum(0)) < most


def test_stochastic_rounding_is_unbiased_and_each_device_and_leaf_has_its_own_bits():
    # Each block has the scale 1, and its sum the scale 4.
    x = np.full((4, 256, 128), 0.25, np.float32)
    x[..., 0] = 127
    total = on_devices(lambda x: jq.psum([x, x], AXES, key=jax.random.key(0)))
    a, b = (np.asarray(leaf)[:, 1:].ravel() for leaf in total(x))
    assert a.mean() == pytest.approx(1, abs=0.04)
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.03

    # Three devices round 0.5 to 0 or 1, and the fourth cancels two of their large values.
    x[:3, :, 1:], x[3, :, 1:], x[2:, :, 0] = 0.5, 0, [[-127], [0]]
    values, counts = np.unique(np.asarray(total(x)[0])[:, 1:], return_counts=True)
    assert values.tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(counts / counts.sum(), [1 / 8, 3 / 8, 3 / 8, 1 / 8], atol=0.01)


def test_a_gradient_that_jax_has_summed_is_refused():
    def gradient(x, axes):
        params = jax.lax.pcast({"w": jnp.ones(512), "unused": jnp.ones(2)}, axes, to="varying")
        return jq.psum(jax.grad(lambda params: params["w"] @ x)(params), AXES)["w"]

    x = normal(512)
    assert error(on_devices(lambda x: gradient(x, AXES))(x), x.sum(0)) < 0.012
    with pytest.raises(ValueError, match=r"at 'unused' is the same on all devices along \('y',\)"):
        on_devices(lambda x: gradient(x, "x"))(x)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["q8_0", "mxfp8"])
def test_a_name_neither_underflows_nor_clips(name):
    x = np.full((4, 512), 1.98 * 2.0**-30, np.float32)
    assert error(on_devices(lambda x: jq.psum(x, AXES, name))(x), x.sum(0)) < 0.02


def test_derivatives_are_those_of_lax():
    x = normal(512)
    gradient = jax.grad(lambda parts: on_devices(lambda part: jq.psum(part, AXES))(parts) @ x[0])
    np.testing.assert_array_equal(jax.jit(gradient)(x), x[[0, 0, 0, 0]])


@pytest.mark.parametrize(("scheme", "bits"), [(None, 8.25), ("mxfp4", 4.25)])
def test_only_codes_and_scales_travel(scheme, bits):
    text = on_devices(lambda x: jq.psum(x, AXES, scheme)).lower(normal(4096)).as_text()
    assert not re.search("all_reduce|reduce_scatter|collective_permute", text)
    for name in "all_to_all", "all_gather":
        types = re.findall(rf"stablehlo\.{name}.*-> tensor<([\dx]+)x[a-z]+(\d+)", text)
        moved = sum(np.prod(list(map(int, shape.split("x")))) * int(n) for shape, n in types)
        assert moved == bits * 4096


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"axis_name": "z"}, ValueError, "`axis_name` must name axes .* 'z'"),
        ({"scheme": jq.Scheme("int8", axis=0)}, ValueError, "`scheme` must have one scale or"),
        ({"scheme": "nf4", "key": np.uint32([0, 0])}, ValueError, "`key` must be None for a"),
        ({"key": 0}, TypeError, "`key` must be one key"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        on_devices(lambda x: jq.psum(x, **{"axis_name": AXES, **arguments}))(normal(512))
