"""A small transformer over bytes in plain JAX, and its training loop. It knows no quantization."""

from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

VOCABULARY = 128
# Python's language reference, which comes with it. A repeated paragraph could not be held out.
PARAGRAPHS = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
TEXT = np.frombuffer("\n\n".join(PARAGRAPHS).encode("ascii", "replace"), np.uint8)


class Config(NamedTuple):
    width: int = 128
    depth: int = 2
    heads: int = 4
    length: int = 64
    batch: int = 16


def initial(config: Config, key: jax.Array) -> Any:
    """Its matrices are (in, out)."""
    width, keys = config.width, iter(jax.random.split(key, 3 + 4 * config.depth))

    def normal(*shape: int, size: float = 1.0) -> jax.Array:
        return jax.random.normal(next(keys), shape) * size * shape[-2] ** -0.5

    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = [
        {name: normal(i * width, o * width) for name, (i, o) in shapes.items()}
        for _ in range(config.depth)
    ]
    return {
        "embedding": normal(VOCABULARY, width, size=VOCABULARY**0.5),
        "positions": normal(config.length, width, size=config.length**0.5),
        "layers": layers,
        "head": normal(width, VOCABULARY, size=0.5),
    }


def normed(x: jax.Array) -> jax.Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def loss(config: Config, params: Any, tokens: jax.Array) -> jax.Array:
    """The mean cross entropy of each next byte of (batch, length + 1), in nats."""
    x = params["embedding"][tokens[:, :-1]] + params["positions"][None]
    # XLA's gradients are far faster with one axis of tokens than with two.
    x, by_head = x.reshape(-1, config.width), (*x.shape[:2], config.heads, -1)
    for layer in params["layers"]:
        q, k, v = (part.reshape(by_head) for part in jnp.split(normed(x) @ layer["qkv"], 3, -1))
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(normed(x) @ layer["up"]) @ layer["down"]
    logits = normed(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:].ravel()).mean()


def batches(config: Config, count: int, seed: int, *, held_out: bool = False) -> np.ndarray:
    """(count, batch, length + 1) bytes. Every tenth page of 2,048 is held out."""
    pages = TEXT[: len(TEXT) // 2048 * 2048].reshape(-1, 2048)
    text = pages[(np.arange(len(pages)) % 10 == 0) == held_out].ravel()
    rng = np.random.default_rng(seed)
    starts = rng.integers(len(text) - config.length, size=(count, config.batch, 1))
    return np.int32(text[starts + np.arange(config.length + 1)])


def adamw(steps: int) -> optax.GradientTransformation:
    rate = optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 10, steps)
    return optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.99, weight_decay=0.1))


def trainer(
    loss_at: Callable[[jax.Array], Callable[..., jax.Array]], optimizer: Any
) -> Callable[..., tuple[Any, jax.Array]]:
    """`train(params, batches, key)`, which gives new parameters and each step's loss.

    `loss_at(key)` is one step's loss, as a function of the parameters and a batch.
    """

    def step(carry: Any, inputs: Any) -> tuple[Any, jax.Array]:
        (params, state), (tokens, key) = carry, inputs
        value, gradients = jax.value_and_grad(loss_at(key))(params, tokens)
        updates, state = optimizer.update(gradients, state, params)
        return (optax.apply_updates(params, updates), state), value

    @jax.jit
    def train(params: Any, data: jax.Array, key: jax.Array) -> tuple[Any, jax.Array]:
        start, keys = (params, optimizer.init(params)), jax.random.split(key, len(data))
        (params, _), losses = lax.scan(step, start, (data, keys))
        return params, losses

    return train
