"""Reads a prompt into a cache, and draws the tokens that follow it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import jaxquant as jq
from jaxquant.llm._decoder import Decoder, Params

# A prompt is read in padded chunks, and a cache's length is a power of two, so that few shapes
# are ever compiled.
CHUNK, SHORTEST_CACHE = 64, 2048
# Texts that are written together. More would be faster, but each has a cache.
BATCH = 8


@dataclasses.dataclass(frozen=True)
class Sampler:
    """It runs in NumPy, so that no setting needs compiling."""

    temperature: float
    top_k: int | None
    top_p: float
    random: np.random.Generator

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < np.inf:
            raise ValueError(f"`temperature` must be 0 or more, but is {self.temperature!r}.")
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"`top_k` must be None or at least 1, but is {self.top_k!r}.")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"`top_p` must be over 0 and at most 1, but is {self.top_p!r}.")

    def __call__(self, logits: np.ndarray) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise FloatingPointError("The model's logits are not finite.")
        if self.temperature == 0:
            return best
        tokens = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(logits):
            tokens = np.argpartition(-logits, self.top_k)[: self.top_k]
        if self.top_p < 1:
            tokens = tokens[np.argsort(-logits[tokens])]
        totals = np.cumsum(np.exp((logits[tokens] - logits[best]) / np.float64(self.temperature)))
        # The nucleus ends with the token that takes it past `top_p`.
        nucleus = totals[np.searchsorted(totals, self.top_p * totals[-1])]
        return int(tokens[np.searchsorted(totals, self.random.random() * nucleus, side="right")])


@functools.lru_cache(maxsize=4)
def compiled_step(decoder: Decoder, activations: Any) -> Callable[..., Any]:
    return jax.jit(jq.quantized(decoder.step, activations=activations), donate_argnums=1)


def _step_for(decoder: Decoder, params: Params, activations: Any) -> Callable[..., Any]:
    is_quantized = any(isinstance(weight, jq.QArray) for weight in params.values())
    return compiled_step(decoder, activations if is_quantized else None)


def texts_after(
    starts: np.ndarray, length: int, decoder: Decoder, params: Params, sample: Sampler
) -> np.ndarray:
    (count, given), step = starts.shape, _step_for(decoder, params, "int8")
    texts = np.pad(starts.astype(np.int32), [(0, -count % BATCH), (0, length - given)])
    batches, cache = texts.reshape(-1, BATCH, length), decoder.empty_cache(length, BATCH)
    places = list(np.ndindex(len(batches), length - 1))
    for index, position in tqdm(places, "Writing texts", unit=" steps", delay=2, leave=False):
        logits, cache = step(params, cache, batches[index, :, position, None], position, 0)
        if position + 1 >= given:
            batches[index, :, position + 1] = [
                sample(row) for row in np.asarray(logits, np.float32)
            ]
    return texts[:count]


def tokens_after(
    prompt: Sequence[int],
    count: int,
    decoder: Decoder,
    params: Params,
    sample: Sampler,
    activations: Any,
) -> Iterator[int]:
    step = _step_for(decoder, params, activations)
    cache = decoder.empty_cache(length := max(SHORTEST_CACHE, 1 << len(prompt).bit_length()))
    for start in range(0, len(prompt), CHUNK):
        chunk = np.array(prompt[start : start + CHUNK], np.int32)
        padded = np.pad(chunk, (0, CHUNK - chunk.size))[None]
        logits, cache = step(params, cache, padded, start, chunk.size - 1)
    for position in range(len(prompt), len(prompt) + count):
        yield (token := sample(np.asarray(logits, np.float32)[0]))
        if position + 1 == len(prompt) + count:
            return
        if position == length:
            cache, length = jax.tree.map(_doubled, cache), 2 * length
        logits, cache = step(params, cache, np.full((1, 1), token, np.int32), position, 0)


def _doubled(x: jax.Array) -> jax.Array:
    return jnp.concatenate([x, jnp.zeros_like(x)], axis=1)
