"""Which products of a model are swapped, and what each is given."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models import assert_close, floats

import jaxquant as jq

KEY = jax.random.key(0)
# It rounds the weights alone, in the same way for both their products.
WEIGHTS_ONLY = jq.Recipe(jq.Scheme("int3"))
X, STACK = floats(8, 16), floats(3, 16, 16) / 4


def snapped(w):
    scheme = jq.Scheme("int3", batch_dims=w.ndim - 2)
    return jq.fake_quantize(w, scheme, estimator="identity")


def layer(x, w):
    return jnp.tanh(x @ w)


def scanned(stack, x, layer=layer):
    return lax.scan(lambda x, w: (layer(x, w), None), x, stack)[0]


def on_shards(stack, x):
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("rows")), "out_specs": jax.P("rows")}
    return jax.shard_map(scanned, mesh=mesh, **specs)(stack, x)


def all_gathered(w):
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,))
    gather = partial(lax.all_gather, axis_name="a", tiled=True, to="invarying")
    return jax.shard_map(gather, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P())(w)


MODELS = {
    "scan": scanned,
    "remat and jit": partial(scanned, layer=jax.checkpoint(jax.jit(layer))),
    "a loop over time": lambda s, x: lax.fori_loop(0, 2, lambda _, x: layer(x, s[1]), x),
    "cond": lambda s, x: lax.cond(x[0, 0] > 0, layer, lambda x, w: x @ w.T, x, s[0]),
    "picked by the data": lambda s, x: jnp.einsum("ti,tio->to", x, s[x[:, :3].argmax(1)]),
    "shard_map": on_shards,
    "gathered from shards": lambda s, x: layer(x, all_gathered(s[0])),
    "chosen by cond": lambda s, x: layer(x, lax.cond(x[0, 0] > 0, lambda: s[0], lambda: s[1].T)),
    "carried": lambda s, x: lax.scan(
        lambda carry, _: ((carry[0].T, layer(carry[1], carry[0])), None), (s[0], x), length=2
    )[0][1],
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", MODELS)
def test_weights_are_followed_to_their_products(name):
    def loss(model, stack, x):
        return jnp.sum(model(stack, x) ** 2)

    both = partial(jax.value_and_grad, argnums=(0, 1))
    actual = jax.jit(both(jq.fake_quantized(partial(loss, MODELS[name]), WEIGHTS_ONLY)))(STACK, X)
    expected = jax.jit(both(lambda s, x: loss(MODELS[name], snapped(s), x)))(STACK, X)
    assert_close(actual, expected)


MADE_OF_WEIGHTS = {
    "standardized": lambda p: (p["w"] - p["w"].mean(0, keepdims=True)) / p["w"].std(0)[None],
    "triangular": lambda p: jnp.tril(p["w"]),
    "pruned": lambda p: jnp.where(STACK[1] > 0, p["w"], 0) * np.float32(STACK[2] > -0.2),
    "with an adapter": lambda p: p["w"] + p["up"] @ p["up"].T,
}


@pytest.mark.parametrize("name", MADE_OF_WEIGHTS)
def test_arithmetic_without_data_leaves_a_weight(name):
    params, weight = {"w": STACK[0], "up": floats(16, 2)}, MADE_OF_WEIGHTS[name]
    actual = jq.fake_quantized(lambda p, x: x @ weight(p), {"w": WEIGHTS_ONLY})(params, X)
    assert_close(actual, X @ snapped(weight(params)))


def test_learned_queries_for_a_batch_are_the_input():
    def model(params):
        return jnp.broadcast_to(params["queries"], (4, 8, 16)) @ params["w"]

    params = {"queries": X, "w": STACK[0]}
    actual = jq.fake_quantized(model, WEIGHTS_ONLY)(params)
    assert_close(actual, model(params | {"w": snapped(STACK[0])}))
    with pytest.warns(UserWarning, match="The rules for 'queries' do nothing"):
        jq.fake_quantized(model, {"queries": "fp8"})(params)


def test_joined_weights_share_a_recipe():
    def model(params, x):
        return x @ jnp.concatenate(params, 1)

    with pytest.warns(UserWarning, match="'0', '1' are joined"):
        actual = jq.fake_quantized(model, {"1": WEIGHTS_ONLY})(list(STACK[:2]), X)
    assert_close(actual, X @ snapped(np.concatenate(STACK[:2], 1)))


def test_only_products_of_weights_are_swapped():
    def model(params, tokens, head=lambda w: w, inner=lambda w: w):
        x = params["table"][tokens] + params["positions"][:4]
        x = x @ inner(params["w"] * params["gain"][None]) + params["bias"][None]
        return jax.nn.softmax(x @ x.T) @ x @ head(params["table"].T), x @ params["bias"]

    shapes = {"table": (9, 16), "positions": (6, 16), "w": (16, 16), "gain": (16,), "bias": (16,)}
    params = {name: jnp.asarray(floats(*shape)) for name, shape in shapes.items()}
    tokens = np.int32([1, 5, 2, 2])
    actual = jq.fake_quantized(model, WEIGHTS_ONLY)(params, tokens)
    assert_close(actual, model(params, tokens, snapped, snapped))
    spared = jq.fake_quantized(model, {"tab*": None, "*": WEIGHTS_ONLY})(params, tokens)
    assert_close(spared, model(params, tokens, inner=snapped))
    alone = jq.fake_quantized(model, jq.Recipe(rules={"table": WEIGHTS_ONLY}))(params, tokens)
    assert_close(alone, model(params, tokens, head=snapped))


def test_where_the_weights_are():
    w, expected = STACK[0], layer(X, snapped(STACK[0]))
    calls = [
        jq.fake_quantized(layer, WEIGHTS_ONLY, argnums=1)(X, w),
        jq.fake_quantized(partial(lambda w, x: layer(x, w), w), WEIGHTS_ONLY)(X),
        jq.fake_quantized(partial(lambda n, w, x: layer(x, w), 3, x=X), WEIGHTS_ONLY)(w),
        jq.fake_quantized(jax.tree_util.Partial(lambda w, x: layer(x, w), w), WEIGHTS_ONLY)(X),
    ]
    assert_close(calls, [expected] * 4)


def on_columns(stack, x):
    return reduce(lambda x, w: jnp.tanh(w.T @ x), stack, x.T).T


ORDERS = {
    "a batch first": lambda f: f(lambda b, p: scanned(p["w"], b["x"]))({"x": X}, {"w": STACK}),
    "an array before a list": lambda f: f(reduce_layers)(X, list(STACK)),
    "targets first": lambda f: f(lambda y, s, x: scanned(s, x) + y)(0 * X, STACK, X),
    "keywords": lambda f: f(lambda a, w: scanned(w, a))(w=STACK, a=X),
    "on the left": lambda f: f(on_columns)(STACK, X),
    "with a graph": lambda f: f(lambda s, x, a: a @ scanned(s, x))(STACK, X, jnp.eye(8)),
    "with a mask": lambda f: f(lambda s, m, x: scanned(s * m, x))(STACK, 1 + 0 * STACK, X),
}


@pytest.mark.parametrize("name", ORDERS)
def test_the_weights_are_found_by_their_use(name):
    actual = ORDERS[name](lambda model: jax.jit(jq.fake_quantized(model, WEIGHTS_ONLY)))
    assert_close(actual, scanned(snapped(STACK), X))


UNCLEAR = {
    "one layer, with the batch first": (layer, X, STACK[0]),
    "a batch first, and on the right": (lambda x, s: on_columns(s, x), X, STACK),
    "two models": (lambda a, b, x: scanned(b, scanned(a, x)), STACK, STACK, X),
    "a layer before a model": (lambda a, b, x: scanned(b, x @ a), STACK[0], STACK, X),
    "a model in a closure": (lambda x: scanned(STACK, x), X),
    "the same on the left": (lambda x: on_columns(STACK, x), X),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_weights_in_doubt_are_refused(name):
    model, *arguments = UNCLEAR[name]
    with pytest.raises(ValueError, match=r"Matrices of argument 0 .*name them in `argnums`"):
        jq.fake_quantized(model, WEIGHTS_ONLY)(*arguments)


def test_all_skipped_weights_are_named_in_one_warning():
    def model(params, x, noise, order):
        x = scanned(params["a"] + noise, (x + params["positions"]) @ params["c"])
        return layer(x, params["b"][order])

    params = {"a": STACK, "b": STACK[0], "c": STACK[1], "positions": X}
    arguments = params, X, STACK, np.arange(16, dtype=np.int32)
    with pytest.warns(UserWarning, match="\n  'a', 'b': floats at `dot_general`") as caught:
        jax.jit(jq.fake_quantized(model, WEIGHTS_ONLY)).trace(*arguments)
    assert len(caught) == 1
    jax.eval_shape(jq.fake_quantized(model, {"[ab]": None, "*": WEIGHTS_ONLY}), *arguments)


@pytest.mark.sampled
@pytest.mark.parametrize("learn", ["scales", "codebook", "rounding", None])
def test_a_recipe_goes_around_learned_quantizers(learn):
    def model(params, x):
        return jnp.sum(scanned(params["stack"], x @ params["first"]) ** 2)

    params, x = {"first": floats(64, 64) / 8, "stack": floats(2, 64, 64) / 8}, floats(8, 64)
    tree = jq.add_quantizers(model, params, x, weights="nf4", learn=learn)
    recipe = jq.Recipe(activations="mxfp4", rules={"first": jq.Recipe(activations="int8")})
    around = jq.fake_quantized(lambda tree, x: model(jq.fake_quantize_tree(tree), x), recipe)

    def within(tree, x):
        return jq.fake_quantized(model, recipe)(jq.fake_quantize_tree(tree), x)

    assert_close(*(jax.jit(jax.value_and_grad(loss))(tree, x) for loss in (around, within)))


def test_a_qarray_beside_float_weights_stays_packed():
    def model(params, x):
        return scanned(params["packed"], scanned(params["float"], x))

    q = jq.quantize(STACK, jq.Scheme("int8", axis=(0, 2)))
    actual = jq.fake_quantized(model, WEIGHTS_ONLY)({"packed": q, "float": STACK}, X)
    assert_close(actual, model({"packed": jq.dequantize(q), "float": snapped(STACK)}, X))


def test_explicitly_sharded_batches_and_weights():
    def loss(w, x):
        return jnp.sum(jnp.tanh(x @ w) ** 2)

    step = jax.jit(jax.value_and_grad(jq.fake_quantized(loss, "mxfp8")))
    x, w = floats(2, 32, 32), floats(32, 64)
    expected = step(w, x)
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2)):
        actual = step(jax.device_put(w, jax.P(None, "b")), jax.device_put(x, jax.P("a")))
    assert_close(actual, expected)


def test_a_key_and_a_history_enter_a_shard_map_over_explicit_axes():
    def model(w, x):
        return jax.shard_map(jnp.matmul, out_specs=jax.P("a"))(x, w).sum()

    def loss(history, w, x, key):
        recipe = jq.Recipe.preset("fp8", rounding={"gradients": "stochastic"})
        return jq.fake_quantized(model, recipe, key=key, history=history)(w, x)

    with jax.set_mesh(jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Explicit,))):
        w, x = jax.device_put((STACK[0], X), (jax.P(), jax.P("a")))
        history = jq.AmaxHistory.start(model, "fp8", w, x)
        seen = jax.jit(jax.grad(loss))(history, w, x, jax.random.key(0))
        newest = history.update(seen).maxima
    assert np.asarray(newest)[0, 0, 0] == np.abs(X).max()


def repeated_in_a_while_loop(f, x):
    def body(carry):
        return carry[0] + 1, carry[1].at[carry[0]].set(f(x))

    return lax.while_loop(lambda carry: carry[0] < 4, body, (0, jnp.zeros((4, *x.shape))))[1]


def repeated_on_shards(f, x):
    mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
    run = jax.shard_map(f, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"))
    return run(jnp.stack([x] * 4))


def in_scan(f, length):
    return lambda x: lax.scan(lambda *_: (None, f(x)), length=length, init=None)[1]


REPEATS = {
    "in Python": lambda f, x: jnp.stack([f(x) for _ in range(4)]),
    "one jitted function": lambda f, x: jnp.stack([g(x) for g in [jax.jit(f)] * 4]),
    "nested scans": lambda f, x: in_scan(in_scan(f, 2), 2)(x).reshape(4, *x.shape),
    "while": repeated_in_a_while_loop,
    "shard_map": repeated_on_shards,
}


@pytest.mark.parametrize("name", REPEATS)
def test_each_product_has_its_own_random_bits(name):
    recipe = jq.Recipe(activations="int4", rounding={"activations": "stochastic"})

    @jax.jit
    def run(key):
        model = jq.fake_quantized(lambda w, x: REPEATS[name](lambda x: x @ w, x), recipe, key=key)
        return model(np.eye(16, dtype=np.float32), X)

    results = [*run(KEY), *run(jax.random.key(1))]
    assert len({np.asarray(y).tobytes() for y in results}) == 8
    assert np.array_equal(run(KEY), results[:4])


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(0)], ids=["typed", "raw"])
def test_each_example_of_an_outer_vmap_has_its_own_random_bits(key):
    rounding = dict.fromkeys(("activations", "gradients"), "stochastic")
    recipe = jq.Recipe(None, jq.Scheme("int4"), jq.Scheme("int4"), rounding=rounding)
    model = partial(jq.fake_quantized(lambda w, x: x @ w, recipe, key=key), jnp.eye(16))

    @jax.jit
    def run(x):
        y, back = jax.vjp(jax.vmap(jax.vmap(model)), x)
        return jnp.stack([y, *back(x)]).reshape(8, -1)

    assert len(np.unique(run(np.broadcast_to(X, (2, 2, *X.shape))), axis=0)) == 8


def test_the_two_uses_of_a_gradient_have_their_own_random_bits():
    recipe = jq.Recipe(gradients=jq.Scheme("int4"), rounding={"gradients": "stochastic"})
    eye = np.eye(16, dtype=np.float32)
    dw, dx = jax.vjp(jq.fake_quantized(lambda w, x: x @ w, recipe, key=KEY), eye, eye)[1](STACK[0])
    assert 0 < np.abs(dw - dx).max() < np.abs(STACK[0]).max() / 6


def test_delayed_scaling_takes_each_scale_from_its_window():
    def model(stack, x):
        return lax.scan(lambda _, pair: (None, pair[1] @ pair[0]), None, (stack, x))[1]

    recipe = jq.Recipe(*[jq.Scheme("int8")] * 3)
    x, dy = floats(3, 8, 16), floats(3, 8, 16, seed=1)
    history = jq.AmaxHistory.start(model, recipe, STACK, x, window=2)
    assert history.maxima.shape == (3, 6, 2)

    @jax.jit
    def step(history, x, dy):
        def run(stack, history):
            return jq.fake_quantized(model, recipe, history=history)(stack, x)

        y, back = jax.vjp(run, STACK, history)
        dw, seen = back(dy)
        return y, dw, history.update(seen)

    def peaks(a):
        return np.abs(a).max((1, 2))

    def snap(a, reach):
        return jq.fake_quantize(a, jq.Scheme("int8", axis=0), reach / np.float32(127))

    # The first step has only itself. Then the window saturates, holds, and forgets.
    for size, reach in (1, 1), (4, 1), (0.5, 4), (0.25, 4), (0.25, 0.5):
        now = np.float32(size) * x, np.float32(size) * dy
        y, dw, history = step(history, *now)
        xs, dys = (snap(a, np.float32(reach) * peaks(b)) for a, b in zip(now, (x, dy), strict=True))
        assert_close((y, dw), (xs @ snap(STACK, peaks(STACK)), xs.mT @ dys))
        operands = now[0], STACK, now[1], STACK, *now
        assert np.array_equal(history.maxima[..., 0], np.stack(list(map(peaks, operands)), 1))


def test_a_history_of_another_model_is_refused():
    history = jq.AmaxHistory.start(scanned, "fp8", STACK, X)
    with pytest.raises(ValueError, match="started for other products: 3 of them"):
        jax.eval_shape(jq.fake_quantized(scanned, "fp8", history=history), STACK[:2], X)
    with pytest.raises(ValueError, match="one scale for a whole operand"):
        jq.AmaxHistory.start(scanned, "mxfp8", STACK, X)


def test_a_product_that_cannot_be_swapped_is_named():
    own = jax.custom_jvp(layer)
    own.defjvp(lambda primals, tangents: jax.jvp(layer, primals, tangents))

    def model(params, x):
        return own(x @ params["a"], params["b"])

    params = {"a": STACK[0], "b": STACK[1]}
    with pytest.warns(UserWarning, match="'b': floats at `custom_jvp_call`"):
        jq.fake_quantized(model, WEIGHTS_ONLY)(params, X)
    actual = jq.fake_quantized(model, {"a": WEIGHTS_ONLY})(params, X)
    assert_close(actual, model(params | {"a": snapped(STACK[0])}, X))


def total(w, x):
    return jnp.sum(layer(x, w))


def reduce_layers(x, weights):
    return reduce(layer, weights, x)


MISTAKES = {
    "needs a new `key`": lambda: jq.fake_quantized(total, "nvfp4"),
    "`key` must be one key": lambda: jq.fake_quantized(total, "nvfp4", key=0),
    "`recipe` must be one of": lambda: jq.fake_quantized(total, "int4"),
    "`history` must be": lambda: jq.fake_quantized(total, "fp8", history={}),
    "`argnums` is": lambda: jq.fake_quantized(total, "fp8", argnums=2)(STACK[0], X),
    "matches no weight": lambda: jq.fake_quantized(total, {"head": None})(STACK[0], X),
    "of `w` and `x` are multiplied": lambda: jq.fake_quantized(total, "fp8")(w=STACK[0], x=X),
    "QArrays need": lambda: jq.fake_quantized(total, "fp8")(jq.quantize(STACK[0], "int8"), X),
    "No float weight reaches": lambda: jq.fake_quantized(lambda x: total(STACK[0], x), "fp8")(X[0]),
    "no second derivative": lambda: jax.grad(
        lambda w: jax.grad(jq.fake_quantized(total, "fp8"))(w, X).sum()
    )(STACK[0]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


def test_an_nnx_module_updates_its_state():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(16, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))

    model, rounded = build(), build()
    rounded.layers[0].kernel[...] = snapped(rounded.layers[0].kernel[...])
    loss = lambda model, x: jnp.sum(jnp.sin(model(x)))  # noqa: E731
    actual = nnx.jit(nnx.grad(jq.fake_quantized(loss, WEIGHTS_ONLY)))(model, X)
    assert_close(actual.layers[0].kernel[...], nnx.grad(loss)(rounded, X).layers[0].kernel[...])
    assert_close(model.layers[1].mean[...], rounded.layers[1].mean[...])
    assert np.any(model.layers[1].mean[...])


def test_an_equinox_module_is_its_own_weights():
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    model = eqx.nn.MLP(16, 4, 8, 1, key=KEY)
    rounded = jax.tree.map(lambda x: snapped(x) if getattr(x, "ndim", 0) == 2 else x, model)
    actual = jax.vmap(jq.fake_quantized(model, WEIGHTS_ONLY))(X)
    assert_close(actual, jax.vmap(rounded)(X))
