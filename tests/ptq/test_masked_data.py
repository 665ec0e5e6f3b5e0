"""Padding does not count, whatever it holds."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from models import assert_close, floats

import jaxquant as jq

PARAMS = {"layers": floats(2, 16, 16) / 4, "filter": floats(1, 16, 16) / 4, "head": floats(16, 16)}
X, MASK = floats(2, 24, 16), np.arange(24) < np.array([[24], [10]])
INT4 = jq.Scheme("int4", block_size=16)


def model(params, x):
    x = lax.scan(lambda x, w: (x + x @ w, None), x, params["layers"])[0]
    x = lax.conv_general_dilated(
        x, params["filter"], (1,), "SAME", None, None, ("NWC", "WIO", "NWC")
    )
    return x.reshape(-1, 16) @ params["head"]


def padded(fill, mask=MASK):
    return jq.Masked((np.where(MASK[..., None], X, np.float32(fill)),), mask)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        {"method": "mse"},
        {"method": "gptq"},
        {"activations": jq.Scheme("int8")},
        {"weights": [INT4, "int8"], "bits": 8.5},
    ],
    ids=["mse", "gptq", "ranges", "bits"],
)
def test_padding_changes_no_result(options):
    def quantize(fill):
        data = [padded(fill)] * 2
        return jq.quantize_model(model, PARAMS, X, data=data, **{"weights": INT4} | options)

    assert_close(quantize(1e4 * np.eye(16)[3]), quantize(0), 0)


@pytest.mark.parametrize("loss", ["kl", "mse"])
def test_a_comparison_is_that_of_the_real_tokens(loss):
    small = jax.jit(lambda params: jq.quantize_model(model, params, X, weights=INT4))(PARAMS)
    masked, real = (
        jq.compare(model, PARAMS, small, [batch], loss=loss)
        for batch in (padded(99), X[MASK][None])
    )
    assert masked.loss == pytest.approx(real.loss, 1e-4)
    assert masked.agreement == pytest.approx(real.agreement)
    for ours, expected in zip(masked.records, real.records, strict=True):
        for name in "loss", "input_peak":
            assert ours[name] == pytest.approx(expected[name], 1e-3)


def test_a_mask_that_cannot_serve_is_not_ignored():
    w, x = PARAMS["head"], X[0]
    with pytest.warns(UserWarning, match="padding counts in them"):
        jq.compare(lambda w, x: x @ w, w, 2 * w, [jq.Masked(x, MASK[0, :5])])
    with pytest.raises(ValueError, match="nothing but padding"):
        jq.compare(lambda w, x: x @ w, w, 2 * w, [jq.Masked(x, ~MASK[0])])
    with pytest.raises(TypeError, match="booleans or integers"):
        jq.Masked(x, jnp.ones(24))


def by_expert(w, x):
    """Each token goes to two of three experts, through two layers."""
    tokens = x.reshape(-1, 16)
    chosen = lax.top_k(tokens[:, :3], 2)[1].ravel()
    order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=3)
    rows = jnp.take(jnp.repeat(tokens, 2, 0), order, 0)
    rows = lax.ragged_dot(jax.nn.relu(lax.ragged_dot(rows, w["a"], sizes)), w["b"], sizes)
    return jnp.zeros_like(tokens).at[order // 2].add(rows).reshape(x.shape)


def to_one_expert(w, x):
    """The sorted rows have the mask's size."""
    tokens = x.reshape(-1, 16)
    chosen = tokens[:, :3].argmax(1)
    sizes = jnp.bincount(chosen, length=3)
    rows = lax.ragged_dot(tokens[jnp.argsort(chosen)], w["a"], sizes)
    return lax.ragged_dot(jnp.tanh(rows), w["b"], sizes)


def dispatched(w, x):
    """Each token gets a slot of its own in one expert, by a product with ones and zeros."""
    tokens = x.reshape(-1, 16)
    slots = jax.nn.one_hot(tokens[:, :3].argmax(1), 3)[..., None] * jnp.eye(16)[:, None]
    return jnp.tanh(jnp.einsum("tes,td->esd", slots, tokens) @ w["a"]) @ w["b"]


def plain(w, x):
    return jnp.tanh(x @ w["a"][0]) @ w["b"][0]


def sharded(fn, spec):
    def run(w, x):
        mesh = jax.sharding.Mesh(jax.devices()[:2], "d")
        return jax.shard_map(fn, mesh=mesh, in_specs=(jax.P(), spec), out_specs=spec)(w, x)

    return run


def with_prefix(w, x):
    """Causal attention, so that real tokens do not see the padding."""
    x = jnp.concatenate([jnp.ones((len(x), 1, 16)), x], 1)[:, :, None] @ w["a"][0]
    return jax.nn.dot_product_attention(x, x, x, is_causal=True)[:, :, 0] @ w["b"][0]


def channels_first(w, x):
    x = lax.conv_general_dilated(x.mT, w["a"][:1].T, (2,), "VALID")
    return lax.conv_general_dilated(x, w["b"][:1].T, (1,), "VALID")


LAYOUTS = {
    "experts": by_expert,
    "dispatched": dispatched,
    "one expert": to_one_expert,
    "shards of the batch": sharded(plain, jax.P("d")),
    "experts on shards of the text": sharded(by_expert, jax.P(None, "d")),
    "time first": lambda w, x: plain(w, x.swapaxes(0, 1)),
    "time first on shards": lambda w, x: sharded(plain, jax.P("d"))(w, x.swapaxes(0, 1)),
    "prefix": with_prefix,
    "channels first": channels_first,
    "pooled": lambda w, x: plain(w, jnp.where(SQUARE[..., None], x, 0).mean(1)),
}
# As long as the batch is large, so that no shape shows a transpose.
SQUARE = np.arange(4) < np.array([[4], [1], [3], [2]])
EXPERTS = {name: floats(3, 16, 16, seed=i) / 4 for i, name in enumerate("ab")}


def batch_with(fill):
    return jq.Masked(np.where(SQUARE[..., None], floats(4, 4, 16), np.float32(fill)), SQUARE)


@pytest.mark.sampled
@pytest.mark.filterwarnings("ignore:.*saw no data")
@pytest.mark.parametrize("use", ["moments", "static ranges", "running ranges"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_padding_is_followed_into_other_layouts(layout, use):
    fn, x, static = LAYOUTS[layout], floats(4, 4, 16), jq.Scheme("int8", symmetric=False)

    def seen(batch):
        if use == "moments":
            report = jq.compare(fn, EXPERTS, jax.tree.map(lambda w: 2 * w, EXPERTS), [batch])
            return report.channels("a[0]")["input_rms"], report.channels("b[0]")["input_rms"]
        if use == "static ranges":
            return jq.quantize_model(fn, EXPERTS, x, activations=static, data=[batch])
        tree = jq.add_quantizers(fn, EXPERTS, batch, activations=static, ranges="running")
        return jq.merge_quantizers(jq.update_ranges(fn, tree, batch, decay=0.5))

    assert_close(seen(batch_with(1e3 * np.eye(16)[0])), seen(batch_with(-1)), 1e-6)


@pytest.mark.parametrize("layout", ["experts on shards of the text", "time first"])
def test_every_real_row_counts(layout):
    counts = []

    def counting(weight, statistics, scheme):
        counts.append(int(statistics.count))
        return jq.quantize(weight, scheme)

    batch, weights = batch_with(1), {"a": "int8"}
    with warnings.catch_warnings(action="ignore"):  # Of too few rows.
        fn = LAYOUTS[layout]
        jq.quantize_model(
            fn, EXPERTS, batch.arguments, weights=weights, method=counting, data=[batch]
        )
    assert sum(counts) == SQUARE.sum() * (1 + ("experts" in layout))


def test_a_matrix_that_the_mask_does_not_reach_is_named():
    def recurrent(w, x):
        start, steps = jnp.zeros((2, 16)), (x @ w["a"][0]).swapaxes(0, 1)
        return lax.scan(lambda h, x: (jnp.tanh(h @ w["b"][0] + x), None), start, steps)[0]

    with pytest.warns(UserWarning, match="inputs of 'b' neither"):
        jq.quantize_model(recurrent, EXPERTS, X, activations=jq.Scheme("int8"), data=[padded(1)])


def test_compare_takes_the_keyword_inputs_of_quantize_model():
    def fn(w, x, attention_mask=None):
        return jnp.where(attention_mask[..., None], x, x + 1) @ w

    w, batch = PARAMS["head"], (X, {"attention_mask": MASK})
    expected = np.square(X[MASK] @ w).mean()
    assert jq.compare(fn, w, 2 * w, [batch]).loss == pytest.approx(expected, 1e-4)
    with pytest.raises(TypeError, match=r"as keywords.*other"):
        jq.compare(lambda w, x: x @ w, w, 2 * w, [(X, {"other": MASK})])


OUTPUTS = {
    "time first": (lambda w, x: x.swapaxes(0, 1) @ w, X[MASK]),
    "rematerialized": (lambda w, x: jax.checkpoint(jnp.matmul)(x.swapaxes(0, 1), w), X[MASK]),
    "pooled to the mask's shape": (lambda w, x: x[:, 0] @ w, X[:, 0]),
    "on shards": (
        lambda w, x: sharded(lambda w, x: x.swapaxes(0, 1) @ w, jax.P(None, "d"))(w, x),
        X[MASK],
    ),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_padding_is_followed_to_the_outputs(name):
    (fn, rows), w = OUTPUTS[name], floats(16, 24)
    loss = jq.compare(fn, w, 2 * w, [padded(99)]).loss
    assert loss == pytest.approx(np.square(rows @ w).mean(), 1e-4)


def test_a_float_table_with_the_masks_size_has_no_padding():
    def fn(params, tokens):
        return params["table"].astype(jnp.float32)[tokens] @ params["w"]

    params = {"table": floats(MASK.size, 16), "w": PARAMS["head"]}
    tokens = np.arange(MASK.size)[::-1].reshape(MASK.shape)
    other = params | {"w": 2 * params["w"]}
    comparison, rows = (
        jq.compare(fn, params, other, [jq.Masked(tokens, MASK)]),
        params["table"][tokens[MASK]],
    )
    assert comparison.loss == pytest.approx(np.square(rows @ params["w"]).mean(), 1e-4)
    assert_close(
        np.float32(comparison.channels("w")["input_rms"]), np.sqrt(np.square(rows).mean(0))
    )


def test_a_checkpoint_is_calibrated_without_padding(tmp_path):
    jq.save(tmp_path / "floats", PARAMS)
    options = {"weights": [INT4, "int8"], "bits": 8.5, "data": [padded(99)]}
    lazy = jq.quantize_model(model, jq.load_checkpoint(tmp_path / "floats"), X, **options)
    assert_close(lazy, jq.quantize_model(model, PARAMS, X, **options), 0)
