"""`compare`, against losses that are worked out in NumPy or measured one layer at a time."""

import io
import json
import math
import pickle
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from jax import lax
from models import floats

import jaxquant as jq
from jaxquant._ptq.model import Model
from jaxquant._ptq.weights import find_weights
from jaxquant._report import compare

X = floats(8, 32)
PAIR = {"a": floats(32, 4), "b": 3 * floats(32, 4, seed=1)}


@pytest.fixture(autouse=True)
def figures_without_a_screen():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def values(q):
    return np.float64(jq.dequantize(q))


def losses(comparison):
    return {record["layer"]: record["loss"] for record in comparison.records}


def mean_kl(exact, logits):
    p, q = (np.exp(np.float64(y)) for y in (exact, logits))
    p, q = (y / y.sum(-1, keepdims=True) for y in (p, q))
    return (p * np.log(p / q)).sum(-1).mean()


def both(p, x):
    return x @ p["a"] + x @ p["b"]


def errors_of(small, x=X):
    return {name: x @ (values(q) - PAIR[name]) for name, q in small.items()}


@pytest.fixture(scope="module")
def small():
    return jq.quantize_tree(PAIR, "int4")


@pytest.fixture(scope="module")
def outlier(small):
    """Its data has a channel that is a hundred times the others, and batches of two sizes."""
    x = X * np.where(np.arange(32) == 5, 100, 1).astype(np.float32)
    return x, jq.compare(both, PAIR, small, iter([(x[:2],), [x[2:4]], x[4:]]))


def test_every_figure_of_a_linear_model(small, outlier):
    x, comparison = outlier
    errors = errors_of(small, x)
    total, error = errors["a"] + errors["b"], values(small["b"]) - PAIR["b"]
    sizes = np.sqrt(np.mean(x**2, 0))
    assert comparison.loss == pytest.approx(np.mean(total**2), rel=1e-4)
    assert (comparison.loss_name, comparison.agreement) == ("mse", None)
    assert comparison.from_activations == 0
    assert abs(comparison.unexplained) < 1e-4 * comparison.loss
    assert json.loads(json.dumps(comparison.records[1])) == {
        "layer": "b",
        "path": "b",
        "index": [],
        "scheme": "Scheme('int4')",
        "size": 128,
        "bits_per_value": 4.25,
        "sqnr_db": pytest.approx(10 * math.log10(np.sum(PAIR["b"] ** 2) / np.sum(error**2))),
        "input_peak": pytest.approx(sizes[5] / np.median(sizes)),
        "loss": pytest.approx(np.mean(errors["b"] * total), rel=1e-4),
        "share": pytest.approx(np.mean(errors["b"] * total) / np.mean(total**2), rel=1e-4),
        "method": "gradient",
    }
    channels = pickle.loads(pickle.dumps(comparison)).channels()
    by_channel = np.mean((x[:, :, None] * error) ** 2, (0, 2))
    np.testing.assert_allclose(channels["input_rms"], sizes, rtol=1e-5)
    np.testing.assert_allclose(channels["weight_error"] ** 2, np.mean(error**2, 1), rtol=1e-5)
    np.testing.assert_allclose(channels["output_error"], by_channel, rtol=1e-5)


def transformer(p, tokens):
    def norm(x):
        return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True))

    def block(x, layer):
        q, k, v = (norm(x) @ layer[name] for name in "qkv")
        x += jax.nn.softmax(q @ k.mT / 6) @ v
        return x + jax.nn.relu(norm(x) @ layer["up"]) @ layer["down"], None

    return norm(lax.scan(block, p["table"][tokens], p["layers"])[0]) @ p["table"].T


def test_shares_rank_the_layers_of_a_transformer_as_their_own_losses_do():
    rng = np.random.default_rng(0)
    layers = {
        name: floats(3, 32, 32, seed=seed) / rng.uniform(5, 15, (3, 1, 1)).astype(np.float32)
        for seed, name in enumerate(["q", "k", "v", "up", "down"])
    }
    params, tokens = {"table": floats(64, 32) / 4, "layers": layers}, rng.integers(64, size=(64, 8))
    small = jq.quantize_tree(params, {"table": "int4", "*": jq.Scheme("int4", batch_dims=1)})
    comparison = jq.compare(transformer, params, small, [(tokens,)])

    run, rounded = jax.jit(transformer), jq.dequantize_tree(small)
    exact, logits = run(params, tokens), run(rounded, tokens)
    assert comparison.loss == pytest.approx(mean_kl(exact, logits), rel=1e-3)
    assert comparison.agreement == np.mean(np.argmax(exact, -1) == np.argmax(logits, -1)) < 1
    assert abs(comparison.unexplained) < 0.03 * comparison.loss

    alone = {"table": mean_kl(exact, run({**params, "table": rounded["table"]}, tokens))}
    for name, index in np.broadcast(np.array(list(layers))[:, None], range(3)):
        stack = layers[name].copy()
        stack[index] = rounded["layers"][name][index]
        changed = {**params, "layers": {**layers, str(name): stack}}
        alone[f"layers/{name}[{index}]"] = mean_kl(exact, run(changed, tokens))
    first = params["table"][tokens.ravel()] ** 2
    sizes = comparison.channels("layers/q[0]")["input_rms"]
    np.testing.assert_allclose(sizes**2, np.mean(first / first.mean(1)[:, None], 0), rtol=1e-4)
    assert losses(comparison).keys() == alone.keys()
    pairs = [(loss, alone[name]) for name, loss in losses(comparison).items()]
    assert np.corrcoef(np.argsort(np.argsort(pairs, 0), 0).T)[0, 1] > 0.9

    lines = str(comparison).splitlines()
    assert lines[1].split()[0] == max(alone, key=alone.get)
    assert [line[:10] for line in lines[13:]] == [
        "(4 others)",
        "(unexplain",
        "(all)     ",
        "The top cl",
    ]


@pytest.mark.sampled
@pytest.mark.parametrize("in_tree", [False, True], ids=["argument", "tree"])
def test_activations_have_a_part_of_their_own(in_tree):
    given = {"activations": jq.Scheme("int4", axis=0)}
    small = jq.quantize_model(both, PAIR, X, **given if in_tree else {})
    comparison = jq.compare(both, PAIR, small, [(X,)], **{} if in_tree else given)
    weights, exact = values(small["a"]) + values(small["b"]), both(PAIR, np.float64(X))
    loss = np.mean((values(jq.quantize(X, given["activations"])) @ weights - exact) ** 2)
    of_weights = np.mean((X @ weights - exact) ** 2)
    assert comparison.loss == pytest.approx(loss, rel=1e-3)
    assert comparison.from_activations == pytest.approx(loss - of_weights, rel=1e-3)
    assert sum(losses(comparison).values()) == pytest.approx(of_weights, rel=1e-3)
    assert "(activations)" in str(comparison)


def test_the_parts_add_up_to_the_third_order():
    """The output's error is t + t²/10, so the loss is 1 + 0.2 + 0.01. The last counts as 8/9."""
    before, after = {"t": np.zeros(1, np.float32)}, {"t": np.ones(1, np.float32)}
    comparison = jq.compare(lambda p: p["t"] + p["t"] ** 2 / 10, before, after, [()])
    assert comparison.loss == pytest.approx(1.21)
    assert comparison.unexplained == pytest.approx(0.01 / 9, rel=1e-3)
    assert comparison.records[0]["scheme"] == "float32"
    assert len(comparison.plot().axes) == 1
    with pytest.raises(ValueError, match="none has input channels"):
        comparison.channels()


def looped(p, x):
    start = jnp.zeros((), int), x @ p["a"]
    return lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] + x @ p["b"]), start)[1]


def called_back(p, x):
    return jax.pure_callback(lambda y: y, jax.eval_shape(both, p, x), both(p, x))


def frozen(p, x):
    return lax.stop_gradient(x @ p["a"]) + x @ p["b"]


@pytest.mark.parametrize(("fn", "alone"), [(looped, "ab"), (called_back, "ab"), (frozen, "a")])
def test_layers_without_a_gradient_are_measured_alone(fn, alone, small):
    comparison, errors = jq.compare(fn, PAIR, small, [(X,)]), errors_of(small)
    found = {r["layer"]: r["loss"] for r in comparison.records if r["method"] == "alone"}
    assert found == pytest.approx({name: np.mean(errors[name] ** 2) for name in alone}, rel=1e-4)
    assert f"lack of a gradient: {len(alone)} of 2" in str(comparison)


def test_a_fault_in_the_backward_pass_is_not_taken_for_the_lack_of_one(small):
    def backward(*_):
        raise ValueError("a bug")

    faulty = jax.custom_vjp(lambda y: y)
    faulty.defvjp(lambda y: (y, None), backward)
    with pytest.raises(ValueError, match="a bug"):
        jq.compare(lambda p, x: faulty(both(p, x)), PAIR, small, [(X,)])


def test_an_error_that_a_softmax_would_hide_counts_by_default():
    w = np.tile(floats(32, 1), 16)
    comparison = jq.compare(lambda w, x: x @ w, w, w + 0.5, [(X,)])
    assert comparison.loss_name == "mse"
    assert comparison.loss == pytest.approx(np.mean((X.sum(1) / 2) ** 2), rel=1e-4)


@pytest.mark.parametrize(
    ("table", "outputs", "loss"),
    [((64, 16), 64, "kl"), ((64, 16), 16, "mse"), ((16, 16), 16, "mse")],
)
def test_only_a_score_for_each_token_counts_as_logits(table, outputs, loss):
    params = {"table": floats(*table), "head": floats(16, outputs, seed=1)}
    model = Model(lambda p, tokens: p["table"][tokens] @ p["head"], params, (np.arange(3),))
    assert find_weights(model).default_loss == loss


def test_a_broken_layer_is_named(small):
    broken = {**small, "a": jq.QArray.from_codes(small["a"].codes, "int4", jnp.float32(jnp.nan))}
    comparison = jq.compare(both, PAIR, broken, [(X,)])
    assert math.isnan(comparison.loss)
    assert math.isnan(losses(comparison)["a"])
    assert losses(comparison)["b"] == pytest.approx(np.mean(errors_of(small)["b"] ** 2), rel=1e-4)
    assert str(comparison).splitlines()[1].startswith("a ")
    comparison.plot().savefig(io.BytesIO(), dpi=20)


def test_tied_weights_are_one_layer_unless_they_were_quantized_apart(small):
    tied = dict.fromkeys("ab", PAIR["a"])
    loss = np.mean(errors_of(small)["a"] ** 2)
    together = jq.compare(both, tied, dict.fromkeys("ab", small["a"]), [(X,)])
    assert losses(together) == pytest.approx({"a": 4 * loss}, rel=1e-4)
    apart = jq.compare(both, tied, {**tied, "b": small["a"]}, [(X,)])
    assert losses(apart) == pytest.approx({"b": loss}, rel=1e-4)


def test_permuted_weights_with_quantized_scales_and_one_that_is_not_used():
    w, x, positions = floats(4, 256), floats(8, 256), np.random.default_rng(0).permutation(256)
    q = jq.quantize(w[:, np.argsort(positions)], "q4_k").permuted(positions)
    params, small = {"w": w, "spare": X}, {"w": q, "spare": X + 1}
    comparison = jq.compare(lambda p, x: x @ p["w"].T, params, small, [(x,)])
    expected = {"spare": 0, "w": np.mean((x @ (values(q) - w).T) ** 2)}
    assert losses(comparison) == pytest.approx(expected, rel=1e-3)
    assert {record["method"] for record in comparison.records} == {"gradient"}


def test_equinox():
    @eqx.filter_jit
    def fn(model, x):
        return jax.vmap(model)(x)

    # Random keys take long to compile.
    blank = eqx.filter_eval_shape(eqx.nn.MLP, 32, 16, 32, depth=1, key=jax.random.key(0))
    model = jax.tree.map(lambda x: floats(*x.shape) / 6 if hasattr(x, "shape") else x, blank)
    small = jq.quantize_tree(model, "int4")
    comparison = jq.compare(fn, model, small, [(X,)], loss="kl")
    assert list(losses(comparison)) == ["layers/0/weight", "layers/1/weight"]
    expected = mean_kl(fn(model, X), fn(jq.dequantize_tree(small), X))
    assert sum(losses(comparison).values()) == pytest.approx(expected, rel=0.03)


def test_a_flax_module_with_a_shared_layer_keeps_its_state():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer = nnx.Linear(32, 32, kernel_init=lambda *_: jnp.asarray(floats(32, 32)), rngs=nnx.Rngs(0))
    model = nnx.Sequential(layer, nnx.BatchNorm(32, rngs=nnx.Rngs(0)), layer)
    small = jq.quantize_tree(model, "int6")
    comparison = jq.compare(lambda model, x: model(x), model, small, [(X,)], loss="mse")
    for module in model, small:
        assert not np.any(module.layers[1].mean.get_value())
    run = nnx.jit(lambda model: model(X))
    expected = np.mean((np.float64(run(jq.dequantize_tree(small))) - np.float64(run(model))) ** 2)
    assert losses(comparison) == pytest.approx({"layers/0/kernel": expected}, rel=0.01)


def test_batches_are_let_go_of_and_all_count(small, monkeypatch):
    monkeypatch.setattr(compare, "_BATCHES_AT_ONCE", 3)
    given, held = [], []

    def data():
        for row in X:
            held.append(sum(reference() is not None for reference in given))
            given.append(weakref.ref(batch := row[None].copy()))
            yield batch

    comparison = jq.compare(both, PAIR, small, data())
    assert max(held) <= 4
    np.testing.assert_allclose(comparison.channels()["input_rms"] ** 2, np.mean(X**2, 0), rtol=1e-5)


def test_the_plot_shows_the_shares_and_names_the_outlier(outlier):
    comparison = outlier[1]
    figure = comparison.plot("a")
    figure.savefig(io.BytesIO(), dpi=20)
    shares, inputs, _ = figure.axes
    assert [label.get_text() for label in shares.get_yticklabels()] == ["b", "a", "(unexplained)"]
    assert shares.patches[0].get_width() == comparison.records[1]["share"]
    assert inputs.get_title().startswith("a,")
    assert [text.get_text() for text in inputs.texts] == ["5"]
    with pytest.raises(ValueError, match=r"`layer` is 'c', but .* are 'b', 'a'"):
        comparison.plot("c")


def test_names_stay_text(small):
    name = "<script>$\\x$\n"
    comparison = jq.compare(lambda p, x: x @ p[name], {name: PAIR["a"]}, {name: small["a"]}, [X])
    assert "<script>" not in comparison._repr_html_()
    assert "&lt;script&gt;" in comparison._repr_html_()
    assert len(str(comparison).splitlines()) == 4
    comparison.plot().savefig(io.BytesIO(), dpi=20)


def test_wrong_arguments_are_explained(small):
    for error, message, arguments in [
        (TypeError, "must be the float model", (small, PAIR, [X])),
        (ValueError, "lacks 'b', and adds 'c'", (PAIR, {"a": small["a"], "c": X}, [X])),
        (ValueError, r"At 'a'.*has the shape \(4, 32\)", (PAIR, {**small, "a": small["a"].T}, [X])),
        (ValueError, "the very floats", (PAIR, jax.tree.map(np.copy, PAIR), [X])),
        (ValueError, "`data` is empty", (PAIR, small, [])),
        (TypeError, "`data` must be an iterable of tuples", (PAIR, small, X)),
    ]:
        with pytest.raises(error, match=message):
            jq.compare(both, *arguments)
    with pytest.raises(ValueError, match="`loss` must be one of"):
        jq.compare(both, PAIR, small, [X], loss="l1")
    with pytest.raises(TypeError, match=r"outside `jax\.jit`"):
        jax.jit(lambda x: jq.compare(both, PAIR, small, [x]))(X)
