"""`quantized` fuses attention however it is written, and nothing that only looks like it."""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matches import assert_same, check, matched, random, reasons

import jaxquant as jq
from jaxquant._interpret.patterns import attention as module
from jaxquant._interpret.patterns import operands

pytestmark = pytest.mark.usefixtures("on_the_fastest_kernel")

# All lengths are equal, so that no shape gives a wrong axis away.
N = 8
Q, K, V, BIAS = random(*[(N, N, N)] * 4)
MASK = np.tri(N, k=-1, dtype=bool)  # Its first row is wholly masked.
LOWEST = np.finfo(np.float32).min


@pytest.fixture(autouse=True)
def _at_any_length(monkeypatch):
    monkeypatch.setattr(operands, "_FEWEST_POSITIONS", 0)


def attention(q, k, v, before=lambda x: x, softmax=jax.nn.softmax):
    return softmax(before(q @ k.mT)) @ v


def by_hand(x, axis=-1, total_axis=-1, keepdims=True):
    powers = jnp.exp(x - x.max(axis, keepdims=keepdims))
    return powers / powers.sum(total_axis, keepdims=keepdims)


def as_keras(x):
    return jnp.where(MASK, jax.nn.softmax(jnp.where(MASK, x, -1e9)), 0.0)


SCORES = {
    "plain": lambda x: x,
    "scaled by a root": lambda x: x / jnp.sqrt(N),
    "negative scale": lambda x: -0.5 * x,
    "scale for each head": lambda x: x * BIAS[:, :1, :1],
    "divisor for each query": lambda x: x / (2 + BIAS[:, :, :1] ** 2),
    "where": lambda x: jnp.where(MASK, x, -1e9),
    "where, giving NaN": lambda x: jnp.where(MASK, x, -jnp.inf),
    "where not": lambda x: jnp.where(~MASK, LOWEST, x),
    "a constant array": lambda x: jnp.where(MASK, x, jnp.full_like(x, -1e30)),
    "two masks": lambda x: jnp.where(MASK.T | MASK, jnp.where(MASK, x, -1e9), -1e9),
    "two fills": lambda x: jnp.where(BIAS > 0, jnp.where(MASK, x, -1e30), -1e9),
    "added mask": lambda x: x + jnp.where(MASK, 0, LOWEST),
    "added mask, giving NaN": lambda x: jnp.where(MASK, 0, -jnp.inf) + x,
    "subtracted mask": lambda x: x - 1e30 * ~MASK,
    "bias, then mask": lambda x: jnp.where(MASK, x + BIAS + BIAS[0, 0], -1e9),
    "mask, then padding": lambda x: jnp.where(MASK, x, LOWEST) + LOWEST * (np.arange(N) < 3),
    "temperature": lambda x: jnp.where(MASK, x + BIAS, -1e9) / 2,
    "soft cap": lambda x: jnp.where(MASK, 2 * jnp.tanh(x / 2), -1e9),
    "negative soft cap": lambda x: jnp.tanh(x * 0.3) * -3 + BIAS,
    "transposed": lambda x: x.mT + BIAS,
    "regrouped": lambda x: (x.reshape(2, 4, N, N) + BIAS[:2, None]).reshape(x.shape),
}
SOFTMAXES = {
    "by hand": by_hand,
    "with where": partial(jax.nn.softmax, where=MASK),
    "Keras's": as_keras,
    "along columns": lambda x: jax.nn.softmax(x.mT, axis=1).mT,
    "in its own jit": jax.jit(jax.nn.softmax),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", SCORES)
def test_the_steps_before_the_softmax(name):
    check(partial(attention, before=SCORES[name]), Q, K, V)


@pytest.mark.parametrize("name", SOFTMAXES)
def test_the_forms_of_the_softmax(name):
    check(partial(attention, softmax=SOFTMAXES[name]), Q, K, V)


def dropout(x):
    return jnp.where(BIAS > 0, jax.nn.softmax(x) / 0.5, 0)


def shifted_by_another(x):
    powers = jnp.exp(x - (2 * x).max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


NEAR_MISSES = {
    "dropout": (dropout, "dropout"),
    "gated": (lambda x: jax.nn.softmax(x) * BIAS, "dropout"),
    "masked afterwards": (lambda x: jnp.where(MASK, jax.nn.softmax(x), 0), "masked after"),
    "another mask afterwards": (
        lambda x: jnp.where(MASK.T, jax.nn.softmax(jnp.where(MASK, x, -1e9)), 0),
        "masked after",
    ),
    "Keras's with a bias": (lambda x: as_keras(x + LOWEST * MASK), "has a bias"),
    "over the queries": (partial(jax.nn.softmax, axis=1), "its softmax"),
    "over the heads": (partial(jax.nn.softmax, axis=0), "its softmax"),
    "over two axes": (partial(jax.nn.softmax, axis=(1, 2)), "its softmax"),
    "summed over the queries": (partial(by_hand, total_axis=1), "its softmax"),
    "without keepdims": (partial(by_hand, keepdims=False), "its softmax"),
    "transposed weights": (lambda x: jax.nn.softmax(x).mT, "its softmax"),
    "unshifted": (lambda x: jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True), "its softmax"),
    "shifted by another": (shifted_by_another, "its softmax"),
    "a mild fill": (lambda x: jax.nn.softmax(jnp.where(MASK, x, -3)), "masked score is -3"),
    "a negated fill": (lambda x: jax.nn.softmax(-jnp.where(MASK, x, -1e9)), "`neg`"),
    "a flipped fill": (lambda x: jax.nn.softmax(-1 * jnp.where(MASK, x, -1e9)), "masked score"),
    "a varying fill": (lambda x: jax.nn.softmax(jnp.where(MASK, x, BIAS)), "other than a constant"),
    "a bias on the fill": (lambda x: jax.nn.softmax(jnp.where(MASK, x, -1e4) + BIAS), "again"),
    "a capped mask": (lambda x: jax.nn.softmax(jnp.tanh(jnp.where(MASK, x, -1e9))), "`tanh`"),
    "a factor for each key": (lambda x: jax.nn.softmax(x * BIAS[0, 0]), "each key"),
    "clipped": (lambda x: jax.nn.softmax(jnp.minimum(x, 1)), "`min`"),
    "a mask from the scores": (lambda x: jax.nn.softmax(jnp.where(x > 0, x, -1e9)), "elsewhere"),
    "added to their transpose": (lambda x: jax.nn.softmax(x + x.mT), "elsewhere"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    softmax, reason = NEAR_MISSES[name]
    check(partial(attention, softmax=softmax), Q, K, V, reason=reason)


@pytest.mark.parametrize("returned", range(3))
def test_scores_and_weights_may_have_only_readers_that_are_dead(returned):
    def fn(q, k, v):
        weights = jax.nn.softmax(scores := q @ k.mT)
        return weights @ v, [v, jnp.sin(scores), jax.jit(jnp.cumsum)(weights)][returned]

    check(fn, Q, K, V, reason="used elsewhere" if returned else None)


def test_the_result_of_one_attention_may_be_the_scores_of_another():
    def fn(q, k, v):
        return jax.nn.softmax(attention(q, k, v)) @ v

    assert reasons(fn, Q, K, V) == [None, "its scores or weights are used elsewhere too"]
    assert_same(jax.jit(matched(fn))(Q, K, V), jax.jit(fn)(Q, K, V))


def test_two_layers_around_a_softmax_keep_their_products():
    k, v = (jq.quantize(x[0], "int8") for x in (K, V))
    check(attention, Q[0], k, v, reason="weights of a layer")


def test_a_softmax_with_a_derivative_of_its_own_keeps_it():
    @jax.custom_jvp
    def _softmax(x):
        return by_hand(x)

    _softmax.defjvps(lambda tangent, *_: tangent)
    fn = partial(attention, softmax=_softmax)
    got, expected = (
        jax.jit(jax.grad(lambda q, f=f: f(q, K, V).sum()))(Q) for f in (matched(fn), fn)
    )
    assert_same(got, expected)


def test_a_router_is_not_reported():
    def experts(x, router, w):
        return (jax.nn.softmax(x @ router)[..., None] * x[:, None]).sum(1) @ w

    assert reasons(experts, Q[0], K[0], V[0]) == []


def test_without_a_kernel_it_is_left_to_xla():
    with jq.use_backend("jax"):
        check(attention, Q, K, V, reason="no kernel")


def test_few_float_keys_are_left_to_xla(monkeypatch):
    monkeypatch.undo()
    check(attention, Q, K, V, reason="XLA is as fast")
    check(attention, Q, jq.quantize(K, "int8"), V)
    check(attention, Q, *random(*[(N, 17, N)] * 2))


def test_explain_names_the_line_and_the_reason():
    def fn(q, k, v):
        return attention(q, k, v) + dropout(q @ k.mT) @ v

    explanation = jq.explain(fn, Q, jq.quantize(K, "int8"), V)
    fused, missed = repr(explanation).splitlines()[-2:]
    line = attention.__code__.co_firstlineno + 1
    assert fused.startswith(f"The attention at test_matched_attention.py:{line}:")
    assert f"runs as {explanation.records[0]['kernel']}." in fused
    assert missed.endswith(
        "is not fused: its weights are changed after the softmax, as by dropout."
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask": MASK[:5], "bias": BIAS[:4, :5], "scale": 0.7},
        {"is_causal": True, "local_window_size": (2, 0)},
        {"query_seq_lengths": np.int32([5, 2]), "key_value_seq_lengths": np.int32([0, 7])},
    ],
    ids=lambda options: " ".join(options),
)
@pytest.mark.parametrize("heads", [1, 2, 4])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.sampled
def test_the_attention_of_jax_nn(options, heads, dtype):
    arrays = random((2, 5, 4, 16), *[(2, N, heads, 16)] * 2, dtype=dtype)
    tolerance = 2e-5 if dtype is jnp.float32 else 0.03
    check(partial(jax.nn.dot_product_attention, **options), *arrays, tolerance=tolerance)


def in_linen(x, mask):
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)
    layer = nn.MultiHeadDotProductAttention(2)
    return layer.apply(layer.init(jax.random.key(0), x), x, mask=jnp.float32(mask)[None])


def in_nnx(x, mask, **options):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer = nnx.MultiHeadAttention(4, N, decode=False, rngs=nnx.Rngs(0), **options)
    return layer(x, mask=mask[None], deterministic=True)


def in_equinox(x, mask):
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    return eqx.nn.MultiheadAttention(2, N, key=jax.random.key(0))(x, x, x, mask)


def in_haiku(x, mask):
    hk = pytest.importorskip("haiku", exc_type=ImportError)
    layer = hk.transform(lambda: hk.MultiHeadAttention(2, 4, w_init=jnp.ones)(x, x, x, mask[None]))
    return layer.apply(layer.init(jax.random.key(0)), None)


def in_keras(x, mask):
    os.environ.setdefault("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras", exc_type=ImportError)
    with jax.ensure_compile_time_eval():
        layer = keras.layers.MultiHeadAttention(2, 4, dropout=0.1, kernel_initializer="ones")
        layer.build((None, N, N), (None, N, N))
    x, masks = jnp.stack([x, -x]) / 8, jnp.stack([mask, mask.T])
    return layer(x, x, attention_mask=masks, use_causal_mask=True)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "layer",
    [
        in_linen,
        in_nnx,
        partial(in_nnx, dropout_rate=0.1, num_kv_heads=2),
        in_equinox,
        in_haiku,
        in_keras,
    ],
)
def test_the_layers_of_frameworks(layer):
    check(layer, Q[0], MASK, tolerance=1e-4)


def masked(q, k, v):
    return attention(q, k, v, SCORES["soft cap"])


TRANSFORMS = {
    "jit": lambda *xs: jax.jit(masked)(*xs),
    "scan": lambda *xs: jax.lax.map(lambda x: masked(*x), xs),
    "while": lambda q, k, v: jax.lax.while_loop(
        lambda x: x[0] < 2, lambda x: (x[0] + 1, masked(x[1], k, v)), (0, q)
    ),
    "cond": lambda *xs: jax.lax.cond(xs[0].sum() != 0, masked, lambda q, *_: q, *xs),
    "remat": jax.checkpoint(masked),
    "vmap": jax.vmap(masked, 1, 2),
    "vmap of queries": jax.vmap(masked, (0, None, None)),
    "vmap of keys and values": jax.vmap(masked, (None, 0, 0)),
    "vmap of masks": lambda q, k, v: jax.vmap(
        lambda mask: attention(q, k, v, lambda x: jnp.where(mask, x, -1e9))
    )(BIAS > 0),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_within_a_transform(name):
    check(TRANSFORMS[name], Q, K, V)


@pytest.mark.parametrize("softmax", [jax.nn.softmax, SOFTMAXES["with where"], as_keras])
@pytest.mark.parametrize("is_inside", [False, True])
def test_derivatives(softmax, is_inside):
    def loss(q, k, v, bias):
        def before(x):
            x = jnp.tanh(x * bias[:, :1, :1])
            return x if softmax is as_keras else x + bias

        return jnp.sin(attention(q, jnp.repeat(k[:4], 2, 0) / 2, v, before, softmax)).sum()

    grad = partial(jax.grad, argnums=range(4))
    fn = matched(grad(loss)) if is_inside else grad(matched(loss))
    assert ("jaxquant_attention" in str(jax.make_jaxpr(fn)(Q, K, V, BIAS))) != is_inside
    assert_same(jax.jit(fn)(Q, K, V, BIAS), jax.jit(grad(loss))(Q, K, V, BIAS), 1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["where", "added mask", "two fills", "mask, then padding"])
def test_derivatives_of_a_row_that_is_wholly_masked(name):
    def gradients(transform):
        fn = jax.vmap(transform(partial(attention, before=SCORES[name])), (0, None, None))
        return jax.jit(jax.grad(lambda *xs: jnp.sin(fn(*xs)).sum(), range(3)))(Q[None], K, V)

    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        assert_same(gradients(matched), gradients(jax.jit), 1e-4)


@pytest.mark.parametrize("is_explicit", [False, True])
def test_sharded_heads(is_explicit):
    kind = jax.sharding.AxisType.Explicit if is_explicit else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((2,), ("heads",), (kind,), devices=jax.devices()[:2])
    arrays = jax.device_put((Q, K, V), jax.NamedSharding(mesh, jax.P("heads")))
    with jax.set_mesh(mesh):
        check(masked, *arrays, reason="sharded explicitly" if is_explicit else None)
        check(jax.shard_map(masked, in_specs=jax.P("heads"), out_specs=jax.P("heads")), *arrays)


def test_tracing_is_linear_in_the_depth(monkeypatch):
    def moves_followed(depth):
        calls = []
        monkeypatch.setattr(module, "before_move", lambda *xs: calls.append(xs) or original(*xs))

        def model(x):
            for _ in range(depth):
                x += masked(x, x, x)
            return x

        jax.eval_shape(matched(model), Q)
        return len(calls)

    original = module.before_move
    assert 0 < moves_followed(8) < 5 * moves_followed(2)


def test_calls_that_double_at_each_level_are_not_all_inlined():
    fn = masked
    for _ in range(24):
        fn = jax.jit(lambda q, k, v, fn=fn: fn(fn(q, k, v), k, v))
    assert reasons(fn, Q, K, V) == [None]


@settings(max_examples=10)
@given(st.data())
def test_any_way_to_write_it(data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    def shuffled(letters):
        return "".join(data.draw(st.permutations(letters)))

    group = draw(1, 2)
    lengths = {"b": draw(1, 2), "h": 2 * group, "t": draw(1, 4), "s": 4, "d": 4, "e": draw(2, 4)}
    of_q, of_k, of_v, of_scores, of_output = map(shuffled, ["bhtd", "bhsd", "bhse", "bhts", "bhte"])
    shapes = [[lengths[x] for x in of_q]]
    shapes += [[2 if x == "h" else lengths[x] for x in letters] for letters in (of_k, of_v)]
    shapes += [[draw(1, lengths[x]) for x in of_scores] for _ in range(2)]
    q, k, v, bias, mask = random(*shapes)
    repeats = [draw(jnp.repeat, tile) for _ in range(2)]
    steps = [
        draw(lambda x: x, lambda x: x * 0.3),
        draw(lambda x: x, lambda x: 2 * jnp.tanh(x)),
        draw(lambda x: x, lambda x: x + bias, lambda x: bias + x),
        draw(
            lambda x: x, lambda x: jnp.where(mask > 0, x, -1e30), lambda x: x + -1e30 * (mask > 0)
        ),
        draw(lambda x: x, lambda x: x / 2),
    ]
    key_scale, axis = draw(None, 0.5), of_scores.index("s")
    softmax = draw(partial(jax.nn.softmax, axis=axis), partial(by_hand, axis=axis, total_axis=axis))
    if scheme := draw(None, "int8"):
        k, v = (jq.quantize(x, jq.Scheme(scheme, axis=0)) for x in (k, v))

    def fn(q, k, v):
        k, v = repeats[0](k, group, of_k.index("h")), repeats[1](v, group, of_v.index("h"))
        scores = jnp.einsum(f"{of_q},{of_k}->{of_scores}", q, key_scale * k if key_scale else k)
        for step in steps:
            scores = step(scores)
        return jnp.einsum(f"{of_scores},{of_v}->{of_output}", softmax(scores), v)

    check(fn, q, k, v)


def tile(x, count, axis):
    return jnp.tile(x, [count if own == axis else 1 for own in range(x.ndim)])
