"""`quantize_cache`, and what a decoder does to its cache."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from matches import assert_same, random

import jaxquant as jq

B, S, H, D = 4, 24, 2, 32
SHAPE = B, S, H, D


def attend(x, keys, values, seen):
    query = jnp.repeat(x, 2, 2)
    return jax.nn.dot_product_attention(query, keys, values, mask=seen[None, None, None])


def in_order(old, new, start):
    return lax.dynamic_update_slice_in_dim(old, new, start, 1)


def step(x, cache, start, write=in_order, attend=attend):
    cache = [write(old, new, start) for old, new in zip(cache, (x, -x), strict=True)]
    return attend(x, *cache, jnp.arange(S) < start + x.shape[1]), cache


def in_ring(old, new, start):
    return old.at[:, (start + jnp.arange(new.shape[1])) % S].set(new)


def with_beams(reorder):
    return lambda x, cache, start: step(x, [reorder(c, start) for c in cache], start)


def pairs(start):
    return (jnp.array([[1, 1], [0, 1]]) + start) % 2


def in_pairs(gather):
    return with_beams(lambda c, i: gather(c.reshape(2, 2, S, H, D), pairs(i)).reshape(SHAPE))


def transposed(x, cache, start):
    y, cache = step(x, [cache[0].transpose(0, 3, 1, 2), cache[1].transpose(0, 2, 1, 3)], start)
    return y, [cache[0].transpose(0, 2, 3, 1), cache[1].transpose(0, 2, 1, 3)]


def flat(x, cache, start):
    new = x.reshape(B, -1, H * D)
    cache = [lax.dynamic_update_slice_in_dim(c, new, start, 1) for c in cache]
    return attend(x, *(c.reshape(SHAPE) for c in cache), jnp.arange(S) <= start), cache


def stacked(x, cache, start):
    def layer(i, state):
        x, cache = state
        cache = lax.dynamic_update_slice(cache, jnp.stack([x, -x])[None], (i, 0, 0, start, 0, 0))
        return attend(x, cache[i, 0], cache[i, 1], jnp.arange(S) <= start)[:, :, ::2], cache

    return lax.fori_loop(0, 3, layer, (x, cache))


def scanned(x, cache, start):
    def layer(x, cache):
        y, cache = step(x, cache, start)
        return y[:, :, ::2], cache

    return lax.scan(layer, x, cache)


def own_attention(x, keys, values, seen):
    return jq.dot_product_attention(x, keys, values, mask=seen[None, None, None])


def with_weights(x, keys, values, seen):
    keys, values = (jnp.tile(c, (1, 1, 2, 1)) for c in (keys, values))
    weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", jnp.tile(x, (1, 1, 2, 1)), keys) / 8)
    return jnp.einsum("bhts,bshd->bthd", weights, values), weights


STEPS = {
    "plain": (step, [SHAPE] * 2),
    "ring": (partial(step, write=in_ring), [SHAPE] * 2),
    "beams": (with_beams(lambda c, i: c[pairs(i).ravel()]), [SHAPE] * 2),
    "beams by take": (with_beams(lambda c, i: c.take(pairs(i).ravel(), 0)), [SHAPE] * 2),
    "beams of each text": (in_pairs(lambda c, i: c[jnp.arange(2)[:, None], i]), [SHAPE] * 2),
    "beams by vmap": (in_pairs(jax.vmap(lambda c, i: c[i])), [SHAPE] * 2),
    "beams along an axis": (
        in_pairs(lambda c, i: jnp.take_along_axis(c, i[..., None, None, None], 1)),
        [SHAPE] * 2,
    ),
    "transposed": (transposed, [(B, H, D, S), (B, H, S, D)]),
    "flat": (flat, [(B, S, H * D)] * 2),
    "stacked": (stacked, (3, 2, *SHAPE)),
    "scanned": (scanned, [(3, *SHAPE)] * 2),
    "dot_product_attention": (partial(step, attend=own_attention), [SHAPE] * 2),
    "unfused": (partial(step, attend=with_weights), [SHAPE] * 2),
}
UNROTATED = {"flat": "cuts their depth", "stacked": "holds values too"}
# The largest error in values of about 1.
ERRORS = {"int8": 0.05, "float8_e4m3fn": 0.3, "uint4": 0.7}


def filled(shapes):
    return random(*shapes, seed=1) if isinstance(shapes, list) else random(shapes, seed=1)[0]


def form(tree):
    return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


@pytest.mark.parametrize("scheme", ERRORS)
@pytest.mark.parametrize("name", STEPS)
def test_a_cache_stays_packed(either_backend, name, scheme):
    fn, shapes = STEPS[name]
    # These tokens wrap around the end of a ring.
    (x,), start = random((B, 3, H, D)), S - 2 if name == "ring" else 5
    rotate = False if name in UNROTATED else None
    cache = jq.quantize_cache(fn, x, filled(shapes), start, scheme=scheme, rotate=rotate)
    y, new = jax.jit(jq.quantized(fn))(x, cache, start)
    assert form(new) == form(cache)
    expected, floats = jax.jit(fn)(x, jq.dequantize_tree(cache), start)
    close = partial(np.testing.assert_allclose, rtol=0, atol=ERRORS[scheme])
    jax.tree.map(close, (y, jq.dequantize_tree(new)), (expected, floats))


@pytest.mark.parametrize("name", ["plain", "transposed", "scanned", "dot_product_attention"])
@pytest.mark.sampled
def test_rotated_keys_give_the_attention_of_their_values(on_the_fastest_kernel, name):
    fn, shapes = STEPS[name]
    (x,) = random((B, 1, H, D))
    cache = jq.quantize_cache(fn, x, filled(shapes), 5, scheme="int16", values="int16", rotate=True)
    assert ["rotated" in repr(q) for q in cache] == [True, False]
    assert {r["kernel"][:9] for r in jq.explain(fn, x, cache, 5).records if r["kernel"]} == {
        "attention"
    }
    got = jq.dequantize_tree(jax.jit(jq.quantized(fn, strict=True))(x, cache, 5))
    assert_same(got, jax.jit(fn)(x, filled(shapes), 5), 1e-3)


@pytest.mark.sampled
@pytest.mark.parametrize("scheme", ["int8", "uint4"])
@pytest.mark.parametrize("name", ["plain", "ring", "stacked"])
@pytest.mark.parametrize("tokens", [1, 5])
def test_it_is_written_in_place_and_read_where_it_lies(on_the_fastest_kernel, name, scheme, tokens):
    fn, shapes = STEPS[name]
    (x,) = random((B, tokens, H, D))
    rotate = False if name in UNROTATED else None
    cache = jq.quantize_cache(fn, x, filled(shapes), 0, scheme=scheme, rotate=rotate)
    compiled = jax.jit(jq.quantized(fn, strict=True), donate_argnums=1).lower(x, cache, 0).compile()
    text = compiled.as_text()
    codes = jax.tree.leaves(cache)[0].size
    made = re.findall(r"= [su]8\[([\d,]+)\]\S* (?:copy|dynamic-slice|gather|transpose)\(", text)
    assert "jaxquant_attention" in text
    assert all(np.prod(list(map(int, shape.split(",")))) < codes / 6 for shape in made)


@pytest.mark.parametrize("name", UNROTATED)
def test_a_rotation_that_cannot_be_had_is_not_dropped_in_silence(name):
    (fn, shapes), (x,) = STEPS[name], random((B, 1, H, D))
    with pytest.warns(UserWarning, match=UNROTATED[name]):
        jq.quantize_cache(fn, x, filled(shapes), 5, scheme="uint4")
    with pytest.raises(ValueError, match=UNROTATED[name]):
        jq.quantize_cache(fn, x, filled(shapes), 5, rotate=True)


def test_one_array_for_keys_and_values_has_one_scheme():
    (fn, shapes), (x,) = STEPS["stacked"], random((B, 1, H, D))
    with pytest.raises(ValueError, match="holds both"):
        jq.quantize_cache(fn, x, filled(shapes), 5, values="uint4")


def test_rotation_spreads_the_outliers_of_keys():
    (x,), cache = random((B, 1, H, D)), filled([SHAPE] * 2)
    cache[0][..., 3] *= 30

    def error(rotate):
        keys, _ = jq.quantize_cache(step, x, cache, 0, scheme="int4", rotate=rotate)
        return np.square(jq.dequantize(keys) - cache[0]).mean()

    assert error(None) == error(True) < 0.6 * error(False)


def test_only_keys_and_values_are_quantized_each_by_its_scheme():
    def fn(state, x, keys):
        y, (keys, values) = step(x, [keys, state["values"]], state["position"])
        return y @ state["w"], keys, state | {"values": values, "sum": state["sum"] + x}

    x, w = random((B, 1, H, D), (D, D))
    zeros = jnp.zeros(SHAPE, jnp.float32)
    state = {"values": zeros, "position": jnp.int32(0), "sum": x, "w": w}
    new, keys = jq.quantize_cache(fn, state, x, zeros, argnums=(0, 2), values="mxfp4")
    assert [name for name in state if new[name] is not state[name]] == ["values"]
    assert (keys.data.dtype, keys.scale.shape) == (jnp.int8, (B, S, H, 1))
    assert new["values"].nbytes == zeros.size * 4.25 / 8


def test_the_cache_of_an_nnx_layer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer = nnx.MultiHeadAttention(2, 16, decode=True, rngs=nnx.Rngs(0))
    layer.init_cache((1, 4, 16))
    xs = random(*[(1, 1, 16)] * 2)
    small = jq.quantize_cache(type(layer).__call__, nnx.clone(layer), xs[0], argnums=0)
    for x in xs:
        assert_same(jq.quantized(type(layer).__call__, strict=True)(small, x), layer(x), 0.05)
    assert isinstance(small.cached_key.get_value(), jq.QArray)


def by_where(old, new, start):
    return jnp.where((jnp.arange(S) == start)[None, :, None, None], new, old)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"argnums": 3}, "is given 3 arguments"),
        ({"argnums": 0}, "names no float array"),
        ({"write": by_where}, "As for '0', `select_n` needs its values"),
        ({"tokens": S}, "cannot be told from its depth"),
        ({"scheme": jq.Scheme("int8", axis=1)}, "must name no axes"),
        ({"values": "nvfp4"}, "would not stay packed.*second scale"),
    ],
)
def test_what_is_refused(options, message):
    options = dict(options)
    fn = partial(step, write=options.pop("write")) if "write" in options else step
    (x,) = random((B, options.pop("tokens", 1), H, D))
    with pytest.raises(ValueError, match=message):
        jq.quantize_cache(fn, x, filled([SHAPE] * 2), 0, **options)
