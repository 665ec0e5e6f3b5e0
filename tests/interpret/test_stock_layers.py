"""The stock layers of Flax, Equinox and Haiku run unchanged, with no weight dequantized."""

import jax
import jax.numpy as jnp
import pytest
from models import assert_close

import jaxquant as jq

TOKENS = jnp.arange(8).reshape(2, 4)


def flax(name):
    # Flax uses private parts of JAX, and so may not import beside the newest one.
    return pytest.importorskip(f"flax.{name}", exc_type=ImportError)


def in_linen(dtype):
    nn = flax("linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x += nn.MultiHeadDotProductAttention(2, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x))
            return x + nn.Dense(64, dtype=dtype)(x), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(10, 64, dtype=dtype)
            stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x = nn.scan(nn.remat(Block), length=2, **stacked)()(embed(tokens), None)[0]
            x = nn.Conv(64, (3,), dtype=dtype)(x)
            x = nn.Conv(64, (3,), feature_group_count=64, dtype=dtype)(x)
            x = nn.ConvTranspose(64, (3,), (2,), dtype=dtype)(x)
            return embed.attend(nn.Einsum((64, 2, 64), "btd,dhk->bthk", dtype=dtype)(x))

    return Model().apply, jax.jit(Model().init)(jax.random.key(0), TOKENS), 10


def in_nnx(dtype):
    nnx = flax("nnx")

    class Model(nnx.Module):
        def __init__(self):
            options = {"dtype": dtype, "rngs": nnx.Rngs(0)}
            self.embed = nnx.Embed(10, 64, **options)
            self.attention = nnx.MultiHeadAttention(2, 64, decode=False, **options)
            self.conv = nnx.Conv(64, 64, (3,), **options)
            self.norm = nnx.BatchNorm(64, use_running_average=True, **options)
            self.linear = self.again = nnx.Linear(64, 64, **options)
            self.einsum = nnx.Einsum("btd,dhk->bthk", (64, 2, 64), (2, 64), **options)

        def __call__(self, tokens):
            x = self.norm(self.conv(self.attention(self.embed(tokens))))
            return self.embed.attend(self.einsum(self.again(self.linear(x))))

    return Model.__call__, nnx.jit(Model)(), 8


def in_equinox(dtype):
    eqx = pytest.importorskip("equinox")

    def model(layers, tokens):
        embed, attention, conv, linear = layers
        x = jax.vmap(embed)(tokens)
        image = conv(attention(x, x, x).T.reshape(64, 2, 2))
        return linear(image.mean((1, 2)))

    options = {"dtype": dtype, "key": jax.random.key(0)}
    layers = [
        eqx.nn.Embedding(100, 64, **options),
        eqx.nn.MultiheadAttention(2, 64, **options),
        eqx.nn.Conv2d(64, 64, 3, padding=1, use_bias=False, **options),
        eqx.nn.MLP(64, 8, 64, 1, **options),
    ]
    return eqx.filter_vmap(model, in_axes=(None, 0)), layers, 8


def in_haiku(dtype):
    hk = pytest.importorskip("haiku")

    def model(tokens):
        images = hk.Embed(100, 32)(tokens).reshape(2, 2, 2, 32)
        return hk.nets.MobileNetV1((1, 2), (64, 64), 8, use_bn=False)(images, is_training=False)

    net = hk.without_apply_rng(hk.transform(model))
    params = jax.jit(net.init)(jax.random.key(0), TOKENS)
    return net.apply, jax.tree.map(lambda leaf: leaf.astype(dtype), params), 7


# Tied embeddings and depthwise filters get int8.
@pytest.mark.filterwarnings("ignore:Some arrays do not get what `weights` asks for")
@pytest.mark.sampled
@pytest.mark.parametrize(("dtype", "weights"), [(jnp.float32, "int4"), (jnp.bfloat16, "int8")])
@pytest.mark.parametrize("make", [in_linen, in_nnx, in_equinox, in_haiku])
def test_stock_layers(make, dtype, weights):
    jit = pytest.importorskip("equinox").filter_jit if make is in_equinox else jax.jit
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        fn, params, count = make(dtype)
        small = jq.quantize_model(fn, params, TOKENS, weights=weights)
        assert len({record["path"] for record in jq.explain(fn, small, TOKENS).records}) == count
        actual = jit(jq.quantized(fn, strict=True))(small, TOKENS)
        expected = jit(fn)(jq.dequantize_tree(small), TOKENS)
    assert_close(actual, expected, 1e-5 if dtype == jnp.float32 else 0.03)


def test_an_nnx_module_keeps_its_state():
    nnx = flax("nnx")

    def call(module, x):
        return module(x)

    xs = jax.random.normal(jax.random.key(0), (3, 1, 1, 32))
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        attention = nnx.MultiHeadAttention(2, 32, decode=True, rngs=nnx.Rngs(0))
        attention.init_cache((1, 3, 32))
        small = nnx.clone(jq.quantize_model(call, attention, xs[0]))
        twin, step = nnx.clone(jq.dequantize_tree(small)), nnx.jit(jq.quantized(call, strict=True))
        assert_close([step(small, x) for x in xs], [nnx.jit(call)(twin, x) for x in xs])
    assert (small.cache_index[...], attention.cache_index[...]) == (3, 0)
