"""Adapters on quantized models, beside the same models with the sums written out."""

import dataclasses
import gc
import pickle
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from models import assert_close, floats, temporary_bytes

import jaxquant as jq

KEY = jax.random.key(0)
X, TOKENS = floats(4, 32), np.int32([2, 0, 5, 2])


def trained(params):
    """With every leaf away from its start."""
    leaves, structure = jax.tree.flatten(params)
    return structure.unflatten([floats(*x.shape, seed=i) / 4 for i, x in enumerate(leaves)])


def written_out(params, small):
    def dense(w, q):
        stored = q.transpose(np.argsort(q._permutation).tolist())
        stack = w.up.shape[: w.up.ndim + w.down.ndim - 2 - q.ndim]
        up, down = w.up.reshape(*stack, -1, 2), w.down.reshape(*stack, 2, -1)
        total = jq.dequantize(stored) + (2 * up @ down).reshape(stored.shape)
        return total.transpose(q._permutation)

    return {name: dense(params[name], q) for name, q in small.items()}


def scanned(p, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p["a"])[0]


def on_shards(p, x):
    mesh = jax.make_mesh((2,), ("o",), (jax.sharding.AxisType.Auto,))
    columns = jax.P(None, "o")
    return jax.shard_map(jnp.dot, mesh=mesh, in_specs=(jax.P(), columns), out_specs=columns)(
        x, p["a"]
    )


def convolved(p, x):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(
        x.reshape(1, 2, 2, 32), p["a"], (1, 1), "SAME", None, None, numbers
    )


# The shapes of "a" and perhaps "b", and the model.
MODELS = {
    "on the left": ([(6, 32)], lambda p, x: p["a"] @ x.T),
    "tied": ([(6, 32)], lambda p, x: (p["a"][TOKENS] + x) @ p["a"].T),
    "heads": ([(32, 2, 8)], lambda p, x: jnp.einsum("ti,ihd->htd", x, p["a"])),
    "joined heads": ([(2, 16, 40)], lambda p, x: jnp.tensordot(x.reshape(4, 2, 16), p["a"])),
    "split": ([(32, 12)], lambda p, x: [x @ w for w in jnp.split(p["a"], 3, 1)]),
    "a window": ([(32, 12)], lambda p, x: x @ lax.dynamic_slice(p["a"], (0, x.argmin()), (32, 4))),
    "fused": ([(32, 6), (32, 10)], lambda p, x: x @ jnp.concatenate([p["a"], p["b"]], 1)),
    "stacked": ([(32, 32)] * 2, lambda p, x: scanned({"a": jnp.stack([p["a"], p["b"]])}, x)),
    "scan": ([(3, 32, 32)], jax.checkpoint(jax.jit(scanned))),
    "experts": ([(6, 32, 8)], lambda p, x: jnp.einsum("ti,tio->to", x, p["a"][TOKENS])),
    "ragged": ([(2, 32, 8)], lambda p, x: lax.ragged_dot(x, p["a"], jnp.array([1, 3]))),
    "convolution": ([(2, 2, 32, 8)], convolved),
    "shard_map": ([(32, 8)], on_shards),
}  # fmt: skip


@pytest.mark.sampled
@pytest.mark.parametrize("name", MODELS)
def test_values_and_gradients_are_those_of_the_sum(name):
    shapes, model = MODELS[name]
    weights = {
        key: floats(*shape, seed=ord(key)) / 4 for key, shape in zip("ab", shapes, strict=False)
    }
    small = jq.quantize_model(model, weights, X, weights=jq.Scheme("q4_0"))
    params = trained(jq.add_adapters(small, 2, KEY, alpha=4))

    def loss(model, params, x):
        return sum(jnp.sum(jnp.sin(y)) for y in jax.tree.leaves(model(params, x)))

    def both(model):
        return jax.jit(jax.value_and_grad(partial(loss, model), (0, 1)))(params, X)

    expected = both(lambda params, x: model(written_out(params, small), x))
    assert_close(both(jq.quantized(model, strict=True)), expected, 1e-4)
    assert_close(jq.merge_adapters(params), written_out(params, small))


def test_explicit_sharding():
    def model(w, tokens):
        rows = w.at[tokens].get(out_sharding=jax.P("a"))
        return jnp.sum(jnp.sin(jnp.dot(rows, w.T, out_sharding=jax.P("a"))))

    def results(q, tokens):
        adapted = trained(jq.add_adapters(q, 2, KEY))
        step = jax.jit(jax.value_and_grad(jq.quantized(model, strict=True)))
        return jax.tree.leaves((step(adapted, tokens), jq.merge_adapters(adapted)))

    w, scheme = floats(8, 32) / 4, jq.Scheme("int8", axis=0)
    with jax.set_mesh(jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Explicit,))):
        expected = results(jq.quantize(w, scheme), TOKENS)
        split = partial(jax.device_put, device=jax.P("a"))
        assert_close(results(jq.quantize(split(w), scheme), split(TOKENS)), expected)


def two_layers(params, x):
    return jnp.tanh(x @ params["first"] + params["bias"][None]) @ params["second"]


@pytest.fixture(scope="module")
def small():
    params = {"first": floats(32, 64), "bias": floats(64), "second": floats(64, 8)}
    return jq.quantize_model(two_layers, params, X, weights=jq.Scheme("nf4", block_size=32))


def contents(q):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(q)]


@jax.numpy_dtype_promotion("standard")  # For optax.
def test_adamw_lowers_the_loss_and_leaves_the_base_alone(small):
    params, before = (
        jq.add_adapters(small, {"second": 4}, KEY),
        contents([small["first"], small["second"]]),
    )
    assert_close(jq.quantized(two_layers)(params, X), jq.quantized(two_layers)(small, X), 0)
    optimizer = optax.adamw(0.03, weight_decay=0.5)
    loss = jq.quantized(lambda params: jnp.mean(two_layers(params, X) ** 2))

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    tuned, state = params, optimizer.init(params)
    for _ in range(20):
        tuned, state = step(tuned, state)
    assert loss(tuned) < loss(params) / 2
    assert contents([tuned["first"].base, tuned["second"].base]) == before
    assert len(jax.tree.leaves(tuned)) == 3
    for merged in jq.merge_adapters(tuned), jq.dequantize_tree(tuned):
        assert isinstance(merged["first"], jax.Array)
        assert_close(two_layers(merged, X), jq.quantized(two_layers)(tuned, X))


@jax.numpy_dtype_promotion("standard")
def test_nnx_trains_the_adapters_alone():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    layers = nnx.Sequential(nnx.Linear(32, 32, rngs=rngs), nnx.Linear(32, 8, rngs=rngs))
    small = jq.quantize_model(lambda m, x: m(x), layers, X, weights="q4_0")
    model = jq.add_adapters(small, {"layers/1/*": 2}, KEY)
    optimizer = nnx.Optimizer(model, optax.adamw(0.03, weight_decay=0.5), wrt=nnx.Param)
    loss = jq.quantized(lambda model: jnp.mean(model(X) ** 2), strict=True)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(loss)(model)))
    for _ in range(5):
        step(model, optimizer)
    kernel, merged = model.layers[1].kernel, jq.merge_adapters(model)
    assert loss(model) < loss(small) and np.any(kernel.up[...])
    assert contents(kernel.base) == contents(small.layers[1].kernel)
    assert_close(merged.layers[0].kernel[...], jq.dequantize(small.layers[0].kernel.get_value()), 0)
    assert isinstance(merged.layers[1].kernel, nnx.Param)
    assert_close(merged(X), jq.quantized(model)(X))


def test_equinox_filters_find_the_adapters_alone():
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    layer = eqx.nn.Linear(32, 8, use_bias=False, key=KEY)
    model = jq.add_adapters(
        jq.quantize_model(lambda m, x: m(x), layer, X[0], weights="q4_0"), 2, KEY
    )
    gradient = eqx.filter_jit(eqx.filter_grad(lambda m: jax.vmap(m)(X).sum()))(model)
    assert [x.shape for x in jax.tree.leaves(gradient)] == [(2, 32), (8, 2)]
    assert np.any(eqx.apply_updates(model, gradient).weight.up)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["permuted", "rotated", "static ranges"])
def test_any_kind_of_base(kind):
    w = floats(8, 32)
    quantize = partial(jq.quantize_model, lambda w, x: x @ w.T, w, X, data=[(X,)])
    q = {
        "permuted": lambda: jq.quantize(w, "q4_0").permuted(np.arange(32)[::-1]),
        "rotated": lambda: quantize(activations="int8", spread_outliers=True),
        "static ranges": lambda: quantize(activations=jq.Scheme("int8", symmetric=False)),
    }[kind]()
    run = jq.quantized(lambda w, x: x @ w.T, strict=True)
    adapted = trained(jq.add_adapters(q, 2, KEY))
    assert_close(run(adapted, X), run(q, X) + X @ (adapted.up @ adapted.down).T)


def test_files_and_pickles(small, tmp_path):
    params = trained(jq.add_adapters(small, 2, KEY))
    run = jax.jit(jq.quantized(two_layers))
    jq.save(tmp_path / "adapters", params)
    assert set(jq.load(tmp_path / "adapters")["first"]) == {"down", "up"}
    loaded = jq.load(tmp_path / "adapters", like=jq.add_adapters(small, 2, KEY))
    for copy in loaded, pickle.loads(pickle.dumps(params)):
        assert jax.tree.structure(copy) == jax.tree.structure(params)
        assert_close(run(copy, X), run(params, X), 0)


def test_a_file_has_the_alpha_and_refuses_another_base(small, tmp_path):
    params, path = trained(jq.add_adapters(small, {"second": 2}, KEY, alpha=16)), tmp_path / "file"
    jq.save(path, params)
    loaded = jq.load(path, like=jq.add_adapters(small, {"second": 2}, KEY))
    assert jax.tree.structure(loaded) == jax.tree.structure(params) and loaded["second"].scale == 8
    for name in "first", "second":
        other = small | {name: dataclasses.replace(small[name], scale=2 * small[name].scale)}
        with pytest.raises(ValueError, match=f"'{name}' was trained on another base"):
            jq.load(path, like=jq.add_adapters(other, {"second": 2}, KEY))
    with pytest.raises(ValueError, match="`like` has the shape"):
        jq.load(path, like=jq.add_adapters(small, {"second": 3}, KEY))


@pytest.mark.parametrize(
    ("shape", "model", "down", "up"),
    [
        ((32, 2, 8), lambda w, x: jnp.einsum("ti,ihd->thd", x, w), (1, 32), (2, 8, 1)),
        ((32, 2, 8), lambda w, x: jnp.einsum("hi,ihd->hd", x[:2], w), (2, 1, 32), (2, 8, 1)),
        ((4, 32, 2), lambda w, x: jnp.einsum("ti,tio->to", x, w), (4, 1, 32), (4, 2, 1)),
        ((2, 16, 2), lambda w, x: jnp.tensordot(x.reshape(4, 2, 16), w), (1, 2, 16), (2, 1)),
    ],
    ids=["heads", "a stack of that shape", "more layers than outputs", "joined heads"],
)  # fmt: skip
def test_use_says_which_axes_are_a_stack(shape, model, down, up, tmp_path):
    jq.save(tmp_path / "base", jq.quantize_model(model, floats(*shape), X))
    adapted = jq.add_adapters(jq.load(tmp_path / "base"), 1, KEY)
    assert (adapted.down.shape, adapted.up.shape) == (down, up)


def test_tied_weights_share_one_adapter_and_its_gradient(small, tmp_path):
    def model(params):
        return jnp.sum(jnp.sin(X @ params["first"] @ params["back"] @ params["same"]) / 8)

    q = small["first"]
    base = {"first": q, "back": q.T, "same": q}
    params = jax.tree.map(lambda x: x / 64, trained(jq.add_adapters(base, {"same": 2}, KEY)))
    assert len(jax.tree.leaves(params)) == 2
    merged = jq.merge_adapters(params)
    assert merged["first"] is merged["same"] and np.any(merged["same"] != jq.dequantize(q))
    assert_close(merged["back"].T, jq.dequantize_tree(params)["same"])
    expected = jax.jit(jax.grad(lambda params: model(jq.merge_adapters(params))))(params)
    assert_close(jax.jit(jax.grad(jq.quantized(model)))(params), expected, 1e-2)
    jq.save(tmp_path / "file", params)
    assert_close(jq.load(tmp_path / "file", like=jq.add_adapters(base, 2, KEY)), params, 0)
    with pytest.raises(ValueError, match="shares the adapter at 'back'"):
        X @ params["same"]


@jax.numpy_dtype_promotion("standard")
def test_a_base_is_freed_with_its_tree(request):
    def train():
        params = jq.add_adapters({"w": jq.quantize(floats(32, 8), "int8")}, 2, KEY)
        optimizer, loss = optax.adam(0.1), jq.quantized(lambda params: jnp.sum(X @ params["w"]))
        jax.jit(lambda p: optimizer.update(jax.grad(loss)(p), optimizer.init(p)))(params)
        return weakref.ref(params["w"].base.data), jax.tree.flatten(params)

    gc.freeze()  # Or the collection would walk all that earlier tests have made.
    request.addfinalizer(gc.unfreeze)
    codes, (leaves, structure) = train()
    gc.collect()
    assert codes() is None
    with pytest.raises(ValueError, match="base of an adapter was freed"):
        structure.unflatten(leaves)


def test_a_jitted_function_tells_bases_apart():
    run = jax.jit(lambda w: X @ w)
    for seed in 0, 1:
        q = jq.quantize(floats(32, 8, seed=seed), "int8")
        assert_close(run(jq.add_adapters(q, 2, KEY)), X @ q)


def test_the_backward_pass_is_fused_and_holds_few_float_weights(backend):
    def model(layers, x):
        for w in layers:
            x = jnp.tanh(x @ w.T)
        return x.sum()

    layers = [jq.quantize(floats(256, 256, seed=i), "nf4") for i in range(12)]
    params, x = jq.add_adapters(layers, 2, KEY), floats(4, 256)
    with jq.use_backend(backend, strict=backend != "jax" and "fused"):
        assert temporary_bytes(jax.grad(jq.quantized(model)), params, x) < 2 * 256 * 256 * 4
        assert temporary_bytes(jq.quantized(model), layers, x) < 2 * 256 * 256 * 4


def test_mistakes_are_named(small):
    params = jq.add_adapters(small, 2, KEY)
    stack = jq.add_adapters(jq.quantize(floats(2, 32, 32), jq.Scheme("int8", axis=(0, 1))), 2, KEY)
    mistakes = {
        "no matrix": lambda: jq.add_adapters({"w": X[0]}, 2, KEY),
        "adapters already": lambda: jq.add_adapters(params, 2, KEY),
        "`rank` must be at least 1": lambda: jq.add_adapters(small, 0, KEY),
        "matches no weight": lambda: jq.add_adapters(small, {"third": 2}, KEY),
        "`key` must be one key": lambda: jq.add_adapters(small, 2, 0),
        "`alpha` must be": lambda: jq.add_adapters(small, 2, KEY, alpha=-1),
        "has no adapters": lambda: jq.merge_adapters(small),
        r"quantized\(fn\)": lambda: np.asarray(params["first"]),
        "scan or map over layers inside": lambda: scanned({"a": stack}, X),
        "the very floats": lambda: jq.compare(two_layers, jq.dequantize_tree(small), params, [X]),
        "Shard those beforehand": lambda: jq.partition_specs(params, jax.P()),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()


@pytest.mark.sampled
@pytest.mark.parametrize("name", MODELS)
def test_a_float_base_has_the_values_and_gradients_of_its_sum(name):
    shapes, model = MODELS[name]
    weights = {
        key: floats(*shape, seed=ord(key)) / 4 for key, shape in zip("ab", shapes, strict=False)
    }
    params = trained(jq.add_adapters(weights, 2, KEY, alpha=4))

    def dense(w):
        stack = w.up.shape[: w.up.ndim + w.down.ndim - 2 - w.ndim]
        added = w.up.reshape(*stack, -1, 2) @ w.down.reshape(*stack, 2, -1)
        return w.base + 2 * added.reshape(w.shape)

    def both(model):
        def loss(params, x):
            return sum(jnp.sum(jnp.sin(y)) for y in jax.tree.leaves(model(params, x)))

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(params, X)

    expected = both(lambda params, x: model({k: dense(w) for k, w in params.items()}, x))
    assert_close(both(jq.quantized(model, strict=True)), expected, 1e-4)


@pytest.mark.parametrize("is_float", [False, True])
def test_freeze_rest_leaves_only_the_factors(small, is_float, tmp_path):
    base = jq.dequantize_tree(small) if is_float else small
    adapt = partial(jq.add_adapters, rank={"second": 2}, key=KEY, freeze_rest=True)
    params, run = trained(adapt(base)), jax.jit(jq.quantized(two_layers, strict=True))
    assert [x.shape[-1] == 2 or len(x) == 2 for x in jax.tree.leaves(params)] == [True, True]
    merged = jq.merge_adapters(params)
    assert_close(merged["bias"], base["bias"], 0)
    assert_close(run(params, X), two_layers(merged, X))
    assert not any(record["dequantized"] for record in jq.explain(two_layers, params, X).records)
    jq.save(tmp_path / "file", params)
    assert_close(run(jq.load(tmp_path / "file", like=adapt(base)), X), run(params, X), 0)
    with pytest.raises(ValueError, match="'bias' was trained on another base"):
        jq.load(tmp_path / "file", like=adapt(base | {"bias": -base["bias"]}))


def test_a_float_matrix_among_qarrays_is_adapted_only_by_its_path(small):
    mixed = small | {"first": jq.dequantize(small["first"])}
    assert jq.add_adapters(mixed, 2, KEY)["first"] is mixed["first"]
    params = trained(jq.add_adapters(mixed, {"first": 2, "*": 2}, KEY))
    assert params["first"].base is mixed["first"]
    assert_close(jq.quantized(two_layers)(params, X), two_layers(jq.merge_adapters(params), X))


def test_nnx_keeps_a_float_base_frozen_and_its_statistics_running():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    layers = nnx.Sequential(nnx.Linear(32, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))
    model = jq.add_adapters(layers, 2, KEY, freeze_rest=True)
    structure = jax.tree.structure(model)
    # `nnx.jit` writes every variable back.
    gradient = nnx.grad(jq.quantized(lambda m: nnx.jit(lambda m: jnp.sin(m(X)).sum())(m)))(model)
    assert [x.shape for x in jax.tree.leaves(gradient)] == [(2, 8), (32, 2)]
    assert np.any(model.layers[1].mean[...]) and jax.tree.structure(model) == structure


def test_a_float_base_gives_no_adapters_to_stacked_gains_and_biases():
    shapes = {"kernel": (2, 16, 4, 8), "bias": (2, 4, 8), "gain": (2, 16)}
    base = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    params = jq.add_adapters(base, 2, jax.random.key(0))
    assert [name for name in base if params[name] is not base[name]] == ["kernel"]
    assert len(jax.tree.leaves(jq.add_adapters(base, 2, jax.random.key(0), freeze_rest=True))) == 2
    assert jq.add_adapters(base, {"gain": 1}, jax.random.key(0))["gain"].up.shape == (2, 1)
