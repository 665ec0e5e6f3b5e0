"""The decoder that Llama, Mistral, Qwen2, Qwen3 and SmolLM share, in plain JAX."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import jaxquant as jq

Params = Mapping[str, Any]
# Each layer's keys and values, (batch, positions, heads, head_dim). XLA updates separate arrays in
# place, and would copy the slices of a stack.
Cache = list[tuple[jax.Array, jax.Array]]

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Computes a model's logits from parameters that have transformers' names and shapes.

    It holds the model's settings and no weights. `load` makes one from a checkpoint's config.

    Args:
      depth: The number of layers.
      kv_heads: The number of heads of keys and values.
      frequencies: The rotary angle for each position, one for each pair of a head's channels.
      rotary_gain: A factor on the rotated queries and keys, as YaRN has.
      epsilon: That of the RMS norms.
      windows: The layers that have a sliding window, each paired with how many positions it sees.
      unrotated: The layers that have no rotary embedding.
      dtype: The float type of the activations and the cache.

    Example:
      >>> from jaxquant import llm
      >>> decoder = llm.Decoder(depth=2, kv_heads=1, frequencies=(1.0, 0.01))
      >>> decoder.head_dim
      4
    """

    depth: int
    kv_heads: int
    frequencies: tuple[float, ...]
    rotary_gain: float = 1.0
    epsilon: float = 1e-5
    windows: tuple[tuple[int, int], ...] = ()
    unrotated: tuple[int, ...] = ()
    dtype: DTypeLike = "float32"

    @property
    def head_dim(self) -> int:
        """The number of channels in a head."""
        return 2 * len(self.frequencies)

    def apply(
        self, params: Params, tokens: ArrayLike, attention_mask: ArrayLike | None = None
    ) -> jax.Array:
        """Scores the token that follows each position of whole texts.

        Args:
          params: Float arrays or `QArray`s, by name.
          tokens: Integers of the shape (length,) or (batch, length).
          attention_mask: Of that shape too, and 0 for padding, which no other token then sees.

        Returns:
          Logits, with one more axis than `tokens`. A token outside the vocabulary is an error, or
          in a JAX array gives NaN.

        Example:
          >>> lm.decoder.apply(lm.params, np.array([1, 2, 3])).shape  # doctest: +SKIP
          (3, ...)
        """
        tokens = _as_array(tokens)
        if tokens.ndim not in (1, 2):
            raise ValueError(f"`tokens` must have one axis or two, but is {tokens.shape}.")
        rows, real = tokens.reshape(-1, tokens.shape[-1]), None
        if attention_mask is not None:
            if (mask := _as_array(attention_mask)).shape != tokens.shape:
                raise ValueError(f"`attention_mask` must be {tokens.shape}, but is {mask.shape}.")
            real = mask.astype(bool).reshape(rows.shape)
            rows = rows * real.astype(rows.dtype)  # Padding may be no token at all, such as -100.
        x, _ = self._layers(params, rows, np.arange(rows.shape[1]), None, real)
        return self._head(params, x).reshape(*tokens.shape, -1)

    def empty_cache(self, length: int, batch: int = 1) -> Cache:
        """Makes room for keys and values.

        Args:
          length: The most positions that a text may reach.
          batch: The number of texts.

        Returns:
          A list with each layer's keys and values.

        Example:
          >>> from jaxquant import llm
          >>> keys, values = llm.Decoder(2, 1, (1.0, 0.01)).empty_cache(8)[0]
          >>> keys.shape
          (1, 8, 1, 4)
        """
        shape = batch, length, self.kv_heads, self.head_dim
        return [
            (jnp.zeros(shape, self.dtype), jnp.zeros(shape, self.dtype)) for _ in range(self.depth)
        ]

    def step(
        self, params: Params, cache: Cache, tokens: ArrayLike, start: ArrayLike, last: Any = -1
    ) -> tuple[jax.Array, Cache]:
        """Adds tokens to a cache, and scores the next one. Donate the cache to update it in place.

        Args:
          params: Float arrays or `QArray`s, by name.
          cache: From `empty_cache` or an earlier step.
          tokens: Integers of the shape (batch, length).
          start: The position of the first of them. The logits are NaN if they overrun the cache.
          last: The index of the token whose successor is scored. Any after it are padding.

        Returns:
          Logits of the shape (batch, vocabulary), and the new cache.

        Example:
          >>> cache = lm.decoder.empty_cache(64)  # doctest: +SKIP
          >>> logits, cache = lm.decoder.step(lm.params, cache, [[1, 2, 3]], 0)  # doctest: +SKIP
        """
        tokens = _as_array(tokens)
        positions = jnp.asarray(start) + jnp.arange(tokens.shape[1])
        x, cache = self._layers(params, tokens, positions, cache)
        fits = (positions[0] >= 0) & (positions[-1] < cache[0][0].shape[1])
        return self._head(params, jnp.where(fits, x[:, last], jnp.nan)), cache

    def _layers(
        self,
        params: Params,
        tokens: Any,
        positions: Any,
        cache: Cache | None,
        real: Any = None,
    ) -> tuple[jax.Array, Cache]:
        length = tokens.shape[1] if cache is None else cache[0][0].shape[1]
        rotation = self._rotations(length)[:, None, positions, None]
        distance = jnp.asarray(positions)[:, None] - jnp.arange(length)[None]
        visible = (distance >= 0)[None, None]
        if real is not None:
            visible &= real[:, None, None]

        x = _embed(params[f"{EMBEDDING}.weight"], tokens).astype(self.dtype)
        updated = []
        for index in range(self.depth):
            layer = f"model.layers.{index}"
            normed = self._norm(params, f"{layer}.input_layernorm", x)
            query, key, value = (self._heads(params, layer, kind, normed) for kind in "qkv")
            if index not in self.unrotated:
                query, key = _rotate(query, rotation), _rotate(key, rotation)
            if cache is not None:
                key, value = (
                    jax.lax.dynamic_update_slice_in_dim(old, new, positions[0], axis=1)
                    for old, new in zip(cache[index], (key, value), strict=True)
                )
            updated.append((key, value))
            window = dict(self.windows).get(index)
            mask = visible if window is None else visible & (distance < window)[None, None]
            with jax.numpy_dtype_promotion("standard"):  # It widens narrow floats implicitly.
                attended = jax.nn.dot_product_attention(query, key, value, mask=mask)
            x += _linear(params, f"{layer}.self_attn.o_proj", attended.reshape(*tokens.shape, -1))

            normed = self._norm(params, f"{layer}.post_attention_layernorm", x)
            gate, up = (
                _linear(params, f"{layer}.mlp.{kind}_proj", normed) for kind in ("gate", "up")
            )
            x += _linear(params, f"{layer}.mlp.down_proj", jax.nn.silu(gate) * up)
        return x, updated

    def _heads(self, params: Params, layer: str, kind: str, x: jax.Array) -> jax.Array:
        heads = _linear(params, f"{layer}.self_attn.{kind}_proj", x)
        heads = heads.reshape(*x.shape[:-1], -1, self.head_dim)
        norm = f"{layer}.self_attn.{kind}_norm"
        return self._norm(params, norm, heads) if f"{norm}.weight" in params else heads

    def _head(self, params: Params, x: jax.Array) -> jax.Array:
        name = HEAD if f"{HEAD}.weight" in params else EMBEDDING
        return _linear(params, name, self._norm(params, "model.norm", x))

    def _norm(self, params: Params, name: str, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + self.epsilon)
        return normed.astype(x.dtype) * _along_channels(params[f"{name}.weight"], x)

    def _rotations(self, length: int) -> jax.Array:
        """Cosines and sines, from NumPy: XLA would compute them again in each layer."""
        angles = np.outer(np.arange(length), self.frequencies)
        table = self.rotary_gain * np.stack([np.cos(angles), np.sin(angles)])
        return jnp.asarray(table.astype(jnp.dtype(self.dtype)))


def _as_array(x: Any) -> Any:
    """Values on the host stay there, where they can be checked. torch's tensors are such."""
    is_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))
    return jnp.asarray(x) if is_jax else np.asarray(x)


def _embed(table: Any, tokens: Any) -> jax.Array:
    """Indexing alone would take the nearest row for a token that has none."""
    if not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise TypeError(f"`tokens` must hold integers, but holds {tokens.dtype}.")
    size = table.shape[0]
    if isinstance(tokens, np.ndarray) and (bad := tokens[(tokens < 0) | (tokens >= size)]).size:
        raise ValueError(f"The token {bad[0]} is not in the model's vocabulary of {size:,}.")
    tokens = jnp.asarray(tokens.astype(np.int32))
    is_known = (tokens >= 0) & (tokens < size)
    return jnp.where(is_known[..., None], jq.dequantize_tree(table[tokens]), jnp.nan)


def _linear(params: Params, name: str, x: jax.Array) -> jax.Array:
    y = x @ params[f"{name}.weight"].astype(x.dtype).T
    return y + _along_channels(params[f"{name}.bias"], y) if f"{name}.bias" in params else y


def _along_channels(vector: Any, x: jax.Array) -> jax.Array:
    return jnp.broadcast_to(vector.astype(x.dtype), x.shape)


def _rotate(x: jax.Array, rotation: jax.Array) -> jax.Array:
    (cos, sin), (first, second) = rotation, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
