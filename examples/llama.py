"""A Llama-style language model in plain JAX. Its matrices may be floats or `QArray`s.

Every matrix has the shape (out, in), and the model only ever writes `x @ w.T` and `w[rows]`.
"""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jaxquant as jq

Weights = dict[str, Any]
# A layer's keys and values, each (kv_heads, positions, head_width).
LayerCache = tuple[jax.Array, jax.Array]

SCHEMES = {
    "int8": jq.Scheme("int8", axis=0),
    "int4": jq.Scheme("int4", block_size=32),
    "mxfp4": jq.Scheme("mxfp4"),
    "nf4": jq.Scheme("nf4"),
}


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


def from_checkpoint(config: Config, tensors: Mapping[str, Any]) -> Weights:
    """Float32 weights from a transformers checkpoint. Matrices that share an input are joined."""

    def read(prefix: str, *names: str) -> jax.Array:
        parts = [tensors[f"model.{prefix}{name}.weight"] for name in names]
        return jnp.concatenate(parts, dtype=jnp.float32)

    def layer(prefix: str) -> Weights:
        return {
            "attention_norm": read(prefix, "input_layernorm"),
            "qkv": read(prefix + "self_attn.", "q_proj", "k_proj", "v_proj"),
            "attention_out": read(prefix + "self_attn.", "o_proj"),
            "mlp_norm": read(prefix, "post_attention_layernorm"),
            "gate_up": read(prefix + "mlp.", "gate_proj", "up_proj"),
            "down": read(prefix + "mlp.", "down_proj"),
        }

    return {
        "embedding": read("", "embed_tokens"),
        "layers": [layer(f"layers.{index}.") for index in range(config.depth)],
        "final_norm": read("", "norm"),
    }


def quantized(weights: Weights, format: str) -> Weights:
    """Quantizes every matrix, including the embedding, which is also the output layer."""
    return jq.quantize_tree(weights, {"*_norm": None, "*": SCHEMES[format]})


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
    shape = config.kv_heads, length, config.head_width
    return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config.depth)]


def rms_norm(config: Config, x: jax.Array, gain: jax.Array) -> jax.Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.norm_epsilon) * gain


def rotate(config: Config, x: jax.Array, positions: jax.Array) -> jax.Array:
    """The rotary position embedding of (heads, tokens, head_width)."""
    half = config.head_width // 2
    angles = positions[:, None] * config.rope_base ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def attend(
    config: Config, qkv: jax.Array, cache: LayerCache, positions: jax.Array
) -> tuple[jax.Array, LayerCache]:
    tokens = len(positions)
    heads = qkv.reshape(tokens, -1, config.head_width).swapaxes(0, 1)
    queries_and_keys, new_values = jnp.split(heads, [config.heads + config.kv_heads])
    queries, new_keys = jnp.split(rotate(config, queries_and_keys, positions), [config.heads])
    keys = lax.dynamic_update_slice_in_dim(cache[0], new_keys, positions[0], axis=1)
    values = lax.dynamic_update_slice_in_dim(cache[1], new_values, positions[0], axis=1)

    # Each key head serves a group of query heads.
    queries = queries.reshape(config.kv_heads, -1, tokens, config.head_width)
    scores = jnp.einsum("hgtd,hpd->hgtp", queries, keys) * config.head_width**-0.5
    visible = jnp.arange(keys.shape[1]) <= positions[:, None]
    shares = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    mixed = jnp.einsum("hgtp,hpd->thgd", shares, values)
    return mixed.reshape(tokens, config.width), (keys, values)


def forward(
    config: Config, weights: Weights, cache: list[LayerCache], tokens: jax.Array, start: Any
) -> tuple[jax.Array, list[LayerCache]]:
    """The logits that follow each of `tokens`, the first of which is at position `start`."""
    positions = start + jnp.arange(len(tokens))
    x = weights["embedding"][tokens]
    x = jq.dequantize(x) if isinstance(x, jq.QArray) else x
    updated = []
    for layer, layer_cache in zip(weights["layers"], cache, strict=True):
        qkv = rms_norm(config, x, layer["attention_norm"]) @ layer["qkv"].T
        mixed, layer_cache = attend(config, qkv, layer_cache, positions)
        x += mixed @ layer["attention_out"].T
        gate_up = rms_norm(config, x, layer["mlp_norm"]) @ layer["gate_up"].T
        gate, up = jnp.split(gate_up, 2, axis=-1)
        x += (jax.nn.silu(gate) * up) @ layer["down"].T
        updated.append(layer_cache)
    return rms_norm(config, x, weights["final_norm"]) @ weights["embedding"].T, updated


@partial(jax.jit, static_argnames="config")
def all_logits(config: Config, weights: Weights, tokens: jax.Array) -> jax.Array:
    return forward(config, weights, empty_cache(config, len(tokens)), tokens, 0)[0]


@partial(jax.jit, static_argnames="config", donate_argnames="cache")
def next_token(
    config: Config, weights: Weights, cache: list[LayerCache], token: Any, position: Any
) -> tuple[jax.Array, list[LayerCache]]:
    """One step of greedy decoding."""
    logits, cache = forward(config, weights, cache, jnp.reshape(token, 1), position)
    return logits[0].argmax(), cache
