"""One token from the language model of the examples, with random weights of SmolLM2's shapes."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cases import OURS, Case, Contender, Contest, Scope
from benchmarks.contenders import tree_bytes
from benchmarks.data import normal
from examples import llama

CONTEXT = 128
SIZE = "size over float32"


def random_weights(config: llama.Config) -> llama.Weights:
    def matrix(outputs: int, inputs: int) -> jax.Array:
        # A copy, since layers that shared their memory would stay in the cache.
        return jnp.array(normal(outputs, inputs) * np.float32(0.02))

    width, norm = config.width, jnp.ones(config.width)
    layers = [
        {
            "attention_norm": norm,
            "qkv": matrix(width + 2 * config.kv_heads * config.head_width, width),
            "attention_out": matrix(width, width),
            "mlp_norm": norm,
            "gate_up": matrix(2 * config.mlp_width, width),
            "down": matrix(width, config.mlp_width),
        }
        for _ in range(config.depth)
    ]
    return {"embedding": matrix(config.vocabulary, width), "layers": layers, "final_norm": norm}


def decoding(config: llama.Config, weights: llama.Weights) -> Contender:
    cache = llama.empty_cache(config, CONTEXT)

    def run() -> jax.Array:
        nonlocal cache
        token, cache = llama.next_token(config, weights, cache, 1, CONTEXT // 2)
        return token.block_until_ready()

    # Quantizing changes the tokens, so there is nothing to compare.
    return Contender(run, values=None)


def decode_contest(config: llama.Config) -> Contest:
    weights = random_weights(config)
    quantized = llama.quantized(weights, "int4")
    entries = {
        OURS: partial(decoding, config, quantized),
        "float32 jnp": [partial(decoding, config, w) for w in (weights, llama.transposed(weights))],
    }
    return Contest(entries, facts={SIZE: tree_bytes(quantized) / tree_bytes(weights)})


def cases(scope: Scope) -> Iterator[Case]:
    config = llama.SMOLLM2_135M
    config = config._replace(depth=1, vocabulary=256) if scope.quick else config
    yield Case("decode a token from int4", None, partial(decode_contest, config))
