"""A Llama-style language model in plain JAX, with every matrix of the shape (out, in).

To have XLA update the cache in place, donate it to `jax.jit`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Weights = dict[str, Any]
# A layer's keys, (kv_heads, head_width, positions), and values, (kv_heads, positions, head_width).
# So each is the right side of its product as it lies, which XLA multiplies fastest.
LayerCache = tuple[jax.Array, jax.Array]

# A prompt attends this many tokens at a time, so as to skip most of what they cannot see.
QUERY_BLOCK = 128


class Config(NamedTuple):
    vocabulary: int
    depth: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    rope_base: float
    norm_epsilon: float

    @property
    def head_width(self) -> int:
        return self.width // self.heads


SMOLLM2_135M = Config(
    vocabulary=49152,
    depth=30,
    width=576,
    mlp_width=1536,
    heads=9,
    kv_heads=3,
    rope_base=1e5,
    norm_epsilon=1e-5,
)
SMOLLM2_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"

# Our names, and those in a transformers checkpoint.
LAYER_NAMES = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention_out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


def from_checkpoint(config: Config, tensors: Mapping[str, Any]) -> Weights:
    """Float32 weights from tensors that have the names and the row order of transformers."""

    def read(name: str) -> jax.Array:
        return tensors[f"model.{name}.weight"].astype(jnp.float32)

    layers = [
        {ours: read(f"layers.{index}.{theirs}") for ours, theirs in LAYER_NAMES.items()}
        for index in range(config.depth)
    ]
    return {"embedding": read("embed_tokens"), "layers": layers, "final_norm": read("norm")}


def as_checkpoint(weights: Weights) -> dict[str, Any]:
    """The other way. With no "lm_head", the embedding serves as the output layer."""
    named = {"embed_tokens": weights["embedding"], "norm": weights["final_norm"]}
    for index, layer in enumerate(weights["layers"]):
        named |= {f"layers.{index}.{LAYER_NAMES[name]}": w for name, w in layer.items()}
    return {f"model.{name}.weight": w for name, w in named.items()}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Transposed:
    """A float matrix that is stored (in, out), which XLA may multiply faster."""

    T: jax.Array

    def __getitem__(self, rows: jax.Array) -> jax.Array:
        return self.T[:, rows].T


def transposed(weights: Weights) -> Weights:
    return jax.tree.map(lambda w: Transposed(w.T) if w.ndim == 2 else w, weights)


def empty_cache(config: Config, length: int) -> list[LayerCache]:
    # Separate arrays for each layer, which XLA updates in place. It would copy slices of a stack.
    heads, width = config.kv_heads, config.head_width
    return [
        (jnp.zeros((heads, width, length)), jnp.zeros((heads, length, width)))
        for _ in range(config.depth)
    ]


def rms_norm(config: Config, x: jax.Array, gain: jax.Array) -> jax.Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.norm_epsilon) * gain


def rotations(config: Config, length: int) -> np.ndarray:
    """The cosines and sines of each position. Were JAX to compute them, each layer would."""
    half = config.head_width // 2
    angles = np.arange(length)[:, None, None] * config.rope_base ** (-np.arange(half) / half)
    return np.float32([np.cos(angles), np.sin(angles)])


def rotate(x: jax.Array, rotation: jax.Array) -> jax.Array:
    """The rotary position embedding of (tokens, heads, head_width)."""
    (cos, sin), (first, second) = rotation, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def attend(config: Config, queries: jax.Array, cache: LayerCache, start: Any) -> jax.Array:
    """Each of (tokens, heads, head_width) sees the cache up to its own position."""
    (tokens, _, width), (keys, values) = queries.shape, cache
    if isinstance(start, int):
        keys, values = keys[..., : start + tokens], values[:, : start + tokens]
    # Each key head serves a group of query heads, which become more rows of its product.
    group = config.heads // config.kv_heads
    grouped = queries.reshape(tokens, config.kv_heads, -1).swapaxes(0, 1)
    scores = (grouped.reshape(config.kv_heads, -1, width) * width**-0.5) @ keys
    positions = start + jnp.arange(tokens).repeat(group)
    scores = jnp.where(jnp.arange(keys.shape[-1]) <= positions[:, None], scores, -jnp.inf)
    # A softmax that divides last, where there is less to divide.
    shares = jnp.exp(scores - scores.max(-1, keepdims=True))
    mixed = shares @ values / shares.sum(-1, keepdims=True)
    return mixed.reshape(grouped.shape).swapaxes(0, 1).reshape(tokens, config.width)


def attention(
    config: Config, layer: Weights, x: jax.Array, cache: LayerCache, start: Any, rotation: jax.Array
) -> tuple[jax.Array, LayerCache]:
    queries, keys, values = (
        (x @ layer[name].T).reshape(len(x), -1, config.head_width)
        for name in ("query", "key", "value")
    )
    queries, keys = rotate(queries, rotation), rotate(keys, rotation)
    cache = (
        lax.dynamic_update_slice_in_dim(cache[0], keys.transpose(1, 2, 0), start, axis=2),
        lax.dynamic_update_slice_in_dim(cache[1], values.swapaxes(0, 1), start, axis=1),
    )
    blocks = [
        attend(config, queries[first : first + QUERY_BLOCK], cache, start + first)
        for first in range(0, len(x), QUERY_BLOCK)
    ]
    return jnp.concatenate(blocks), cache


def mlp(layer: Weights, x: jax.Array) -> jax.Array:
    return (jax.nn.silu(x @ layer["gate"].T) * (x @ layer["up"].T)) @ layer["down"].T


def forward(
    config: Config,
    weights: Weights,
    cache: list[LayerCache],
    tokens: jax.Array,
    start: Any,
    wanted: slice = np.s_[:],
) -> tuple[jax.Array, list[LayerCache]]:
    """The logits that follow the `wanted` ones of `tokens`, whose first is at position `start`."""
    table = rotations(config, length=cache[0][0].shape[-1])
    rotation = lax.dynamic_slice_in_dim(table, start, len(tokens), axis=1)
    x = weights["embedding"][tokens]
    updated = []
    for layer, layer_cache in zip(weights["layers"], cache, strict=True):
        normed = rms_norm(config, x, layer["attention_norm"])
        mixed, layer_cache = attention(config, layer, normed, layer_cache, start, rotation)
        updated.append(layer_cache)
        if len(updated) == config.depth:
            # The cache is complete, and nothing else reads the other tokens.
            x, mixed = x[wanted], mixed[wanted]
        x += mixed @ layer["attention_out"].T
        x += mlp(layer, rms_norm(config, x, layer["mlp_norm"]))
    normed = rms_norm(config, x, weights["final_norm"])
    return normed @ weights["embedding"].T, updated


def all_logits(config: Config, weights: Weights, tokens: jax.Array) -> jax.Array:
    return forward(config, weights, empty_cache(config, len(tokens)), tokens, 0)[0]


def read_prompt(
    config: Config, weights: Weights, cache: list[LayerCache], tokens: jax.Array
) -> tuple[jax.Array, list[LayerCache]]:
    """Fills the start of the cache, and gives the logits that follow the last token."""
    logits, cache = forward(config, weights, cache, tokens, 0, wanted=np.s_[-1:])
    return logits[0], cache


def decode(
    config: Config, weights: Weights, cache: list[LayerCache], token: Any, position: Any
) -> tuple[jax.Array, list[LayerCache]]:
    """Adds one token to the cache, and gives the logits that follow it."""
    logits, cache = forward(config, weights, cache, jnp.reshape(token, 1), position)
    return logits[0], cache


def generate(
    config: Config, weights: Weights, cache: list[LayerCache], tokens: jax.Array, given: Any
) -> tuple[jax.Array, list[LayerCache]]:
    """Keeps the first `given` of `tokens`, and fills in the rest with the likeliest ones.

    The loop is in JAX, since each call from Python has to hand over every weight.
    """

    def step(position: jax.Array, state: tuple[jax.Array, list[LayerCache]]) -> Any:
        tokens, cache = state
        logits, cache = decode(config, weights, cache, tokens[position], position)
        following = jnp.where(position + 1 < given, tokens[position + 1], logits.argmax())
        return tokens.at[position + 1].set(following), cache

    return lax.fori_loop(0, len(tokens) - 1, step, (tokens, cache))
