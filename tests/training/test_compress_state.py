"""`compress_state`."""

import pickle
import re
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxquant as jq
from jaxquant._training.moment import Moment

ADAM = optax.adam(1e-2)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


PARAMS = {"w": normal(0, 64, 64), "b": normal(1, 64), "gain": np.ones((), np.float32)}


@pytest.fixture(autouse=True)
def promotion_as_optax_needs_it():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def is_moment(node):
    return isinstance(node, Moment)


def compressed_fields(state):
    """The name above each compressed leaf's own."""
    nodes = jax.tree.leaves_with_path(state, is_leaf=is_moment)
    return [jax.tree_util.keystr(path[-2:-1], simple=True) for path, n in nodes if is_moment(n)]


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def with_weight_average():
    def update(updates, state, params):
        trace = jax.tree.map(lambda t, g, p: 0.9 * t + g + 1e-4 * p, state["a"], updates, params)
        average = jax.tree.map(lambda a, p, t: 0.99 * a + 0.01 * (p - t), state["b"], params, trace)
        return trace, {"a": trace, "b": average}

    def init(params):
        return {name: jax.tree.map(jnp.zeros_like, params) for name in "ab"}

    return optax.GradientTransformation(init, update)


def with_accumulator():
    def update(updates, state, params):
        is_due = state["count"] % 4 == 3
        total = optax.tree.add(state["total"], updates)
        momentum = optax.tree.add_scale(updates, 0.9, state["momentum"])
        rest = optax.tree.scale(1 - is_due, total)
        state = {"count": state["count"] + 1, "total": rest, "momentum": momentum}
        return optax.tree.scale(is_due, optax.tree.add(total, momentum)), state

    def init(params):
        zeros = optax.tree.zeros_like(params)
        return {"count": jnp.int32(0), "total": zeros, "momentum": zeros}

    return optax.GradientTransformation(init, update)


def with_preconditioners():
    def init(params):
        rows, columns = params["w"].shape
        shapes = {"left": (rows, rows), "right": (columns, columns), "mean": (rows, columns)}
        return {name: {"w": jnp.zeros(shape)} for name, shape in shapes.items()}

    return optax.GradientTransformation(init, lambda updates, state, params: (updates, state))


ONLY_W = {"w": True, "b": False, "gain": False}
OPTIMIZERS = {
    "adamw": (optax.adamw(1e-2), "mu nu"),
    "decayed sgd": (optax.chain(optax.add_decayed_weights(1e-4), optax.sgd(0.1, 0.9)), "trace"),
    "lion": (optax.lion(1e-2), "mu"),
    "rmsprop": (optax.rmsprop(1e-2), "nu"),
    "centred rmsprop": (optax.rmsprop(1e-2, centered=True), ""),
    "adagrad": (optax.adagrad(1e-2), "sum_of_squares"),
    "adafactor": (optax.adafactor(1e-2), "v"),
    "amsgrad": (optax.amsgrad(1e-2), "mu nu nu_max"),
    "radam": (optax.radam(1e-2), "mu nu"),
    "lamb": (optax.lamb(1e-2), "mu nu"),
    "muon": (optax.contrib.muon(1e-2), "mu"),
    "masked": (optax.masked(ADAM, ONLY_W), "mu nu"),
    "several": (optax.multi_transform({True: optax.lion(0.1), False: ADAM}, ONLY_W), "mu"),
    "multisteps": (optax.MultiSteps(optax.adam(0.1, mu_dtype="float32"), 2), "mu nu"),
    "every other step": (optax.chain(ADAM, optax.apply_every(2)), "mu nu"),
    "own sum": (with_accumulator(), "momentum"),
    "centred, corrected": (optax.rmsprop(1e-2, centered=True, bias_correction=True), ""),
    "hyperparams": (optax.inject_hyperparams(optax.adam)(1e-2), "mu nu"),
    "schedule-free": (optax.contrib.schedule_free_adamw(1e-2), "nu"),
    "ema": (optax.ema(0.99), ""),
    "weight average": (with_weight_average(), "a"),
    "preconditioners": (with_preconditioners(), "mean"),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_only_moments_are_compressed_and_the_state_keeps_its_type(name):
    optimizer, fields = OPTIMIZERS[name]
    optimizer = jq.compress_state(optimizer)
    state = jax.eval_shape(optimizer.init, PARAMS)
    _, after = jax.eval_shape(optimizer.update, PARAMS, state, PARAMS)
    assert compressed_fields(state) == fields.split()
    assert_same(*(jax.tree.map(lambda x: f"{x.dtype}{x.shape}", s) for s in (state, after)))


def test_copies_of_the_parameters_stay_floats():
    lookahead = jq.compress_state(optax.lookahead(ADAM, 5, 0.5))
    params = optax.LookaheadParams.init_synced(PARAMS)
    assert compressed_fields(jax.eval_shape(lookahead.init, params)) == ["mu", "nu"]
    assert not compressed_fields(jax.eval_shape(jq.compress_state(optax.lbfgs()).init, PARAMS))


def test_extra_arguments_reach_the_optimizer_through_a_chain():
    def update(updates, state, params=None, *, factor):
        return jax.tree.map(lambda g: factor * g, updates), state

    scaled = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    optimizer = optax.chain(jq.compress_state(optax.chain(optax.trace(0.9), scaled)))
    state = optimizer.init(PARAMS)
    assert compressed_fields(state) == ["trace"]
    assert_same(optimizer.update(PARAMS, state, factor=2.0)[0]["w"], 2 * PARAMS["w"])


def test_accumulated_gradients_are_exact():
    optimizer, gradients = (
        jq.compress_state(optax.MultiSteps(optax.sgd(1.0), 4)),
        normal(0, 4, 4096),
    )
    state, update = optimizer.init(gradients[0]), jax.jit(optimizer.update)
    for gradient in gradients:
        step, state = update(gradient, state)
    np.testing.assert_allclose(-step, gradients.mean(0), atol=1e-6)


def test_a_state_that_cannot_be_tried_stays_float_and_is_named():
    average = with_weight_average()
    needy = optax.GradientTransformationExtraArgs(
        average.init, lambda *args, loss: average.update(*args)
    )
    both = optax.chain(optax.trace(0.9), needy)
    with pytest.warns(UserWarning, match="'1/a/w', '1/b/w' stays float.*'loss'"):
        assert compressed_fields(jax.eval_shape(jq.compress_state(both).init, PARAMS)) == ["trace"]
    quiet = jq.compress_state(both, keep="^1/")
    assert compressed_fields(jax.eval_shape(quiet.init, PARAMS)) == ["trace"]


def test_min_size_and_keep():
    def fields(**options):
        return compressed_fields(jax.eval_shape(jq.compress_state(ADAM, **options).init, PARAMS))

    assert fields(min_size=1) == ["mu", "mu", "nu", "nu"]
    assert fields(min_size=4097) == []
    assert fields(keep="nu/w") == ["mu"]
    with pytest.raises(ValueError, match=r"`keep` is 'head', .* '0/mu/w'"):
        fields(keep="head")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"optimizer": optax.adam}, TypeError, "`optimizer` must have the functions"),
        ({"min_size": 0}, ValueError, "`min_size` must be at least 1"),
        ({"keep": "("}, ValueError, "`keep` must be a regular expression"),
        ({"keep": ["w"]}, TypeError, "`keep` must be a regular expression"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jq.compress_state(**{"optimizer": ADAM, **arguments})


def test_the_state_is_a_quarter_of_adams():
    def size(optimizer):
        leaves = jax.tree.leaves(jax.eval_shape(optimizer.init, PARAMS))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)

    assert size(jq.compress_state(ADAM, min_size=64)) < 0.26 * size(ADAM)


def test_sparse_embeddings_learn_as_under_adam():
    # Tokens lie along the last axis, so common and rare ones share each block.
    target = normal(2, 16, 256)
    frequencies = 1 / np.arange(1, 257)
    frequencies /= frequencies.sum()
    tokens = np.random.default_rng(0).choice(256, (400, 16), p=frequencies).astype(np.int32)
    noise = normal(3, 400, 16, 16)

    def loss(optimizer):
        def step(carry, batch):
            table, state = carry
            ids, noise = batch
            gradient = jax.grad(lambda t: jnp.mean(((t - target)[:, ids] + noise) ** 2))(table)
            updates, state = optimizer.update(gradient, state)
            return (table + updates, state), None

        table = jnp.zeros_like(target)
        (table, _), _ = jax.lax.scan(step, (table, optimizer.init(table)), (tokens, noise))
        return np.mean((np.asarray(table) - target) ** 2, 0) @ frequencies

    plain = loss(ADAM)
    assert plain < 0.5
    assert loss(jq.compress_state(ADAM)) == pytest.approx(plain, rel=0.01)


def test_a_bad_gradient_still_shows_a_step_later():
    optimizer = jq.compress_state(ADAM)
    update, gradient = jax.jit(optimizer.update), PARAMS["w"].copy()
    gradient[3, 5], gradient[4, 0] = np.nan, np.inf
    _, state = update(gradient, optimizer.init(gradient))
    updates, _ = update(PARAMS["w"], state)
    assert np.argwhere(~np.isfinite(updates)).tolist() == [[3, 5], [4, 0]]


def test_a_donated_state_is_saved_and_restored(tmp_path):
    optimizer = jq.compress_state(optax.adam(1e-2, mu_dtype="bfloat16"))
    _, state = jax.jit(optimizer.update, donate_argnums=1)(PARAMS, optimizer.init(PARAMS))
    like = jax.eval_shape(optimizer.init, PARAMS)
    assert state[0].mu["w"].dequantize().dtype == jnp.bfloat16
    assert_same(pickle.loads(pickle.dumps(state)), state)
    jq.save(tmp_path / "state", state)
    assert_same(jq.load(tmp_path / "state", like=like), state)
    orbax = pytest.importorskip("orbax.checkpoint", exc_type=ImportError)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", state)
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "orbax", optimizer.init(PARAMS)), state)


@pytest.mark.parametrize(
    ("kind", "spec", "width"),
    [("Auto", ("x", "y"), 128), ("Explicit", ("x", "y"), 64)],
)
def test_shards_stay_where_they_are(kind, spec, width):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (getattr(jax.sharding.AxisType, kind),) * 2)
    sharding = jax.NamedSharding(mesh, jax.P(*spec))
    optimizer, whole = jq.compress_state(optax.trace(0.9)), normal(0, 64, width)
    split = jax.device_put(whole, sharding)
    start = optimizer.init(split)
    update = jax.jit(optimizer.update).lower(split, start).compile()
    _, state = update(split, start)
    assert_same(state, optimizer.update(whole, optimizer.init(whole))[1])
    assert start.trace.codes.sharding.is_equivalent_to(sharding, 2)
    assert state.trace.codes.sharding.is_equivalent_to(sharding, 2)
    if width == 128:
        assert not re.search("all-gather|all-reduce|all-to-all|permute", update.as_text())


def test_the_specs_of_the_float_state_place_a_compressed_one():
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2)
    split, whole = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in (("x", "y"), ()))
    params, optimizer = {"w": PARAMS["w"]}, jq.compress_state(ADAM)
    floats, state = (jax.eval_shape(each.init, params) for each in (ADAM, optimizer))
    shardings = optax.tree.map_params(
        ADAM, lambda _, given: given, floats, {"w": split}, transform_non_params=lambda _: whole
    )
    state = jax.jit(optimizer.init, out_shardings=jq.partition_specs(state, shardings))(params)
    assert state[0].mu["w"].codes.sharding.is_equivalent_to(split, 2)


def test_map_params_names_the_way_that_works():
    optimizer = optax.chain(optax.clip(1), jq.compress_state(ADAM))
    state, specs = jax.eval_shape(optimizer.init, PARAMS), jax.tree.map(lambda _: jax.P(), PARAMS)
    with pytest.raises(TypeError, match="partition_specs"):
        optax.tree.map_params(optimizer, lambda _, spec: spec, state, specs)


def test_equinox():
    shapes = eqx.filter_eval_shape(eqx.nn.MLP, 64, 1, 64, 1, key=jax.random.key(0))
    model = jax.tree.map(lambda leaf: leaf if callable(leaf) else normal(0, *leaf.shape), shapes)
    params, optimizer = eqx.filter(model, eqx.is_array), jq.compress_state(ADAM)
    _, state = eqx.filter_jit(optimizer.update)(params, optimizer.init(params), model)
    mu = state[0].mu.layers[0].weight.dequantize()
    np.testing.assert_allclose(mu, 0.1 * model.layers[0].weight, 1 / 8, 1e-6)


def test_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(64, 64, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, jq.compress_state(ADAM), wrt=nnx.Param)
    before = np.asarray(model.kernel[...])

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model.kernel[...].sum())(model))

    for _ in range(3):
        step(model, optimizer)
    np.testing.assert_allclose(before - model.kernel[...], 0.03, 0.02)
    np.testing.assert_allclose(optimizer.opt_state[0].mu["kernel"].dequantize()[...], 0.271, 0.02)

    # Without `nnx.Optimizer`, the arrays stay in their boxes.
    params = nnx.state(model)
    _, state = jax.eval_shape(partial(optimizer.tx.update, params), optimizer.tx.init(params))
    assert state[0].nu["kernel"].codes.get_value().dtype == jnp.uint8
