"""Learned quantizers: what is merged is what was trained, and training helps."""

import dataclasses
import pickle
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from bits import assert_same_bits
from effort import THOROUGH, thorough_only

import jaxquant as jq
from jaxquant._types.frozen import freeze
from jaxquant._types.presets import PRESETS

BITNET = jq.Scheme("int2", narrow_range=True, scale_rule="absmean")
FOUR_LEVELS = jq.Scheme(jq.Codebook([-1, -1 / 3, 1 / 3, 1]), axis=0)
WITH_TABLES = ["nf4", "iq4_nl", "iq4_xs", "binary", jq.Scheme("nf4", offset=True)]
SCHEMES = [
    *(PRESETS if THOROUGH else ("q4_k", "mxfp4")),
    *("int8", "uint4", "int16", "float8_e4m3fn", BITNET),
    jq.Scheme("uint3", block_size=48, scale_dtype="float8_e8m0fnu"),
    jq.Scheme("nvfp4", divide_by_tensor_scale=True),
]


def normal(*shape, seed=0, dtype="float32"):
    return (np.random.default_rng(seed).normal(size=shape) / 10).astype(jnp.dtype(dtype))


W, X = normal(8, 64), normal(64, seed=1)


@cache
def added(weights="int8", learn="scales"):
    return jq.add_quantizers(jnp.matmul, W, X, weights=weights, learn=learn)


def disturbed(tree):
    """Each leaf moves, as under training with weight decay."""

    def moved(leaf):
        return (0.9 * np.float32(leaf) + normal(*leaf.shape, seed=2) / 4).astype(leaf.dtype)

    return jax.tree.map(moved, tree)


@partial(jax.jit, static_argnames=("estimator", "soft"))
def values_and_gradient(tree, **options):
    values, pull_back = jax.vjp(lambda tree: jq.fake_quantize_tree(tree, **options), tree)
    return values, pull_back(jax.tree.map(jnp.ones_like, values))[0]


def assert_merges_as_trained(tree):
    trained, merged = values_and_gradient(tree)[0], jq.merge_quantizers(tree)
    jax.tree.map(assert_same_bits, jq.dequantize_tree(merged), trained)
    return merged


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("learn", "weights", "dtype"),
    [
        (learn, weights, ("float32", "bfloat16")[(i + j) % 2])
        for i, learn in enumerate(("scales", "rounding", None, "codebook"))
        for j, weights in enumerate(WITH_TABLES if learn == "codebook" else SCHEMES)
    ],
    ids=str,
)
def test_every_scheme_merges_to_the_bits_that_were_trained(learn, weights, dtype):
    w, x = normal(4, 512, dtype=dtype), normal(512, dtype=dtype)
    w[0, :256] = 0
    assert_merges_as_trained(
        disturbed(jq.add_quantizers(jnp.matmul, w, x, weights=weights, learn=learn))
    )


def network(params, images):
    x = jax.lax.conv_general_dilated(
        images, params["filters"], (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return jax.lax.scan(lambda x, w: (x @ w, None), x[0, 0], params["stack"])[0] + params["bias"]


@pytest.mark.parametrize(
    "learn", ["rounding", *(pytest.param(learn, marks=thorough_only) for learn in ("scales", None))]
)
def test_stacks_and_filters_start_and_end_as_quantize_model_lays_them_out(learn, tmp_path):
    bfloat16 = partial(normal, dtype="bfloat16")
    params = {
        "filters": bfloat16(2, 2, 3, 32),
        "stack": bfloat16(2, 32, 32),
        "bias": bfloat16(1, 32),
    }
    images = bfloat16(1, 2, 2, 3)
    weights = {"filters": "int8", "*": "int4"}
    expected = jq.quantize_model(network, params, images, weights=weights)
    tree = jq.add_quantizers(network, params, images, weights=weights, learn=learn)
    assert tree["bias"] is params["bias"]
    jax.tree.map(assert_same_bits, jq.merge_quantizers(tree), expected)
    merged = assert_merges_as_trained(disturbed(tree))
    assert jax.tree.structure(merged) == jax.tree.structure(expected)
    jax.eval_shape(jq.quantized(network, strict=True), merged, images)
    jq.save(tmp_path / "model.safetensors", merged)
    jax.tree.map(assert_same_bits, jq.load(tmp_path / "model.safetensors"), merged)


@thorough_only
@pytest.mark.parametrize("spec", [jax.P("model"), jax.P(None, "model")])
@pytest.mark.parametrize(
    ("learn", "weights"), [("scales", "q4_1"), ("rounding", "mxfp4"), ("codebook", "nf4")]
)
def test_explicit_sharding(learn, weights, spec):
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,))):
        w = jax.device_put(normal(8, 128), spec)
        tree = jq.add_quantizers(jnp.matmul, w, normal(128), weights=weights, learn=learn)
        assert jq.dequantize(assert_merges_as_trained(tree)).sharding.is_equivalent_to(
            w.sharding, 2
        )


def updated(optimizer, tree, state, gradient):
    with jax.numpy_dtype_promotion("standard"):  # Adam needs it.
        updates, state = optimizer.update(gradient, state, tree)
    return optax.apply_updates(tree, updates), state


def mlp(params, x):
    return jnp.tanh(x @ params["a"]) @ params["b"]


@cache
def teacher():
    """Weights with long tails, and inputs that vary much more in some directions than in others."""
    random = np.random.default_rng(0)
    a, b = (np.float32(random.standard_t(5, (64, 64)) / 10) for _ in range(2))
    mixing = random.normal(size=(64, 64)) / np.arange(1, 65)[:, None]
    return {"a": a, "b": b}, *(np.float32(random.normal(size=(512, 64)) @ mixing) for _ in range(2))


def deployed_loss(quantized):
    params, _, held_out = teacher()
    outputs = jq.quantized(mlp, strict=True)(quantized, held_out)
    return np.mean(np.square(outputs - mlp(params, held_out)))


def loss_after_training(weights, learn, steps=500):
    params, x, _ = teacher()
    is_rounding, target = learn == "rounding", mlp(params, x)
    optimizer = optax.adamw(1e-2 if is_rounding else 1e-3, weight_decay=0.01)

    def loss(tree, progress):
        error = jnp.mean((mlp(jq.fake_quantize_tree(tree, soft=is_rounding), x) - target) ** 2)
        return error + 3 * jq.rounding_penalty(tree, progress) if is_rounding else error

    def step(carry, progress):
        tree, state = carry
        return updated(optimizer, tree, state, jax.grad(loss)(tree, progress)), None

    tree = jq.add_quantizers(mlp, params, x, weights=weights, learn=learn)
    (tree, _), _ = jax.lax.scan(step, (tree, optimizer.init(tree)), jnp.linspace(0, 1, steps))
    return deployed_loss(jq.merge_quantizers(tree))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("weights", "learn"),
    [(FOUR_LEVELS, "scales"), (FOUR_LEVELS, "codebook"), (FOUR_LEVELS, "rounding"), (BITNET, None)],
    ids=["scales", "codebook", "rounding", "bitnet"],
)
def test_training_beats_rounding_afterwards(weights, learn):
    params, x, _ = teacher()
    rounded = jq.quantize_model(mlp, params, x, weights=weights)
    assert loss_after_training(weights, learn) < deployed_loss(rounded) / 3


@pytest.mark.sampled
@pytest.mark.parametrize(("weights", "learn"), [("mxfp4", "scales"), (BITNET, None)], ids=str)
def test_clipped_weights_get_a_gradient_unless_asked(weights, learn):
    tree = added(weights, learn)
    assert np.all(values_and_gradient(tree)[1].weight == 1)
    assert not np.all(values_and_gradient(tree, estimator="clipped")[1].weight)


@pytest.mark.parametrize("offset", [False, pytest.param(True, marks=thorough_only)])
def test_scales_and_shifts_have_the_gradients_of_lsq(offset):
    scheme = jq.Scheme("uint2", axis=0, offset=offset)
    start, tree = jq.calibrate(W, scheme), added(scheme)
    # Twice the weights are clipped, which is where a zero point has a gradient.
    tree = jax.tree.map(lambda leaf: 2 * leaf if leaf.shape == W.shape else leaf, tree)
    expected = jax.grad(lambda params: jq.fake_quantize(2 * W, scheme, params).sum())(start)
    _, found = values_and_gradient(tree)
    assert np.any(expected.zero_point)
    np.testing.assert_allclose(found.stretch, 8 * start.scale * expected.scale, atol=1e-4)
    unit = 4 * 3 * (start.scale if offset else 1)
    np.testing.assert_allclose(found.shift, unit * expected.zero_point, atol=1e-4)


def test_any_step_leaves_a_scale_its_sign_and_a_small_one_leaves_powers_of_two():
    def scales(tree, stretch):
        tree = type(tree)(**{**vars(tree), "stretch": np.full_like(tree.stretch, stretch)})
        return np.float32(jq.merge_quantizers(tree).scale)

    plain, powers = added(), added("mxfp4")
    np.testing.assert_allclose(scales(plain, -10), scales(plain, 0) / 81, rtol=1e-6)
    assert_same_bits(scales(powers, 0.01), scales(powers, 0))
    assert_same_bits(scales(powers, 0.1), 2 * scales(powers, 0))


def test_codebook_entries_may_cross_and_meet():
    tree = added(jq.Codebook([-1.5, -0.5, 0.5, 1.5]), "codebook")
    moves = np.float32([2.5, 0.5, -0.5, -2.5]) / 8
    tree = type(tree)(**{**vars(tree), "moves": moves})
    merged = jq.merge_quantizers(tree)
    assert merged.scheme.values == (-1, 0, 2.0**-149, 1)
    assert_same_bits(jq.dequantize(merged), jq.fake_quantize_tree(tree))
    with pytest.raises(TypeError, match=r"outside `jax\.jit`"):
        jax.eval_shape(jq.merge_quantizers, tree)


@thorough_only
def test_a_codebook_starts_with_the_values_and_gradients_of_its_scheme():
    scheme = jq.Scheme("nf4", offset=True)
    learned, fixed = (values_and_gradient(added(scheme, learn)) for learn in ("codebook", "scales"))
    assert_same_bits(learned[0], fixed[0])
    for name in "stretch", "shift":
        np.testing.assert_allclose(getattr(learned[1], name), getattr(fixed[1], name), atol=1e-4)
    q = jq.merge_quantizers(added(scheme))
    pulls = np.bincount(np.ravel(q.codes), np.repeat(q.scale, 64), minlength=16)
    np.testing.assert_allclose(learned[1].moves, 8 * 2 / 15 * pulls, rtol=1e-5)


def test_soft_rounding_starts_at_the_weights_and_the_penalty_anneals():
    tree = added(learn="rounding")
    np.testing.assert_allclose(jq.fake_quantize_tree(tree, soft=True), W, atol=1e-6)
    steps = W / jq.calibrate(W, jq.Scheme("int8", axis=0)).scale
    distance = np.abs(2 * (steps % 1) - 1)
    for progress, power in (0.1, 0), (0.2, 20), (0.6, 11), (1, 2):
        expected = np.mean(1 - distance**power)
        np.testing.assert_allclose(jq.rounding_penalty(tree, progress), expected, atol=1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(1e-3),  # It decays by about one ulp, where rounding errors add up fastest.
        optax.adamw(0.1, weight_decay=0.5),  # This and the next three reach the smallest floats.
        optax.lion(0.01, weight_decay=1),
        optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1)),
        optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, 0.9)),  # It swings past zero.
        optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.1)),
        optax.noisy_sgd(0.1, key=0),
    ],
)
@pytest.mark.parametrize("learn", ["scales", "rounding"])
def test_frozen_parts_keep_their_meaning_through_20_000_steps(optimizer, learn):
    start = jq.add_quantizers(jnp.matmul, W[:2, :2], X[:2], learn=learn)

    def step(_, carry):
        gradient = jax.grad(lambda tree: jq.fake_quantize_tree(tree).sum())(carry[0])
        return updated(optimizer, *carry, gradient)

    end, _ = jax.lax.fori_loop(0, 20_000, step, (start, optimizer.init(start)))
    frozen = "start" if learn == "scales" else "lower"
    decayed = dataclasses.replace(start, **{frozen: getattr(end, frozen)})
    jax.tree.map(assert_same_bits, jq.merge_quantizers(decayed), jq.merge_quantizers(start))


def test_tied_weights_share_one_quantizer_and_its_gradient():
    def tied(params, x):
        return x @ params["first"].T @ params["second"]

    tree = jq.add_quantizers(tied, {"first": W, "second": W}, X)
    assert len(jax.tree.leaves(tree)) == len(jax.tree.leaves(added()))
    assert np.all(values_and_gradient(tree)[1]["first"].weight == 2)
    one, other = jq.merge_quantizers([tree, disturbed(tree)])
    assert one["first"] is one["second"] and other["first"] is other["second"]
    with pytest.raises(ValueError, match="'second' is tied to the one at 'first'"):
        jq.merge_quantizers({"second": tree["second"], "third": added()})


@pytest.mark.parametrize(
    ("learn", "leaves"),
    [
        ("scales", [".weight", ".stretch", ".start[0]"]),
        ("rounding", [".logits", ".lower[0]", ".lower[1]"]),
    ],
)
def test_checkpoints_hold_all_that_is_needed_under_names_that_stay(learn, leaves, tmp_path):
    tree = disturbed(added(learn=learn))
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)] == leaves
    like = jax.eval_shape(lambda w: jq.add_quantizers(jnp.matmul, w, X, learn=learn), W)
    jq.save(tmp_path / "tree.safetensors", tree)
    for copy in jq.load(tmp_path / "tree.safetensors", like=like), pickle.loads(pickle.dumps(tree)):
        jax.tree.map(assert_same_bits, jq.merge_quantizers(copy), jq.merge_quantizers(tree))


def test_what_checkpoints_hold_keeps_its_meaning():
    assert np.sign(freeze(np.uint8([6]), "leaves")[0]).tolist() == [
        [-1, 1, 1, -1, -1, -1, -1, -1, 1]
    ]


def test_a_file_has_the_scheme(tmp_path):
    tree = added(jq.Scheme("int4", axis=0))
    jq.save(tmp_path / "tree.safetensors", tree)
    like = jax.eval_shape(lambda w: jq.add_quantizers(jnp.matmul, w, X), W)
    loaded = jq.load(tmp_path / "tree.safetensors", like=like)
    assert jax.tree.structure(loaded) == jax.tree.structure(tree) != jax.tree.structure(like)


def test_orbax_restores_a_learned_codebook_or_refuses(tmp_path):
    start = added("nf4", "codebook")
    merged = jq.merge_quantizers(disturbed(start))
    jq.save(tmp_path / "merged.safetensors", merged)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", merged)
        checkpointer.wait_until_finished()
        blank = jax.tree.map(jnp.zeros_like, jq.load(tmp_path / "merged.safetensors"))
        jax.tree.map(assert_same_bits, checkpointer.restore(tmp_path / "orbax", blank), merged)
        for other in jq.merge_quantizers(start), jq.quantize(W, "nf4"):
            with pytest.raises(ValueError, match="data_for_codebook"):
                checkpointer.restore(tmp_path / "orbax", other)
    np.testing.assert_allclose(
        jq.quantized(jnp.matmul, strict=True)(merged, X), jq.dequantize(merged) @ X, atol=1e-5
    )


@pytest.mark.sampled
@pytest.mark.parametrize("weights", ["int4", "uint4", "q4_1", "q4_k", "nvfp4", "mxfp4", "iq4_nl"])
@pytest.mark.parametrize("zeros", [4, 1], ids=["a layer", "a row"])
def test_zeros_start_as_zeros_and_can_learn(weights, zeros):
    target, x = normal(4, 256) * 0.6, normal(256)
    w = np.where(np.arange(4)[:, None] < zeros, 0, target)
    tree = jax.jit(lambda w: jq.add_quantizers(jnp.matmul, w, x, weights=weights))(w)
    start = np.asarray(jq.fake_quantize_tree(tree))
    assert np.abs(start[:zeros]).max() <= (2e-3 if weights == "iq4_nl" else 1e-4)
    rounded = jq.dequantize(jq.quantize_model(jnp.matmul, w, x, weights=weights))
    assert_same_bits(start[zeros:], rounded[zeros:])
    reached = np.asarray(jq.fake_quantize_tree(dataclasses.replace(tree, weight=target)))
    assert np.linalg.norm((reached - target)[:zeros]) < 0.4 * np.linalg.norm(target[:zeros])


@pytest.mark.parametrize(("weights", "learn"), [("mxfp4", "scales"), ("int8", "rounding")])
def test_a_diverged_or_damaged_tree_does_not_merge(weights, learn):
    tree = added(weights, learn)
    first, *others = jax.tree.leaves(tree)
    diverged = jax.tree.unflatten(jax.tree.structure(tree), [first * np.nan, *others])
    assert np.isnan(jq.fake_quantize_tree(diverged)).all()
    with pytest.raises(ValueError, match="training diverged"):
        jq.merge_quantizers(diverged)
    pruned = jax.tree.map(lambda leaf: leaf * np.float32(normal(*leaf.shape) > 0), tree)
    with pytest.raises(ValueError, match="frozen part"):
        jq.merge_quantizers(pruned)
    merge = jax.jit(lambda tree: jq.dequantize(jq.merge_quantizers(tree)))
    assert np.isnan(merge(diverged)).all() and np.isnan(merge(pruned)).all()
    assert_same_bits(merge(tree), jq.fake_quantize_tree(tree))


@pytest.mark.parametrize(
    "use", [lambda w: w @ X, lambda w: jnp.dot(w, X), lambda w: w.T, lambda w: w[0], np.asarray]
)
def test_a_model_that_gets_a_quantizer_says_what_to_call(use):
    with pytest.raises((TypeError, AttributeError), match="fake_quantize_tree"):
        use(added())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learn": "all"}, "'rounding' or None, but is 'all'"),
        ({"learn": None, "method": "mse"}, "must be 'minmax', but is 'mse'"),
        ({"learn": "codebook"}, "a table to start from"),
        ({"learn": "rounding", "weights": "int32"}, "up to 16 bits"),
        ({"weights": ["int4", "int8"]}, "a scheme or a dict"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jq.add_quantizers(jnp.matmul, W, X, **options)


def test_bad_trees_and_progress():
    with pytest.raises(ValueError, match="holds no quantizer"):
        jq.fake_quantize_tree({"w": W})
    with pytest.raises(ValueError, match="learns no rounding"):
        jq.rounding_penalty(added(), 0.5)
    with pytest.raises(ValueError, match="from 0 to 1, but is 300"):
        jq.rounding_penalty(added(learn="rounding"), 300)
