"""`QArray`s whose scales are `QArray`s, or whose columns are permuted, wherever one may go."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bits import assert_same_bits
from operations import normal

import jaxquant as jq
from jaxquant import QArray, Scheme

POSITIONS = np.random.default_rng(0).permutation(512)
KINDS = {
    "q4_k": lambda x: jq.quantize(x, "q4_k"),
    "q3_k": lambda x: jq.quantize(x, "q3_k"),
    "divided": lambda x: jq.quantize(x, Scheme("nvfp4", divide_by_tensor_scale=True)),
    "permuted": lambda x: jq.quantize(x, Scheme("uint4", block_size=128)).permuted(POSITIONS),
}


def joined(*parts, axis):
    return (jq.concatenate if isinstance(parts[0], QArray) else jnp.concatenate)(parts, axis)


@pytest.fixture(scope="module")
def q4_k():
    return KINDS["q4_k"](normal(4, 8, 512))


@pytest.fixture(scope="module")
def permuted():
    return KINDS["permuted"](normal(8, 512))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("move", "keeps_size"),
    [
        (lambda a: a[1:3, 2], True),
        (lambda a: a[..., 256:], True),
        (lambda a: a.take(np.array([[3, 0]]), axis=1), True),
        (lambda a: a.transpose(1, 0, 2)[5], True),
        (lambda a: a.reshape(32, 2, 256), True),
        (lambda a: joined(a, a, axis=1), True),
        (lambda a: joined(a, a, axis=2), True),
        (lambda a: a[..., 128:384], False),
        (lambda a: a.take(np.array([500, 3]), axis=2), False),
        (lambda a: joined(a[..., :128], a, axis=2), False),
        (lambda a: a[0, 0, 77], False),
    ],
)
def test_moves_keep_every_bit_and_both_levels_if_they_can(q4_k, move, keeps_size):
    moved = jax.jit(move)(q4_k)
    assert_same_bits(jq.dequantize(moved), move(np.asarray(jq.dequantize(q4_k))))
    assert (8 * moved.nbytes / moved.size == 4.5) == keeps_size


def test_a_stack_is_scanned_and_sharded_with_both_levels(q4_k):
    values = jq.dequantize(q4_k)
    assert_same_bits(jax.lax.map(jq.dequantize, q4_k), values)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    spec = jax.P(None, "a", "b")
    specs = jq.partition_specs(q4_k, spec)
    by_shards = jax.shard_map(jq.dequantize, mesh=mesh, in_specs=(specs,), out_specs=spec)
    assert_same_bits(jax.jit(by_shards)(q4_k), values)
    with pytest.raises(ValueError, match="whole blocks"):
        jq.partition_specs(joined(q4_k, q4_k[..., :256], axis=2), jax.NamedSharding(mesh, spec))


@pytest.mark.parametrize("kind", KINDS)
def test_files_and_pickles_keep_them(kind, tmp_path):
    q = KINDS[kind](normal(8, 512)).T
    jq.save(tmp_path / "q.safetensors", q)
    for again in jq.load(tmp_path / "q.safetensors"), pickle.loads(pickle.dumps(q)):
        assert jax.tree.structure(again) == jax.tree.structure(q)
        assert_same_bits(jq.dequantize(again), jq.dequantize(q))


@pytest.mark.sampled
@pytest.mark.parametrize("kind", KINDS)
def test_an_unchanged_model_multiplies_both_ways_and_looks_up(kind):
    def model(w, ids):
        return jnp.tanh(w[ids] @ w.T) @ w

    q, ids = KINDS[kind](normal(8, 512) / 16), jnp.array([7, 2])
    y = jax.jit(jq.quantized(model, strict=True))(q, ids)
    np.testing.assert_allclose(y, model(jq.dequantize(q), ids), atol=1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", KINDS)
def test_they_serve_as_inputs_too(kind):
    x, w = KINDS[kind](normal(2, 512)), jq.quantize(normal(8, 512, seed=1), "ternary")
    np.testing.assert_allclose(x @ w.T, jq.dequantize(x) @ jq.dequantize(w).T, atol=1e-3)


def test_a_permutation_is_a_take_that_moves_no_code(permuted):
    values = np.asarray(jq.dequantize(permuted.unpermuted))[:, POSITIONS]
    assert_same_bits(jq.dequantize(permuted), values)
    assert_same_bits(jq.dequantize(permuted.T[:, 2:5]), values.T[:, 2:5])
    assert_same_bits(jq.dequantize(permuted.reshape(2, 4, 512)), values.reshape(2, 4, 512))
    assert_same_bits(jq.dequantize(permuted, bias=values[0]), values + values[0])


def test_a_scheme_quantizes_the_input_before_it_is_permuted(permuted):
    x, scheme = normal(2, 512), Scheme("int8", block_size=32)
    expected = jq.fake_quantize(x, scheme) @ jq.dequantize(permuted).T
    np.testing.assert_allclose(jq.matmul(x, permuted.T, activations=scheme), expected, atol=1e-4)


def test_a_stack_of_permutations_is_scanned_or_multiplied(permuted):
    other = permuted.unpermuted.permuted(POSITIONS[::-1])
    stack, x = jax.tree.map(lambda *leaves: jnp.stack(leaves), permuted, other), normal(512)
    expected = np.stack([jq.dequantize(q) @ x for q in (permuted, other)])
    np.testing.assert_allclose(jax.lax.map(lambda q: q @ x, stack), expected, atol=1e-4)
    np.testing.assert_allclose(stack @ x, expected, atol=1e-4)


def test_a_stack_of_permutations_is_reshaped_unless_that_would_repeat_one():
    q = jq.QArray.from_codes(np.arange(6).reshape(2, 3), "int8", 1.0)
    orders = [0, 1, 2], [2, 0, 1], [1, 0, 2], [2, 1, 0]
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *map(q.permuted, orders))
    values = np.float32([np.arange(6).reshape(2, 3)[:, order] for order in orders])
    assert_same_bits(jq.dequantize(stack.reshape(2, 2, 2, 3)), values.reshape(2, 2, 2, 3))
    for shape in (8, 3), (4, 6):
        with pytest.raises(ValueError, match="stored in another order"):
            stack.reshape(shape)


@pytest.mark.parametrize(
    "use",
    [
        lambda q: q.codes,
        lambda q: q[:, :128],
        lambda q: q.reshape(8, 4, 128),
        lambda q: q.take([0], axis=1),
        lambda q: jq.concatenate([q, q]),
        lambda q: q.permuted(POSITIONS),
    ],
)
def test_what_would_lose_the_permutation_is_refused(permuted, use):
    with pytest.raises(ValueError, match="stored in another order"):
        use(permuted)


@pytest.mark.parametrize("positions", [[0, 0, 1], [0, 1], [0, 1, 3], [0.0, 1.0, 2.0]])
def test_positions_must_be_a_permutation(positions):
    with pytest.raises(ValueError, match="0 to 2 once"):
        jq.quantize([1, 2, 3], "int8").permuted(positions)
